"""Precision, recall and F1 of predicted labels, flat and hierarchical.

`y_true` and `y_pred` are boolean matrices of shape `(n_documents, n_nodes)`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from hdlflow.taxonomy.hierarchy import Taxonomy

type LabelMatrix = np.ndarray | sparse.csr_array
# Three `(n_documents, n_nodes)` matrices whose column sums are the fields of `ConfusionCounts`.
type CountMatrices = list[sparse.csr_array]

# The metrics that a search can maximize, and their display names.
OBJECTIVE_NAMES = {"macro_f1": "macro-F1", "micro_f1": "micro-F1", "hier_f1": "hierarchical F1"}


def to_sparse_mask(mask: np.ndarray) -> sparse.csr_array:
    """Convert a dense boolean matrix to CSR, ten times as fast as SciPy's constructor."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    row_offsets = np.searchsorted(rows, np.arange(len(mask) + 1))
    return sparse.csr_array((np.ones(len(rows), bool), columns, row_offsets), shape=mask.shape)


def divide_counts(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Divide by a count, with 0 / 0 defined as 0."""
    return np.asarray(numerator) / np.maximum(denominator, 1)


@dataclass(frozen=True, repr=False)
class ConfusionCounts:
    """Document counts for each node, of shape `(n_nodes,)`.

    Attributes:
        true_positives: The documents for which the node is predicted correctly.
        predicted: The documents for which the node is predicted.
        support: The documents for which the node is a true label.
    """

    true_positives: np.ndarray
    predicted: np.ndarray
    support: np.ndarray

    @classmethod
    def from_matrices(cls, y_true: np.ndarray, y_pred: np.ndarray) -> Self:
        """Count the columns of dense label matrices."""
        masks = y_true & y_pred, y_pred, y_true
        return cls(*(mask.sum(axis=0, dtype=np.int32) for mask in masks))

    def select_nodes(self, nodes: np.ndarray) -> Self:
        """Return the counts of the nodes with the given indices."""
        return type(self)(self.true_positives[nodes], self.predicted[nodes], self.support[nodes])

    def sum_nodes(self) -> Self:
        """Return the totals as a single node, whose metrics are the micro averages."""
        fields = self.true_positives, self.predicted, self.support
        return type(self)(*(counts.sum(keepdims=True) for counts in fields))

    @property
    def precision(self) -> np.ndarray:
        """The precision of each node."""
        return divide_counts(self.true_positives, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        """The recall of each node."""
        return divide_counts(self.true_positives, self.support)

    @property
    def f1(self) -> np.ndarray:
        """The F1 score of each node."""
        return divide_counts(2 * self.true_positives, self.predicted + self.support)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the nodes with nonzero support."""
        return self._average_nodes(self.f1)

    @property
    def f1_of_macros(self) -> float:
        """The harmonic mean of macro precision and macro recall, which LSHTC calls macro-F1."""
        precision, recall = self._average_nodes(self.precision), self._average_nodes(self.recall)
        return 2 * precision * recall / (precision + recall) if precision else 0.0

    def compute_averages(self) -> dict[str, float]:
        """Return macro and micro precision, recall and F1, with keys such as "micro_recall"."""
        return {
            f"{average}_{metric}": counts._average_nodes(getattr(counts, metric))
            for average, counts in (("macro", self), ("micro", self.sum_nodes()))
            for metric in ("precision", "recall", "f1")
        }

    def _average_nodes(self, values: np.ndarray) -> float:
        """Average over the nodes with nonzero support, a set that does not depend on the model."""
        return float(divide_counts(values[self.support > 0].sum(), int((self.support > 0).sum())))


def build_count_matrices(y_true: sparse.csr_array, y_pred: sparse.csr_array) -> CountMatrices:
    """Return each document's contribution to the `ConfusionCounts` of the flat metrics."""
    return [y_true.multiply(y_pred), y_pred, y_true]


def build_hierarchical_count_matrices(
    taxonomy: Taxonomy, y_true: LabelMatrix, y_pred: LabelMatrix, level: int
) -> CountMatrices:
    """Return each document's contribution to the hierarchical counts of the nodes of `level`.

    The labels of the level are extended with their ancestors, and a document's totals are added
    to each of its true labels. Level 1 has no ancestors, and the paper reports its flat macro-F1.
    """
    nodes = taxonomy.get_level_nodes(level)
    y_true, y_pred = sparse.csr_array(y_true[:, nodes]), sparse.csr_array(y_pred[:, nodes])
    if level == 1:
        return build_count_matrices(y_true, y_pred)
    ancestors = taxonomy.ancestor_matrix[nodes]
    matrices = build_count_matrices(y_true @ ancestors, y_pred @ ancestors)
    return [sparse.diags_array(matrix.sum(axis=1), dtype=int) @ y_true for matrix in matrices]


def compute_hierarchical_f1(
    taxonomy: Taxonomy, y_true: LabelMatrix, y_pred: LabelMatrix, level: int
) -> float:
    """Compute the macro-averaged hierarchical F1 of `level` (HDLTex++, equations 20 to 24)."""
    matrices = build_hierarchical_count_matrices(taxonomy, y_true, y_pred, level)
    return ConfusionCounts(*(matrix.sum(axis=0) for matrix in matrices)).macro_f1


def compute_level_f1(
    objective: str,
    taxonomy: Taxonomy,
    level: int,
    y_true: LabelMatrix,
    y_pred: LabelMatrix,
    counts: ConfusionCounts,
) -> float:
    """Compute one of `OBJECTIVE_NAMES` for `level`. `counts` must match `y_true` and `y_pred`."""
    if objective == "hier_f1":
        return compute_hierarchical_f1(taxonomy, y_true, y_pred, level)
    counts = counts.select_nodes(taxonomy.get_level_nodes(level))
    return (counts.sum_nodes() if objective == "micro_f1" else counts).macro_f1
