"""Turn the `data` option into a split data set, for training or for scoring existing models."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from filelock import FileLock

from hdlflow import __version__
from hdlflow.commands.steps.models import resolve_columns
from hdlflow.corpus.dataset import FORMAT_VERSION, Dataset
from hdlflow.corpus.deduplication import merge_groups
from hdlflow.corpus.filtering import ACTIONS
from hdlflow.corpus.hashing import hash_texts
from hdlflow.corpus.labeling import drop_label_keywords
from hdlflow.corpus.preparation import build_dataset
from hdlflow.corpus.preprocessing import join_text_columns
from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import Source, resolve_source
from hdlflow.corpus.splits import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    check_user_groups,
    parse_dates,
    split_by_date,
    split_groups,
)
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.inference.provenance import TrainingProvenance
from hdlflow.io.records import log_read_report
from hdlflow.io.storage import compute_digest, get_cache_directory
from hdlflow.models.base import LabeledTexts
from hdlflow.options import DEFAULT_TAXONOMY, PATHS_TAXONOMY, DataOptions, LabelOptions
from hdlflow.reporting.tables import build_imbalance_table, build_label_count_table
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.taxonomy.jel import is_jel
from hdlflow.taxonomy.readers import load_taxonomy
from hdlflow.tracking.runs import Run
from hdlflow.tracking.split_records import find_previous_splits, log_split_record

logger = logging.getLogger(__name__)

_LOGGED_HEADING_COUNT = 3
_LOGGED_DOCUMENT_COUNT = 3
_LOGGED_TEXT_LENGTH = 60


@dataclass(frozen=True)
class _ModelInput:
    """One model's text for each document, with `hashes` of the same kind as its `provenance`."""

    texts: list[str]
    hashes: np.ndarray
    provenance: TrainingProvenance

    def match_hashes(self, split: str | None) -> np.ndarray:
        """Return a mask of the non-empty texts in `split`, or in the fitted rows if it is None."""
        known = self.provenance.split_hashes[split] if split else self.provenance.fitted_hashes
        return np.isin(self.hashes, known) & np.fromiter(map(bool, self.texts), bool)


def load_dataset(options: DataOptions, source: Source | None = None) -> Dataset:
    """Load a prepared data set unchanged, or clean and split any other source.

    The cleaned, unsplit data set is cached by the content of `source`.
    """
    source = source or resolve_source(options.data)
    taxonomy_name = options.taxonomy if isinstance(options.taxonomy, str) else ""
    from_paths = taxonomy_name.casefold() == PATHS_TAXONOMY
    taxonomy = None
    if not from_paths:
        taxonomy = load_taxonomy(
            options.taxonomy, options.language, options.taxonomy_format, options.taxonomy_columns
        )
    if source.is_prepared:
        expected_taxonomy = None if taxonomy_name == DEFAULT_TAXONOMY else taxonomy
        dataset = _load_prepared(source, expected_taxonomy, options.split_by)
    elif options.split_by == "date":
        dataset = _apply_date_split(_load_unsplit(source, taxonomy, options))
    else:
        dataset = _apply_random_split(_load_unsplit(source, taxonomy, options), options.seed)
    is_user_file = not source.is_prepared and source.origin not in ("sample", "nber")
    if is_user_file and taxonomy_name == DEFAULT_TAXONOMY and is_jel(dataset.taxonomy):
        _log_default_taxonomy(dataset)
    sizes = " / ".join(f"{len(dataset.get_labeled_rows(split)):,}" for split in SPLITS)
    logger.info(f"{dataset.name}: {sizes} training / validation / test documents")
    _log_preparation_report(dataset)
    _log_examples(dataset)
    return dataset


def load_dataset_for_models(
    source: Source,
    columns: Sequence[str] | None,
    classifiers: Sequence[Classifier],
    label_options: LabelOptions | None = None,
) -> Dataset:
    """Load `source` with the taxonomy and preprocessor of one classifier. It may be unsplit."""
    # Legacy preprocessing would merge documents that differ only in numbers.
    reference = min(classifiers, key=lambda classifier: classifier.preprocessor.uses_legacy_hashes)
    taxonomy, preprocessor = reference.taxonomy, reference.preprocessor
    if source.is_prepared:
        dataset = Dataset.load(source.path.parent)
        if dataset.taxonomy.structure_digest != taxonomy.structure_digest:
            raise InputError(
                f"{source.path.parent} was prepared with a different taxonomy than the model's."
            )
    else:
        columns = resolve_columns(source, columns, reference)
        dataset = build_dataset(
            source,
            columns,
            taxonomy,
            preprocessor.language,
            preprocessor=preprocessor,
            label_options=label_options,
        )
    for classifier in classifiers:
        classifier.preprocessor.check_input_kind(dataset.documents, source.display_name)
    _log_preparation_report(dataset)
    return dataset


