"""TF-IDF of texts, and of sparse features in the `id:value` format of the LSHTC files.

A term is represented by a uint64 key, and never stored as text. The key of a unigram is its hash
with the highest bit set. The key of a bigram is its hash, truncated so far that many pairs of words
share it: otherwise, trying all pairs of a dictionary would recover the training sentences.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import kl_div

from hdlflow.errors import InputError
from hdlflow.features.base import Vectorizer
from hdlflow.features.tokenization import (
    ALPHANUMERIC_TOKENIZER,
    DEFAULT_TOKENIZER,
    TOKENIZERS,
    TokenizedBatch,
    WordTokenizer,
    hash_pairs,
    hash_words,
)
from hdlflow.io.storage import compute_digest, read_json, write_json
from hdlflow.runtime.parallel import compute_in_batches

MAX_TERMS = 200_000
_TFIDF_FILE = "tfidf.json"
_MAX_BIGRAM_BITS = 63
_UNIGRAM_FLAG = np.uint64(1 << _MAX_BIGRAM_BITS)
# Beyond the bits that enumerate the bigrams. One in 64 to 128 other pairs of words matches a key.
_EXTRA_BIGRAM_BITS = 6
_MIN_UNIGRAM_DOCUMENTS = 2
# The terms of a sentence in two documents have equal weights, which would single them out.
_MIN_BIGRAM_DOCUMENTS = 3
# Smoothing: each term is counted in this many additional documents with the average label
# distribution, so that chance co-occurrences have little effect.
_PRIOR_DOCUMENTS = 20
_MIN_INFORMATION = 1e-6
_FEATURES_FILE = "numbered.npz"


@dataclass(frozen=True, eq=False, repr=False)
class TfidfVectorizer(Vectorizer):
    """Sublinear term frequency times smoothed IDF, with L2-normalized rows.

    Attributes:
        keys: The key of each column's term. `fit_transform` sorts them, so that their order
            reveals nothing.
        idf: The weight of each column, float32.
        tokenizer: Splits a text into words.
        bigram_bits: The length of a bigram's key.
    """

    kind = "tfidf"

    keys: np.ndarray
    idf: np.ndarray
    tokenizer: WordTokenizer
    bigram_bits: int

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def digest(self) -> str:
        """A hash of the settings, the terms and their weights."""
        settings = f"{self.tokenizer.name} {self.bigram_bits}"
        return compute_digest(settings, self.keys.tobytes(), self.idf.tobytes())

    @classmethod
    def from_terms(
        cls, terms: Sequence[str], idf: Sequence[float] | np.ndarray, tokenizer: WordTokenizer
    ) -> Self:
        """Hash a vocabulary such as `["rate", "tax rate"]`, without truncation or reordering."""
        words = [word for term in terms for word in term.partition(" ")[::2]]
        first, second = hash_words(words).reshape(-1, 2).T
        is_bigram = np.fromiter(map(bool, words[1::2]), bool)
        keys = np.where(is_bigram, hash_pairs(first, second) >> 1, first | _UNIGRAM_FLAG)
        return cls(keys, np.array(idf, np.float32), tokenizer, _MAX_BIGRAM_BITS)

    @classmethod
    def fit_transform(
        cls, texts: Sequence[str], max_terms: int, use_bigrams: bool = True
    ) -> tuple[Self, sparse.csr_array]:
        """Learn the `max_terms` most frequent words of two or more texts, and bigrams of three.

        Returns:
            The vectorizer, and the features of `texts`, of shape `(n_documents, n_terms)`.
        """
        batches = list(TokenizedBatch.iter_batches(texts, DEFAULT_TOKENIZER))
        keys, term_counts, document_counts = _count_terms(batches, use_bigrams)
        is_bigram = keys < _UNIGRAM_FLAG
        min_counts = np.where(is_bigram, _MIN_BIGRAM_DOCUMENTS, _MIN_UNIGRAM_DOCUMENTS)
        candidates = np.flatnonzero(document_counts >= min_counts)
        if not len(candidates):
            raise InputError("Cannot build a vocabulary: no word occurs in two training documents.")
        # Ties go to unigrams, so that the words of a selected bigram are selected too.
        ranking = np.lexsort((is_bigram[candidates], -term_counts[candidates]))
        selected = candidates[ranking[:max_terms]]
        keys, is_bigram = keys[selected], is_bigram[selected]
        bigram_bits = int(is_bigram.sum()).bit_length() + _EXTRA_BIGRAM_BITS
        keys[is_bigram] >>= _MAX_BIGRAM_BITS - bigram_bits
        # Bigrams with one key share a column, which has the IDF of the most frequent.
        keys, first_indices = np.unique(keys, return_index=True)
        document_counts = document_counts[selected[first_indices]]
        ratios = np.float32(len(texts) + 1) / (document_counts + 1).astype(np.float32)
        vectorizer = cls(keys, np.log(ratios) + 1, DEFAULT_TOKENIZER, bigram_bits)
        return vectorizer, vectorizer._transform_batches(batches)

    def transform(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return the features, of shape `(n_documents, n_terms)`."""
        return self._transform_batches(TokenizedBatch.iter_batches(texts, self.tokenizer))

    def find_word_columns(self, word_hashes: np.ndarray) -> np.ndarray:
        """Return the column of each word, or -1 if it is not in the vocabulary."""
        return self._find_columns(word_hashes | _UNIGRAM_FLAG)

    @cached_property
    def _sorted_keys_and_columns(self) -> tuple[np.ndarray, np.ndarray]:
        columns = np.argsort(self.keys).astype(np.int32)
        return self.keys[columns], columns

    def _find_columns(self, keys: np.ndarray) -> np.ndarray:
        sorted_keys, sorted_columns = self._sorted_keys_and_columns
        # Binary searches for sorted keys stay in the CPU cache.
        order, columns = np.argsort(keys), np.empty(len(keys), np.int32)
        keys = keys[order]
        indices = np.minimum(sorted_keys.searchsorted(keys), len(self) - 1)
        columns[order] = np.where(sorted_keys[indices] == keys, sorted_columns[indices], -1)
        return columns

    def _transform_batches(self, batches: Iterable[TokenizedBatch]) -> sparse.csr_array:
        matrices = []
        for batch in batches:
            word_columns = self.find_word_columns(batch.word_hashes)[batch.token_indices]
            rows = batch.row_indices
            is_bigram = rows[1:] == rows[:-1]
            if self.bigram_bits < _MAX_BIGRAM_BITS:
                # With an unknown word, a truncated key can only be a false match.
                is_bigram &= (word_columns[1:] >= 0) & (word_columns[:-1] >= 0)
            bigram_keys = _build_bigram_keys(batch, self.bigram_bits)[is_bigram]
            columns = np.concatenate([word_columns, self._find_columns(bigram_keys)])
            rows, is_known = np.concatenate([rows, rows[1:][is_bigram]]), columns >= 0
            entries = np.ones(is_known.sum(), np.float32), (rows[is_known], columns[is_known])
            matrix = sparse.csr_array(entries, shape=(batch.text_count, len(self)))
            matrix.data = (1 + np.log(matrix.data)) * self.idf[matrix.indices]
            matrices.append(_normalize_rows(matrix))
        return matrices[0] if len(matrices) == 1 else sparse.vstack(matrices, format="csr")

    def to_arrays(self) -> dict[str, Any]:
        """Return the vectorizer's values by their stored names."""
        settings = {"tokenizer": self.tokenizer.name, "bigram_bits": self.bigram_bits}
        return {"term_keys": self.keys, "idf": self.idf} | settings

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Invert `to_arrays`. Lists are accepted in place of arrays."""
        keys, idf = np.array(arrays["term_keys"], np.uint64), np.array(arrays["idf"], np.float32)
        return cls(keys, idf, TOKENIZERS[str(arrays["tokenizer"])], int(arrays["bigram_bits"]))

    def save(self, directory: Path) -> None:
        """Write the settings, the keys and their weights to `directory`."""
        stored = {name: np.asarray(value).tolist() for name, value in self.to_arrays().items()}
        write_json(directory / _TFIDF_FILE, stored)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a vectorizer that `save` wrote, or one of format 1, which has its terms as text."""
        stored = read_json(directory / _TFIDF_FILE)
        if "terms" in stored:
            return cls.from_terms(stored["terms"], stored["idf"], ALPHANUMERIC_TOKENIZER)
        return cls.from_arrays(stored)


