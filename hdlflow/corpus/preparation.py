"""The pipeline from a source of labeled documents to a data set that is not yet split."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

import pandas as pd

from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.filtering import DROPPED, REPAIRED, ChangeLog, DocumentFilter
from hdlflow.corpus.label_layouts import read_labeled_documents
from hdlflow.corpus.labeling import (
    assign_labels,
    get_cells,
    is_labeled_by_keywords,
    merge_label_rows,
)
from hdlflow.corpus.preprocessing import KEYWORDS, Preprocessor, get_input_columns
from hdlflow.corpus.sources import Source
from hdlflow.corpus.splits import parse_splits
from hdlflow.errors import InputError
from hdlflow.io.columns import to_text
from hdlflow.io.records import format_column_names
from hdlflow.options import LabelOptions
from hdlflow.taxonomy import jel, paths
from hdlflow.taxonomy.hierarchy import Taxonomy

logger = logging.getLogger(__name__)

# Fewer documents than this may have any labels by chance.
_MIN_CHECKED_DOCUMENTS = 20
_MAX_UNIQUE_LABEL_FRACTION = 0.9


def build_dataset(
    source: Source,
    columns: Sequence[str] | None,
    taxonomy: Taxonomy | None,
    language: str,
    allow_paths: bool = False,
    preprocessor: Preprocessor | None = None,
    label_options: LabelOptions | None = None,
) -> Dataset:
    """Read, label, clean and deduplicate the documents of `source`.

    Args:
        source: The documents.
        columns: The `columns` option, such as ["title=Headline"].
        taxonomy: The taxonomy, or None to build it from labels that are paths.
        language: Language code of the documents to keep, or "any".
        allow_paths: Whether labels that are mostly paths replace the default JEL taxonomy.
        preprocessor: A trained model's preprocessor, or None to create one for the documents.
        label_options: How the labels are written, if that is ambiguous.

    Returns:
        A data set whose `split` is the declared one or "", whose `paper` is the key of a group
        of near-duplicates, and whose `date` is unparsed.
    """
    name = source.display_name
    label_options = label_options or LabelOptions()
    is_default = allow_paths and taxonomy is jel.load_jel_taxonomy()
    documents = read_labeled_documents(source, columns, taxonomy, label_options)
    rows = documents.rows
    report: dict[str, Any] = documents.read_report | {"language": language, "read": len(rows)}
    # This releases the raw texts as soon as they are cleaned.
    del documents
    if rows.empty:
        raise InputError(f"{name} has no documents.")
    rows = rows.assign(split=parse_splits(rows["split"]) if "split" in rows else "").reset_index()
    changes = ChangeLog(rows)
    rows = merge_label_rows(rows, changes)
    declared_taxonomy, taxonomy = taxonomy, _resolve_taxonomy(rows, taxonomy, is_default)
    if taxonomy is None:
        raise _create_missing_labels_error(name, report)
    label_sources = [KEYWORDS] if is_labeled_by_keywords(rows, taxonomy) else []
    rows, label_report = assign_labels(rows, taxonomy, changes, name)
    rows = rows.drop(columns=label_sources)
    if rows["labels"].isna().all() and "labels" not in report["columns"]:
        raise _create_missing_labels_error(name, report)

    def log_translation(position: int, languages: list[str]) -> None:
        changes.add(rows.index[position], REPAIRED, "translation cut", ", ".join(languages))

    preprocessor = preprocessor or Preprocessor.from_documents(rows, taxonomy, language, columns)
    rows = preprocessor.clean_columns(rows, log_translation)
    document_filter = DocumentFilter(rows, changes)
    document_filter.drop_unusable()
    document_filter.drop_foreign(language, name)
    document_filter.merge_duplicates()
    document_filter.group_near_duplicates()
    rows, reason_counts = document_filter.rows, changes.count_reasons()
    if rows.empty:
        reasons = ", ".join(f"{count} {reason}" for reason, count in reason_counts[DROPPED].items())
        raise InputError(f"No document of {name} is usable: {reasons}.")

    held_out = rows[document_filter.is_held_out]
    report |= reason_counts | label_report
    report["none_of_these"] = sum(labels == [] for labels in rows["labels"])
    report["unlabelled_held_out"] = int(held_out["labels"].isna().sum())
    report["in_validation_and_test"] = int((held_out.groupby("paper")["split"].nunique() > 1).sum())
    frame = _to_stored_frame(rows, taxonomy)
    if allow_paths:
        _check_plausible(frame["labels"].dropna(), taxonomy is not declared_taxonomy, name)
    locations = pd.MultiIndex.from_frame(rows[["file", "row"]])
    return Dataset(
        source.name, frame, taxonomy, changes.to_frame(), report, preprocessor, locations
    )


def _check_plausible(labels: pd.Series, defines_taxonomy: bool, source_name: str) -> None:
    """Raise InputError if all documents have the same labels, or nearly all have unique ones.

    A large vocabulary explains unique labels, so they count only if they define the taxonomy.
    """
    if len(labels) < _MIN_CHECKED_DOCUMENTS:
        return
    counts = Counter(label for row in labels for label in row)
    unique_count = sum(bool(row) and all(counts[label] == 1 for label in row) for row in labels)
    if len(set(map(tuple, labels))) == 1:
        problem = f"All documents of {source_name} have the same labels"
    elif defines_taxonomy and unique_count > _MAX_UNIQUE_LABEL_FRACTION * len(labels):
        problem = f"Nearly every document of {source_name} has labels that no other has"
    else:
        return
    raise InputError(
        f"{problem}, such as {labels.iloc[0][:3]}. Check the label column (`columns`), and how its "
        "labels are written (`label_format`, `label_separator`)."
    )


def _create_missing_labels_error(source_name: str, report: dict[str, Any]) -> InputError:
    unused_columns = format_column_names(report["other_columns"]) or "none"
    return InputError(
        f"{source_name} has no label column, such as `labels`, `jel` or `codes`. "
        f"Name it with `columns`, as in labels=Field, or set `label_format` to indicator "
        f"for columns of 0 and 1. Its unused columns are: {unused_columns}."
    )


def _resolve_taxonomy(
    rows: pd.DataFrame, taxonomy: Taxonomy | None, is_default: bool
) -> Taxonomy | None:
    """Return `taxonomy` or one built from path labels; None if there are no labels to use."""
    cells = get_cells(rows, "labels" if "labels" in rows else "keywords")
    if taxonomy is not None:
        if not (is_default and "labels" in rows and paths.is_mostly_paths(cells)):
            return taxonomy
        logger.info("The labels are paths, so the taxonomy is built from them")
    return paths.build_path_taxonomy(cells) if any(cells) else None


def _to_stored_frame(rows: pd.DataFrame, taxonomy: Taxonomy) -> pd.DataFrame:
    get_ancestor_ids = cache(taxonomy.get_ancestor_ids)

    def drop_ancestors(labels: list[str] | None) -> list[str] | None:
        ancestors = {ancestor for label in labels or () for ancestor in get_ancestor_ids(label)}
        return labels and [label for label in labels if label not in ancestors]

    columns = {name: rows[name].tolist() for name in ("id", *get_input_columns(rows.columns))}
    columns["labels"] = list(map(drop_ancestors, rows["labels"]))
    columns["split"] = rows["split"].tolist()
    if "group" in rows:
        columns["group"] = list(map(to_text, rows["group"]))
    columns["paper"] = list(map(str, rows["paper"]))
    dates, months = get_cells(rows, "date"), get_cells(rows, "month")
    columns["date"] = list(map(_join_date, dates, months, strict=True))
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in columns.items()})


def _join_date(date: Any, month: Any) -> str:
    """Return `date` as text, followed by `month` if it is only a year."""
    text = to_text(date)
    return f"{text} {to_text(month)}".strip() if len(text) == 4 else text
