"""Document hashes, which identify documents across runs without storing their texts.

Legacy hashes are those of format 1, which ignored numbers, symbols and combining marks. They can
be derived from current texts, but not the reverse, so mixed formats are matched on them.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd

from hdlflow.corpus.preprocessing import (
    KEYWORD_SEPARATOR,
    Preprocessor,
    get_text_columns,
    iter_joined_texts,
)
from hdlflow.corpus.splits import SPLITS
from hdlflow.io.storage import compute_digest
from hdlflow.taxonomy.hierarchy import Taxonomy

_SKETCH_SIZE = 64
_NON_WORD = re.compile(r"[\W_]+")
_ASCII_SYMBOLS = "#$%+<=>|~"
_ASCII_NON_WORD = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_ASCII_PUNCTUATION = _ASCII_NON_WORD.translate(None, _ASCII_SYMBOLS.encode())
_KEPT_CATEGORIES = ("Mn", "Mc", "Sm", "Sc", "So")
# The copyright and registered signs, the replacement character and the emoji variation selector.
_IGNORED_SYMBOLS = "\xa9\xae\ufffd\ufe0f"
# The separator of 1.5, 1/2 or 3-5, and the sign of -5, but not the hyphen of COVID-19.
_NUMBER_PUNCTUATION = re.compile(r"[-.,/:](?=\d)(?:(?<=\d.)|(?<=-)(?<!\w.))")
_SPARSE_FEATURE = re.compile(r"[0-9]+:[-+.0-9][-+.0-9eE]*(?: |$)")
_SPARSE_CHARACTERS = re.compile(r"[-+.:0-9eE ]+")

# Shape (2, n_pairs), uint64: hashes, and the legacy hashes that differ from them.
type HashPairs = np.ndarray


def compute_fingerprints(texts: Iterable[str], legacy: bool = False) -> list[str]:
    """Return a digest of each text that ignores letter case, whitespace and punctuation.

    Symbols (C++, C#), combining marks and the punctuation of numbers count, unless `legacy` is set.
    """
    normalize = _normalize_legacy_text if legacy else _normalize_text
    return [compute_digest(normalize(text)) for text in texts]


def _normalize_text(text: str) -> bytes | str:
    # Separators matter in sparse features: 8:1 18:2 is not 81:1 8:2.
    if _SPARSE_FEATURE.match(text) and _SPARSE_CHARACTERS.fullmatch(text):
        return text
    folded = text.casefold()
    if not folded.isascii():
        # U+0130 folds to an i with a combining dot.
        folded = folded.replace("i\u0307", "i").replace("\u2013", "-").replace("\u2212", "-")
    # Deleting ASCII bytes is many times faster than the patterns, which handle the remainder.
    encoded = folded.encode(errors="ignore").translate(None, _ASCII_PUNCTUATION)
    if not encoded.isalpha() and _NUMBER_PUNCTUATION.search(folded):
        marked = _NUMBER_PUNCTUATION.sub(lambda match: f"|{ord(match[0])}|", folded)
        encoded = marked.encode(errors="ignore").translate(None, _ASCII_PUNCTUATION)
    if not encoded.isascii():
        encoded = _NON_WORD.sub(lambda match: _filter_symbols(match[0]), encoded.decode()).encode()
    # A text of punctuation only, such as an emoticon, has nothing else that identifies it.
    return encoded or "".join(folded.split())


@lru_cache(maxsize=4096)
def _filter_symbols(characters: str) -> str:
    return "".join(
        character
        for character in characters
        if character in _ASCII_SYMBOLS
        or (
            unicodedata.category(character) in _KEPT_CATEGORIES
            and character not in _IGNORED_SYMBOLS
        )
    )


def _normalize_legacy_text(text: str) -> bytes | str:
    if _SPARSE_FEATURE.match(text):
        return text
    encoded = text.casefold().encode(errors="ignore").translate(None, _ASCII_NON_WORD)
    return encoded if encoded.isascii() else _NON_WORD.sub("", encoded.decode())


def hash_texts(texts: Iterable[str], legacy: bool = False) -> np.ndarray:
    """Return the fingerprint of each cleaned text without its keywords: uint64, `(n_texts,)`."""
    texts = (text.partition(KEYWORD_SEPARATOR)[0] for text in texts)
    return np.array([int(value, 16) for value in compute_fingerprints(texts, legacy)], np.uint64)


def compute_legacy_pairs(
    texts: Sequence[str], hashes: np.ndarray, preprocessor: Preprocessor, taxonomy: Taxonomy
) -> HashPairs:
    """Pair the `hashes` of `texts`, which `preprocessor` cleaned, with their legacy hashes."""
    legacy_texts = preprocessor.to_legacy(taxonomy).convert_texts(texts, preprocessor)
    legacy_hashes = hash_texts(legacy_texts, legacy=True)
    return np.stack([hashes, legacy_hashes])[:, hashes != legacy_hashes]


def create_empty_pairs() -> HashPairs:
    """Return the pairs of hashes that all equal their legacy hashes."""
    return np.empty((2, 0), np.uint64)


def to_legacy_hashes(hashes: np.ndarray, pairs: HashPairs) -> np.ndarray:
    """Return `hashes` with those that occur in `pairs` replaced by their legacy hashes."""
    indices, legacy_hashes = find_hash_indices(pairs[0], hashes), hashes.copy()
    legacy_hashes[indices >= 0] = pairs[1, indices[indices >= 0]]
    return legacy_hashes


def find_hash_indices(known_hashes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return the first index of each of `hashes` in `known_hashes`, or -1 if it is absent."""
    unique_hashes, first_indices = np.unique(known_hashes, return_index=True)
    return np.append(first_indices, -1)[pd.Index(unique_hashes).get_indexer(hashes)]


@dataclass(frozen=True)
class DocumentHashes:
    """The hashes of the joined texts of a corpus, followed by those of its unique text cells.

    A document whose abstract was corrected still matches by its title, and vice versa. A false
    match on an equal title only assigns another document to the same split.

    Attributes:
        hashes: uint64, with shape `(n_hashes,)`.
        row_indices: The document of each hash, with shape `(n_hashes,)`.
        is_legacy: Whether `hashes` are legacy hashes.
    """

    hashes: np.ndarray = field(repr=False)
    row_indices: np.ndarray = field(repr=False)
    document_count: int
    is_legacy: bool

    @classmethod
    def from_documents(cls, documents: pd.DataFrame, legacy: bool = False) -> Self:
        """Hash the cleaned text columns of `documents`."""
        hashes = [hash_texts(iter_joined_texts(documents), legacy)]
        row_indices = [np.arange(len(documents))]
        if len(text_columns := get_text_columns(documents.columns)) > 1:
            for name in text_columns:
                column_hashes = hash_texts(documents[name], legacy)
                unique_rows = np.flatnonzero(~pd.Index(column_hashes).duplicated(keep=False))
                row_indices.append(unique_rows)
                hashes.append(column_hashes[unique_rows])
        return cls(np.concatenate(hashes), np.concatenate(row_indices), len(documents), legacy)

    def to_sketch(self) -> str:
        """Return the smallest hashes in hexadecimal: a bottom-k sketch for `overlaps_sketch`."""
        return " ".join(f"{value:x}" for value in np.unique(self.hashes)[:_SKETCH_SIZE].tolist())

    def overlaps_sketch(self, sketch: str) -> bool:
        """Return whether any hash occurs in the `sketch` of another corpus."""
        sketch_hashes = np.array([int(value, 16) for value in sketch.split()], dtype=np.uint64)
        return bool(np.isin(self.hashes, sketch_hashes).any())

    def to_split_record(self, splits: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the hashes by split name. `splits` has the split of each document."""
        hash_splits = np.array(splits, dtype=object)[self.row_indices]
        return {split: self.hashes[hash_splits == split] for split in SPLITS}

    def lookup_splits(self, records: Iterable[dict[str, np.ndarray]]) -> np.ndarray:
        """Return each document's split in the first split record that contains it, or ""."""
        splits = np.full(self.document_count, "", dtype=object)
        for record in records:
            known_splits = np.repeat(SPLITS, [len(record[split]) for split in SPLITS])
            known_hashes = np.concatenate([record[split] for split in SPLITS])
            indices = find_hash_indices(known_hashes, self.hashes)
            matches = np.flatnonzero((indices >= 0) & (splits[self.row_indices] == ""))
            rows, first_matches = np.unique(self.row_indices[matches], return_index=True)
            splits[rows] = known_splits[indices[matches[first_matches]]].tolist()
        return splits
