"""Explain a label by the phrases that raise its score, and by similar documents that have it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import sparse

from hdlflow.corpus.hashing import hash_texts
from hdlflow.corpus.preprocessing import join_text_columns
from hdlflow.features.tfidf import MAX_TERMS, TfidfVectorizer
from hdlflow.features.tokenization import WordTokenizer
from hdlflow.inference.out_of_distribution import TermStatistics
from hdlflow.thresholding.calibration import to_log_odds

if TYPE_CHECKING:
    from hdlflow.corpus.dataset import Dataset

# Each candidate phrase costs one more prediction.
_MAX_CANDIDATE_PHRASES = 24
_MAX_PHRASE_WORDS = 3
_MAX_PART_CHARACTERS = 20_000
# Enough characters on each side of a phrase to tell whether it starts or ends inside a token.
_CONTEXT_CHARACTERS = 8
# In log-odds. A smaller change is within the noise of an 8-bit encoder.
_MIN_IMPORTANCE = 0.05
# As a fraction of the most important phrase's importance.
_MIN_RELATIVE_IMPORTANCE = 0.2
_MAX_RESULTS_PER_LABEL = 3
_MIN_SIMILARITY = 0.05
_MAX_TITLE_CHARACTERS = 120


@dataclass(frozen=True, repr=False)
class PhraseAttribution:
    """The importance of one document's phrases for each node.

    `importances` has shape (n_phrases, n_nodes): the decrease in log-odds without the phrase.
    """

    phrases: list[str]
    importances: np.ndarray

    @classmethod
    def from_occlusion(
        cls,
        text: str,
        phrases: Sequence[str],
        score_function: Callable[[list[str]], np.ndarray],
        tokenizer: WordTokenizer,
    ) -> Self:
        """Score the cleaned `text` once in full, and once without each phrase that it contains."""
        occluded = {phrase: remove_phrase(text, phrase, tokenizer) for phrase in phrases}
        occluded = {phrase: rest for phrase, rest in occluded.items() if rest != text}
        log_odds = to_log_odds(score_function([text, *occluded.values()]))
        return cls(list(occluded), log_odds[0] - log_odds[1:])

    def get_top_phrases(self, node: int) -> list[str]:
        """Return up to three phrases that raise the node's score, the most important first."""
        importances = self.importances[:, node]
        threshold = max(_MIN_IMPORTANCE, _MIN_RELATIVE_IMPORTANCE * importances.max(initial=0))
        top_indices = np.argsort(-importances, kind="stable")[:_MAX_RESULTS_PER_LABEL]
        return [self.phrases[index] for index in top_indices if importances[index] >= threshold]


@dataclass(frozen=True, repr=False)
class SimilarDocumentIndex:
    """A TF-IDF index of a labeled corpus that the user supplies.

    `term_matrix` has shape (n_terms, n_documents), and `label_matrix` (n_nodes, n_documents).
    """

    vectorizer: TfidfVectorizer
    term_matrix: sparse.csr_array
    label_matrix: sparse.csr_array
    titles: list[str]
    hashes: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Index the labeled documents of all splits."""
        rows = dataset.get_labeled_rows("all")
        texts = join_text_columns(rows)
        vectorizer, matrix = TfidfVectorizer.fit_transform(texts, MAX_TERMS)
        y_true = dataset.taxonomy.encode_sparse(rows["labels"])
        titles = [
            f"{id_}: {(title or text)[:_MAX_TITLE_CHARACTERS]}"
            for id_, title, text in zip(rows["id"], rows.get("title", texts), texts, strict=True)
        ]
        return cls(vectorizer, matrix.T.tocsr(), y_true.T.tocsr(), titles, hash_texts(texts))

    def query(self, cleaned_text: str, node_indices: Sequence[int]) -> list[list[str]]:
        """Return for each node up to three of its most similar documents, as "id: title".

        A document with the same text as `cleaned_text` is excluded.
        """
        similarity = (self.vectorizer.transform([cleaned_text]) @ self.term_matrix).toarray()[0]
        similarity[self.hashes == hash_texts([cleaned_text])] = 0

        def find_nearest(rows: np.ndarray) -> list[str]:
            top_rows = rows[np.argsort(-similarity[rows], kind="stable")[:_MAX_RESULTS_PER_LABEL]]
            return [self.titles[row] for row in top_rows if similarity[row] >= _MIN_SIMILARITY]

        return [find_nearest(self.label_matrix[[node]].indices) for node in node_indices]


def extract_phrases(parts: Iterable[str], term_statistics: TermStatistics) -> list[str]:
    """Return the most informative phrases of a document's text columns, in lower case."""
    totals: Counter[str] = Counter()
    for part in parts:
        for phrase, information in _iter_phrases(part[:_MAX_PART_CHARACTERS], term_statistics):
            totals[phrase] += information  # type: ignore[assignment]
    return [phrase for phrase, _ in totals.most_common(_MAX_CANDIDATE_PHRASES)]


def find_phrase_spans(
    text: str, phrase: str, tokenizer: WordTokenizer
) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each whole-word, case-insensitive occurrence of `phrase`."""
    for match in re.finditer(re.escape(phrase), text, re.IGNORECASE):
        start, end = match.span()
        context = max(start - _CONTEXT_CHARACTERS, 0), end + _CONTEXT_CHARACTERS
        words = list(tokenizer.pattern.finditer(text, *context))
        if start in (word.start() for word in words) and end in (word.end() for word in words):
            yield start, end


def remove_phrase(text: str, phrase: str, tokenizer: WordTokenizer) -> str:
    """Return `text` without the occurrences of `phrase`, with whitespace normalized."""
    bounds = [0, *chain.from_iterable(find_phrase_spans(text, phrase, tokenizer)), len(text)]
    segments = (text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
    return " ".join(" ".join(segments).split())


def _iter_phrases(text: str, term_statistics: TermStatistics) -> Iterator[tuple[str, float]]:
    """Yield each phrase with its summed information.

    Stop words, unknown numbers and punctuation delimit runs of words. A long run is split evenly.
    """
    words = list(term_statistics.tokenizer.pattern.finditer(text))
    information = term_statistics.get_information([word[0].lower() for word in words])
    runs: list[list[int]] = []
    for index in np.flatnonzero(information).tolist():
        if not runs or text[words[runs[-1][-1]].end() : words[index].start()] not in ("", " ", "-"):
            runs.append([])
        runs[-1].append(index)
    for run in runs:
        for indices in np.array_split(run, math.ceil(len(run) / _MAX_PHRASE_WORDS)):
            phrase = text[words[indices[0]].start() : words[indices[-1]].end()]
            yield phrase.lower(), sum(information[index] for index in indices)