def apply_supervised_weights(
    tfidf: TfidfVectorizer, matrix: sparse.csr_array, y_true: np.ndarray
) -> tuple[TfidfVectorizer, sparse.csr_array]:
    """Multiply the weight of each term by the square root of its label information.

    Returns:
        A new vectorizer with the same terms, and `matrix`, which is reweighted in place.
    """
    information = compute_label_information(matrix, y_true).clip(min=_MIN_INFORMATION)
    weights = np.sqrt(information, dtype=np.float32)
    matrix.data *= weights[matrix.indices]
    return replace(tfidf, idf=tfidf.idf * weights), _normalize_rows(matrix)


def compute_label_information(matrix: sparse.csr_array, y_true: np.ndarray) -> np.ndarray:
    """Compute each term's KL divergence of its documents' label frequencies from the overall ones.

    Args:
        matrix: Term weights, of shape `(n_documents, n_terms)`.
        y_true: Labels, of shape `(n_documents, n_nodes)`.
    """
    occurrences = sparse.csr_array((matrix > 0).T)
    labels, priors = sparse.csr_array(y_true, dtype=np.float32), y_true.mean(axis=0)

    def compute_batch(terms: slice) -> np.ndarray:
        pairs = (occurrences[terms] @ labels).tocoo()
        totals = np.diff(occurrences[terms].indptr).astype(np.float32) + _PRIOR_DOCUMENTS
        # Most terms never co-occur with most nodes. The divergence of such a pair is this base
        # times the node's prior, so only the co-occurring pairs need a correction.
        base = kl_div(_PRIOR_DOCUMENTS / totals, 1)
        expected = priors[pairs.col]
        observed = (pairs.data + _PRIOR_DOCUMENTS * expected) / totals[pairs.row]
        corrections = kl_div(observed, expected) - base[pairs.row] * expected
        return base * priors.sum() + np.bincount(pairs.row, corrections, len(totals))

    return compute_in_batches(compute_batch, matrix.shape[1]).clip(min=0)


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    """Scale each row to unit L2 norm, in place."""
    matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
    return matrix


