"""The decision rule: a threshold per level or per node, and no node without its parents.

`scores` and `y_true` have shape `(n_documents, n_nodes)`. A score of 0 excludes the node.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from hdlflow.metrics.classification import to_sparse_mask
from hdlflow.runtime.parallel import compute_in_batches
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.calibration import (
    EPSILON,
    compute_log_support,
    fit_level_sigmoid,
    to_log_odds,
)

# The weight, in documents, of the regression toward which a node's expected F1 is shrunk.
PRIOR_DOCUMENTS = 2
_MIN_EXPECTED_F1 = 0.04


@dataclass(frozen=True)
class ThresholdRule:
    """Turns scores into predicted labels.

    Attributes:
        taxonomy: The taxonomy whose nodes are the columns of the scores.
        thresholds: One threshold per level.
        min_depth: The level that every prediction must reach. 0 allows an empty prediction.
        top_down: Whether a node requires all its parents. If False, the levels are thresholded
            independently, which is how the paper scores its flat SVMs.
        node_scales: Optional factors of the level thresholds, of shape `(n_nodes,)`.
        max_labels: An optional limit on the number of most specific labels of a document.
    """

    taxonomy: Taxonomy = field(repr=False)
    thresholds: tuple[float, ...]
    min_depth: int
    top_down: bool = True
    node_scales: np.ndarray | None = field(default=None, compare=False, repr=False)
    max_labels: int | None = None

    @cached_property
    def node_thresholds(self) -> np.ndarray:
        """The threshold of each node. It is positive, so a score of 0 never passes."""
        thresholds = np.array(self.thresholds, dtype=np.float32)[self.taxonomy.levels - 1]
        thresholds = thresholds if self.node_scales is None else thresholds * self.node_scales
        return thresholds.clip(min=np.finfo(np.float32).tiny)

    def to_params(self) -> dict[str, float]:
        """Return the level thresholds as run parameters: `l1_threshold`, `l2_threshold`, ..."""
        return {f"l{level}_threshold": value for level, value in enumerate(self.thresholds, 1)}

    def apply(self, scores: np.ndarray) -> np.ndarray:
        """Return the predicted labels, as a boolean matrix with the shape of `scores`.

        A row that does not reach `min_depth` receives the top-scoring node of that level, with
        its ancestors. If all nodes of the level are excluded, the level above is used.
        """
        y_pred = self.compute_passing_mask(scores)
        rows = self._find_rows_missing_depth(y_pred)
        for level in range(self.min_depth, 0, -1):
            rows = rows[~y_pred[np.ix_(rows, self.taxonomy.get_level_nodes(level))].any(axis=1)]
            fallback_rows, top_nodes = self.find_top_nodes(level, scores, rows)
            if len(top_nodes):
                y_pred[fallback_rows] |= self.taxonomy.ancestor_matrix[top_nodes].toarray()
        if self.max_labels:
            rows = np.flatnonzero(np.count_nonzero(y_pred, axis=1) > self.max_labels)
            y_pred[rows] = self.limit_labels(to_sparse_mask(y_pred[rows]), scores, rows).toarray()
        return y_pred

    def limit_labels(
        self, y_pred: sparse.csr_array, scores: np.ndarray, score_rows: np.ndarray
    ) -> sparse.csr_array:
        """Keep each row's `max_labels` top-scoring most specific labels, and their ancestors.

        Labels that reach `min_depth` rank first. `score_rows` has each row's index in `scores`.
        """
        most_specific = y_pred > y_pred @ self.taxonomy.parent_matrix
        rows, nodes = most_specific.sorted_indices().nonzero()
        is_shallow = self.taxonomy.levels[nodes] < self.min_depth
        order = np.lexsort((-scores[score_rows[rows], nodes], is_shallow, rows))
        kept = order[np.arange(len(rows)) - most_specific.indptr[rows] < self.max_labels]
        labels = sparse.csr_array(
            (np.ones(len(kept), bool), (rows[kept], nodes[kept])), y_pred.shape
        )
        return labels @ self.taxonomy.ancestor_matrix

    def compute_passing_mask(self, scores: np.ndarray) -> np.ndarray:
        """Return the labels that pass the thresholds, without the fallback for `min_depth`."""
        mask = scores >= self.node_thresholds
        return self.taxonomy.cap_by_parents(mask) if self.top_down else mask

    def find_shallow_rows(self, scores: np.ndarray) -> np.ndarray:
        """Return the indices of the rows for which `apply` falls back to the top-scoring node."""
        return self._find_rows_missing_depth(self.compute_passing_mask(scores))

    def find_top_nodes(
        self, level: int, scores: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return those `rows` with a positive score at `level`, and the top node of each."""
        nodes = self.taxonomy.get_level_nodes(level)
        columns = compute_in_batches(
            lambda batch: scores[rows[batch]].take(nodes, axis=1).argmax(axis=1), len(rows)
        )
        is_positive = scores[rows, nodes[columns]] > 0
        return rows[is_positive], nodes[columns[is_positive]]

    def get_scaled_positive_scores(
        self, scores: np.ndarray, y_true: np.ndarray
    ) -> dict[int, np.ndarray]:
        """Return the scores of the true labels divided by `node_scales`, for each labeled level."""
        rows, nodes = to_sparse_mask(y_true).nonzero()
        scaled = scores[rows, nodes] / (1 if self.node_scales is None else self.node_scales[nodes])
        levels = self.taxonomy.levels[nodes]
        return {level: scaled[levels == level] for level in np.unique(levels).tolist()}

    def _find_rows_missing_depth(self, y_pred: np.ndarray) -> np.ndarray:
        if not self.min_depth:
            return np.empty(0, dtype=int)
        return np.flatnonzero(~y_pred[:, self.taxonomy.get_level_nodes(self.min_depth)].any(axis=1))


