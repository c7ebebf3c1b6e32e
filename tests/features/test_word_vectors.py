"""Pooling and scaling of word vectors."""

import numpy as np
import pytest

from hdlflow.features.glove import fetch_word_vectors
from hdlflow.features.word_vectors import PooledVectorizer

TEXTS = ["The bank, zzz the", "bank", "..."]


@pytest.fixture
def word_vectors(tmp_path):
    path = tmp_path / "glove.txt"
    path.write_text("the 1 2\n, 9 9\nbank 3 -4\n")
    return fetch_word_vectors(str(path), encoder="", max_tokens=500)


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [("avg", [[1.25, 0], [3, -4], [0, 0]]), ("max", [[3, 2], [3, -4], [0, 0]])],
)
def test_embed_treats_unknown_words_as_zero(word_vectors, pooling, expected):
    assert word_vectors.embed(TEXTS, pooling).tolist() == expected


def test_pooled_features_have_unit_range(word_vectors):
    vectorizer, matrix = PooledVectorizer.fit_transform(word_vectors, "avg", TEXTS)
    assert np.ptp(matrix, axis=0) == pytest.approx(1)
    assert (vectorizer.transform(TEXTS) == matrix).all()
