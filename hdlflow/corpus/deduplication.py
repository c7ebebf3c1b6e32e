"""Detection of duplicates and near-duplicates among cleaned documents, in near-linear time.

Duplicates are equal up to letter case, whitespace and punctuation. Near-duplicates are versions
of one work, such as a working paper and its journal article.
"""

import re
import string
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from hdlflow.corpus.hashing import compute_fingerprints
from hdlflow.corpus.preprocessing import SPARSE_FEATURES, iter_joined_texts
from hdlflow.corpus.splits import SPLIT_FRACTIONS
from hdlflow.runtime.parallel import iter_batches

_MIN_ABSTRACT_LENGTH = 150
# An abstract with more titles is a publisher's boilerplate, not one retitled document.
_MAX_TITLES_PER_ABSTRACT = 3

# The sketch of a text is its word trigrams with the smallest hashes (bottom-k MinHash).
_SKETCH_SIZE = 64
_MIN_SHARED_FRACTION = 0.35
_MIN_SHARED_TRIGRAMS = 10
# A more frequent trigram belongs to a stock phrase or to a large cluster. Not comparing all pairs
# that share one bounds the running time.
_MAX_DOCUMENT_FREQUENCY = 20
# Texts that share frequent trigrams must have nearly the same words, and not only boilerplate.
_MIN_SHARED_WORD_FRACTION = 0.85
_MIN_SHARED_TITLE_FRACTION = 0.5
_MAX_CANDIDATES_PER_DOCUMENT = 3
# Short or frequent titles, such as "Comment" and "Introduction", do not identify a work.
_MIN_TITLE_WORDS = 5
_MAX_DOCUMENTS_PER_TITLE = 5
# A large group with a greater fraction of the corpus consists of distinct texts from a template.
_MAX_GROUP_FRACTION = SPLIT_FRACTIONS[0]
_MAX_SHORT_TEXT_GROUP_FRACTION = 0.1
_MAX_SHORT_TEXT_TRIGRAMS = 30
# Fewer groups cannot fill the three splits.
_MIN_GROUP_COUNT = 4
# A character of a script without spaces: Chinese, Japanese, Thai, Lao, Tibetan, Myanmar or Khmer.
_UNSPACED_CHARACTER = re.compile(
    "([\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff])"
)
_ROW_BITS = 26
_BATCH_SIZE = 10_000
_PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


def find_document_groups(documents: pd.DataFrame) -> np.ndarray:
    """Return keys with shape `(n_documents,)` that duplicates and near-duplicates share."""
    keys = compute_duplicate_keys(documents)
    rows = pd.Series(np.arange(len(documents)))
    duplicate_pairs = np.stack([rows, rows.groupby(keys).transform("first")])
    near_duplicate_pairs = np.stack([rows, find_first_near_duplicates(documents)])
    first_rows, _ = _find_components([duplicate_pairs, near_duplicate_pairs], len(documents))
    return keys[first_rows]


def merge_groups(keys: np.ndarray, user_groups: Iterable[str] | None) -> np.ndarray:
    """Return `keys`, made equal for the rows that share a value of `user_groups` other than ""."""
    if user_groups is None:
        return keys
    rows, values = pd.Series(np.arange(len(keys))), np.array(list(user_groups), object)
    key_pairs = np.stack([rows, rows.groupby(keys).transform("first")])
    user_pairs = np.stack([rows, rows.groupby(values).transform("first")])[:, values != ""]
    return keys[_find_components([key_pairs, user_pairs], len(keys))[0]]


def compute_duplicate_keys(documents: pd.DataFrame) -> np.ndarray:
    """Return keys that documents share if their texts, or their long abstracts, are duplicates."""
    keys = pd.Series(compute_fingerprints(iter_joined_texts(documents)), documents.index)
    if "abstract" in documents:
        abstracts = documents["abstract"]
        by_abstract = keys.groupby(pd.Index(compute_fingerprints(abstracts)))
        is_long = abstracts.map(len) >= _MIN_ABSTRACT_LENGTH
        is_specific = by_abstract.transform("nunique") <= _MAX_TITLES_PER_ABSTRACT
        keys = keys.mask(is_long & is_specific, by_abstract.transform("first"))
    return keys.to_numpy()


