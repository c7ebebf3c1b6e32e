"""Flag text that is unlike the training data, by the mean IDF of its terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hdlflow.corpus.language import ANY_LANGUAGE, detect_foreign_language
from hdlflow.corpus.preprocessing import Preprocessor
from hdlflow.errors import InputError
from hdlflow.features.tfidf import TfidfVectorizer, compute_label_information
from hdlflow.features.tokenization import (
    ALPHANUMERIC_TOKENIZER,
    DEFAULT_TOKENIZER,
    TokenizedBatch,
    WordTokenizer,
    hash_words,
)
from hdlflow.models.base import LabeledTexts

EMPTY_FLAG = "empty"
FOREIGN_FLAG = "foreign"
UNFAMILIAR_FLAG = "unfamiliar"

# Larger samples change neither the calibration nor the out-of-distribution statistics.
_MAX_SAMPLE_SIZE = 20_000
_MAX_TERMS = 60_000
# Stop words make up at most these fractions of all term occurrences, and of the frequent terms.
_MAX_STOP_OCCURRENCE_FRACTION = 0.5
_MAX_STOP_TERM_FRACTION = 0.75
# The mean IDF of a short text varies more, so each count of distinct terms has its own reference.
_PREFIX_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128)
_MAX_CHARACTERS = 1000
_MIN_STANDARD_DEVIATION = 0.2
_LANGUAGE_CHECK_Z_SCORE = 2
_UNFAMILIAR_Z_SCORE = 3
# Flagged text gets no labels, and z-scores have a heavy tail. The deviations are therefore widened,
# by at most this factor, until only this fraction of the held-out texts is flagged.
_MAX_DEVIATION_FACTOR = 4 / 3
_FLAGGED_FRACTION = 0.002


@dataclass(frozen=True, repr=False)
class TermStatistics:
    """The vocabulary of the training documents.

    Attributes:
        tfidf: The tokenizer, the unigrams and their inverse document frequencies.
        information: How informative each is about the labels, shape (n_terms,). It is 0 for stop
            words, which are the least informative of the frequent terms.
    """

    tfidf: TfidfVectorizer
    information: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], y_true: np.ndarray) -> Self:
        """Compute the statistics of cleaned texts. `y_true` has shape (n_documents, n_nodes)."""
        try:
            tfidf, matrix = TfidfVectorizer.fit_transform(texts, _MAX_TERMS, use_bigrams=False)
        except InputError:
            # The documents share no term, which does not stop an encoder from learning.
            return cls(TfidfVectorizer.from_terms(["the"], [1], DEFAULT_TOKENIZER), np.ones(1))
        information = compute_label_information(matrix, y_true).astype(np.float32)
        counts = np.bincount(matrix.indices)
        ranked = np.argsort(information, kind="stable")
        # A rare term has low information only because it has few observations.
        ranked = ranked[counts[ranked] >= np.sqrt(len(texts))]
        ranked = ranked[: int(_MAX_STOP_TERM_FRACTION * len(ranked))]
        is_stop_word = counts[ranked].cumsum() <= _MAX_STOP_OCCURRENCE_FRACTION * counts.sum()
        information[ranked[is_stop_word]] = 0
        return cls(tfidf, information)

    @property
    def tokenizer(self) -> WordTokenizer:
        """The tokenizer that the terms come from."""
        return self.tfidf.tokenizer

    def get_idf(self, batch: TokenizedBatch) -> np.ndarray:
        """Return the IDF of each token. An unknown token gets the maximum plus 1."""
        return self._idf_table[self.tfidf.find_word_columns(batch.word_hashes)][batch.token_indices]

    def get_information(self, terms: Sequence[str]) -> list[float]:
        """Return the information of each term.

        An unknown number gets 0. Any other unknown term gets the median, because it may be
        informative to an encoder.
        """
        columns = self.tfidf.find_word_columns(hash_words(terms))
        defaults = [0 if term.isdigit() else self._median_information for term in terms]
        return np.where(columns >= 0, self.information[columns], defaults).tolist()

    @cached_property
    def _idf_table(self) -> np.ndarray:
        """The IDF of each column, and at index -1 that of an unknown token."""
        return np.append(self.tfidf.idf.astype(np.float64), float(self.tfidf.idf.max()) + 1)

    @cached_property
    def _median_information(self) -> float:
        return float(np.median(self.information))


@dataclass(frozen=True, repr=False)
class OutOfDistributionDetector:
    """Compares the mean IDF of a text's first distinct terms with that of held-out texts.

    `reference` has shape (n_prefix_lengths, 2): the mean and standard deviation on held-out texts.
    """

    term_statistics: TermStatistics
    reference: np.ndarray

    @classmethod
    def fit(cls, folds: Sequence[tuple[LabeledTexts, Sequence[str]]]) -> Self:
        """Fit on pairs of training examples and held-out texts.

        The term statistics are those of the first pair, and the reference pools all pairs.
        """
        statistics, prefix_sums = [], []
        for train, held_out_texts in folds:
            sample = train[sample_rows(len(train))]
            statistics.append(TermStatistics.fit(sample.texts, sample.y_true))
            texts = [held_out_texts[row] for row in sample_rows(len(held_out_texts))]
            prefix_sums.append(_sum_prefix_idf(statistics[-1], texts))
        sums, counts = map(np.concatenate, zip(*prefix_sums, strict=True))
        means = sums / counts.clip(min=1)
        means = means[counts[:, 0] > 0] if counts.any() else np.zeros((1, len(_PREFIX_LENGTHS)))
        deviations = means.std(axis=0).clip(min=_MIN_STANDARD_DEVIATION)
        reference = np.column_stack([means.mean(axis=0), deviations])
        z_scores = _standardize(sums, counts, reference)[counts[:, 0] > 0]
        factor = np.quantile(np.append(z_scores, 0), 1 - _FLAGGED_FRACTION) / _UNFAMILIAR_Z_SCORE
        reference[:, 1] *= np.clip(factor, 1, _MAX_DEVIATION_FACTOR)
        return cls(statistics[0], reference)

    def compute_z_scores(self, texts: Sequence[str]) -> np.ndarray:
        """Return the z-score of each text's mean IDF, against held-out texts of equal length."""
        return _standardize(*_sum_prefix_idf(self.term_statistics, texts), self.reference)

    def flag_texts(self, texts: Sequence[str], preprocessor: Preprocessor) -> list[str]:
        """Return the flag of each text that `preprocessor` cleaned, or ""."""
        if not preprocessor.reads_text:
            return ["" if text else EMPTY_FLAG for text in texts]
        language = preprocessor.language

        def flag_text(text: str, z_score: float) -> str:
            if not text:
                return EMPTY_FLAG
            check_language = z_score > _LANGUAGE_CHECK_Z_SCORE and language != ANY_LANGUAGE
            if check_language and detect_foreign_language(text, language):
                return FOREIGN_FLAG
            return UNFAMILIAR_FLAG if z_score > _UNFAMILIAR_Z_SCORE else ""

        return list(map(flag_text, texts, self.compute_z_scores(texts), strict=True))

    def blank_flagged_texts(self, texts: Sequence[str], preprocessor: Preprocessor) -> list[str]:
        """Replace each flagged text by "", which gets no labels."""
        flags = self.flag_texts(texts, preprocessor)
        return ["" if flag else text for text, flag in zip(texts, flags, strict=True)]

    def to_arrays(self) -> dict[str, Any]:
        """Return the detector's values by their stored keys."""
        return {
            **self.term_statistics.tfidf.to_arrays(),
            "information": self.term_statistics.information,
            "usual": self.reference,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`. The arrays of format 1 have the terms as text."""
        if "words" in arrays:
            terms = str(arrays["words"]).split()
            tfidf = TfidfVectorizer.from_terms(terms, arrays["idf"], ALPHANUMERIC_TOKENIZER)
        else:
            tfidf = TfidfVectorizer.from_arrays(arrays)
        return cls(TermStatistics(tfidf, arrays["information"]), arrays["usual"])


def sample_rows(row_count: int) -> np.ndarray:
    """Return a fixed, sorted sample of row indices that is large enough for calibration."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:_MAX_SAMPLE_SIZE])


def _standardize(sums: np.ndarray, counts: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the z-scores of a result of `_sum_prefix_idf`."""
    term_counts = counts[:, -1].clip(min=1)
    mean, deviation = (
        np.interp(np.log(term_counts), np.log(_PREFIX_LENGTHS), column) for column in reference.T
    )
    return (sums[:, -1] / term_counts - mean) / deviation


def _sum_prefix_idf(
    term_statistics: TermStatistics, texts: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the summed IDF and the count of each text's first distinct terms.

    Both arrays have shape (n_documents, n_prefix_lengths).
    """
    sums, counts = [], []
    prefixes = [text[:_MAX_CHARACTERS] for text in texts]
    for batch in TokenizedBatch.iter_batches(prefixes, term_statistics.tokenizer):
        distinct = batch.drop_repeated_tokens()
        lengths = np.bincount(distinct.row_indices, minlength=distinct.text_count)
        idf = np.zeros((distinct.text_count, lengths.max(initial=_PREFIX_LENGTHS[-1])))
        idf[np.arange(idf.shape[1]) < lengths[:, None]] = term_statistics.get_idf(distinct)
        sums.append(idf.cumsum(axis=1)[:, np.subtract(_PREFIX_LENGTHS, 1)])
        counts.append(np.minimum(lengths[:, None], _PREFIX_LENGTHS))
    return np.concatenate(sums), np.concatenate(counts)
