"""The training commands: load the data, fit an estimator, test, log, register and promote."""

import logging
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from hdlflow import __version__
from hdlflow.commands.steps.datasets import load_dataset, log_dataset
from hdlflow.commands.steps.promotion import PromotionResult, try_promotion
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.sources import resolve_source
from hdlflow.corpus.splits import TEST, TRAIN, VALIDATION
from hdlflow.errors import InputError
from hdlflow.estimators.base import TaxonomyClassifier
from hdlflow.estimators.tuning import CandidateResult, TrainingData, TunedModel, check_matrix_size
from hdlflow.inference.classifier import Classifier
from hdlflow.inference.provenance import compute_corpus_digest
from hdlflow.metrics.report import EvaluationReport
from hdlflow.models.base import LabeledTexts
from hdlflow.options import DataOptions
from hdlflow.reporting.model_card import render_model_card
from hdlflow.reporting.tables import format_f1_table, format_sample_sizes
from hdlflow.runtime.checkpoints import open_checkpoints
from hdlflow.tracking.registry import ModelVersion, check_write_permission, register_model
from hdlflow.tracking.request_limits import MAX_REQUEST_MEGABYTES, get_max_request_documents
from hdlflow.tracking.runs import Run, start_run
from hdlflow.tracking.store import format_ui_hint
from hdlflow.validation import format_option_value

logger = logging.getLogger(__name__)

# The UI paginates child runs too, so more of them would hide the training runs.
_THRESHOLD_CHILD_RUN_COUNT = 5


