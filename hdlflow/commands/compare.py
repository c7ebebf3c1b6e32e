"""The `compare` command: test whether models are better than a baseline, by paired bootstrap."""

import logging
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from string import ascii_uppercase

import numpy as np
import pandas as pd

from hdlflow.commands.steps.datasets import load_held_out
from hdlflow.commands.steps.models import describe_model, open_model_directory, resolve_model_uri
from hdlflow.corpus.preprocessing import EXAMPLE_SPARSE_FEATURES, join_text_columns
from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import resolve_source
from hdlflow.corpus.splits import TEST, TRAIN, VALIDATION
from hdlflow.errors import InputError
from hdlflow.inference.classifier import Classifier
from hdlflow.metrics.bootstrap import PairedBootstrap
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.options import DataSource, ModelSource
from hdlflow.reporting.comparison import Comparison, ModelPair
from hdlflow.tracking.runs import read_scored_run, start_run
from hdlflow.tracking.store import format_ui_hint

logger = logging.getLogger(__name__)

_RUN_ID_PATTERN = re.compile(r"(?:runs:/)?([0-9a-f]{32})/?")
_PAGE_FILE = "comparison.html"
_LATENCY_SAMPLE_COUNT = 30
_DATA_HINT = "To score the models on documents that none was fitted on, set `data` (--data FILE)."


@dataclass
class _ComparedModel:
    """A model with its letter in the tables (`label`) and its `predictions` by split."""

    label: str
    name: str
    classifier: Classifier
    megabytes: float
    predictions: dict[str, StoredPredictions]


def run_compare(
    *,
    models: Sequence[ModelSource],
    split: str | None,
    data: DataSource | None,
    columns: Sequence[str] | None,
) -> Comparison:
    """Compare each of `models` with the first, on `data` or else on their stored predictions."""
    compared = [_load_model(ascii_uppercase[index], model) for index, model in enumerate(models)]
    baseline, *candidates = compared
    for candidate in candidates:
        _check_same_taxonomy(baseline, candidate)
    if data is not None:
        split = split or TEST
        texts = _predict_held_out(compared, data, columns, split)
    else:
        split = _select_common_split(compared, split)
        if any(model.classifier.preprocessor.uses_legacy_hashes for model in compared):
            for model in compared:
                model.predictions = {split: model.predictions[split].to_legacy()}
        texts = [EXAMPLE_SPARSE_FEATURES]
        if baseline.classifier.preprocessor.reads_text:
            texts = join_text_columns(read_documents(resolve_source("sample")).rows)
    for candidate in candidates:
        _check_same_documents(baseline, candidate, split)
    baseline_predictions = baseline.predictions[split].sort_by_key()
    if not baseline_predictions.y_true.nnz:
        raise InputError(f"No {split} document has a label, so there is nothing to compare.")

    taxonomy, support = baseline.classifier.taxonomy, baseline.classifier.support
    objective = baseline.classifier.objective
    pairs = []
    for candidate in candidates:
        predictions = candidate.predictions[split].sort_by_key()
        bootstrap = PairedBootstrap(taxonomy, baseline_predictions, predictions)
        pairs.append(ModelPair.from_bootstrap(candidate.label, bootstrap, support, objective))
    costs = _measure_costs(compared, texts)
    comparison = Comparison(split, len(baseline_predictions), costs, pairs)

    params = {model.label: model.name for model in compared} | {"split": split, "data": data}
    try:
        return _log_comparison(comparison, params)
    except InputError as error:
        # A user with read-only access to the store still gets the result.
        logger.warning(f"The comparison page was not logged. {error}")
        return comparison


def _load_model(label: str, model: ModelSource) -> _ComparedModel:
    predictions: dict[str, StoredPredictions] = {}
    if isinstance(model, str) and (match := _RUN_ID_PATTERN.fullmatch(model)):
        model, predictions = read_scored_run(match[1])
    if isinstance(model, str):
        model = resolve_model_uri(model)
    with open_model_directory(model) as directory:
        classifier = Classifier.load(directory)
        megabytes = sum(path.stat().st_size for path in directory.rglob("*")) / 1e6
    predictions = predictions or classifier.provenance.predictions
    return _ComparedModel(label, describe_model(model), classifier, megabytes, predictions)