def find_first_near_duplicates(documents: pd.DataFrame) -> np.ndarray:
    """Return the position of each document's first near-duplicate, which may be itself.

    A cluster that dominates the corpus comes from a template, and is not grouped.
    """
    rows = np.arange(len(documents))
    if SPARSE_FEATURES in documents:
        return rows
    trigram_rows, frequencies = _index_trigrams(documents)
    sketch_sizes = np.bincount(trigram_rows, minlength=len(documents))
    pairs = [
        *_iter_rare_trigram_pairs(trigram_rows, frequencies, len(documents)),
        *_iter_frequent_trigram_pairs(documents, trigram_rows, frequencies, sketch_sizes),
        _find_equal_title_pairs(documents),
    ]
    first_rows, group_sizes = _find_components(pairs, len(documents))
    is_short = np.bincount(first_rows, sketch_sizes)[first_rows] < (
        _MAX_SHORT_TEXT_TRIGRAMS * group_sizes
    )
    max_sizes = len(rows) * np.where(is_short, _MAX_SHORT_TEXT_GROUP_FRACTION, _MAX_GROUP_FRACTION)
    is_template = group_sizes > max_sizes.clip(min=_MAX_DOCUMENT_FREQUENCY)
    if len(np.unique(first_rows)) < _MIN_GROUP_COUNT:
        is_template = group_sizes >= _MIN_GROUP_COUNT
    return np.where(is_template, rows, first_rows)