def _build_bigram_keys(batch: TokenizedBatch, bit_count: int) -> np.ndarray:
    """Return the key of each pair of adjacent tokens, including the pairs that span two texts."""
    hashes = batch.word_hashes[batch.token_indices]
    return hash_pairs(hashes[:-1], hashes[1:]) >> (64 - bit_count)


def _count_terms(batches: Sequence[TokenizedBatch], use_bigrams: bool) -> tuple[np.ndarray, ...]:
    """Return each term's untruncated key, occurrence count and document count.

    The two halves of `batches` are counted recursively and merged, which bounds memory use.
    """
    if len(batches) == 1:
        (batch,) = batches
        keys, rows = (batch.word_hashes | _UNIGRAM_FLAG)[batch.token_indices], batch.row_indices
        if use_bigrams:
            is_bigram = rows[1:] == rows[:-1]
            keys = np.concatenate([keys, _build_bigram_keys(batch, _MAX_BIGRAM_BITS)[is_bigram]])
            rows = np.concatenate([rows, rows[1:][is_bigram]])
        keys, terms, term_counts = np.unique(keys, return_inverse=True, return_counts=True)
        shape = len(keys), batch.text_count
        mask = sparse.csr_array((np.ones(len(rows), bool), (terms, rows)), shape)
        return keys, term_counts.astype(np.int32), np.diff(mask.indptr).astype(np.int32)
    middle = len(batches) // 2
    halves = (_count_terms(half, use_bigrams) for half in (batches[:middle], batches[middle:]))
    keys, *counts = map(np.concatenate, zip(*halves, strict=True))
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.diff(keys, prepend=~keys[:1]))
    return keys[starts], *(np.add.reduceat(part[order], starts, dtype=np.int32) for part in counts)


@dataclass(frozen=True, repr=False)
class SparseCountVectorizer(Vectorizer):
    """Signed `log(1 + |value|)` times IDF, with L2-normalized rows. Suits fractions and counts.

    Attributes:
        feature_ids: The id of each column, in ascending order.
        idf: The weight of each column.
    """

    kind = "numbered"

    feature_ids: np.ndarray
    idf: np.ndarray

    @classmethod
    def fit_transform(cls, texts: Sequence[str], max_terms: int) -> tuple[Self, sparse.csr_array]:
        """Learn the `max_terms` most frequent features that occur in at least two texts.

        Returns:
            The vectorizer, and the features of `texts`, of shape `(n_documents, n_features)`.
        """
        rows, ids, values = _parse_entries(texts)
        unique_ids, counts = np.unique(ids, return_counts=True)
        most_frequent = np.sort(np.argsort(-counts, kind="stable")[:max_terms])
        selected = most_frequent[counts[most_frequent] > 1]
        if not len(selected):
            raise InputError("No feature occurs in two training documents.")
        idf = 1 + np.log((1 + len(texts)) / (1 + counts[selected]))
        vectorizer = cls(unique_ids[selected], idf)
        return vectorizer, vectorizer._build_matrix(rows, ids, values, len(texts))

    def transform(self, texts: Sequence[str]) -> sparse.csr_array:
        """Return the features, of shape `(n_documents, n_features)`. Unknown ids are ignored."""
        return self._build_matrix(*_parse_entries(texts), len(texts))

    def _build_matrix(
        self, rows: np.ndarray, ids: np.ndarray, values: np.ndarray, row_count: int
    ) -> sparse.csr_array:
        columns = np.searchsorted(self.feature_ids, ids).clip(max=len(self.idf) - 1)
        mask = (self.feature_ids[columns] == ids) & (values != 0)
        rows, columns, values = rows[mask], columns[mask], values[mask]
        weights = np.sign(values) * np.log1p(np.abs(values)) * self.idf[columns]
        weights /= np.sqrt(np.bincount(rows, weights**2, row_count))[rows]
        indices = rows.astype(np.int32), columns.astype(np.int32)
        return sparse.csr_array((weights.astype(np.float32), indices), (row_count, len(self.idf)))

    def save(self, directory: Path) -> None:
        """Write the feature ids and their weights to `directory`."""
        np.savez(directory / _FEATURES_FILE, numbers=self.feature_ids, idf=self.idf)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a vectorizer that `save` wrote."""
        with np.load(directory / _FEATURES_FILE) as stored:
            return cls(stored["numbers"], stored["idf"])


def _parse_entries(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row index, the feature id and the value of each `id:value` entry."""
    arrays = [np.array(text.replace(":", " ").split(), dtype=float) for text in texts]
    rows = np.repeat(np.arange(len(texts)), [len(array) // 2 for array in arrays])
    ids, values = np.concatenate([np.empty(0), *arrays]).reshape(-1, 2).T
    return rows, ids.astype(np.int64), values