def compute_min_depth(taxonomy: Taxonomy, y_true: np.ndarray) -> int:
    """Return the deepest level at which every document has a label, or 0 if there is none."""
    for level in range(taxonomy.depth, 0, -1):
        if y_true[:, taxonomy.get_level_nodes(level)].any(axis=1).all():
            return level
    return 0


def compute_node_scales(
    taxonomy: Taxonomy, scores: np.ndarray, y_true: np.ndarray, support: np.ndarray
) -> np.ndarray:
    """Return twice the F1-optimal score threshold of each node, of shape `(n_nodes,)`.

    The probability threshold that maximizes a node's F1 is half of that F1 (Lipton, Elkan and
    Naryanaswamy, 2014). The expected F1 is computed from the calibrated validation `scores`, so
    a node needs no positive validation document. `support` counts training documents.
    """
    scales = np.ones(len(taxonomy), dtype=np.float32)
    for level in range(1, taxonomy.depth + 1):
        nodes = taxonomy.get_level_nodes(level)
        log_support = compute_log_support(support[nodes], y_true[:, nodes])
        log_odds, pair_mask = to_log_odds(scores[:, nodes]), scores[:, nodes] > 0
        slope, intercepts = fit_level_sigmoid(log_odds, pair_mask, y_true[:, nodes], log_support)
        probabilities = expit(slope * log_odds + intercepts) * pair_mask
        f1 = _estimate_f1(probabilities, log_support).clip(_MIN_EXPECTED_F1, 1)
        scales[nodes] = 2 * expit((logit(f1 / 2) - intercepts) / slope)
    return scales.clip(min=EPSILON)


def compute_max_expected_f1(probabilities: np.ndarray) -> np.ndarray:
    """Return each column's maximum over k of the expected F1 of predicting its top k rows."""
    true_positives = np.sort(probabilities, axis=0)[::-1].cumsum(axis=0)
    predicted = np.arange(1, len(probabilities) + 1)[:, None]
    return (2 * true_positives / (predicted + true_positives[-1])).max(axis=0)


def _estimate_f1(probabilities: np.ndarray, log_support: np.ndarray) -> np.ndarray:
    """Shrink each node's expected F1 toward a weighted regression on `log_support`.

    The fewer positive documents a node is expected to have, the stronger the shrinkage.
    """
    f1, expected_counts = compute_max_expected_f1(probabilities), probabilities.sum(axis=0)
    weights = np.sqrt(expected_counts / (expected_counts + PRIOR_DOCUMENTS))
    inputs = np.column_stack([np.ones(len(log_support)), log_support])
    trend = inputs @ np.linalg.lstsq(inputs * weights[:, None], f1 * weights)[0]
    return trend + weights**2 * (f1 - trend)
