"""Fitted linear SVMs: their weights, scoring and storage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from hdlflow.features.base import Matrix, Vectorizer
from hdlflow.io.storage import read_json, write_json
from hdlflow.models import edges
from hdlflow.models.base import Capabilities, EmbeddingSource, ScoreMatrix
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule

_COLUMN_BATCH_SIZE = 256
# Bounds the memory of the dense blocks, relative to the number of nonzero weights.
_MAX_DENSE_CELLS_PER_WEIGHT = 2
# By stored `kind`. Imported on demand, because a served TF-IDF model has no tokenizers package.
_VECTORIZER_CLASSES = {
    "tfidf": "hdlflow.features.tfidf:TfidfVectorizer",
    "numbered": "hdlflow.features.tfidf:SparseCountVectorizer",
    "pooled": "hdlflow.features.word_vectors:PooledVectorizer",
}


@dataclass(frozen=True, repr=False)
class LinearWeights:
    """One SVM for each column.

    Attributes:
        weights: Shape (n_features, n_columns).
        biases: Shape (n_columns,). An infinite bias fixes that column's output for every input.
    """

    weights: sparse.csr_array
    biases: np.ndarray
    _dense_blocks: dict[tuple[int, int], np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the columns of `parts`."""
        weights = sparse.hstack([part.weights.tocsc() for part in parts], format="csc").tocsr()
        return cls(weights, np.concatenate([part.biases for part in parts]))

    def compute_margins(self, matrix: Matrix) -> np.ndarray:
        """Return `matrix @ weights + biases`, of shape (n_documents, n_columns)."""
        compute_block = self.bind_matrix(matrix)
        batches = iter_batches(len(self.biases), _COLUMN_BATCH_SIZE)
        return np.hstack([compute_block(None, columns) for columns in batches])

    def bind_matrix(self, matrix: Matrix) -> Callable[[np.ndarray | None, slice], np.ndarray]:
        """Return a function from row indices (None: all) and a column slice to their margins.

        Nearly all the work is in the features that have a weight in most SVMs. These are
        multiplied densely and on demand; the contribution of the others is computed up front.
        """
        common_features, rare_weights = self._partition
        common, offsets = matrix[:, common_features], matrix @ rare_weights
        if isinstance(matrix, np.ndarray):
            # In float64, the summation order cannot affect a float32 margin.
            common, offsets = common.astype(np.float64), offsets + self.biases
        else:
            offsets = offsets.toarray() + self.biases

        def compute_block(rows: np.ndarray | None, columns: slice) -> np.ndarray:
            block = self._get_dense_block(columns)
            if rows is None or len(rows) == len(offsets):
                return (common @ block + offsets[:, columns]).astype(np.float32)
            return (common[rows] @ block + offsets[rows, columns]).astype(np.float32)

        return compute_block

    @cached_property
    def _partition(self) -> tuple[np.ndarray, sparse.csr_array]:
        """The indices of the features with the most weights, and `weights` with those zeroed."""
        sizes = np.diff(self.weights.indptr)
        common_count = _MAX_DENSE_CELLS_PER_WEIGHT * self.weights.nnz // len(self.biases) + 1
        common_features = np.sort(np.argsort(-sizes, kind="stable")[:common_count])
        is_rare = np.ones(len(sizes), bool)
        is_rare[common_features] = False
        entry_mask = is_rare.repeat(sizes)
        indptr = np.cumsum(np.append(0, sizes * is_rare), dtype=sizes.dtype)
        csr_parts = self.weights.data[entry_mask], self.weights.indices[entry_mask], indptr
        return common_features, sparse.csr_array(csr_parts, self.weights.shape)

    @cached_property
    def _common_weights(self) -> sparse.csc_array:
        return self.weights[self._partition[0]].tocsc()

    def _get_dense_block(self, columns: slice) -> np.ndarray:
        key = columns.start, columns.stop
        if key not in self._dense_blocks:
            self._dense_blocks[key] = self._common_weights[:, columns].toarray("C")
        return self._dense_blocks[key]


