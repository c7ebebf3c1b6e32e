"""A family's training input and output, and the threshold tuning that all families share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np

from hdlflow.corpus.preprocessing import Preprocessor
from hdlflow.errors import InputError
from hdlflow.estimators.search import ThresholdSearch, Trial, select_best_trial
from hdlflow.inference.classifier import Classifier, predict_score_matrix
from hdlflow.inference.out_of_distribution import OutOfDistributionDetector
from hdlflow.metrics.classification import to_sparse_mask
from hdlflow.metrics.report import EvaluationReport
from hdlflow.models.base import LabeledTexts, Model
from hdlflow.runtime.checkpoints import CheckpointStore
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule, compute_min_depth, compute_node_scales

MIN_TRAINING_DOCUMENTS = 4
MAX_MATRIX_SIZE = 5 * 10**9
# The mean label count of predictions is at most this multiple of the training mean. Macro-F1 alone
# rewards many more, because false positives on rare or unobserved nodes cost it little.
MAX_LABEL_RATIO = 1.5
# The ratio on validation rows is lower by a margin for sampling error, which is this constant
# divided by the square root of the row count, and at least `_MIN_LABEL_MARGIN`.
_LABEL_MARGIN = 1.5
_MIN_LABEL_MARGIN = 0.04


@dataclass(frozen=True, repr=False)
class TrainingData:
    """The preprocessed rows that a model is fitted and tuned on. It never holds test rows.

    `train_groups` has the `group` of each training row, or "". Rows of one group share a fold.
    """

    taxonomy: Taxonomy
    train: LabeledTexts
    validation: LabeledTexts
    preprocessor: Preprocessor
    train_groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        labeled_count = np.count_nonzero(self.train.y_true.any(axis=1))
        if len(self.train) < MIN_TRAINING_DOCUMENTS or not labeled_count:
            raise InputError(
                f"Training needs at least {MIN_TRAINING_DOCUMENTS} training documents, and labels. "
                f"There are {len(self.train)}, of which {labeled_count} have a label."
            )
        if not any(compress(self.validation.texts, self.validation.y_true.sum(axis=1))):
            raise InputError("Cannot tune thresholds: no validation document has text and a label.")

    @cached_property
    def refit_examples(self) -> LabeledTexts:
        """The training rows, and the validation rows that have text."""
        return self.train + self.validation[np.flatnonzero([*map(bool, self.validation.texts)])]

    def require_text(self) -> None:
        """Raise InputError if the documents are sparse features."""
        if not self.preprocessor.reads_text:
            raise InputError(
                "The data has sparse features and no text. "
                "Only SVMs with the default `features` can be trained on it."
            )


def check_matrix_size(document_count: int, taxonomy: Taxonomy) -> None:
    """Raise InputError if the label matrix would exceed `MAX_MATRIX_SIZE`."""
    if document_count * len(taxonomy) > MAX_MATRIX_SIZE:
        raise InputError(
            f"{document_count:,} documents x {len(taxonomy):,} nodes exceed the limit of "
            f"{MAX_MATRIX_SIZE:,} values. Use fewer documents, or a part of the taxonomy."
        )


@dataclass(frozen=True)
class PaperScoring:
    """The paper's decision rule: thresholds on each node's local score, with no fallback label."""

    predict_local_scores: Callable[[Sequence[str]], np.ndarray]
    top_down: bool


@dataclass(frozen=True, repr=False)
class FitResult:
    """A fitted model without thresholds.

    `params` has the values that training selected, and `metrics` its cost. `refit` returns the
    model fitted on `TrainingData.refit_examples`.
    """

    model: Model
    params: dict[str, str | float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    c_trials: Sequence[Trial] = ()
    paper_scoring: PaperScoring | None = None
    compute_pruned_fraction: Callable[[Sequence[str], ThresholdRule], float] | None = None
    refit: Callable[[], Model] | None = None


def format_level_costs(seconds: dict[int, float], counts: dict[int, int]) -> dict[str, float]:
    """Return the processor time and the classifier count by level: the paper's Table 4."""
    metrics = {f"training/l{level}_seconds": value for level, value in seconds.items()}
    return metrics | {f"training/l{level}_classifiers": value for level, value in counts.items()}


@dataclass(frozen=True)
class CandidateResult:
    """The parameters that one model selected on validation rows, and its metrics by key."""

    params: dict[str, str | float]
    metrics: dict[str, float] = field(repr=False)


