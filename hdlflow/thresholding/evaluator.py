"""Fast evaluation of many threshold rules on the same scores."""

import numpy as np
from scipy import sparse

from hdlflow.metrics.classification import ConfusionCounts, to_sparse_mask
from hdlflow.thresholding.rule import ThresholdRule


class SparseThresholdEvaluator:
    """Applies rules to only the few (document, node) pairs that any of them can predict.

    The result equals that of `ThresholdRule.apply` for every rule that differs from `lowest_rule`
    only in having higher thresholds. `scores` and `y_true` have shape `(n_documents, n_nodes)`.
    """

    def __init__(self, lowest_rule: ThresholdRule, scores: np.ndarray, y_true: np.ndarray) -> None:
        taxonomy, self._shape = lowest_rule.taxonomy, scores.shape
        candidate_mask = lowest_rule.compute_passing_mask(scores)
        fallbacks = []
        for level in range(lowest_rule.min_depth, 0, -1):
            rows, top_nodes = lowest_rule.find_top_nodes(level, scores, np.arange(len(scores)))
            indices, ancestors = taxonomy.ancestor_matrix[top_nodes].nonzero()
            candidate_mask[rows[indices], ancestors] = True
            fallbacks.append((level, rows[indices], ancestors))
            if len(rows) == len(scores):
                break

        # In column-major order, the pairs of each node are contiguous.
        candidates = to_sparse_mask(candidate_mask).tocsc()
        self._rows, self._offsets = candidates.indices, candidates.indptr
        nodes = np.repeat(np.arange(len(taxonomy)), np.diff(self._offsets))
        self._scores, self._is_true = scores[self._rows, nodes], y_true[self._rows, nodes]
        self._support = y_true.sum(axis=0, dtype=np.int32)
        self._keys, self._levels = nodes * len(scores) + self._rows, taxonomy.levels[nodes]
        self._score_matrix, self._depth = scores, taxonomy.depth

        self._fallbacks = [
            (self._levels == level, rows, self._find_pairs(rows, ancestors))
            for level, rows, ancestors in fallbacks
        ]
        # Each entry has child pairs, and the pair of the n-th parent of each. Every child has a
        # first parent, which allows a slice, and few have more.
        self._parent_links: list[tuple[slice | np.ndarray, np.ndarray]] = []
        for layer in taxonomy.topological_layers[1:] if lowest_rule.top_down else ():
            start, stop = self._offsets[[layer.nodes[0], layer.nodes[-1] + 1]]
            parents = taxonomy.parent_matrix[nodes[start:stop]]
            parent_counts = np.diff(parents.indptr)
            for rank in range(parent_counts.max(initial=0)):
                indices = np.flatnonzero(parent_counts > rank)
                parent_nodes = parents.indices[parents.indptr[indices] + rank]
                children = start + indices if rank else slice(start, stop)
                self._parent_links.append(
                    (children, self._find_pairs(self._rows[children], parent_nodes))
                )

    def apply(self, rule: ThresholdRule) -> np.ndarray:
        """Return whether `rule` predicts each pair, of shape `(n_pairs,)`."""
        pair_mask = self._scores >= rule.node_thresholds.repeat(np.diff(self._offsets))
        for children, parents in self._parent_links:
            pair_mask[children] &= pair_mask.take(parents)
        is_shallow = np.ones(self._shape[0], bool)
        for level_mask, rows, pairs in self._fallbacks:
            is_shallow[self._rows[np.flatnonzero(pair_mask & level_mask)]] = False
            pair_mask[pairs[is_shallow[rows]]] = True
        if rule.max_labels:
            label_rows = self._rows[self._select_most_specific(pair_mask)]
            if np.bincount(label_rows).max(initial=0) > rule.max_labels:
                y_pred, all_rows = self.to_matrix(pair_mask).tocsr(), np.arange(self._shape[0])
                y_pred = rule.limit_labels(y_pred, self._score_matrix, all_rows)
                pair_mask[:] = False
                pair_mask[self._find_pairs(*y_pred.nonzero())] = True
        return pair_mask

    def count_labels(self, pair_mask: np.ndarray) -> np.ndarray:
        """Return the mean label count of a document if the taxonomy ended at level 0, 1, 2, ...

        Only the most specific labels count. The last value is the mean of what `predict` returns.
        """
        predicted, most_specific = (
            np.bincount(self._levels[mask], minlength=self._depth + 1)
            for mask in (pair_mask, self._select_most_specific(pair_mask))
        )
        # In a DAG, a node of the deepest level can have children.
        predicted[-1] = most_specific[-1]
        return (most_specific.cumsum() - most_specific + predicted) / self._shape[0]

    def _select_most_specific(self, pair_mask: np.ndarray) -> np.ndarray:
        most_specific = pair_mask.copy()
        for children, parents in self._parent_links:
            most_specific[parents[pair_mask[children]]] = False
        return most_specific

    def _find_pairs(self, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._keys, nodes.astype(np.int64) * self._shape[0] + rows)

    def count(self, pair_mask: np.ndarray) -> ConfusionCounts:
        """Return the confusion counts of a result of `apply`."""
        true_positives, predicted = (
            np.diff(np.searchsorted(np.flatnonzero(mask), self._offsets))
            for mask in (pair_mask & self._is_true, pair_mask)
        )
        return ConfusionCounts(true_positives, predicted, self._support)

    def to_matrix(self, pair_mask: np.ndarray) -> sparse.csc_array:
        """Convert a result of `apply` to predicted labels of shape `(n_documents, n_nodes)`."""
        pairs = np.flatnonzero(pair_mask)
        offsets = np.searchsorted(pairs, self._offsets)
        return sparse.csc_array((pair_mask[pairs], self._rows[pairs], offsets), shape=self._shape)