@dataclass(frozen=True, repr=False)
class SvmModel:
    """One SVM for each edge of `pruned_taxonomy` or, if that is None, for each node.

    `pruned_taxonomy` is `taxonomy` itself, or a shallower hierarchy over some of its nodes.
    """

    family: ClassVar[str] = "svm"

    taxonomy: Taxonomy
    vectorizer: Vectorizer
    pruned_taxonomy: Taxonomy | None
    weights: LinearWeights

    def __repr__(self) -> str:
        return f"SvmModel(nodes={len(self.taxonomy)}, features={self.vectorizer.kind!r})"

    @property
    def capabilities(self) -> Capabilities:
        """The requirements are the vectorizer's. Flat SVMs have no subtrees to prune."""
        prunes_subtrees, runs_networks = self.pruned_taxonomy is not None, self.encoder is not None
        return Capabilities(self.vectorizer.requirements, prunes_subtrees, runs_networks)

    @property
    def encoder(self) -> EmbeddingSource | None:
        """The source of a pooled vectorizer, or None for sparse features."""
        return getattr(self.vectorizer, "source", None)

    def with_cache(self, enabled: bool) -> Self:
        """Return the model with its vectorizer's cache on or off."""
        vectorizer = self.vectorizer.with_cache(enabled)
        return self if vectorizer is self.vectorizer else replace(self, vectorizer=vectorizer)

    def predict_scores(
        self, texts: Sequence[str], node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Score texts, pruning the subtrees of nodes below `node_thresholds`, if any."""
        return self.score_features(self.vectorizer.transform(texts), node_thresholds)

    def score_features(
        self, matrix: Matrix, node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Like `predict_scores`, for a feature matrix of shape (n_documents, n_features)."""
        pruned = self.pruned_taxonomy
        if pruned is None:
            return expit(self.weights.compute_margins(matrix))
        if node_thresholds is None:
            scores = edges.compute_path_scores(pruned, expit(self.weights.compute_margins(matrix)))
        else:
            scores = self._score_top_down(pruned, matrix, node_thresholds).scores
        return self._expand_scores(pruned, scores)

    def predict_local_scores(self, texts: Sequence[str]) -> ScoreMatrix:
        """Return each node's score conditional on its parents, for flat or unpruned models."""
        outputs = expit(self.weights.compute_margins(self.vectorizer.transform(texts)))
        pruned = self.pruned_taxonomy
        return outputs if pruned is None else edges.compute_local_scores(pruned, outputs)

    def compute_pruned_fraction(self, texts: Sequence[str], rule: ThresholdRule) -> float:
        """Return the fraction of (document, edge) outputs that predicting with `rule` skips."""
        pruned = self.pruned_taxonomy
        if pruned is None:
            return 0.0
        matrix = self.vectorizer.transform(texts)
        result = self._score_top_down(pruned, matrix, rule.node_thresholds)
        # Prediction scores these rows a second time, in full.
        shallow_rows = rule.find_shallow_rows(self._expand_scores(pruned, result.scores))
        evaluation_count = result.evaluation_count + len(shallow_rows) * len(pruned.edges)
        return 1 - evaluation_count / (len(texts) * len(self.taxonomy.edges))

    def _score_top_down(
        self, pruned: Taxonomy, matrix: Matrix, node_thresholds: np.ndarray
    ) -> edges.TopDownScores:
        if pruned is not self.taxonomy:
            # A removed node gets its score from a descendant, whose level has another threshold.
            node_thresholds = np.full(len(pruned), node_thresholds.min())
        compute_margins = self.weights.bind_matrix(matrix)

        def score_children(parent: int, rows: np.ndarray) -> np.ndarray:
            return expit(compute_margins(rows, pruned.child_edges[parent]))

        expand = edges.build_threshold_filter(node_thresholds)
        return edges.score_top_down(pruned, matrix.shape[0], score_children, expand)

    def _expand_scores(self, pruned: Taxonomy, pruned_scores: np.ndarray) -> ScoreMatrix:
        """Map scores over the nodes of `pruned` to all nodes of the taxonomy."""
        if pruned is self.taxonomy:
            return pruned_scores
        scores = np.zeros((len(pruned_scores), len(self.taxonomy)), dtype=np.float32, order="F")
        scores[:, [self.taxonomy.index[node_id] for node_id in pruned.ids]] = pruned_scores
        return self.taxonomy.propagate_to_ancestors(scores)

    def save(self, directory: Path) -> None:
        """Write the vectorizer, the pruned taxonomy (stored as "route") and the weights."""
        self.vectorizer.save(directory)
        rows = None if self.pruned_taxonomy is None else self.pruned_taxonomy.to_rows()
        write_json(directory / "svm.json", {"features": self.vectorizer.kind, "route": rows})
        sparse.save_npz(directory / "weights.npz", self.weights.weights, compressed=False)
        np.save(directory / "biases.npy", self.weights.biases)

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read a model that `save` wrote."""
        settings = read_json(directory / "svm.json")
        vectorizer = resolve_name(_VECTORIZER_CLASSES[settings["features"]]).load(directory)
        pruned = Taxonomy(settings["route"]) if settings["route"] else None
        if pruned is not None and pruned.digest == taxonomy.digest:
            pruned = taxonomy
        weights = sparse.load_npz(directory / "weights.npz")
        biases = np.load(directory / "biases.npy")
        return cls(taxonomy, vectorizer, pruned, LinearWeights(weights, biases))
