"""The `evaluate` command: score a model on labeled documents."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from hdlflow.commands.steps.datasets import load_held_out
from hdlflow.commands.steps.models import describe_model, load_classifier
from hdlflow.corpus.hashing import compute_legacy_pairs
from hdlflow.corpus.sources import resolve_source
from hdlflow.inference.provenance import compute_corpus_digest
from hdlflow.metrics.report import EvaluationReport
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.models.base import LabeledTexts
from hdlflow.options import DataSource, LabelOptions, ModelSource
from hdlflow.reporting.plots import plot_precision_coverage
from hdlflow.reporting.tables import (
    build_precision_table,
    format_f1_table,
    format_precision_summary,
)
from hdlflow.tracking.aliases import CHAMPION_ALIAS
from hdlflow.tracking.runs import start_run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    """The MLflow run of an evaluation, its `metrics` by key, and its full `report`.

    `precisions` has the achieved precision and the coverage for each requested precision.
    """

    run_id: str
    metrics: dict[str, float] = field(repr=False)
    report: EvaluationReport = field(repr=False)
    precisions: pd.DataFrame = field(repr=False)

    def __str__(self) -> str:
        return (
            f"{format_f1_table(self.metrics)}\n\n{format_precision_summary(self.precisions)}\n"
            f"Scored {len(self.report.y_true):,} documents. Tables and plots: mlflow ui"
        )


def run_evaluate(
    *,
    model: ModelSource | None,
    data: DataSource,
    columns: Sequence[str] | None,
    split: str,
    label_options: LabelOptions,
) -> EvaluationResult:
    """Score `model`, by default the champion named after `data`, and log a new run."""
    source = resolve_source(data)
    if model is None:
        model = f"models:/{source.name}@{CHAMPION_ALIAS}"
    classifier, model_name = load_classifier(model), describe_model(model)
    logger.info(f"Evaluating {model_name}")
    dataset, (examples,) = load_held_out(source, columns, split, [classifier], label_options)

    report = classifier.evaluate(examples)
    metrics = report.compute_metrics(split)
    precisions = build_precision_table(classifier, examples, report)
    corpus_digest = compute_corpus_digest([LabeledTexts.from_dataset(dataset, "all")])
    legacy_pairs = compute_legacy_pairs(
        examples.texts, examples.hashes, classifier.preprocessor, classifier.taxonomy
    )
    predictions = StoredPredictions.from_dense(
        examples.hashes, examples.y_true, report.y_pred, corpus_digest
    ).with_legacy_pairs(legacy_pairs)

    run_name = f"evaluate {model_name.removeprefix('models:/')} on {source.name} {split}"
    params = {"model": model_name, "data": data, "split": split}
    with start_run(run_name, params | ({"columns": columns} if columns else {})) as run:
        run.log_dataset(source.name, dataset.digest, source.origin, "evaluation")
        run.log_table(dataset.changes, "data/changes.csv")
        run.log_metrics(metrics)
        run.log_table(precisions, f"{split}/precision_and_coverage.csv")
        figure = plot_precision_coverage(precisions)
        run.log_figure(figure, f"{split}_precision_against_coverage.png")
        run.log_report(split, report, classifier.rule)
        run.log_predictions(split, predictions)
        if classifier.uri:
            run.link_model(classifier.uri)
    return EvaluationResult(run.id, metrics, report, precisions)
