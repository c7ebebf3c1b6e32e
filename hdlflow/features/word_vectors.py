"""Frozen word vectors, and the pooled dense features of the HDLTex++ paper's SVMs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from tokenizers import Tokenizer

from hdlflow.features.base import Vectorizer
from hdlflow.features.encoder import Encoder, tokenize_texts
from hdlflow.io.storage import compute_digest, read_json, write_json

_TABLE_FILE = "word_vectors.npy"
_TOKENIZER_FILE = "word_tokenizer.json"
_POOLING_FILE = "pooled.json"


@dataclass(frozen=True, repr=False)
class WordVectors:
    """A tokenizer and its embedding table.

    Attributes:
        tokenizer: A tokenizer with truncation enabled.
        table: float16, of shape `(n_tokens, n_dimensions)`. The row of the unknown token is zero.
    """

    requirements: ClassVar[tuple[str, ...]] = ("tokenizers",)

    tokenizer: Tokenizer
    table: np.ndarray

    @cached_property
    def digest(self) -> str:
        """A hash of the tokenizer and the table."""
        return compute_digest(self.tokenizer.to_str(), self.table.tobytes())

    @cached_property
    def float32_table(self) -> np.ndarray:
        """The table in single precision."""
        return self.table.astype(np.float32)

    def with_cache(self, enabled: bool) -> Self:
        """Return `self`: a table lookup is faster than a cache."""
        return self

    def tokenize(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the token ids of each text, which are row indices of `table`."""
        return tokenize_texts(self.tokenizer, texts)

    def embed(self, texts: Sequence[str], pooling: str = "avg") -> np.ndarray:
        """Return the "avg" or "max" of each text's vectors (HDLTex++, equations 14 and 15).

        The result has shape `(n_documents, n_dimensions)`. A text without tokens gives zeros.
        """
        pooled = np.zeros((len(texts), self.table.shape[1]), dtype=np.float32)
        for row, token_ids in enumerate(self.tokenize(texts)):
            if len(token_ids):
                vectors = self.float32_table[token_ids]
                pooled[row] = vectors.max(axis=0) if pooling == "max" else vectors.mean(axis=0)
        return pooled

    def save(self, directory: Path) -> None:
        """Write the table and the tokenizer to `directory`."""
        np.save(directory / _TABLE_FILE, self.table)
        (directory / _TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read word vectors that `save` wrote."""
        tokenizer = Tokenizer.from_file(str(directory / _TOKENIZER_FILE))
        return cls(tokenizer, np.load(directory / _TABLE_FILE))


@dataclass(frozen=True, repr=False)
class PooledVectorizer(Vectorizer):
    """Pooled word vectors or hidden states, with mean 0 and range 1 on the training documents.

    The paper shifts each feature to [0, 1]. Centering it instead changes only the bias of an SVM,
    and makes the solver converge many times faster.
    """

    kind = "pooled"
    requirements = (*Encoder.requirements, *WordVectors.requirements)

    source: Encoder | WordVectors
    pooling: str
    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit_transform(
        cls, source: Encoder | WordVectors, pooling: str, texts: Sequence[str]
    ) -> tuple[Self, np.ndarray]:
        """Learn the center and scale, and return the vectorizer and the features of `texts`."""
        vectors = source.embed(texts, pooling)
        center, scale = vectors.mean(axis=0), np.ptp(vectors, axis=0)
        # Do not amplify a dimension that is constant except for rounding errors.
        scale[scale <= 1e-5 * scale.max()] = 1
        return cls(source, pooling, center, scale), (vectors - center) / scale

    def transform(self, texts: Sequence[str]) -> np.ndarray:
        """Return the features, of shape `(n_documents, n_dimensions)`."""
        return (self.source.embed(texts, self.pooling) - self.center) / self.scale

    def with_cache(self, enabled: bool) -> Self:
        """Return a vectorizer whose source does or does not cache on disk."""
        source = self.source.with_cache(enabled)
        return self if source is self.source else replace(self, source=source)

    def save(self, directory: Path) -> None:
        """Write the source and the scaling parameters to `directory`."""
        self.source.save(directory)
        settings = {"encoder": isinstance(self.source, Encoder), "pooling": self.pooling}
        scaling = {"centre": self.center.tolist(), "span": self.scale.tolist()}
        write_json(directory / _POOLING_FILE, settings | scaling)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a vectorizer that `save` wrote."""
        stored = read_json(directory / _POOLING_FILE)
        source = Encoder.load(directory) if stored["encoder"] else WordVectors.load(directory)
        center, scale = (np.array(stored[key], dtype=np.float32) for key in ("centre", "span"))
        return cls(source, stored["pooling"], center, scale)
