"""The loss and the seeding that all Keras training shares."""

import math
import random

import keras
import numpy as np
import pytest

from hdlflow.models.networks import (
    INPUT_NAME,
    compute_weighted_loss,
    encode_targets,
    export_two_layer_network,
    seed_keras,
)
from hdlflow.runtime.onnx_session import OnnxSession


def test_weighted_loss_matches_equation_19():
    class_weights = np.array([[0.625, 1, 1], [2.5, 3, 1]])
    mask, targets = np.array([[True, True, False]]), np.array([[True, False, False]])
    logits = np.log(np.array([[0.8 / 0.2, 0.4 / 0.6, 9]], np.float32))
    loss = compute_weighted_loss(encode_targets(mask, targets, class_weights), logits)
    assert float(loss[0]) == pytest.approx(-2.5 * math.log(0.8) - 1 * math.log(0.6))


def test_seed_keras_seeds_layers_and_restores_global_rng_state():
    python_state, numpy_state = random.getstate(), np.random.get_state()
    kernels = []
    for _ in range(2):
        with seed_keras(1):
            network = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        kernels.append(network.get_weights()[0])
    assert np.array_equal(*kernels)
    assert random.getstate() == python_state
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_two_layer_graph_matches_keras():
    input_size = 5
    hidden_layer = keras.layers.Dense(7, "relu", bias_initializer="normal")
    network = keras.Sequential([keras.Input((input_size,)), hidden_layer, keras.layers.Dense(3)])
    inputs = np.random.default_rng(0).standard_normal((4, input_size), np.float32)
    logits = OnnxSession(export_two_layer_network(network.get_weights())).run({INPUT_NAME: inputs})
    assert logits == pytest.approx(network.predict_on_batch(inputs), abs=1e-5)
