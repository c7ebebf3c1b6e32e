"""TF-IDF and supervised term weighting."""

import json
from itertools import product

import numpy as np
import pytest
from scipy import sparse
from scipy.special import kl_div
from sklearn.feature_extraction.text import TfidfVectorizer as SklearnVectorizer

from hdlflow.features.tfidf import (
    TfidfVectorizer,
    apply_supervised_weights,
    compute_label_information,
)
from hdlflow.features.tokenization import DEFAULT_TOKENIZER
from tests.support import toy

MAX_TERMS = 10_000
PRIOR_DOCUMENTS = 20
WORDS = [f"word{index}" for index in range(300)]
SENTENCE = "alice tested positive for measles"


def generate_texts():
    """Return 100 random texts, each three times."""
    return [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (100, 20))] * 3


def test_tfidf_matches_scikit_learn_after_reload(tmp_path, monkeypatch):
    monkeypatch.setattr("hdlflow.features.tokenization.BATCH_SIZE", 37)
    monkeypatch.setattr("hdlflow.features.tfidf._EXTRA_BIGRAM_BITS", 30)
    monkeypatch.setattr("hdlflow.features.tfidf._MIN_BIGRAM_DOCUMENTS", 2)
    texts = toy.generate_documents()["text"].tolist()
    train_texts, test_texts = texts[:200], [*texts[200:], "", "unknown words"]
    reference = SklearnVectorizer(
        token_pattern=r"\w+", ngram_range=(1, 2), min_df=2, sublinear_tf=True
    )
    expected = reference.fit_transform(train_texts)

    vectorizer, matrix = TfidfVectorizer.fit_transform(train_texts, MAX_TERMS)
    vectorizer.save(tmp_path)
    test_matrix = TfidfVectorizer.load(tmp_path).transform(test_texts)

    terms = reference.get_feature_names_out().tolist()
    columns = np.argsort(TfidfVectorizer.from_terms(terms, [], DEFAULT_TOKENIZER).keys)
    assert abs(matrix - expected[:, columns]).max() < 1e-6
    assert abs(test_matrix - reference.transform(test_texts)[:, columns]).max() < 1e-6


def test_tfidf_of_format_1_keeps_tokenizer_and_columns_after_saving(tmp_path):
    texts = ["type 1 diabetes in C++ or .NET", "type 2 diabetes, net 42", "diabetes type"]
    # The words of a bigram need not be in the vocabulary.
    terms = ["42", "diabetes", "net", "net 42", "type diabetes"]
    reference = SklearnVectorizer(vocabulary=terms, ngram_range=(1, 2), sublinear_tf=True)
    expected = reference.fit_transform(texts)
    stored = {"terms": terms, "idf": reference.idf_.tolist()}
    (tmp_path / "tfidf.json").write_text(json.dumps(stored))

    TfidfVectorizer.load(tmp_path).save(tmp_path)

    assert abs(TfidfVectorizer.load(tmp_path).transform(texts) - expected).max() < 1e-6


def test_tfidf_distinguishes_single_characters_and_symbols():
    texts = ["type 1", "type 2", "type C", "type C++", "type C#", "type net", "type .NET"]
    vectorizer, _ = TfidfVectorizer.fit_transform(texts * 2, MAX_TERMS)
    assert len(np.unique(vectorizer.transform(texts).toarray(), axis=0)) == len(texts)


def test_saved_tfidf_reveals_neither_words_nor_their_order(tmp_path):
    texts = [SENTENCE, *generate_texts()] * 3
    for name, ordered_texts in {"forward": texts, "backward": texts[::-1]}.items():
        (tmp_path / name).mkdir()
        TfidfVectorizer.fit_transform(ordered_texts, MAX_TERMS)[0].save(tmp_path / name)

    stored = (tmp_path / "forward" / "tfidf.json").read_text()
    assert not [word for word in SENTENCE.split() if word in stored]
    assert stored == (tmp_path / "backward" / "tfidf.json").read_text()


def test_truncated_bigram_keys_match_false_successors():
    vectorizer, _ = TfidfVectorizer.fit_transform([SENTENCE] * 3 + generate_texts(), MAX_TERMS)
    unseen_pairs = [" ".join(pair) for pair in product(SENTENCE.split(), WORDS)]
    has_bigram = np.diff(vectorizer.transform(unseen_pairs).indptr) == 3
    assert 1 / 256 < has_bigram.mean() < 1 / 32


def test_tfidf_ignores_word_order_of_sentence_in_two_documents():
    sentences = SENTENCE, " ".join(reversed(SENTENCE.split()))
    digests = {
        TfidfVectorizer.fit_transform([sentence] * 2 + generate_texts(), MAX_TERMS)[0].digest
        for sentence in sentences
    }
    assert len(digests) == 1


def test_unknown_words_match_no_truncated_key():
    vectorizer, _ = TfidfVectorizer.fit_transform(generate_texts(), MAX_TERMS)
    assert vectorizer.transform([" ".join(map(str, range(2000)))]).nnz == 0


def test_tfidf_transforms_empty_input():
    vectorizer, _ = TfidfVectorizer.fit_transform(["owl"] * 2, MAX_TERMS)
    assert vectorizer.transform([]).shape == (0, 1)


def test_label_information_matches_dense_definition():
    rng = np.random.default_rng(0)
    y_true = toy.TAXONOMY.encode(toy.generate_documents()["labels"])
    # The first term is a copy of a label, and the last term occurs in every document.
    random_terms = rng.random((len(y_true), 5)) < [0.02, 0.1, 0.3, 0.5, 1]
    occurrences = np.column_stack([y_true[:, 0], random_terms])
    priors = y_true.mean(axis=0)
    smoothed_counts = occurrences.T.astype(int) @ y_true + PRIOR_DOCUMENTS * priors
    posteriors = smoothed_counts / (occurrences.sum(axis=0)[:, None] + PRIOR_DOCUMENTS)

    information = compute_label_information(sparse.csr_array(occurrences, dtype="f4"), y_true)

    assert information == pytest.approx(kl_div(posteriors, priors).sum(axis=1), abs=1e-5)
    assert information.argmax() == 0
    assert information.argmin() == len(information) - 1


@pytest.mark.parametrize("has_labels", [True, False])
def test_supervised_weights_apply_to_transform(has_labels):
    documents = toy.generate_documents()
    texts, y_true = documents["text"].tolist(), toy.TAXONOMY.encode(documents["labels"])
    vectorizer, unweighted = TfidfVectorizer.fit_transform(texts, max_terms=1000)

    vectorizer, matrix = apply_supervised_weights(
        vectorizer, unweighted.copy(), y_true & has_labels
    )

    assert abs(vectorizer.transform(texts) - matrix).max() < 1e-6
    assert (abs(unweighted - matrix).max() > 0.01) == has_labels
