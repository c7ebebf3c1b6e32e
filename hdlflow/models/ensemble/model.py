"""The stacked ensemble, and the features that its stacker receives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import expit

from hdlflow.features.encoder import Encoder
from hdlflow.models.base import Capabilities, ScoreMatrix
from hdlflow.models.ensemble.base_models import BASE_SCORE_NAMES, BaseModels
from hdlflow.models.shared_encoder.model import run_each
from hdlflow.runtime.onnx_session import OnnxSession
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

MAX_CANDIDATES = 128
_BATCH_SIZE = 512
# For ranking candidates: the weight of the similarity between a text and a node's path name, and
# the log-odds of a node without training documents, relative to the mean of its parents'.
_PATH_SIMILARITY_WEIGHT = 3
_UNSEEN_LOG_ODDS = -4


class StackingFeatures(NamedTuple):
    """The features of candidate pairs, ordered by document.

    Attributes:
        rows: Each pair's document index, of shape (n_pairs,).
        nodes: Each pair's node index, of shape (n_pairs,).
        values: Shape (n_pairs, n_features). Three columns for each of BASE_SCORE_NAMES, followed
            by statistics of the node and the log length of the text.
    """

    rows: np.ndarray
    nodes: np.ndarray
    values: np.ndarray


class StackingFeatureExtractor:
    """Computes features that do not identify the node, so the stacker generalizes across nodes."""

    def __init__(self, base_models: BaseModels) -> None:
        self.base_models = base_models
        self._taxonomy = taxonomy = base_models.taxonomy
        parents, support, levels = taxonomy.parent_matrix.T, base_models.support, taxonomy.levels
        # Multiplying by this matrix gives, for each node, the mean over its parents.
        parent_means = parents / parents.sum(axis=0).clip(min=1)
        self._parent_means = sparse.csr_array(parent_means, dtype=np.float32)
        self._priors = (support + 0.5) / base_models.document_count
        parent_priors = np.where(levels == 1, 1, self._priors @ self._parent_means)
        node_columns = [
            np.log(self._priors),
            np.log(self._priors / parent_priors),
            1 / (1 + support),
            (base_models.most_specific_counts + 0.5) / (support + 1),
            np.log1p(taxonomy.parent_matrix.sum(axis=0)),
            levels == 1,
            np.log(levels),
        ]
        self._node_features = np.column_stack(node_columns)

    def iter_features(self, texts: Sequence[str]) -> Iterator[StackingFeatures]:
        """Yield the features of successive batches of `texts`. Row indices refer to `texts`."""
        for batch in iter_batches(len(texts), _BATCH_SIZE):
            base_scores = self.base_models.predict_base_scores(texts[batch])
            rows, nodes = np.nonzero(self._select_candidates(base_scores))
            columns = [self._get_columns(base_scores[key], rows, nodes) for key in BASE_SCORE_NAMES]
            log_lengths = np.log1p([len(text) for text in texts[batch]])
            values = np.column_stack([*columns, self._node_features[nodes], log_lengths[rows]])
            yield StackingFeatures(rows + batch.start, nodes, values.astype(np.float32))

    def _select_candidates(self, base_scores: dict[str, np.ndarray]) -> np.ndarray:
        """Mark each document's top-ranked nodes, with a bias to rare ones, and their ancestors."""
        unseen_log_odds = base_scores["network"] @ self._parent_means + _UNSEEN_LOG_ODDS
        log_odds = np.where(self.base_models.support, base_scores["network"], unseen_log_odds)
        ranking_scores = log_odds - np.log(self._priors) / 2
        ranking_scores += _PATH_SIMILARITY_WEIGHT * base_scores["paths"]
        count = min(MAX_CANDIDATES, len(self._taxonomy))
        top_nodes = np.argpartition(ranking_scores, -count)[:, -count:].ravel()
        indptr = np.arange(0, len(top_nodes) + 1, count)
        mask = sparse.csr_array((np.ones(len(top_nodes), bool), top_nodes, indptr), log_odds.shape)
        return (mask @ self._taxonomy.ancestor_matrix).toarray()

    def _get_columns(self, scores: np.ndarray, rows: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """Return each pair's score, its parents' mean score, and the top score on its level."""
        taxonomy = self._taxonomy
        level_nodes = map(taxonomy.get_level_nodes, range(1, taxonomy.depth + 1))
        level_maxima = np.column_stack([scores[:, indices].max(axis=1) for indices in level_nodes])
        top_scores = level_maxima[rows, taxonomy.levels[nodes] - 1]
        parent_scores = scores @ self._parent_means
        return np.column_stack([scores[rows, nodes], parent_scores[rows, nodes], top_scores])


@dataclass(frozen=True, repr=False)
class EnsembleModel:
    """Base models and `stacker`, an ONNX graph from stacking features to a node's log-odds."""

    family: ClassVar[str] = "ensemble"
    capabilities: ClassVar[Capabilities] = Capabilities(
        Encoder.requirements,
        runs_networks=True,
        outputs_probabilities=True,
        predicts_unseen_nodes=True,
    )

    base_models: BaseModels
    stacker: bytes

    def __repr__(self) -> str:
        return f"EnsembleModel(nodes={len(self.taxonomy)})"

    @property
    def taxonomy(self) -> Taxonomy:
        """The taxonomy of the base models."""
        return self.base_models.taxonomy

    @property
    def encoder(self) -> Encoder:
        """The encoder that the base models share."""
        return self.base_models.network.encoder

    @cached_property
    def _extractor(self) -> StackingFeatureExtractor:
        return StackingFeatureExtractor(self.base_models)

    @cached_property
    def _session(self) -> OnnxSession:
        return OnnxSession(self.stacker)

    def with_cache(self, enabled: bool) -> Self:
        """Return the model with its encoder's cache on or off."""
        base_models = self.base_models.with_cache(enabled)
        return self if base_models is self.base_models else replace(self, base_models=base_models)

    def predict_scores(
        self, texts: Sequence[str], node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Return probabilities for candidate nodes, otherwise 0. `node_thresholds` is ignored."""
        scores = np.zeros((len(texts), len(self.taxonomy)), dtype=np.float32)
        for features in self._extractor.iter_features(texts):
            scores[features.rows, features.nodes] = run_stacker(self._session, features)
        return self.taxonomy.cap_by_parents(scores)

    def save(self, directory: Path) -> None:
        """Write the base models and the stacker."""
        self.base_models.save(directory)
        (directory / "stacker.onnx").write_bytes(self.stacker)

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read a model that `save` wrote."""
        return cls(BaseModels.load(directory, taxonomy), (directory / "stacker.onnx").read_bytes())


def run_stacker(session: OnnxSession, features: StackingFeatures) -> np.ndarray:
    """Return the probability of each pair in `features`, of shape (n_pairs,)."""
    # One document for each call, so that rounding is independent of the batch.
    documents = np.split(features.values, np.flatnonzero(np.diff(features.rows)) + 1)
    return expit(run_each(session, documents)[:, 0])
