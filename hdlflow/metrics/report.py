"""The metrics and tables of one evaluated split.

`y_true` and `scores` have shape `(n_documents, n_nodes)`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.metrics.classification import (
    OBJECTIVE_NAMES,
    ConfusionCounts,
    compute_level_f1,
    divide_counts,
    to_sparse_mask,
)
from hdlflow.runtime.parallel import compute_in_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

TOP_K_VALUES = (1, 3, 5)
# Nearly all scores are correctly close to 0, and would hide the error of those that users see.
MIN_RELIABILITY_SCORE = 0.05
_BIN_COUNT = 10
# Nodes are binned by their number of training documents. The last bin has no upper edge.
SUPPORT_BIN_EDGES = (0, 10, 100, 1000)
_MAX_CONFUSIONS = 50


def compute_ranking_metrics(
    y_true: np.ndarray, scores: np.ndarray, nodes: np.ndarray
) -> dict[str, float]:
    """Compute precision and recall at each k of `TOP_K_VALUES`, among the columns `nodes`.

    The values are means over the documents with a true label in `nodes`. A score of 0 is unranked.
    """

    def rank_batch(rows: slice) -> np.ndarray:
        """Return whether the node at each rank is a true label, and then the true label count."""
        labels, remaining = y_true[rows].take(nodes, axis=1), scores[rows].take(nodes, axis=1)
        row_indices, columns = np.arange(len(labels)), []
        for _ in range(max(TOP_K_VALUES)):
            top_entries = row_indices, remaining.argmax(axis=1)
            columns.append(labels[top_entries] & (remaining[top_entries] > 0))
            remaining[top_entries] = 0
        return np.column_stack([*columns, np.count_nonzero(labels, axis=1)])

    table = compute_in_batches(rank_batch, len(y_true))
    table = table[table[:, -1] > 0]
    metrics = {}
    for k in TOP_K_VALUES:
        hits, label_counts = table[:, :k].sum(axis=1), table[:, -1]
        metrics[f"precision_at_{k}"] = float(divide_counts(hits.sum() / k, len(table)))
        metrics[f"recall_at_{k}"] = float(divide_counts((hits / label_counts).sum(), len(table)))
    return metrics


def compute_reliability_curve(y_true: np.ndarray, scores: np.ndarray) -> pd.DataFrame:
    """Group the scores of at least `MIN_RELIABILITY_SCORE` into ten bins of equal width.

    Returns:
        One row per nonempty bin, with `mean_score`, `positive_fraction` and `pair_count`.
    """
    mask = scores >= MIN_RELIABILITY_SCORE
    values = scores[mask].astype(float)
    pairs = pd.DataFrame({"mean_score": values, "positive_fraction": y_true[mask]})
    bins = pairs.groupby((values * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1))
    return bins.mean().assign(pair_count=bins.size())


def compute_calibration_error(y_true: np.ndarray, scores: np.ndarray) -> float:
    """Compute the expected calibration error over the bins of the reliability curve."""
    curve = compute_reliability_curve(y_true, scores)
    errors = (curve["mean_score"] - curve["positive_fraction"]).abs()
    return float(divide_counts((errors * curve["pair_count"]).sum(), curve["pair_count"].sum()))


def get_labeled_levels(taxonomy: Taxonomy, y_true: np.ndarray) -> list[int]:
    """Return the levels at which at least one document has a label."""
    return np.unique(taxonomy.levels[y_true.any(axis=0)]).tolist()


def iter_support_bins(support: np.ndarray, nodes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Bin `nodes` by `support`, and yield each nonempty bin with a name such as "10 to 99"."""
    for low, high in pairwise([*SUPPORT_BIN_EDGES, np.inf]):
        bin_nodes = nodes[(support[nodes] >= low) & (support[nodes] < high)]
        if len(bin_nodes):
            yield f"{low} up" if high == np.inf else f"{low} to {high - 1}", bin_nodes