def load_held_out(
    source: Source,
    columns: Sequence[str] | None,
    split: str,
    classifiers: Sequence[Classifier],
    label_options: LabelOptions | None = None,
) -> tuple[Dataset, list[LabeledTexts]]:
    """Load `source`, and select the labeled documents of `split` that no model was fitted on.

    The list has the same documents for each classifier, with the texts that it reads. The splits
    "train" and "all" are not held out, so they are returned complete.
    """
    dataset = load_dataset_for_models(source, columns, classifiers, label_options)
    inputs = [_build_model_input(source, columns, dataset, model) for model in classifiers]
    if not source.is_prepared:
        dataset = dataset.with_splits(_infer_splits(dataset.documents, inputs))
    rows = dataset.get_labeled_rows(split).index.to_numpy()
    is_fitted = _match_any_model(inputs, None)[rows]
    subject = "the model" if len(classifiers) == 1 else "one of the models"
    if is_fitted.any() and split == "all":
        logger.warning(f"{subject.capitalize()} was fitted on {is_fitted.sum():,} of the documents")
    elif is_fitted.any() and split != TRAIN:
        logger.warning(f"Excluded {is_fitted.sum():,} {split} documents {subject} was fitted on")
        rows = rows[~is_fitted]
    if not len(rows):
        message = f"{dataset.name} has no labeled {split} documents that are held out from"
        if len(classifiers) > 1:
            raise InputError(f"{message} all the models.")
        raise InputError(f"{message} the model. Set `split` to all to score every row.")
    y_true = dataset.taxonomy.encode(dataset.documents["labels"][rows])
    return dataset, [LabeledTexts([item.texts[row] for row in rows], y_true) for item in inputs]


def log_dataset(run: Run, dataset: Dataset, origin: str, context: str) -> None:
    """Log `dataset` as an input of `run`, with its statistics, changes and split record."""
    run.log_dataset(dataset.name, dataset.digest, origin, context)
    run.log_table(build_label_count_table(dataset), "data/labels_per_document.csv")
    run.log_table(build_imbalance_table(dataset), "data/imbalance.csv")
    run.log_table(dataset.changes, "data/changes.csv")
    run.log_json(dataset.report, "data/report.json")
    if (seed := dataset.report.get("split_seed")) is not None:
        log_split_record(run, dataset.document_hashes, dataset.documents["split"].tolist(), seed)


def _load_prepared(source: Source, expected_taxonomy: Taxonomy | None, split_by: str) -> Dataset:
    directory = source.path.parent
    dataset = Dataset.load(directory)
    if expected_taxonomy and expected_taxonomy.digest != dataset.taxonomy.digest:
        raise InputError(f"{directory} was prepared with a different taxonomy. Omit `taxonomy`.")
    if split_by == "date" and "split_dates" not in dataset.report:
        raise InputError(f"{directory} is already split. To split by date, pass its source.")
    return dataset


def _load_unsplit(source: Source, taxonomy: Taxonomy | None, options: DataOptions) -> Dataset:
    manifest = taxonomy and taxonomy.to_manifest()
    settings = [__version__, FORMAT_VERSION, options.columns, options.language, manifest]
    label_options = LabelOptions(options.label_format, options.label_separator)
    settings.append(repr(label_options))
    cache_key = compute_digest(source.compute_digest(), json.dumps(settings))
    directory = get_cache_directory("datasets") / cache_key
    with FileLock(directory.with_suffix(".lock")):
        try:
            dataset = Dataset.load(directory)
        # A corrupt manifest can be valid JSON with any field missing or of another type.
        except OSError, ValueError, LookupError, TypeError, AttributeError, InputError:
            shutil.rmtree(directory, ignore_errors=True)
            dataset = build_dataset(
                source,
                options.columns,
                taxonomy,
                options.language,
                allow_paths=True,
                label_options=label_options,
            )
            dataset.save(directory)
    return replace(dataset, name=source.name)


def _apply_random_split(dataset: Dataset, seed: int) -> Dataset:
    documents = dataset.documents
    declared = documents["split"].to_numpy()
    if VALIDATION in declared and "" not in declared:
        _check_group_column(dataset, declared, ())
        return dataset.with_splits(declared.tolist())
    previous = find_previous_splits(dataset, seed)
    y_true = dataset.taxonomy.encode_sparse(labels or () for labels in documents["labels"])
    splits = split_groups(_get_groups(documents), declared, y_true, seed, previous)
    _check_group_column(dataset, splits, (TRAIN, VALIDATION) if declared.any() else SPLITS)
    unchanged_count = np.count_nonzero(splits == previous)
    if 0 < unchanged_count < len(splits):
        logger.info(f"{unchanged_count:,} documents keep their split from a previous run")
    return dataset.with_splits(splits.tolist(), split_seed=seed)


def _apply_date_split(dataset: Dataset) -> Dataset:
    documents = dataset.documents
    dates = documents["date"].map(parse_dates(documents["date"])).to_numpy(dtype=object)
    splits = split_by_date(_get_groups(documents), documents["split"].to_numpy(), dates)
    _check_group_column(dataset, splits, SPLITS)
    starts = {split: min(filter(None, dates[splits == split])) for split in SPLITS}
    logger.info(f"Validation starts at {starts[VALIDATION]}, and test at {starts[TEST]}")
    if undated_count := int(np.count_nonzero(dates == "")):
        logger.warning(f"{undated_count:,} documents have no valid date, and count as the oldest")
    return dataset.with_splits(splits.tolist(), split_dates=starts, undated=undated_count)


