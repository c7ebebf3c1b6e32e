"""The interface of a vectorizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Protocol, Self

import numpy as np
from scipy import sparse

type Matrix = np.ndarray | sparse.csr_array


class Vectorizer(Protocol):
    """A fitted transformation of texts into a feature matrix.

    Attributes:
        kind: The key under which a stored model records the class. It never changes.
        requirements: The additional packages that serving needs.
    """

    kind: ClassVar[str]
    requirements: ClassVar[tuple[str, ...]] = ()

    def transform(self, texts: Sequence[str]) -> Matrix:
        """Return the features, of shape `(n_documents, n_features)`."""

    def save(self, directory: Path) -> None:
        """Write the vectorizer's files to `directory`."""

    def with_cache(self, enabled: bool) -> Self:
        """Return a vectorizer that does or does not cache on disk: `self` if it has no cache."""
        return self