@dataclass(frozen=True)
class EvaluationReport:
    """The evaluation of a model's predictions against the true labels.

    Attributes:
        taxonomy: The taxonomy whose nodes are the columns of the matrices.
        y_true: The true labels, of shape `(n_documents, n_nodes)`.
        scores: The model's scores, of the same shape.
        y_pred: The predicted labels, of the same shape.
        train_support: The number of training documents of each node, of shape `(n_nodes,)`.
        probabilities: The calibrated scores, if they differ from `scores`.
    """

    taxonomy: Taxonomy
    y_true: np.ndarray
    scores: np.ndarray
    y_pred: np.ndarray
    train_support: np.ndarray
    probabilities: np.ndarray | None = None

    @property
    def output_scores(self) -> np.ndarray:
        """The scores that users receive."""
        return self.scores if self.probabilities is None else self.probabilities

    def __repr__(self) -> str:
        return f"EvaluationReport(documents={len(self.y_true)}, nodes={len(self.taxonomy)})"

    @cached_property
    def counts(self) -> ConfusionCounts:
        """The confusion counts of every node."""
        return ConfusionCounts.from_matrices(self.y_true, self.y_pred)

    @cached_property
    def levels(self) -> list[int]:
        """The levels at which at least one document has a true label."""
        return get_labeled_levels(self.taxonomy, self.y_true)

    def compute_f1_metrics(self, prefix: str = "") -> dict[str, float]:
        """Compute the F1 scores of each level and of all nodes, as `{prefix}/l1_macro_f1` etc."""
        arguments = to_sparse_mask(self.y_true), to_sparse_mask(self.y_pred), self.counts
        metrics = {
            f"l{level}_{objective}": compute_level_f1(objective, self.taxonomy, level, *arguments)
            for level in self.levels
            for objective in OBJECTIVE_NAMES
        }
        metrics["all_macro_f1"] = self.counts.macro_f1
        metrics["all_micro_f1"] = self.counts.sum_nodes().macro_f1
        metrics["all_f1_of_macros"] = self.counts.f1_of_macros
        return _add_prefix(prefix, metrics)

    def compute_metrics(self, prefix: str = "") -> dict[str, float]:
        """Compute all metrics. The keys are `{prefix}/{name}`, or `{name}` without a prefix."""
        metrics = {"documents": float(len(self.y_true))}
        metrics["calibration_error"] = compute_calibration_error(self.y_true, self.output_scores)
        for level in self.levels:
            nodes = self.taxonomy.get_level_nodes(level)
            counts = self.counts.select_nodes(nodes)
            values = counts.compute_averages()
            values |= compute_ranking_metrics(self.y_true, self.output_scores, nodes)
            values["f1_of_macros"] = counts.f1_of_macros
            values["nodes"] = float(np.count_nonzero(counts.support))
            metrics |= {f"l{level}_{name}": value for name, value in values.items()}
        for bin_name, counts in self._iter_bin_counts(np.arange(len(self.taxonomy))):
            metrics[f"macro_f1_support_{bin_name.replace(' ', '_')}"] = counts.macro_f1
        return _add_prefix(prefix, metrics | self.compute_f1_metrics())

    def build_support_table(self) -> pd.DataFrame:
        """Return the macro-F1 for each level and bin of training support."""
        rows = [
            (level, bin_name, len(counts.support), counts.macro_f1)
            for level in self.levels
            for bin_name, counts in self._iter_bin_counts(self.taxonomy.get_level_nodes(level))
        ]
        return pd.DataFrame(rows, columns=["level", "training_documents", "nodes", "macro_f1"])

    def _iter_bin_counts(self, nodes: np.ndarray) -> Iterator[tuple[str, ConfusionCounts]]:
        labeled_nodes = nodes[self.counts.support[nodes] > 0]
        for bin_name, bin_nodes in iter_support_bins(self.train_support, labeled_nodes):
            yield bin_name, self.counts.select_nodes(bin_nodes)

    def build_node_table(self) -> pd.DataFrame:
        """Return the counts, precision, recall and F1 of every node."""
        return pd.DataFrame(
            {
                "id": self.taxonomy.ids,
                "name": self.taxonomy.names,
                "level": self.taxonomy.levels,
                "training_documents": self.train_support,
                "documents": self.counts.support,
                "predicted": self.counts.predicted,
                "precision": self.counts.precision,
                "recall": self.counts.recall,
                "f1": self.counts.f1,
            }
        )

    def build_confusion_table(self) -> pd.DataFrame:
        """Return each level's most frequent pairs of a false negative and a false positive.

        A pair is counted once for each document that has both errors.
        """
        ids, names = self.taxonomy.ids, self.taxonomy.names
        rows = []
        for level in self.levels:
            nodes = self.taxonomy.get_level_nodes(level)
            y_true, y_pred = self.y_true[:, nodes], self.y_pred[:, nodes]
            false_negatives = sparse.csr_array(y_true > y_pred, dtype=int)
            pairs = (false_negatives.T @ sparse.csr_array(y_pred > y_true, dtype=int)).tocoo()
            for index in np.lexsort((pairs.col, pairs.row, -pairs.data))[:_MAX_CONFUSIONS]:
                missed, predicted = nodes[pairs.row[index]], nodes[pairs.col[index]]
                pair = ids[missed], names[missed], ids[predicted], names[predicted]
                rows.append((level, pairs.data[index], *pair))
        columns = ["level", "documents", "missed", "missed_name", "given", "given_name"]
        return pd.DataFrame(rows, columns=columns)


def _add_prefix(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()} if prefix else metrics
