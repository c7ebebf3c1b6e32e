"""Latent semantic analysis."""

import pytest

from hdlflow.features.lsa import LsaVectorizer
from tests.support import toy


def test_lsa_returns_same_vectors_after_reload(tmp_path):
    documents = toy.generate_documents()
    texts = documents["text"].tolist()
    vectorizer = LsaVectorizer.fit(texts, toy.TAXONOMY.encode(documents["labels"]), seed=0)

    vectorizer.save(tmp_path)

    vectors = LsaVectorizer.load(tmp_path).transform(documents["text"])
    assert vectors == pytest.approx(vectorizer.transform(texts), abs=1e-6)
