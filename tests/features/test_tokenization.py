"""Batch tokenization, compared with the regular expression that defines a token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.features.tokenization import (
    ALPHANUMERIC_TOKENIZER,
    DEFAULT_TOKENIZER,
    TOKENIZERS,
    TokenizedBatch,
    hash_pairs,
    hash_words,
)

ASCII_TEXTS = st.text(st.characters(max_codepoint=127) | st.sampled_from("aB \u2019\u2014"))
SYMBOL_TEXTS = st.text("aB1 .+#(\u201c\u2014")
NON_ASCII_TEXTS = st.text("ab é经किเก\ud800")


def to_hash_lists(batch):
    hashes = batch.word_hashes[batch.token_indices]
    return [hashes[batch.row_indices == row].tolist() for row in range(batch.text_count)]


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=list(TOKENIZERS))
@given(texts=st.lists(ASCII_TEXTS | SYMBOL_TEXTS | NON_ASCII_TEXTS))
def test_tokenized_batch_matches_pattern(tokenizer, texts):
    expected = [hash_words(tokenizer.pattern.findall(text.lower())).tolist() for text in texts]
    expected_unique = [list(dict.fromkeys(hashes)) for hashes in expected]

    batch = TokenizedBatch.from_texts(texts, tokenizer)

    assert to_hash_lists(batch) == expected
    assert to_hash_lists(batch.drop_repeated_tokens()) == expected_unique


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Type 1, hepatitis B.", "type 1 hepatitis b"),
        ("C, C++17, C#/.NET and CD4+.", "c c++ 17 c# .net and cd4+"),
        ("a+b #tag end.Next ...so", "a b tag end next so"),
        ("खिलाड़ी की पारी।", "खिलाड़ी की पारी"),
        ("தமிழ் மொழி", "தமிழ் மொழி"),
        ("เรียนภาษาไทย", "เรี ย น ภา ษา ไท ย"),
        ("ភាសា។", "ភា សា"),
        ("经济GDP增长", "经 济 gdp 增 长"),
    ],
)
def test_default_tokenizer_keeps_distinguishing_characters(text, expected):
    assert DEFAULT_TOKENIZER.join_tokens(text).decode().split() == expected.split()


def test_alphanumeric_tokenizer_keeps_format_1_tokens():
    assert ALPHANUMERIC_TOKENIZER.join_tokens("C++ .NET 1 42 पारी 经济").decode() == "net 42 经 济"


def test_stored_hash_functions_are_unchanged():
    hashes = hash_words(["tax", "经"])
    assert hashes.tolist() == [18077483504194539329, 350387650673703140]
    assert hash_pairs(hashes[:1], hashes[1:]).tolist() == [8357759744656140914]
