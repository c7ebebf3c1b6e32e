"""The networks of the paper's Table 3."""

import keras
import numpy as np
import pytest

from benchmarks import plain_keras
from hdlflow.models.hdltex.architectures import build_network
from hdlflow.models.hdltex.model import MAX_TOKENS, SequenceInputs

CHILD_COUNT = 7


def get_matrix_shapes(network):
    return [tuple(weight.shape) for weight in network.trainable_weights if len(weight.shape) > 1]


def test_cnn_shapes_match_table_3():
    # The branches have 99 + 99 + 99 + 99 + 98 positions; the next stage 98, and the last 3.
    assert get_matrix_shapes(build_network("cnn", (None, 100), CHILD_COUNT)) == [
        *((kernel_size, 100, 128) for kernel_size in (3, 4, 5, 6, 7)),
        (5, 128, 128),
        (5, 128, 128),
        (3 * 128, 128),
        (128, CHILD_COUNT),
    ]


@pytest.mark.filterwarnings("error:.*does not support masking")
def test_rnn_shapes_and_dropout_match_table_3():
    network = build_network("rnn", (None, 50), CHILD_COUNT)
    (gru,) = (layer for layer in network.layers if isinstance(layer, keras.layers.GRU))
    assert get_matrix_shapes(network) == [(50, 300), (100, 300), (2, 300), (100, CHILD_COUNT)]
    assert gru.dropout == 0.25
    assert gru.recurrent_dropout == 0.25


def test_dnn_shapes_match_original_hdltex():
    shapes = get_matrix_shapes(build_network("dnn", (900,), CHILD_COUNT))
    assert shapes == [(900, 100), (100, 100), (100, 100), (100, CHILD_COUNT)]


def test_cnn_matches_reference_on_fully_padded_input():
    token_count, dimension_count, child_count = 50, 8, 3
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(token_count, dimension_count))
    table = np.vstack([np.zeros(dimension_count), vectors]).astype(np.float32)
    network = build_network("cnn", (None, dimension_count), child_count)
    reference = plain_keras.build_network("cnn", table, child_count)
    for weight, copy in zip(network.trainable_weights, reference.trainable_weights, strict=True):
        weight.assign(rng.normal(0, 0.1, weight.shape))
        copy.assign(weight)
    lengths = (0, 1, 14, 15, 140, 430, 464, 489, MAX_TOKENS)
    token_ids = [rng.integers(1, token_count + 1, length) for length in lengths]
    inputs = SequenceInputs(table, token_ids)
    batches = [inputs.get_batch(np.array([row])) for row in range(len(lengths))]
    assert [batch.shape[1] for batch in batches[:5]] == [25, 25, 25, 50, 175]
    expected = np.asarray(reference(keras.utils.pad_sequences(token_ids, 500)))
    assert np.vstack([network(batch) for batch in batches]) == pytest.approx(expected, abs=1e-4)
