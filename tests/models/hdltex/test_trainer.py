"""Training of a whole tree of networks."""

import pickle

import numpy as np
import pytest

from hdlflow.features.tfidf import TfidfVectorizer
from hdlflow.models.base import LabeledTexts
from hdlflow.models.hdltex.node_trainer import NodeTrainer
from hdlflow.models.hdltex.trainer import HdltexTrainer
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS, CheckpointStore
from tests.support import toy

DOCUMENTS = toy.generate_documents()
EXAMPLES = LabeledTexts(DOCUMENTS["text"].tolist(), toy.TAXONOMY.encode(DOCUMENTS["labels"]))


def fit_dnn_tree(checkpoints):
    vectorizer, _ = TfidfVectorizer.fit_transform(EXAMPLES.texts, max_terms=100)
    trainer = HdltexTrainer(
        toy.TAXONOMY, EXAMPLES, EXAMPLES, weighted=True, epochs=1, seed=0, checkpoints=checkpoints
    )
    (fit,) = trainer.fit([("dnn",)], {"dnn": vectorizer})
    return fit


@pytest.fixture(scope="module")
def uninterrupted():
    return fit_dnn_tree(NO_CHECKPOINTS)


@pytest.mark.usefixtures("empty_cache")
def test_fit_resumes_after_interruption_with_identical_result(uninterrupted, tmp_path, monkeypatch):
    interrupted_call, call_count = 4, 0
    fit_node = NodeTrainer.fit

    def fit_with_fault(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == interrupted_call:
            raise KeyboardInterrupt
        return fit_node(*arguments)

    monkeypatch.setattr(NodeTrainer, "fit", fit_with_fault)
    with pytest.raises(KeyboardInterrupt):
        fit_dnn_tree(CheckpointStore(tmp_path))
    resumed = fit_dnn_tree(CheckpointStore(tmp_path))
    assert call_count == sum(uninterrupted.network_counts.values()) + 1
    expected = uninterrupted.model.predict_scores(EXAMPLES.texts)
    assert np.array_equal(resumed.model.predict_scores(EXAMPLES.texts), expected)


def test_uncached_model_pickles_and_gives_same_scores(uninterrupted):
    model = uninterrupted.model
    assert model.with_cache(True) is model
    uncached = pickle.loads(pickle.dumps(model.with_cache(False)))
    assert uncached.with_cache(False) is uncached
    expected = model.predict_scores(EXAMPLES.texts)
    assert np.array_equal(uncached.predict_scores(EXAMPLES.texts), expected)
