import pytest

from hdlflow.corpus.hashing import (
    compute_fingerprints,
    compute_legacy_pairs,
    hash_texts,
    to_legacy_hashes,
)
from hdlflow.corpus.preprocessing import Preprocessor
from tests.support import toy


@pytest.mark.parametrize(
    "texts",
    [
        ["files in C?", "files in C++?", "files in C#?"],
        ["dose of 15", "dose of 1.5", "dose of 1/5", "dose of 1-5", "dose of -15"],
        ["कल", "काल", "कुल"],
        ["a < b", "a > b", "a ≤ b", "a b"],
        [":-)", ":-(", ""],
        ["8:1 18:2", "81:1 8:2"],
    ],
)
def test_fingerprints_distinguish_symbols_numbers_and_marks(texts):
    assert len(set(compute_fingerprints(texts))) == len(texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["COVID-19 in C++, again.", "covid 19  in c ++ (again)"],
        ["“Wages” in 2008\u20132009", "Wages, in 2008-2009"],
        ["10:30 Meeting", "10:30 meeting!"],
    ],
)
def test_fingerprints_ignore_case_spacing_and_punctuation(texts):
    assert len(set(compute_fingerprints(texts))) == 1


@pytest.mark.parametrize("text", ["R&D: a (short) note.", "Über “Löhne” in İzmir", "8:1 18:2", ""])
def test_fingerprint_without_symbols_equals_legacy_fingerprint(text):
    assert compute_fingerprints([text]) == compute_fingerprints([text], legacy=True)


def test_hash_texts_ignores_keywords():
    assert hash_texts(["Banks\ncredit"]) == hash_texts(["Banks"])


def test_legacy_pairs_map_hashes_to_those_of_format_1():
    texts = ["Type 1 in C++", "vector<int>\nkeyword", "plain"]
    hashes = hash_texts(texts)
    pairs = compute_legacy_pairs(texts, hashes, Preprocessor(reads_keywords=True), toy.TAXONOMY)
    expected = hash_texts(["Type in C", "vector", "plain"], legacy=True)
    assert to_legacy_hashes(hashes, pairs).tolist() == expected.tolist()
