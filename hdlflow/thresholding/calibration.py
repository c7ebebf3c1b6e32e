"""Calibration on validation data: probabilities, and the thresholds for a target precision.

`probabilities` and `y_true` have shape `(n_documents, n_nodes)`.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit

from hdlflow.taxonomy.hierarchy import Taxonomy

EPSILON = 1e-6
# A flat or decreasing sigmoid would erase or reverse the model's ranking.
_MIN_SLOPE = 0.1
_MAX_NEGATIVE_PAIRS = 300_000
# `Calibrator` fits this many top-scoring pairs per true label, because users see only those.
_PAIRS_PER_LABEL = 5
# The stopping criteria of scikit-learn's `LogisticRegression`.
_LEVEL_FIT_OPTIONS = {"maxiter": 100, "maxls": 50, "gtol": 1e-4, "ftol": 64 * np.finfo(float).eps}
PRECISION_GRID = np.arange(10, 100) / 100
_UNREACHABLE_THRESHOLD = 2


def to_log_odds(scores: np.ndarray) -> np.ndarray:
    """Return the logit of `scores`, which are first clipped to `[EPSILON, 1 - EPSILON]`."""
    return logit(scores.clip(EPSILON, 1 - EPSILON))


def find_kth_largest(values: np.ndarray, k: int) -> float:
    """Return the `k`-th largest element, with `k` clipped to `[1, values.size]`."""
    index = values.size - int(np.clip(k, 1, values.size))
    return float(np.partition(values, index, axis=None)[index])


def fit_platt_scaling(
    features: list[np.ndarray],
    targets: np.ndarray,
    sample_weights: np.ndarray,
    l2_penalty: float = 0,
    **minimize_arguments: Any,
) -> np.ndarray:
    """Fit a logistic regression with L-BFGS-B, and return the coefficients and then the intercept.

    Args:
        features: One array of shape `(n_samples,)` per feature.
        targets: The target probabilities, of shape `(n_samples,)`.
        sample_weights: Of shape `(n_samples,)`.
        l2_penalty: scikit-learn's `1 / C`. The intercept is not penalized.
        minimize_arguments: `x0`, and other keywords of `scipy.optimize.minimize`.
    """
    from scipy.optimize import minimize

    inputs, total_weight = np.stack([*features, np.ones(len(targets))]), sample_weights.sum()
    penalties = np.array([l2_penalty] * len(features) + [0])

    def compute_loss_and_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        logits = params @ inputs
        losses = sample_weights * (np.logaddexp(0, logits) - targets * logits)
        gradient = inputs @ (sample_weights * (expit(logits) - targets)) + penalties * params
        return (losses.sum() + penalties @ params**2 / 2) / total_weight, gradient / total_weight

    return minimize(compute_loss_and_gradient, method="L-BFGS-B", jac=True, **minimize_arguments).x


def fit_margin_sigmoid(margins: np.ndarray, y_true: np.ndarray) -> tuple[float, float]:
    """Return the maximum-likelihood slope and intercept that map SVM margins to log-odds.

    Uses Platt's smoothed targets, which keep the slope finite on small, separable samples.
    Returns `(1, 0)` if `y_true`, of shape `(n_samples,)`, has only one class.
    """
    positives = int(y_true.sum())
    negatives = len(y_true) - positives
    if not positives or not negatives:
        return 1.0, 0.0
    targets = np.where(y_true, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    weights, bounds = np.ones(len(targets)), [(_MIN_SLOPE, None), (None, None)]
    slope, intercept = fit_platt_scaling([margins], targets, weights, x0=[1, 0], bounds=bounds)
    return float(slope), float(intercept)


def compute_log_support(support: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return `log(1 + support)`, raised to its minimum among the nodes with a label in `y_true`.

    The lower bound keeps a regression on log support from extrapolating to rarer nodes.
    """
    log_support = np.log1p(support)
    observed = log_support[y_true.any(axis=0)]
    return log_support.clip(min=observed.min()) if len(observed) else log_support


def fit_level_sigmoid(
    log_odds: np.ndarray, pair_mask: np.ndarray, y_true: np.ndarray, log_support: np.ndarray
) -> tuple[np.float32, np.ndarray]:
    """Fit one slope for a level, and for each node an intercept that is linear in `log_support`.

    The intercept depends on the support because class weights inflate the scores of rare nodes.
    The matrices have shape `(n_documents, n_level_nodes)`. Only pairs in `pair_mask` are fitted.
    """
    positives, negatives = np.flatnonzero(pair_mask & y_true), np.flatnonzero(pair_mask & ~y_true)
    if not len(positives) or not len(negatives):
        return np.float32(1), np.zeros(len(log_support), np.float32)
    negative_weight = math.ceil(len(negatives) / _MAX_NEGATIVE_PAIRS)
    sample_size = len(negatives) // negative_weight
    negatives = np.random.default_rng(0).choice(negatives, sample_size, replace=False)
    rows, columns = np.unravel_index(np.concatenate([positives, negatives]), y_true.shape)
    features, targets = [log_odds[rows, columns], log_support[columns]], y_true[rows, columns]
    weights = np.where(targets, 1.0, negative_weight)
    slope, support_slope, intercept = fit_platt_scaling(
        features, targets, weights, l2_penalty=1, x0=[0, 0, 0], options=_LEVEL_FIT_OPTIONS
    )
    intercepts = support_slope * log_support + intercept
    return np.float32(max(slope, _MIN_SLOPE)), intercepts.astype(np.float32)


