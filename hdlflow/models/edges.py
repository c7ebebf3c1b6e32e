"""Targets and scores of local classifiers, which estimate P(child | parent) for each edge."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hdlflow.taxonomy.hierarchy import ROOT, Taxonomy, TopologicalLayer

# (parent, row indices) -> edge scores of shape (n_rows, n_children)
type ChildScorer = Callable[[int, np.ndarray], np.ndarray]
# (a layer's parents, their scores of shape (n_documents, n_parents)) -> mask of those to expand
type ExpansionFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]


def get_edge_targets(
    taxonomy: Taxonomy, y_true: np.ndarray, parent_mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each document has each edge's parent, and whether it has the child.

    Both masks have shape (n_documents, n_edges). `parent_mask` replaces `y_true` for the parents
    if only some of a parent's documents are informative about its children.
    """
    parents, children = taxonomy.edges.T
    parent_mask = y_true if parent_mask is None else parent_mask
    return parent_mask[:, parents] | (parents == ROOT), y_true[:, children]


def count_edge_documents(
    taxonomy: Taxonomy, y_true: np.ndarray, parent_mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Count the documents of each edge's child and of its parent, both of shape (n_edges,)."""
    parents, children = taxonomy.edges.T
    parent_mask = y_true if parent_mask is None else parent_mask
    parent_counts = np.append(parent_mask.sum(axis=0), len(y_true))  # ROOT is the last index.
    return y_true.sum(axis=0)[children], parent_counts[parents]


def find_partial_label_nodes(taxonomy: Taxonomy, y_true: np.ndarray) -> np.ndarray:
    """Mark the most specific nodes of partially labeled documents, (n_documents, n_nodes).

    A document is partially labeled if its labels end above a level that every branch of the
    taxonomy, and some other document, reaches. Otherwise an internal node is an ordinary label.
    """
    deepest_level = taxonomy.levels[y_true.any(axis=0)].max(initial=0)
    is_deep = taxonomy.levels >= min(taxonomy.levels[taxonomy.leaves].min(), deepest_level)
    is_partial = ~y_true[:, is_deep].any(axis=1)
    partial_nodes = np.zeros(y_true.shape, bool)
    partial_nodes[is_partial] = taxonomy.select_most_specific(y_true[is_partial])
    return partial_nodes


def get_parent_rows(parent: int, y_true: np.ndarray) -> np.ndarray:
    """Return the row indices of the documents that have `parent`; all of them for ROOT."""
    return np.arange(len(y_true)) if parent == ROOT else np.flatnonzero(y_true[:, parent])


def compute_class_weights(positives: np.ndarray, totals: np.ndarray | int) -> np.ndarray:
    """Compute the balanced class weights of the paper's equation 18, of shape (2, n_children).

    Row 0 weights the negatives, N / 2N-, and row 1 the positives, N / 2N+. `positives` counts
    each child's documents, and `totals` those of its parent.
    """
    class_sizes = np.stack([totals - positives, positives])
    return (totals / (2 * np.maximum(class_sizes, 1))).astype(np.float32)


def compute_fixed_logits(positives: np.ndarray, totals: np.ndarray | int) -> np.ndarray:
    """Return the logit offset of each child: infinite if it has only one class, otherwise 0.

    A child without positives is never predicted, and one without negatives follows its parent.
    """
    return np.select([positives == 0, positives == totals], [-np.inf, np.inf], 0).astype(np.float32)


def compute_path_scores(taxonomy: Taxonomy, edge_scores: np.ndarray) -> np.ndarray:
    """Multiply edge scores, (n_documents, n_edges), from the root into (n_documents, n_nodes)."""
    scores = np.ones((len(edge_scores), len(taxonomy) + 1), dtype=np.float32)  # ROOT is last.
    for layer in taxonomy.topological_layers:
        _extend_paths(taxonomy, layer, edge_scores, scores)
    return scores[:, :-1]


def compute_local_scores(taxonomy: Taxonomy, edge_scores: np.ndarray) -> np.ndarray:
    """Return each node's score conditional on its parents, which is what the paper thresholds."""
    layers = taxonomy.topological_layers
    return np.hstack([_compute_node_means(edge_scores[:, layer.edges], layer) for layer in layers])


class TopDownScores(NamedTuple):
    """The result of `score_top_down`. Pruned entries are 0.

    Attributes:
        scores: Path scores of shape (n_documents, n_nodes).
        edge_scores: Local classifier outputs of shape (n_documents, n_edges).
        evaluation_count: The number of (document, edge) pairs that were computed.
    """

    scores: np.ndarray
    edge_scores: np.ndarray
    evaluation_count: int


def score_top_down(
    taxonomy: Taxonomy, row_count: int, score_children: ChildScorer, expand: ExpansionFilter
) -> TopDownScores:
    """Compute path scores layer by layer, pruning the subtrees that `expand` does not select."""
    scores = np.ones((row_count, len(taxonomy) + 1), dtype=np.float32, order="F")  # ROOT is last.
    edge_scores = np.zeros((row_count, len(taxonomy.edges)), dtype=np.float32, order="F")

    def score_edges(parent: int, rows: np.ndarray) -> int:
        child_scores = score_children(parent, rows)
        edge_scores[rows, taxonomy.child_edges[parent]] = child_scores
        return child_scores.size

    evaluation_count = score_edges(ROOT, np.arange(row_count))
    for layer in taxonomy.topological_layers:
        _extend_paths(taxonomy, layer, edge_scores, scores)
        parents = np.array([node for node in layer.nodes.tolist() if node in taxonomy.child_edges])
        if len(parents):
            mask = expand(parents, scores[:, parents]) & (scores[:, parents] > 0)
            for column in np.flatnonzero(mask.any(axis=0)):
                rows = np.flatnonzero(mask[:, column])
                evaluation_count += score_edges(int(parents[column]), rows)
    return TopDownScores(scores[:, :-1], edge_scores, evaluation_count)


def build_threshold_filter(node_thresholds: np.ndarray) -> ExpansionFilter:
    """Return a filter that expands the nodes whose score reaches their threshold."""
    return lambda nodes, scores: scores >= node_thresholds[nodes]


def _extend_paths(
    taxonomy: Taxonomy, layer: TopologicalLayer, edge_scores: np.ndarray, scores: np.ndarray
) -> None:
    """Fill in the columns of `scores` for one layer, from those of the layers above it.

    A node with several parents gets the mean of its paths, capped by every parent's score.
    """
    parent_scores = scores[:, taxonomy.edges[layer.edges, 0]]
    path_scores = parent_scores * edge_scores[:, layer.edges]
    if len(layer.edges) > len(layer.nodes):
        min_parent_scores = np.minimum.reduceat(parent_scores, layer.edge_offsets, axis=1)
        path_scores = np.minimum(_compute_node_means(path_scores, layer), min_parent_scores)
    scores[:, layer.nodes] = path_scores


def _compute_node_means(edge_values: np.ndarray, layer: TopologicalLayer) -> np.ndarray:
    parent_counts = np.diff(layer.edge_offsets, append=edge_values.shape[1]).astype(np.float32)
    return np.add.reduceat(edge_values, layer.edge_offsets, axis=1) / parent_counts
