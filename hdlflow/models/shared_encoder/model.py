"""Scoring and storage of the shared-encoder model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self, cast

import numpy as np
from scipy.special import expit

from hdlflow.features.encoder import Encoder
from hdlflow.features.lsa import LsaVectorizer
from hdlflow.models.base import Capabilities, ScoreMatrix
from hdlflow.models.edges import compute_path_scores
from hdlflow.runtime.onnx_session import OnnxSession
from hdlflow.runtime.parallel import parallel_map
from hdlflow.taxonomy.hierarchy import Taxonomy


def concatenate_normalized(*matrices: np.ndarray) -> np.ndarray:
    """Scale the rows of each matrix to unit length, and concatenate the matrices' columns."""
    norms = [np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-6) for matrix in matrices]
    return np.hstack([matrix / norm for matrix, norm in zip(matrices, norms, strict=True)])


def run_each(session: OnnxSession, batches: Sequence[np.ndarray]) -> np.ndarray:
    """Run a graph with one input on each batch, in parallel, and concatenate the outputs."""
    outputs = parallel_map(lambda batch: session.run({session.input_names[0]: batch}), batches)
    return np.concatenate(list(outputs))


@dataclass(frozen=True, repr=False)
class SharedEncoderModel:
    """One network over a text's embedding and LSA vector, with one logit for each edge.

    `fixed_logits`, of shape (n_edges,), is added to the logits; see `compute_fixed_logits`.
    """

    family: ClassVar[str] = "shared"
    capabilities: ClassVar[Capabilities] = Capabilities(Encoder.requirements, runs_networks=True)

    taxonomy: Taxonomy
    encoder: Encoder
    lsa: LsaVectorizer
    session: OnnxSession
    fixed_logits: np.ndarray

    def __repr__(self) -> str:
        return f"SharedEncoderModel(nodes={len(self.taxonomy)})"

    def with_cache(self, enabled: bool) -> Self:
        """Return the model with its encoder's cache on or off."""
        encoder = self.encoder.with_cache(enabled)
        return self if encoder is self.encoder else replace(self, encoder=encoder)

    def predict_scores(
        self, texts: Sequence[str], node_thresholds: np.ndarray | None = None
    ) -> ScoreMatrix:
        """Score every node; `node_thresholds` is ignored."""
        return self.score_features(*self.extract_features(texts))

    def extract_features(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings and the LSA vectors of `texts`, one row for each text."""
        return self.encoder.embed(texts), self.lsa.transform(texts)

    def score_features(self, embeddings: np.ndarray, lsa_vectors: np.ndarray) -> ScoreMatrix:
        """Score the result of `extract_features`."""
        vectors = concatenate_normalized(embeddings, lsa_vectors)
        # One row for each call, as in the encoder, so that rounding is independent of the batch.
        logits = run_each(self.session, list(vectors[:, None]))
        return compute_path_scores(self.taxonomy, expit(logits + self.fixed_logits))

    def save(self, directory: Path) -> None:
        """Write the encoder, the LSA vectorizer and the network."""
        self.encoder.save(directory)
        self.lsa.save(directory)
        (directory / "nodes.onnx").write_bytes(cast(bytes, self.session.graph))
        np.save(directory / "settled.npy", self.fixed_logits)

    @classmethod
    def load(cls, directory: Path, taxonomy: Taxonomy) -> Self:
        """Read a model that `save` wrote."""
        encoder, lsa = Encoder.load(directory), LsaVectorizer.load(directory)
        session = OnnxSession((directory / "nodes.onnx").read_bytes())
        return cls(taxonomy, encoder, lsa, session, np.load(directory / "settled.npy"))
