"""Predictions for labeled documents, stored without the texts for later model comparisons."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from hdlflow.corpus.hashing import HashPairs, create_empty_pairs, to_legacy_hashes
from hdlflow.io.storage import check_format_version, compute_digest

FORMAT_VERSION = 2


def compute_labeled_keys(hashes: np.ndarray, y_true: np.ndarray | sparse.csr_array) -> np.ndarray:
    """Combine each document's text hash with its labels, into one uint64 key per document."""
    node_hashes = [int(compute_digest(str(node)), 16) for node in range(y_true.shape[1])]
    keys, (rows, nodes) = hashes.copy(), y_true.nonzero()
    np.bitwise_xor.at(keys, rows, np.array(node_hashes, np.uint64)[nodes])
    return keys


@dataclass(frozen=True, repr=False)
class StoredPredictions:
    """The true and predicted labels of documents that are identified by their text hashes.

    Attributes:
        hashes: The text hashes, of shape `(n_documents,)`.
        y_true: The true labels, of shape `(n_documents, n_nodes)`.
        y_pred: The predicted labels, of the same shape.
        corpus_digest: The digest of the corpus that contains the documents.
        legacy_pairs: The legacy hashes that differ from `hashes`.
    """

    hashes: np.ndarray
    y_true: sparse.csr_array
    y_pred: sparse.csr_array
    corpus_digest: str
    legacy_pairs: HashPairs = field(default_factory=create_empty_pairs)

    @classmethod
    def from_dense(
        cls, hashes: np.ndarray, y_true: np.ndarray, y_pred: np.ndarray, corpus_digest: str
    ) -> Self:
        """Create the predictions from dense label matrices."""
        return cls(hashes, sparse.csr_array(y_true), sparse.csr_array(y_pred), corpus_digest)

    def __len__(self) -> int:
        return len(self.hashes)

    def __getitem__(self, rows: np.ndarray) -> Self:
        arrays = self.hashes[rows], self.y_true[rows], self.y_pred[rows]
        return type(self)(*arrays, self.corpus_digest, self.legacy_pairs)

    @cached_property
    def keys(self) -> np.ndarray:
        """One key per document, which changes with its text or its true labels."""
        return compute_labeled_keys(self.hashes, self.y_true)

    def with_legacy_pairs(self, pairs: HashPairs) -> Self:
        """Return a copy that has those of `pairs` that belong to its documents."""
        return replace(self, legacy_pairs=pairs[:, np.isin(pairs[0], self.hashes)])

    def to_legacy(self) -> Self:
        """Return a copy with legacy hashes, to match it with predictions of format 1."""
        hashes = to_legacy_hashes(self.hashes, self.legacy_pairs)
        return replace(self, hashes=hashes, legacy_pairs=create_empty_pairs())

    def sort_by_key(self) -> Self:
        """Return the rows in key order, which aligns two models' rows for the same documents."""
        return self[np.argsort(self.keys, kind="stable")]

    def save(self, path: Path) -> None:
        """Write the predictions to an `.npz` file."""
        np.savez_compressed(
            path,
            allow_pickle=False,
            format=FORMAT_VERSION,
            corpus=self.corpus_digest,
            hashes=self.hashes,
            legacy_pairs=self.legacy_pairs,
            nodes=self.y_true.shape[1],
            gold=self.y_true.nonzero(),
            chosen=self.y_pred.nonzero(),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read predictions that `save` wrote."""
        with np.load(path) as stored:
            check_format_version(path, int(stored["format"]), FORMAT_VERSION)
            shape = len(stored["hashes"]), int(stored["nodes"])
            y_true, y_pred = (
                sparse.csr_array((np.ones(indices.shape[1], bool), tuple(indices)), shape)
                for indices in (stored["gold"], stored["chosen"])
            )
            legacy_pairs = stored.get("legacy_pairs", create_empty_pairs())
            return cls(stored["hashes"], y_true, y_pred, str(stored["corpus"]), legacy_pairs)