@dataclass(frozen=True, repr=False)
class TunedModel:
    """A fitted model with its thresholds and calibration."""

    fit_result: FitResult
    classifier: Classifier
    trials: list[Trial]
    paper_rule: ThresholdRule | None

    @property
    def objective_value(self) -> float:
        return select_best_trial(self.trials).value

    @property
    def params(self) -> dict[str, str | float]:
        rule = self.classifier.rule
        thresholds_by = "level" if rule.node_scales is None else "node"
        return self.fit_result.params | {"thresholds_by": thresholds_by} | rule.to_params()

    def evaluate(
        self, split: str, examples: LabeledTexts
    ) -> tuple[EvaluationReport, dict[str, float]]:
        """Return the report of the served predictions, and all metrics of `split` by key."""
        result = self.fit_result
        report = self.classifier.evaluate(examples)
        metrics = report.compute_metrics(split)
        if result.compute_pruned_fraction:
            pruned_fraction = result.compute_pruned_fraction(examples.texts, self.classifier.rule)
            metrics[f"{split}/evaluations_saved"] = pruned_fraction
        if result.paper_scoring and self.paper_rule:
            scores = _predict_local_scores(result.paper_scoring, examples)
            paper_report = replace(report, scores=scores, y_pred=self.paper_rule.apply(scores))
            metrics |= paper_report.compute_f1_metrics(f"paper/{split}")
            metrics |= {f"paper/{key}": value for key, value in self.paper_rule.to_params().items()}
        return report, metrics


@dataclass(frozen=True, repr=False)
class ThresholdTuner:
    """Tunes the thresholds of models that were fitted on `data`."""

    data: TrainingData
    objective: str
    per_node: bool
    trial_count: int
    seed: int
    checkpoints: CheckpointStore

    def create_search(self, scores: np.ndarray, limit_label_count: bool = True) -> ThresholdSearch:
        """Return the search over validation `scores` of shape (n_documents, n_nodes)."""
        taxonomy, y_true = self.data.taxonomy, self.data.validation.y_true
        y_train = self.data.train.y_true
        rule = ThresholdRule(taxonomy, (), compute_min_depth(taxonomy, y_train))
        if self.per_node:
            node_scales = compute_node_scales(taxonomy, scores, y_true, y_train.sum(axis=0))
            rule = replace(rule, node_scales=node_scales)
        if not limit_label_count:
            return ThresholdSearch(rule, y_true, scores, self.objective)
        label_counts = taxonomy.count_most_specific(to_sparse_mask(y_train))
        rule = replace(rule, max_labels=int(label_counts.max()))
        margin = max(_LABEL_MARGIN / math.sqrt(len(y_true)), _MIN_LABEL_MARGIN)
        max_mean_labels = max(MAX_LABEL_RATIO - margin, 1) * label_counts.mean()
        return ThresholdSearch(rule, y_true, scores, self.objective, max_mean_labels)

    def tune(self, result: FitResult, detector: OutOfDistributionDetector) -> TunedModel:
        """Search the served thresholds and, for the paper's methods, those of the paper's rule."""
        taxonomy, validation = self.data.taxonomy, self.data.validation
        # Flagged texts get no labels when they are served, so they get none in the search.
        texts = detector.blank_flagged_texts(validation.texts, self.data.preprocessor)
        scores = predict_score_matrix(result.model.predict_scores, texts, len(taxonomy))
        rule, trials = self._optimize(self.create_search(scores))
        classifier = Classifier.from_model(
            result.model,
            rule,
            preprocessor=self.data.preprocessor,
            detector=detector,
            objective=self.objective,
            train=self.data.train,
            validation=validation,
            validation_scores=scores,
        )
        paper_rule = None
        if scoring := result.paper_scoring:
            scores = _predict_local_scores(scoring, validation)
            rule = ThresholdRule(taxonomy, (), min_depth=0, top_down=scoring.top_down)
            paper_rule, _ = self._optimize(ThresholdSearch(rule, validation.y_true, scores))
        return TunedModel(result, classifier, trials, paper_rule)

    def _optimize(self, search: ThresholdSearch) -> tuple[ThresholdRule, list[Trial]]:
        trials = search.optimize(self.trial_count, self.seed, self.checkpoints)
        return search.to_rule(select_best_trial(trials)), trials


def _predict_local_scores(scoring: PaperScoring, examples: LabeledTexts) -> np.ndarray:
    node_count = examples.y_true.shape[1]
    return predict_score_matrix(scoring.predict_local_scores, examples.texts, node_count)