def _predict_held_out(
    models: Sequence[_ComparedModel], data: DataSource, columns: Sequence[str] | None, split: str
) -> list[str]:
    """Replace each model's predictions with those for `data`, and return the scored texts."""
    classifiers = [model.classifier for model in models]
    _, examples_by_model = load_held_out(resolve_source(data), columns, split, classifiers)
    examples = examples_by_model[0]
    for model, model_examples in zip(models, examples_by_model, strict=True):
        y_pred = model.classifier.evaluate(model_examples).y_pred
        predictions = StoredPredictions.from_dense(examples.hashes, examples.y_true, y_pred, "")
        model.predictions = {split: predictions}
    return examples.texts


def _select_common_split(models: Sequence[_ComparedModel], requested: str | None) -> str:
    for split in [requested] if requested else [TEST, VALIDATION, "all", TRAIN]:
        if all(split in model.predictions for model in models):
            return split
    available = "; ".join(f"{m.label} has {' and '.join(m.predictions)}" for m in models)
    raise InputError(
        f"The splits differ: not all models have predictions for the {requested or 'same'} split. "
        f"{available}. {_DATA_HINT}"
    )


def _check_same_taxonomy(baseline: _ComparedModel, candidate: _ComparedModel) -> None:
    expected, actual = baseline.classifier.taxonomy, candidate.classifier.taxonomy
    if expected.structure_digest != actual.structure_digest:
        edges = {row[:2] for row in expected.to_rows()} ^ {row[:2] for row in actual.to_rows()}
        raise InputError(
            f"The taxonomies differ: {baseline.name} has {len(expected):,} nodes and "
            f"{candidate.name} has {len(actual):,}. The first difference is at {min(edges)[0]!r}."
        )


def _check_same_documents(baseline: _ComparedModel, candidate: _ComparedModel, split: str) -> None:
    expected, actual = baseline.predictions[split], candidate.predictions[split]
    if np.array_equal(np.sort(expected.keys), np.sort(actual.keys)):
        return
    is_shared = np.isin(expected.hashes, actual.hashes)
    counts = (
        f"{baseline.name} was scored on {len(expected):,} {split} documents and "
        f"{candidate.name} on {len(actual):,}, and they share {is_shared.sum():,}"
    )
    if expected.corpus_digest == actual.corpus_digest:
        raise InputError(
            f"The splits differ, though the corpus is the same: {counts}. {_DATA_HINT}"
        )
    if relabeled_count := np.count_nonzero(is_shared & ~np.isin(expected.keys, actual.keys)):
        counts += f", {relabeled_count:,} of them with different labels"
    raise InputError(f"The data differ: {counts}. {_DATA_HINT}")


def _measure_costs(models: Sequence[_ComparedModel], texts: Sequence[str]) -> pd.DataFrame:
    """Return each model's size and median latency for one document.

    Measurements are interleaved, so that background load affects all models equally.
    """
    latencies: dict[str, list[float]] = {model.label: [] for model in models}
    for text in islice(cycle(texts), _LATENCY_SAMPLE_COUNT):
        for model in models:
            document = model.classifier.preprocessor.to_frame([text])
            start = time.perf_counter()
            model.classifier.predict(document, withhold=False)
            latencies[model.label].append(1000 * (time.perf_counter() - start))
    return pd.DataFrame(
        {
            "": model.label,
            "model": model.name,
            "family": model.classifier.model.family,
            "size, MB": model.megabytes,
            "latency, ms": statistics.median(latencies[model.label]),
        }
        for model in models
    )


def _log_comparison(comparison: Comparison, params: dict[str, object]) -> Comparison:
    """Log the page and the tables to a new run, and return `comparison` with links to them."""
    names = " with ".join(comparison.costs["model"].str.removeprefix("models:/"))
    with start_run(f"compare {names}", params) as run:
        run.log_text(comparison.to_html(), _PAGE_FILE)
        for pair in comparison.pairs:
            run.log_table(pair.nodes, f"nodes_{pair.label}.csv")
        run.set_tag("verdict", " ".join(pair.summary for pair in comparison.pairs))
        page = format_ui_hint(f"{run.ui_path}/artifacts/{_PAGE_FILE}")
    return replace(comparison, run_id=run.id, page=page)
