"""The base models whose scores the stacker combines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.special import logit

from hdlflow.models.shared_encoder.model import SharedEncoderModel, concatenate_normalized
from hdlflow.models.svm.model import SvmModel
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

NEIGHBOR_COUNT = 50
# These two limits keep time and memory linear in the number of documents.
MAX_STORED_VECTORS = 40_000
MAX_LANDMARKS = 4096
_VOTE_INVERSE_TEMPERATURE = 15
_KERNEL_SCALE = 1.5
_RIDGE_ALPHA = 0.3
_CHOLESKY_JITTER = 0.01
_QUANTIZATION_STEPS = 2048
# The order of the stacker's input columns, which stored stackers depend on.
BASE_SCORE_NAMES = ("network", "svm", "ridge", "neighbors", "names", "paths", "name_terms")


def quantize_vectors(unit_vectors: np.ndarray) -> np.ndarray:
    """Round to values that are exact in float16, and whose products are exact in float32.

    A similarity is then independent of the summation order, and so of the batch.
    """
    return (np.round(unit_vectors * _QUANTIZATION_STEPS) / _QUANTIZATION_STEPS).astype(np.float32)


@dataclass(frozen=True, repr=False)
class NearestNeighbors:
    """A k-nearest-neighbors classifier whose votes are a softmax over cosine similarity.

    Attributes:
        vectors: Quantized unit vectors of shape (n_stored, n_dimensions).
        labels: Their labels, of shape (n_stored, n_nodes).
    """

    vectors: np.ndarray
    labels: sparse.csr_array

    @classmethod
    def fit(cls, vectors: np.ndarray, y_true: np.ndarray, seed: int) -> Self:
        """Store up to MAX_STORED_VECTORS rows, sampled in favor of rare nodes."""
        rows = _sample_rows(y_true, MAX_STORED_VECTORS, seed)
        labels = sparse.csr_array(y_true[rows], dtype=np.float32)
        return cls(vectors[rows].astype(np.float32), labels)

    def predict_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Return each node's fraction of the votes, of shape (n_documents, n_nodes)."""
        similarities = vectors @ self.vectors.T
        count = min(NEIGHBOR_COUNT, len(self.vectors))
        nearest = np.sort(np.argpartition(similarities, -count)[:, -count:])
        votes = np.exp(_VOTE_INVERSE_TEMPERATURE * np.take_along_axis(similarities, nearest, 1))
        votes /= votes.sum(axis=1, keepdims=True)
        csr_parts = votes.ravel(), nearest.ravel(), np.arange(0, votes.size + 1, count)
        return (sparse.csr_array(csr_parts, shape=similarities.shape) @ self.labels).toarray()


@dataclass(frozen=True, repr=False)
class KernelRidge:
    """Ridge regression with a Gaussian kernel, in the Nyström approximation.

    Attributes:
        landmarks: Quantized unit vectors of shape (n_landmarks, n_dimensions).
        weights: Shape (n_landmarks, n_nodes).
        biases: Each node's frequency in the training data, of shape (n_nodes,).
    """

    landmarks: np.ndarray
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def fit(cls, vectors: np.ndarray, y_true: np.ndarray, seed: int) -> Self:
        """Fit on all rows, with up to MAX_LANDMARKS of them, sampled in favor of rare nodes."""
        landmarks = vectors[_sample_rows(y_true, MAX_LANDMARKS, seed)].astype(np.float32)
        identity = np.eye(len(landmarks), dtype=np.float32)
        kernel = _compute_kernel(landmarks, landmarks) + _CHOLESKY_JITTER * identity
        cholesky = linalg.cholesky(kernel, lower=True)
        biases = y_true.mean(axis=0, dtype=np.float32)
        gram = _RIDGE_ALPHA * identity
        moments = np.zeros((len(landmarks), len(biases)), np.float32)
        for rows in iter_batches(len(vectors)):
            kernel = _compute_kernel(vectors[rows].astype(np.float32), landmarks)
            whitened = linalg.solve_triangular(cholesky, kernel.T, lower=True)
            gram += whitened @ whitened.T
            moments += whitened @ (y_true[rows] - biases)
        solution = linalg.cho_solve(linalg.cho_factor(gram), moments)
        return cls(landmarks, linalg.solve_triangular(cholesky.T, solution), biases)

    @cached_property
    def _float64_weights(self) -> np.ndarray:
        """In float64, the summation order cannot affect a float32 score."""
        return self.weights.astype(np.float64)

    def predict_scores(self, vectors: np.ndarray) -> np.ndarray:
        """Return the regression outputs, of shape (n_documents, n_nodes)."""
        outputs = _compute_kernel(vectors, self.landmarks) @ self._float64_weights
        return outputs.astype(np.float32) + self.biases


