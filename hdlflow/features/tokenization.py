"""Word tokenization. Tokens are represented by hashes, so that a model stores no text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import compute

from hdlflow.runtime.parallel import iter_batches

BATCH_SIZE = 4096
_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
# Scripts without spaces between words: Chinese, Japanese, Thai, Lao, Myanmar and Khmer.
_UNSPACED_RANGES = (
    f"{_CJK_RANGES}\uf900-\ufaff\U00020000-\U0003ffff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
)
_MARKS = "".join(
    character
    for character in map(chr, range(0x300, 0x1F000))
    if unicodedata.category(character)[0] == "M"
)
# `\w` excludes combining marks. The lookahead skips the long character class for Latin text.
_MARK = rf"(?=[^\0-\u02ff])[{_MARKS}]"
_LETTER = rf"[^\W{_UNSPACED_RANGES}]"
# The dot of ".NET", but not that of "end.Next".
_DOT_PREFIX = re.compile(r"\.(?<![^\s(/\u2018\u201c]\.)(?=[A-Za-z])")
# The symbols of "C++", "C#" and "CD4+", but not that of "a+b".
_SYMBOL_SUFFIX = rf"\+\+|[+#](?!{_LETTER})"
_WORD = rf"(?:{_DOT_PREFIX.pattern})?{_LETTER}+(?:{_MARK}{_LETTER}*)*(?:{_SYMBOL_SUFFIX})?"
# One character with its marks, and with the Thai and Lao vowels that precede or follow it.
_CHARACTER_CLUSTER = (
    rf"[\u0e40-\u0e44\u0ec0-\u0ec4]?(?=\w)[{_UNSPACED_RANGES}]"
    rf"(?:[\u0e30-\u0e33\u0eb0-\u0eb3]|{_MARK})*"
)
# Maps ASCII word characters to lowercase, and every other byte to a space.
_ASCII_TRANSLATION = bytes(
    ord(chr(code).lower() if re.match(r"\w", chr(code), re.ASCII) else " ") for code in range(256)
)
_QUOTES_AND_DASHES = "\u2018\u2019\u201c\u201d\u2013\u2014"


@dataclass(frozen=True, repr=False)
class WordTokenizer:
    """Splits a text into the tokens `pattern.findall(text.lower())`.

    Attributes:
        name: The key under which a model stores the tokenizer. Its tokens never change.
        pattern: Matches one token.
        min_length: The length of the shortest ASCII token.
    """

    name: str
    pattern: re.Pattern[str]
    min_length: int

    def join_tokens(self, text: str) -> bytes:
        """Return the tokens separated by spaces. ASCII words below `min_length` may remain."""
        # Translating bytes is many times faster than the pattern, and suffices for most texts.
        plain_text = text
        if not text.isascii():
            for character in _QUOTES_AND_DASHES:
                plain_text = plain_text.replace(character, " ")
        if plain_text.isascii() and not ("+" in text or "#" in text or _DOT_PREFIX.search(text)):
            return plain_text.encode().translate(_ASCII_TRANSLATION)
        return " ".join(self.pattern.findall(text.lower())).encode()


DEFAULT_TOKENIZER = WordTokenizer("unicode", re.compile(f"{_WORD}|{_CHARACTER_CLUSTER}"), 1)
# The tokenizer of format 1: two or more letters or digits, or one Chinese or Japanese character.
ALPHANUMERIC_TOKENIZER = WordTokenizer(
    "alphanumeric", re.compile(rf"[^\W{_CJK_RANGES}]{{2,}}|[{_CJK_RANGES}]"), 2
)
TOKENIZERS = {item.name: item for item in (DEFAULT_TOKENIZER, ALPHANUMERIC_TOKENIZER)}


@dataclass(frozen=True, repr=False)
class TokenizedBatch:
    """The tokens of several texts, concatenated and dictionary-encoded.

    Creating a Python string for every token would take most of the prediction time.

    Attributes:
        word_hashes: The hash of each distinct token, uint64.
        token_indices: The index in `word_hashes` of each token, of shape `(n_tokens,)`.
        row_indices: The index of the text that contains each token, of shape `(n_tokens,)`.
        text_count: The number of texts, including those without tokens.
    """

    word_hashes: np.ndarray
    token_indices: np.ndarray
    row_indices: np.ndarray
    text_count: int

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: WordTokenizer) -> Self:
        """Tokenize `texts`."""
        joined = pa.array([tokenizer.join_tokens(text) for text in texts], pa.large_string())
        token_lists = compute.ascii_split_whitespace(joined)
        encoded = token_lists.flatten().dictionary_encode()
        indices, lengths = encoded.indices.to_numpy(), np.diff(token_lists.offsets.to_numpy())
        rows = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
        byte_counts = compute.binary_length(encoded.dictionary).to_numpy()
        mask = (byte_counts >= tokenizer.min_length)[indices]
        return cls(hash_words(encoded.dictionary), indices[mask], rows[mask], len(texts))

    @classmethod
    def iter_batches(cls, texts: Sequence[str], tokenizer: WordTokenizer) -> Iterator[Self]:
        """Tokenize `BATCH_SIZE` texts at a time. Empty input yields one empty batch."""
        for rows in iter_batches(max(len(texts), 1), BATCH_SIZE):
            yield cls.from_texts(texts[rows], tokenizer)

    def drop_repeated_tokens(self) -> Self:
        """Return a batch with only the first occurrence of each token in each text."""
        tokens, rows = self.token_indices, self.row_indices
        # Sort by token, in the high 32 bits, and then by position, in the low 32 bits.
        keys = np.sort(tokens.astype(np.int64) << 32 | np.arange(len(tokens)))
        positions = keys & 0xFFFFFFFF
        is_first = np.ones(len(keys), bool)
        is_first[positions[1:]] = (np.diff(keys >> 32) | np.diff(rows[positions])) != 0
        return replace(self, token_indices=tokens[is_first], row_indices=rows[is_first])


def hash_words(words: Sequence[str] | pa.LargeStringArray) -> np.ndarray:
    """Return a uint64 hash of each word. Models store these, so the function never changes.

    It sums a hash of each UTF-8 byte and its position, which takes no Python call for each word.
    """
    if not len(words):
        return np.empty(0, np.uint64)
    _, offset_buffer, data_buffer = pa.array(words, pa.large_string()).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(words) + 1)
    positions = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    values = positions << 8 | np.frombuffer(data_buffer, np.uint8, offsets[-1])
    sums = np.cumulative_sum(_mix_bits(values.view(np.uint64)), include_initial=True)
    return np.diff(sums[offsets])


def hash_pairs(first_hashes: np.ndarray, second_hashes: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each ordered pair of hashes. Models store these too."""
    return _mix_bits(first_hashes * np.uint64(0x9E3779B97F4A7C15) + second_hashes)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply the finalizer of SplitMix64 in place."""
    values ^= values >> 30
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