def _find_components(pairs: list[np.ndarray], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row and the size of each row's connected component.

    Each array of `pairs` holds edges, with shape `(2, n_pairs)`.
    """
    edges = np.hstack(pairs)
    graph = sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), (row_count, row_count))
    components = sparse.csgraph.connected_components(graph, directed=False)[1]
    _, first_rows, sizes = np.unique(components, return_index=True, return_counts=True)
    return first_rows[components], sizes[components]


def _find_equal_title_pairs(documents: pd.DataFrame) -> np.ndarray:
    titles = documents["title"].tolist() if "title" in documents else []
    long_rows = [row for row, title in enumerate(titles) if _count_words(title) >= _MIN_TITLE_WORDS]
    rows = pd.Series(long_rows, compute_fingerprints(titles[row] for row in long_rows), dtype=int)
    by_title = rows.groupby(level=0)
    pairs = np.stack([rows, by_title.transform("first")])
    return pairs[:, by_title.transform("size") <= _MAX_DOCUMENTS_PER_TITLE]


def _iter_rare_trigram_pairs(
    rows: np.ndarray, frequencies: np.ndarray, row_count: int
) -> Iterator[np.ndarray]:
    """Yield the pairs that share a large fraction of their rare trigrams."""
    is_rare = frequencies <= _MAX_DOCUMENT_FREQUENCY
    rare_counts = np.bincount(rows[np.repeat(is_rare, frequencies)], minlength=row_count)
    postings = _build_postings(rows, frequencies, is_rare & (frequencies > 1), row_count)
    sketches = postings.T.tocsr()
    for batch in iter_batches(row_count, _BATCH_SIZE):
        shared_counts = (sketches[batch] @ postings).tocoo()
        left, right = shared_counts.row + batch.start, shared_counts.col
        is_similar = _is_similar(shared_counts.data, rare_counts[left], rare_counts[right])
        yield np.stack([left, right])[:, (left < right) & is_similar]


def _iter_frequent_trigram_pairs(
    documents: pd.DataFrame, rows: np.ndarray, frequencies: np.ndarray, sketch_sizes: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield pairs that connect each cluster whose trigrams are frequent because of its size.

    A document is only compared with the previous document of each of its trigrams.
    """
    row_count = len(documents)
    frequent_counts = np.bincount(
        rows[np.repeat(frequencies > _MAX_DOCUMENT_FREQUENCY, frequencies)], minlength=row_count
    )
    candidate_rows = np.flatnonzero(frequent_counts >= _MIN_SHARED_TRIGRAMS)
    if not len(candidate_rows):
        return
    postings = _build_postings(rows, frequencies, frequencies > 1, row_count)
    sketches = postings.T.tocsr()
    postings = postings[frequencies[frequencies > 1] > _MAX_DOCUMENT_FREQUENCY][:, candidate_rows]
    members, trigrams = candidate_rows[postings.indices], postings.tocoo().row
    is_adjacent = trigrams[1:] == trigrams[:-1]
    entries = (
        np.ones(is_adjacent.sum(), bool),
        (members[1:][is_adjacent], members[:-1][is_adjacent]),
    )
    previous_rows = sparse.csr_array(entries, (row_count, row_count))
    texts = dict(
        zip(candidate_rows, iter_joined_texts(documents.iloc[candidate_rows]), strict=True)
    )
    for batch in iter_batches(row_count, _BATCH_SIZE):
        left, right = previous_rows[batch].nonzero()
        left = left + batch.start
        counts = sketches[left].multiply(sketches[right]).sum(axis=1)
        pairs = pd.DataFrame({"left": left, "right": right, "count": counts})
        pairs = pairs[_is_similar(counts, sketch_sizes[left], sketch_sizes[right])]
        pairs = pairs.sort_values("count", ascending=False, kind="stable")
        best = (
            pairs.groupby("left").head(_MAX_CANDIDATES_PER_DOCUMENT)[["left", "right"]].to_numpy()
        )
        yield best[[_have_same_words(documents, texts, *pair) for pair in best]].T


def _is_similar(
    shared_counts: np.ndarray, sizes: np.ndarray, other_sizes: np.ndarray
) -> np.ndarray:
    min_counts = _MIN_SHARED_FRACTION * np.maximum(sizes, other_sizes)
    return shared_counts >= min_counts.clip(min=_MIN_SHARED_TRIGRAMS)


def _have_same_words(documents: pd.DataFrame, texts: dict[Any, str], left: int, right: int) -> bool:
    if _compute_word_overlap(texts[left], texts[right]) < _MIN_SHARED_WORD_FRACTION:
        return False
    # One abstract under unrelated titles is a publisher's boilerplate.
    if "title" in documents and "abstract" in documents:
        titles, abstracts = documents["title"].array, documents["abstract"].array
        if abstracts[left] == abstracts[right] != "" and titles[left] != titles[right]:
            return _compute_word_overlap(titles[left], titles[right]) >= _MIN_SHARED_TITLE_FRACTION
    return True


def _compute_word_overlap(text: str, other_text: str) -> float:
    """Return the fraction of the longer text's words that the other text has too."""
    words, other_words = Counter(_split_words(text)), Counter(_split_words(other_text))
    return (words & other_words).total() / max(words.total(), other_words.total(), 1)


def _build_postings(
    rows: np.ndarray, frequencies: np.ndarray, mask: np.ndarray, row_count: int
) -> sparse.csr_array:
    """Return the inverted index of the trigrams in `mask`, shape `(n_trigrams, n_documents)`."""
    rows, offsets = rows[np.repeat(mask, frequencies)], np.append(0, np.cumsum(frequencies[mask]))
    shape = len(offsets) - 1, row_count
    return sparse.csr_array((np.ones(len(rows), np.int16), rows, offsets), shape)


def _index_trigrams(documents: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose sketch has each trigram, concatenated, and the count for each."""
    # An entry packs a trigram hash and a row index, so that one in-place sort groups the rows.
    entries, end = np.empty(len(documents) * _SKETCH_SIZE, np.uint64), 0
    for row, text in enumerate(iter_joined_texts(documents)):
        sketch = _compute_sketch(text)
        entries[end : end + len(sketch)] = sketch << np.uint64(_ROW_BITS) | np.uint64(row)
        end += len(sketch)
    entries = entries[:end]
    entries.sort()
    rows = entries.astype(np.int32) & (2**_ROW_BITS - 1)
    entries >>= np.uint64(_ROW_BITS)
    offsets = np.flatnonzero(np.concatenate([[True], entries[1:] != entries[:-1], [True]]))
    return rows, np.diff(offsets)[:end]


def _split_words(text: str) -> list[bytes]:
    """Return the lowercase words. In a script without spaces, each character counts as one."""
    if not text.isascii():
        text = " ".join(_UNSPACED_CHARACTER.split(text))
    return text.casefold().encode().translate(_PUNCTUATION_TO_SPACE).split()


def _count_words(text: str) -> int:
    """Estimate the word count. In a script without spaces, a word has about two characters."""
    return len(text.split()) + (
        0 if text.isascii() else len(_UNSPACED_CHARACTER.findall(text)) // 2
    )


def _compute_sketch(text: str) -> np.ndarray:
    words = _split_words(text)
    hashes = np.fromiter(map(zlib.crc32, words), np.uint64, len(words))
    first, second, third = _MULTIPLIERS[0], _MULTIPLIERS[1], _MULTIPLIERS[2]
    trigrams = hashes[:-2] * first + hashes[1:-1] * second + hashes[2:] * third
    trigrams.sort()
    return np.append(trigrams[:1], trigrams[1:][trigrams[1:] != trigrams[:-1]])[:_SKETCH_SIZE]
