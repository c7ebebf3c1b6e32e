"""Fit the SVMs of section 4.1 of the HDLTex++ paper; calibrate and prune them for the cascade."""

import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from hdlflow.features.base import Matrix
from hdlflow.models import edges
from hdlflow.models.svm.model import LinearWeights
from hdlflow.models.svm.solver import drop_small_weights, fit_svms
from hdlflow.runtime.checkpoints import Arrays
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.parallel import iter_batches, parallel_map
from hdlflow.taxonomy.hierarchy import ROOT, Taxonomy
from hdlflow.thresholding.calibration import fit_margin_sigmoid

_LABEL_BLOCK_SIZE = 32
_CSR_PARTS = ("data", "indices", "indptr")
# Sparse feature weights below this fraction of an SVM's largest are noise that wastes memory.
_MIN_WEIGHT_FRACTION = 0.05


@dataclass(frozen=True, repr=False)
class SvmFit:
    """Fitted SVMs, and the CPU time that each level's took."""

    weights: LinearWeights
    seconds_by_level: dict[int, float]

    def to_arrays(self) -> Arrays:
        """Convert to the arrays of a checkpoint."""
        arrays = {name: getattr(self.weights.weights, name) for name in (*_CSR_PARTS, "shape")}
        return arrays | {"biases": self.weights.biases, "seconds": [*self.seconds_by_level.items()]}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Invert `to_arrays`."""
        weights = sparse.csr_array(tuple(map(arrays.get, _CSR_PARTS)), tuple(arrays["shape"]))
        seconds_by_level = {int(level): float(seconds) for level, seconds in arrays["seconds"]}
        return cls(LinearWeights(weights, arrays["biases"]), seconds_by_level)


class _LabelBlock(NamedTuple):
    """Sibling nodes, whose SVMs have the same training rows."""

    level: int
    parent: int
    nodes: np.ndarray


@dataclass(frozen=True, repr=False)
class SvmTrainer:
    """Fits SVMs on one matrix of shape (n_documents, n_features), for any number of values of C.

    `weighted` selects balanced class weights.
    """

    matrix: Matrix
    weighted: bool
    seed: int

    def fit_flat(self, y_true: np.ndarray, c: float) -> SvmFit:
        """Fit a one-vs-rest SVM for each column of `y_true`."""
        return self._fit([_LabelBlock(1, ROOT, np.arange(y_true.shape[1]))], y_true, y_true, c)

    def fit_edges(
        self,
        taxonomy: Taxonomy,
        y_true: np.ndarray,
        c: float,
        parent_mask: np.ndarray | None = None,
    ) -> SvmFit:
        """Fit an SVM for each edge, on its parent's documents in `parent_mask` or `y_true`."""
        siblings = [
            _LabelBlock(taxonomy.get_child_level(parent), parent, taxonomy.edges[child_edges, 1])
            for parent, child_edges in taxonomy.child_edges.items()
        ]
        return self._fit(siblings, y_true, y_true if parent_mask is None else parent_mask, c)

    def _fit(
        self, siblings: list[_LabelBlock], y_true: np.ndarray, parent_mask: np.ndarray, c: float
    ) -> SvmFit:
        blocks = [
            _LabelBlock(level, parent, nodes[batch])
            for level, parent, nodes in siblings
            for batch in iter_batches(len(nodes), _LABEL_BLOCK_SIZE)
        ]
        fit_block = partial(self._fit_block, y_true, parent_mask, c)
        results = parallel_map(fit_block, blocks, distributed=True)
        parts = []
        seconds_by_level: dict[int, float] = defaultdict(float)
        with create_progress_bar(f"Fitting SVMs, C={c:g}", len(blocks), "blocks") as progress:
            for block, (weights, seconds) in zip(blocks, results, strict=True):
                parts.append(weights)
                seconds_by_level[block.level] += seconds
                progress.update()
        return SvmFit(LinearWeights.concatenate(parts), dict(seconds_by_level))

    def _fit_block(
        self, y_true: np.ndarray, parent_mask: np.ndarray, c: float, block: _LabelBlock
    ) -> tuple[LinearWeights, float]:
        start_time = time.thread_time()
        rows = edges.get_parent_rows(block.parent, parent_mask)
        targets = y_true[np.ix_(rows, block.nodes)]
        counts = targets.sum(axis=0), len(rows)
        fixed_logits = edges.compute_fixed_logits(*counts)
        class_weights = edges.compute_class_weights(*counts) if self.weighted else np.ones((2, 1))
        costs = c * class_weights * (fixed_logits == 0)
        weights, biases = fit_svms(self.matrix, rows, targets, costs, self.seed)
        min_fraction = _MIN_WEIGHT_FRACTION if sparse.issparse(self.matrix) else 0
        result = LinearWeights(drop_small_weights(weights, min_fraction), biases + fixed_logits)
        return result, time.thread_time() - start_time


def calibrate_weights(
    weights: LinearWeights, taxonomy: Taxonomy, matrix: Matrix, y_true: np.ndarray
) -> LinearWeights:
    """Rescale the SVMs of `taxonomy`'s edges so that their margins are log-odds.

    One sigmoid for each level is fitted on the validation data, `matrix` and `y_true`: most nodes
    have too few validation documents for a separate sigmoid.
    """
    margins = weights.compute_margins(matrix)
    has_parent, has_child = edges.get_edge_targets(taxonomy, y_true)
    edge_levels = taxonomy.levels[taxonomy.edges[:, 1]]
    is_usable = has_parent & np.isfinite(weights.biases)
    sigmoids = np.empty((len(edge_levels), 2), dtype=np.float32)
    for level in range(1, taxonomy.depth + 1):
        mask = is_usable & (edge_levels == level)
        sigmoids[edge_levels == level] = fit_margin_sigmoid(margins[mask], has_child[mask])
    slopes, intercepts = sigmoids.T
    scaled_weights = sparse.csr_array(weights.weights @ sparse.diags_array(slopes))
    return LinearWeights(scaled_weights, weights.biases * slopes + intercepts)


def prune_taxonomy(
    taxonomy: Taxonomy, y_true: np.ndarray, max_levels: int | None, max_parents: int | None
) -> Taxonomy:
    """Keep at most `max_levels` levels, counted from the leaves, and `max_parents` parents.

    The parents with the highest support are kept. Any other internal node is kept only as a leaf,
    if it is some document's most specific label, and its children are attached to their nearest
    kept ancestors. None means no limit. Returns `taxonomy` itself if every parent is kept.
    """
    internal = [node for node in taxonomy.child_edges if node != ROOT]
    heights = np.ones(len(taxonomy), dtype=int)
    for node in reversed(internal):
        heights[node] += heights[taxonomy.edges[taxonomy.child_edges[node], 1]].max()
    support = y_true.sum(axis=0)
    candidates = [node for node in internal if max_levels is None or heights[node] <= max_levels]
    kept_parents = set(sorted(candidates, key=lambda node: -support[node])[:max_parents])
    if len(kept_parents) == len(internal):
        return taxonomy

    is_class = (heights == 1) | taxonomy.select_most_specific(y_true).any(axis=0)
    new_parents: list[set[int]] = []
    rows = []
    for node, parents in enumerate(taxonomy.parents):
        nearest = ({index} if index in kept_parents else new_parents[index] for index in parents)
        new_parents.append(set().union(*nearest))
        if node in kept_parents or is_class[node]:
            parent_ids = [taxonomy.ids[parent] for parent in new_parents[node]] or [""]
            rows += [(taxonomy.ids[node], parent_id, "") for parent_id in parent_ids]
    return Taxonomy(rows)
