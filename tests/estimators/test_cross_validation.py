import numpy as np
import pytest

from hdlflow import SvmClassifier
from hdlflow.estimators.cross_validation import MIN_VALIDATION_DOCUMENTS
from tests.support import toy


@pytest.mark.parametrize("structure", ["cascade", "flat"])
def test_cross_validated_score_is_near_chance_for_random_labels(structure):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(toy.VOCABULARY, 12)) for _ in range(60)]
    labels = rng.choice(["a", "b", "c"], len(texts))
    estimator = SvmClassifier(structure=structure, c=100, trials=3).fit(texts, labels)
    assert sorted(estimator.validation_.texts) == sorted(texts)
    assert estimator.best_score_ < 0.55
    assert estimator.score(texts, labels) > 0.7


def test_large_validation_split_is_not_cross_validated():
    documents = toy.generate_documents(6 * MIN_VALIDATION_DOCUMENTS)
    estimator = SvmClassifier(c=1, trials=1).fit(documents["text"], documents["labels"])
    assert len(estimator.validation_) == pytest.approx(len(documents) / 5, abs=2)