@dataclass(frozen=True, repr=False)
class Calibrator:
    """Maps the scores of any model family to probabilities, with one sigmoid per node.

    `slopes` and `intercepts` have shape `(n_nodes,)`, and apply to the log-odds of the scores.
    """

    taxonomy: Taxonomy
    slopes: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def fit(
        cls, taxonomy: Taxonomy, scores: np.ndarray, y_true: np.ndarray, support: np.ndarray
    ) -> Self:
        """Fit on validation `scores` and `y_true`, with the training `support` of each node."""
        slopes, intercepts = np.ones((2, len(taxonomy)), np.float32)
        for level in range(1, taxonomy.depth + 1):
            nodes = taxonomy.get_level_nodes(level)
            level_scores, labels = scores[:, nodes], y_true[:, nodes]
            min_score = find_kth_largest(level_scores, _PAIRS_PER_LABEL * labels.sum())
            pair_mask = (level_scores >= min_score) & (level_scores > 0)
            log_support = compute_log_support(support[nodes], labels)
            slopes[nodes], intercepts[nodes] = fit_level_sigmoid(
                to_log_odds(level_scores), pair_mask, labels, log_support
            )
        return cls(taxonomy, slopes, intercepts)

    def transform(self, scores: np.ndarray) -> np.ndarray:
        """Return probabilities of shape `(n_documents, n_nodes)`.

        A label implies its ancestors, so a node's probability is at least that of its children.
        """
        # Most scores are 0 if subtrees were pruned.
        rows, nodes = np.nonzero(scores)
        log_odds = self.slopes[nodes] * to_log_odds(scores[rows, nodes]) + self.intercepts[nodes]
        probabilities = np.zeros(scores.shape, np.float32, order="F")
        probabilities[rows, nodes] = expit(log_odds)
        return self.taxonomy.propagate_to_ancestors(probabilities)


@dataclass(frozen=True, repr=False)
class PrecisionThresholds:
    """A threshold for each precision of `PRECISION_GRID` and each topological layer.

    `table` has shape `(n_precisions, n_layers)`. It uses layers instead of levels because in a
    DAG a level can contain both a node and its parent.
    """

    taxonomy: Taxonomy
    table: np.ndarray

    @classmethod
    def fit(cls, taxonomy: Taxonomy, probabilities: np.ndarray, y_true: np.ndarray) -> Self:
        """Fit the layers bottom-up: a node counts only where no descendant of it is predicted."""
        layers = taxonomy.topological_layers
        ranked_pairs = [_rank_pairs(probabilities, y_true, layer.nodes) for layer in layers]
        # Each precision starts from the thresholds of the next higher one, so that requesting a
        # lower precision never removes a label.
        table, thresholds = [], np.full(len(layers), _UNREACHABLE_THRESHOLD, np.float32)
        for precision in PRECISION_GRID[::-1]:
            is_implied = np.zeros_like(y_true)
            for layer, (rows, nodes) in reversed(list(enumerate(ranked_pairs))):
                mask = ~is_implied[rows, nodes]
                rows, nodes = rows[mask], nodes[mask]
                values = probabilities[rows, nodes]
                count = _find_longest_prefix(precision, values, y_true[rows, nodes])
                thresholds[layer] = values[:count].min(initial=thresholds[layer])
                predicted_nodes = nodes[values >= thresholds[layer]]
                indices, ancestors = taxonomy.ancestor_matrix[predicted_nodes].nonzero()
                is_implied[rows[indices], ancestors] = True
            table.append(thresholds.copy())
        return cls(taxonomy, np.array(table[::-1]))

    def apply(self, probabilities: np.ndarray, precision: float) -> np.ndarray:
        """Return the labels predicted at `precision`, with their ancestors, as a boolean matrix."""
        layer_sizes = [len(layer.nodes) for layer in self.taxonomy.topological_layers]
        thresholds = self.table[np.searchsorted(PRECISION_GRID, precision)].repeat(layer_sizes)
        return self.taxonomy.propagate_to_ancestors(probabilities >= thresholds)


def _rank_pairs(
    probabilities: np.ndarray, y_true: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and nodes of the top pairs, as many as the lowest precision can accept."""
    values = probabilities[:, nodes]
    min_value = find_kth_largest(values, int(y_true[:, nodes].sum() / PRECISION_GRID[0]))
    rows, columns = np.nonzero((values >= min_value) & (values > 0))
    order = np.argsort(-values[rows, columns], kind="stable")
    return rows[order], nodes[columns[order]]


def _find_longest_prefix(precision: float, probabilities: np.ndarray, is_true: np.ndarray) -> int:
    """Return the length of the longest prefix that reaches `precision` and splits no tie.

    A margin of one standard error keeps a few chance successes from setting a threshold.
    """
    counts = np.arange(1, len(is_true) + 1)
    required = precision + np.sqrt(precision * (1 - precision) / counts)
    is_tie_end = np.diff(probabilities, append=-1) < 0
    return int(counts[(is_true.cumsum() / counts >= required) & is_tie_end].max(initial=0))
