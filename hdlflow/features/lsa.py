"""Latent semantic analysis (LSA): a dense projection of TF-IDF features, as input to a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy import sparse

from hdlflow.features.tfidf import TfidfVectorizer, compute_label_information

MAX_TERMS = 30_000
MAX_COMPONENTS = 1024
# The first words of a text are its title or lead sentence. They are added again with this weight.
_PREFIX_WORDS = 12
_PREFIX_WEIGHT = 0.3
# More documents do not change the terms and their weights, or the leading components.
_MAX_TFIDF_DOCUMENTS = 100_000
_MAX_SVD_DOCUMENTS = 30_000
_COMPONENTS_FILE = "topics.npy"


@dataclass(frozen=True, repr=False)
class LsaVectorizer:
    """Projects TF-IDF features onto their leading singular vectors.

    Attributes:
        tfidf: The vectorizer of the terms.
        components: Of shape `(n_terms, n_components)`. The dtype is float32, and every value is
            exactly representable in float16.
    """

    tfidf: TfidfVectorizer
    components: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], y_true: np.ndarray, seed: int) -> Self:
        """Fit with supervised term weights, so that the components model the informative terms."""
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        order = np.random.default_rng(seed).permutation(len(texts))
        tfidf_rows, svd_rows = np.sort(order[:_MAX_TFIDF_DOCUMENTS]), order[:_MAX_SVD_DOCUMENTS]
        tfidf, matrix = TfidfVectorizer.fit_transform([texts[row] for row in tfidf_rows], MAX_TERMS)
        weights = np.sqrt(compute_label_information(matrix, y_true[tfidf_rows]), dtype=np.float32)
        matrix = matrix[tfidf_rows.searchsorted(svd_rows)]
        matrix = matrix + _transform_prefixes(tfidf, [texts[row] for row in svd_rows])
        matrix = normalize(matrix @ sparse.diags_array(weights))
        # With as many components as documents, a network would only memorize the training set.
        rank = max(1, min(MAX_COMPONENTS, len(texts) // 4, len(tfidf)))
        components = (randomized_svd(matrix, rank, n_iter=2, random_state=seed)[2] * weights).T
        return cls(tfidf, np.ascontiguousarray(components.astype(np.float16), dtype=np.float32))

    def transform(self, texts: Sequence[str]) -> np.ndarray:
        """Return the features, of shape `(n_documents, n_components)`."""
        matrix = self.tfidf.transform(texts) + _transform_prefixes(self.tfidf, texts)
        return matrix @ self.components

    def save(self, directory: Path) -> None:
        """Write the terms and the components to `directory`."""
        self.tfidf.save(directory)
        np.save(directory / _COMPONENTS_FILE, self.components.astype(np.float16))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a vectorizer that `save` wrote."""
        components = np.load(directory / _COMPONENTS_FILE).astype(np.float32)
        return cls(TfidfVectorizer.load(directory), components)


def _transform_prefixes(tfidf: TfidfVectorizer, texts: Sequence[str]) -> sparse.csr_array:
    prefixes = [" ".join(text.split(maxsplit=_PREFIX_WORDS)[:_PREFIX_WORDS]) for text in texts]
    return _PREFIX_WEIGHT * tfidf.transform(prefixes)
