"""Training of one parent's network."""

import keras
import numpy as np
import pytest
from scipy import sparse

from hdlflow.models.hdltex.model import SequenceInputs, TfidfInputs
from hdlflow.models.hdltex.node_trainer import MICRO_BATCH_COUNTS, NodeExamples, NodeTrainer

TOKEN_COUNT = 50
DIMENSION_COUNT = 8
CHILD_COUNT = 2


def generate_examples(row_count, max_length):
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, max_length, row_count)
    token_ids = [rng.integers(0, TOKEN_COUNT, length) for length in lengths]
    inputs = SequenceInputs(rng.normal(size=(TOKEN_COUNT, DIMENSION_COUNT)), token_ids)
    rows = np.arange(row_count)
    return NodeExamples(inputs, rows, np.eye(CHILD_COUNT, dtype=bool)[rows % CHILD_COUNT])


def create_trainer(network_type):
    return NodeTrainer(network_type, (None, DIMENSION_COUNT), CHILD_COUNT, seed=0)


def test_micro_batches_give_same_weights_as_whole_batch(monkeypatch):
    examples = generate_examples(row_count=10, max_length=90)
    accumulated = create_trainer("cnn").fit(examples, examples, weighted=True, epochs=2)
    monkeypatch.delitem(MICRO_BATCH_COUNTS, "cnn")
    expected = create_trainer("cnn").fit(examples, examples, weighted=True, epochs=2)
    # Each step changes a weight by about 0.001.
    assert np.quantile(abs(accumulated - expected), 0.99) < 1e-5


@pytest.mark.parametrize("network_type", ["cnn", "rnn"])
def test_mixed_precision_updates_correlate_with_float32(network_type, monkeypatch):
    examples = generate_examples(row_count=16, max_length=30)

    def compute_update():
        trainer = create_trainer(network_type)
        weights = trainer.fit(examples, examples, weighted=True, epochs=2)
        return weights - trainer.fit(examples, examples, weighted=True, epochs=0)

    float32_update = compute_update()
    monkeypatch.setattr("hdlflow.models.networks.has_bfloat16_gpu", lambda: True)
    assert 0.5 < np.corrcoef(float32_update, compute_update())[0, 1] < 0.99999
    assert keras.config.dtype_policy().name == "float32"


def test_early_stopping_returns_weights_with_lowest_validation_loss():
    epochs_per_round = 4
    targets = np.eye(CHILD_COUNT, dtype=bool).repeat(8, axis=0)
    inputs, rows = TfidfInputs(sparse.csr_array(targets, dtype=np.float32)), np.arange(len(targets))
    train = NodeExamples(inputs, rows, targets)
    # Every step that lowers the loss on `train` raises it on `inverted`.
    inverted = NodeExamples(inputs, rows, ~targets)
    trainer = NodeTrainer("dnn", (CHILD_COUNT,), CHILD_COUNT, seed=0)
    first_round = trainer.fit(train, train, weighted=True, epochs=epochs_per_round)
    assert (trainer.fit(train, inverted, weighted=True, epochs=None) == first_round).all()
    assert (trainer.fit(train, train, weighted=True, epochs=None) != first_round).any()