@dataclass(frozen=True)
class TrainingResult:
    """A registered model. `candidates` has each compared architecture, the registered one first."""

    run_id: str
    model: ModelVersion
    classifier: Classifier = field(repr=False)
    candidates: list[CandidateResult] = field(repr=False)
    promotion: PromotionResult | None = field(repr=False)
    data_options: DataOptions = field(repr=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The registered model's metrics by key, such as `test/l1_macro_f1`."""
        return self.candidates[0].metrics

    @property
    def params(self) -> dict[str, str | float]:
        """The thresholds and hyperparameters that were selected on the validation rows."""
        return self.candidates[0].params

    def __str__(self) -> str:
        data = self.data_options.data if isinstance(self.data_options.data, str) else "FILE"
        arguments = f"--data {shlex.quote(data)}"
        if columns := self.data_options.columns:
            arguments += f" --columns {shlex.quote(format_option_value(columns))}"
        lines = [format_f1_table(self.metrics), format_sample_sizes(self.classifier)]
        if data == "sample":
            lines.append("The sample is model-written and model-labelled, so these are no results.")
        lines.append(f"\nRegistered {self.model.name} version {self.model.version}.")
        uri = shlex.quote(self.model.uri)
        commands = [format_ui_hint()]
        if promotion := self.promotion:
            lines.append(str(promotion))
            if champion := promotion.previous_champion:
                commands.append(f"hdlflow compare {shlex.quote(champion.uri)} {uri} {arguments}")
            elif promotion.can_force:
                lines.append(
                    f"Use another `name` for unrelated data, or: {promotion.force_command}"
                )
        commands.append(f"hdlflow predict --model {uri} {arguments} --out codes.csv")
        if self.classifier.preprocessor.reads_text:
            commands.append(f"hdlflow review --model {uri} {arguments}")
        commands.append(f"mlflow models serve -m {uri} --env-manager local --port 5001")
        return "\n".join([*lines, "\nNext:", *(f"  {command}" for command in commands)])


def run_train(
    estimator: TaxonomyClassifier,
    options: DataOptions,
    name: str | None,
    promote: bool,
    params: Mapping[str, Any],
) -> TrainingResult:
    """Fit `estimator` in an MLflow run with `params`, and register the model under `name`."""
    if name and not re.fullmatch(r"\w[\w .-]{0,199}", name):
        raise InputError(f"`name` must consist of letters, digits, spaces and . - _, got {name!r}.")
    source = resolve_source(options.data)
    dataset = load_dataset(options, source)
    name = name or dataset.name
    params = {**params, "name": name}
    data = _build_training_data(dataset)
    with (
        open_checkpoints(
            f"{__version__} {dataset.digest} {estimator.method_name} {params}"
        ) as checkpoints,
        start_run(f"{estimator.method_name} on {dataset.name}", params) as run,
    ):
        check_write_permission(name)
        log_dataset(run, dataset, source.origin, "training")
        estimator.fit_training_data(data, checkpoints)

        # Test rows are read only now, after every choice is made.
        test = LabeledTexts.from_dataset(dataset, TEST)
        candidates, reports = _evaluate_candidates(estimator, test)
        _log_candidates(run, estimator, candidates, reports)

        logger.info("Registering the model")
        parts = [data.train, data.validation, test]
        corpus_digest = compute_corpus_digest(parts)
        y_pred = reports[TEST].y_pred if TEST in reports else None
        provenance = estimator.classifier_.provenance.with_test_split(test, y_pred, corpus_digest)
        provenance = provenance.with_legacy_hashes(parts, data.preprocessor, data.taxonomy)
        classifier = replace(estimator.classifier_, provenance=provenance)
        card = render_model_card(
            classifier=classifier,
            dataset=dataset,
            origin=source.origin,
            params=params | candidates[0].params,
            metrics=candidates[0].metrics,
            run_id=run.id,
            run_path=run.ui_path,
            max_request_documents=get_max_request_documents(classifier.model),
            max_request_megabytes=MAX_REQUEST_MEGABYTES,
        )
        tags = {
            "data": source.origin,
            "data_digest": dataset.digest,
            "method": estimator.method_name,
            "taxonomy_digest": dataset.taxonomy.digest,
        }
        model = register_model(classifier, name, card, tags)
        classifier = replace(classifier, uri=model.uri)
        run.link_model(model.uri)
        promotion = (
            try_promotion(run, model, classifier, estimator.validation_.texts) if promote else None
        )
    return TrainingResult(run.id, model, classifier, candidates, promotion, options)


def _build_training_data(dataset: Dataset) -> TrainingData:
    taxonomy = dataset.taxonomy
    check_matrix_size(len(dataset.documents), taxonomy)
    train, validation = (LabeledTexts.from_dataset(dataset, split) for split in (TRAIN, VALIDATION))
    rows = dataset.get_labeled_rows(TRAIN)
    groups = rows["group"].to_numpy() if "group" in rows else None
    return TrainingData(taxonomy, train, validation, dataset.preprocessor, groups)


def _evaluate_candidates(
    estimator: TaxonomyClassifier, test: LabeledTexts
) -> tuple[list[CandidateResult], dict[str, EvaluationReport]]:
    """Return each candidate's parameters and metrics, and the best one's reports by split."""
    results = []
    reports = {VALIDATION: estimator.validation_results_[0][0]}
    pairs = zip(estimator.candidates_, estimator.validation_results_, strict=True)
    for candidate, (_, validation_metrics) in pairs:
        metrics = candidate.fit_result.metrics | {"objective": candidate.objective_value}
        metrics |= validation_metrics
        if len(test):
            test_report, test_metrics = candidate.evaluate(TEST, test)
            metrics |= test_metrics
            reports.setdefault(TEST, test_report)
        results.append(CandidateResult(candidate.params, metrics))
    return results, reports


def _log_candidates(
    run: Run,
    estimator: TaxonomyClassifier,
    candidates: list[CandidateResult],
    reports: dict[str, EvaluationReport],
) -> None:
    best = estimator.candidates_[0]
    for split, report in reports.items():
        run.log_report(split, report, best.classifier.rule)
    run.log_params(candidates[0].params)
    run.log_metrics(candidates[0].metrics)
    if len(candidates) == 1:
        _log_trials(run, best, estimator.objective)
        return
    for tuned, result in zip(estimator.candidates_, candidates, strict=True):
        name = format_option_value(list(tuned.fit_result.params.values()))
        run.log_child_run(name, result.params, result.metrics)


def _log_trials(run: Run, tuned: TunedModel, objective: str) -> None:
    """Log a table of all trials, and child runs for each C and for the best thresholds."""
    c_count = len(tuned.fit_result.c_trials)
    trials = [*tuned.fit_result.c_trials, *tuned.trials]
    params, metrics = [], []
    for trial in trials:
        rule = replace(tuned.classifier.rule, thresholds=trial.thresholds)
        params.append(rule.to_params() if trial.c is None else {"c": trial.c})
        f1 = {f"validation/l{k}_{objective}": value for k, value in trial.f1_by_level.items()}
        metrics.append(f1 | {"objective": trial.value})
    table = pd.concat([pd.DataFrame(params), pd.DataFrame(metrics)], axis=1)
    run.log_table(table.rename_axis("trial").reset_index(), "search/trials.csv")
    ranked = sorted(range(c_count, len(trials)), key=lambda index: -trials[index].value)
    for index in [*range(c_count), *ranked[:_THRESHOLD_CHILD_RUN_COUNT]]:
        description = f"C={trials[index].c:g}" if index < c_count else "thresholds"
        run.log_child_run(f"trial {index}: {description}", params[index], metrics[index])
