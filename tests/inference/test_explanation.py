import numpy as np
import pytest
from scipy.special import expit

from hdlflow.features.tfidf import TfidfVectorizer
from hdlflow.features.tokenization import ALPHANUMERIC_TOKENIZER, DEFAULT_TOKENIZER
from hdlflow.inference.explanation import PhraseAttribution, extract_phrases, remove_phrase
from hdlflow.inference.out_of_distribution import TermStatistics

INFORMATION = {"the": 0, "of": 0, "bank": 3, "rate": 2, "tax": 0.5, "1": 4}
TERM_STATISTICS = TermStatistics(
    TfidfVectorizer.from_terms(list(INFORMATION), np.ones(len(INFORMATION)), DEFAULT_TOKENIZER),
    np.array(list(INFORMATION.values())),
)


def test_extract_phrases_splits_at_stop_words_numbers_and_punctuation():
    parts = ["Tax, the Bank-rate", "Rate 2008 bank of tax"]
    assert extract_phrases(parts, TERM_STATISTICS) == ["bank-rate", "bank", "rate", "tax"]


def test_extract_phrases_keeps_known_numbers_symbols_and_marks():
    phrases = extract_phrases(["Type 1 of C++, पारी"], TERM_STATISTICS)
    assert phrases == ["type 1", "c++", "पारी"]


def test_extract_phrases_splits_long_run_evenly():
    assert extract_phrases(["bank rate tax rate"], TERM_STATISTICS) == ["bank rate", "tax rate"]


@pytest.mark.parametrize(
    ("text", "phrase", "expected"),
    [
        ("Bank banks embank BANK.", "bank", "banks embank ."),
        ("a bank rate rises", "bank rate", "a rises"),
        ("中央银行的利率", "银行", "中央 的利率"),
        ("C, C++ or C#", "c", ", C++ or C#"),
        (".NET net", ".net", "net"),
        ("type 1 type 12", "type 1", "type 12"),
        ("पारी पार", "पार", "पारी"),
    ],
)
def test_remove_phrase_matches_whole_words(text, phrase, expected):
    assert remove_phrase(text, phrase, DEFAULT_TOKENIZER) == expected


def test_remove_phrase_follows_format_1_tokenizer():
    assert remove_phrase(".NET net+ nets", "net", ALPHANUMERIC_TOKENIZER) == ". + nets"


def test_phrase_attribution_returns_only_phrases_that_raise_score():
    def predict_scores(texts):
        log_odds = [2 * ("bank" in text) + ("rate" in text) - ("tax" in text) for text in texts]
        return expit(np.column_stack([log_odds, np.zeros(len(texts))]))

    phrases = ["tax", "rate", "bank", "the", "absent"]
    attribution = PhraseAttribution.from_occlusion(
        "tax rate bank the", phrases, predict_scores, DEFAULT_TOKENIZER
    )
    assert attribution.get_top_phrases(0) == ["bank", "rate"]
    assert attribution.get_top_phrases(1) == []