def _compute_kernel(vectors: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    return np.exp(np.float32(_KERNEL_SCALE) * (vectors @ landmarks.T - 1))


def _sample_rows(y_true: np.ndarray, max_rows: int, seed: int) -> np.ndarray:
    """Sample without replacement, with weight 1 / sqrt(support of the row's rarest node)."""
    rarities = sparse.csr_array(y_true) @ sparse.diags_array(1 / y_true.sum(axis=0).clip(min=1))
    weights = np.sqrt(rarities.max(axis=1).toarray().ravel().clip(min=1 / len(y_true)))
    sort_keys = np.random.default_rng(seed).exponential(size=len(y_true)) / weights
    return np.sort(np.argsort(sort_keys)[:max_rows])


def to_neighbor_vectors(embeddings: np.ndarray) -> np.ndarray:
    """Convert embeddings to the quantized unit vectors used for neighbors and node names."""
    return quantize_vectors(concatenate_normalized(embeddings))


def to_ridge_vectors(embeddings: np.ndarray, lsa_vectors: np.ndarray) -> np.ndarray:
    """Combine embeddings and LSA vectors into the quantized unit vectors of the kernel ridge."""
    return quantize_vectors(concatenate_normalized(concatenate_normalized(embeddings, lsa_vectors)))


@dataclass(frozen=True, repr=False)
class BaseModels:
    """The fitted base models, and statistics of their training data.

    Attributes:
        name_vectors: The embedding of each node's name, of shape (n_nodes, n_dimensions).
        path_vectors: The same for each node's name with its parents' names.
        support: The number of training documents of each node, of shape (n_nodes,).
        most_specific_counts: The number of those whose labels end at the node.
        document_count: The number of training documents.
    """

    network: SharedEncoderModel
    svm: SvmModel
    neighbors: NearestNeighbors
    ridge: KernelRidge
    name_vectors: np.ndarray
    path_vectors: np.ndarray
    support: np.ndarray
    most_specific_counts: np.ndarray
    document_count: int

    @property
    def taxonomy(self) -> Taxonomy:
        """The taxonomy of all base models."""
        return self.network.taxonomy

    @cached_property
    def _name_tfidf(self) -> sparse.csr_array:
        return sparse.csr_array(self.svm.vectorizer.transform(self.taxonomy.names).T)

    def with_cache(self, enabled: bool) -> Self:
        """Return the base models with the encoder's cache on or off."""
        network = self.network.with_cache(enabled)
        return self if network is self.network else replace(self, network=network)

    def predict_base_scores(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Return a matrix of shape (n_documents, n_nodes) for each of BASE_SCORE_NAMES.

        Each is transformed to be approximately linear in the log-odds.
        """
        embeddings, lsa_vectors = self.network.extract_features(texts)
        tfidf, vectors = self.svm.vectorizer.transform(texts), to_neighbor_vectors(embeddings)
        ridge_scores = self.ridge.predict_scores(to_ridge_vectors(embeddings, lsa_vectors))
        return {
            "network": _to_log_odds(self.network.score_features(embeddings, lsa_vectors)),
            "svm": _to_log_odds(self.svm.score_features(tfidf)),
            "ridge": np.arcsinh(50 * ridge_scores),
            "neighbors": np.log(self.neighbors.predict_scores(vectors) + 0.003),
            "names": vectors @ self.name_vectors.T,
            "paths": vectors @ self.path_vectors.T,
            "name_terms": np.sqrt((tfidf @ self._name_tfidf).toarray()),
        }

    def save(self, directory: Path) -> None:
        """Write the network and the SVMs to subdirectories, and all other arrays to one file."""
        for name, model in (("tree", self.network), ("svms", self.svm)):
            (directory / name).mkdir(exist_ok=True)
            model.save(directory / name)
        np.savez(
            directory / "members.npz",
            allow_pickle=False,
            names=self.name_vectors,
            paths=self.path_vectors,
            support=self.support,
            stops=self.most_specific_counts,
            documents=self.document_count,
            nodes=self.neighbors.labels.indices,
            starts=self.neighbors.labels.indptr,
            vectors=self.neighbors.vectors.astype(np.float16),
            weights=self.ridge.weights,
            biases=self.ridge.biases,
            landmarks=self.ridge.landmarks.astype(np.float16),
        )

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read the base models that `save` wrote."""
        with np.load(directory / "members.npz") as file:
            arrays = dict(file)
        csr_parts = np.ones(len(arrays["nodes"]), np.float32), arrays["nodes"], arrays["starts"]
        labels = sparse.csr_array(csr_parts, shape=(len(arrays["vectors"]), len(taxonomy)))
        return cls(
            SharedEncoderModel.load(directory / "tree", taxonomy),
            SvmModel.load(directory / "svms", taxonomy),
            NearestNeighbors(arrays["vectors"].astype(np.float32), labels),
            KernelRidge(
                arrays["landmarks"].astype(np.float32), arrays["weights"], arrays["biases"]
            ),
            name_vectors=arrays["names"],
            path_vectors=arrays["paths"],
            support=arrays["support"],
            most_specific_counts=arrays["stops"],
            document_count=int(arrays["documents"]),
        )


def _to_log_odds(scores: np.ndarray) -> np.ndarray:
    # Stored stackers were trained with these bounds.
    return logit(scores.clip(1e-5, 1 - 1e-4))