def _build_model_input(
    source: Source, columns: Sequence[str] | None, dataset: Dataset, classifier: Classifier
) -> _ModelInput:
    """Apply the columns and the preprocessing of `classifier` to the documents of `dataset`."""
    preprocessor, provenance = classifier.preprocessor, classifier.provenance
    if source.is_prepared or preprocessor == dataset.preprocessor:
        texts = preprocessor.convert_texts(
            join_text_columns(dataset.documents), dataset.preprocessor
        )
    else:
        rows = read_documents(source, resolve_columns(source, columns, classifier)).rows
        rows = drop_label_keywords(rows[~rows.index.duplicated()], dataset.taxonomy)
        all_texts = pd.Series(preprocessor.transform(rows), rows.index, object)
        texts = all_texts.reindex(dataset.locations, fill_value="").tolist()
    if preprocessor.uses_legacy_hashes or dataset.preprocessor.uses_legacy_hashes:
        return _ModelInput(texts, hash_texts(texts, legacy=True), provenance.to_legacy())
    return _ModelInput(texts, hash_texts(texts), provenance)


def _match_any_model(inputs: Sequence[_ModelInput], split: str | None) -> np.ndarray:
    return np.any([item.match_hashes(split) for item in inputs], axis=0)


def _get_groups(documents: pd.DataFrame) -> np.ndarray:
    """Return keys that near-duplicates, and rows with the same `group`, share."""
    return merge_groups(documents["paper"].to_numpy(), documents.get("group"))


def _check_group_column(dataset: Dataset, splits: np.ndarray, required: Sequence[str]) -> None:
    documents = dataset.documents
    if "group" in documents:
        y_true = dataset.taxonomy.encode_sparse(labels or () for labels in documents["labels"])
        check_user_groups(documents["group"].to_numpy(), splits, y_true, required)


def _infer_splits(documents: pd.DataFrame, inputs: Sequence[_ModelInput]) -> list[str]:
    """Give each group its split from the models' training. New groups default to the test split."""
    groups = documents["paper"]

    def match_split(split: str) -> np.ndarray:
        return groups.isin(groups[_match_any_model(inputs, split)]).to_numpy()

    declared = documents["split"].to_numpy(dtype=object)
    splits = np.where(declared == "", np.where(match_split(TRAIN), TRAIN, TEST), declared)
    splits[np.isin(declared, [TRAIN, ""]) & match_split(VALIDATION)] = VALIDATION
    return splits.tolist()


def _log_default_taxonomy(dataset: Dataset) -> None:
    """Log the headings of the most frequent labels, since other schemes have similar codes."""
    taxonomy = dataset.taxonomy
    counts = Counter(label for labels in dataset.documents["labels"] for label in labels or ())
    headings = "; ".join(
        f"{label} as {taxonomy.names[taxonomy.index[label]]!r}"
        for label, _ in counts.most_common(_LOGGED_HEADING_COUNT)
    )
    logger.info(
        f"The labels of {dataset.name} were read as JEL codes, the default: {headings}. "
        "Set `taxonomy` if they belong to another scheme"
    )


def _log_examples(dataset: Dataset) -> None:
    """Log the taxonomy's shape and a few parsed documents, so that a misreading is visible."""
    sizes = " / ".join(f"{size:,}" for size in np.bincount(dataset.taxonomy.levels)[1:])
    logger.info(f"The taxonomy has {sizes} nodes by level. The first documents:")
    rows = dataset.get_labeled_rows("all")[:_LOGGED_DOCUMENT_COUNT]
    for text, labels in zip(join_text_columns(rows), rows["labels"], strict=True):
        logger.info(f"  {text[:_LOGGED_TEXT_LENGTH]!r}: {str(labels)[:_LOGGED_TEXT_LENGTH]}")


def _log_preparation_report(dataset: Dataset) -> None:
    report = dataset.report
    log_read_report(dataset.name, report)
    if len(report["files"]) > 1:
        logger.info(f"Read {report['read']:,} rows from {len(report['files']):,} files or sheets")
    for action in filter(report.get, ACTIONS):
        reasons = ", ".join(f"{reason} ({count:,})" for reason, count in report[action].items())
        logger.info(f"Rows {action}: {reasons}")
    if count := report["none_of_these"]:
        logger.info(f"{count:,} documents have an empty label list, which means no label applies")
    for key, action in (("unknown_labels", "ignored as unknown"), ("replaced_labels", "replaced")):
        if labels := report[key]:
            examples = ", ".join(repr(label[:40]) for label in list(labels)[:5])
            logger.warning(f"{sum(labels.values()):,} labels {action}, such as {examples}")
    if count := report["unlabelled_held_out"]:
        logger.warning(f"{count:,} validation or test rows have no known label and are not scored")
    if count := report["in_validation_and_test"]:
        logger.warning(f"The `split` column puts {count:,} documents in both validation and test")
