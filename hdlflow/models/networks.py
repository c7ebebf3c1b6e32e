"""The Keras code that all networks share: loss, seeding, checkpoints and ONNX export."""

import json
import math
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from keras import ops
from onnx import helper, numpy_helper

from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.console import suppress_logging
from hdlflow.runtime.onnx_session import OnnxSession

type Tensor = Any

# A checkpoint costs about as much as two steps.
STEPS_PER_CHECKPOINT = 100
# Ampere is the first generation of NVIDIA GPUs with bfloat16, which needs no loss scaling.
_MIN_BFLOAT16_CAPABILITY = (8, 0)
INPUT_NAME = "documents"
# Added to each weight's index, to distinguish it from the graph's other constants.
_INDEX_OFFSET = 1000.5


def encode_targets(mask: np.ndarray, targets: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Encode targets and loss weights in one matrix: +w for a positive and -w for a negative.

    Args:
        mask: Multiplies the result; 0 where a document does not have the child's parent.
        targets: Booleans of shape (n_documents, n_children).
        class_weights: The weights of negatives and positives, of shape (2, n_children).
    """
    return (np.where(targets, class_weights[1], -class_weights[0]) * mask).astype(np.float32)


def compute_weighted_loss(signed_weights: Tensor, logits: Tensor) -> Tensor:
    """Compute the weighted binary cross-entropy of the paper's equation 19, for each document.

    `signed_weights` is the result of `encode_targets`. The loss is summed over the children.
    """
    losses = ops.abs(signed_weights) * ops.softplus(-ops.sign(signed_weights) * logits)
    return ops.sum(losses, axis=-1)


@contextmanager
def seed_keras(seed: int) -> Iterator[None]:
    """Seed the layers created in the block; restore Python's and NumPy's global RNG state after.

    A layer draws its seeds when it is created, so training need not be inside the block.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    keras.utils.set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def has_bfloat16_gpu() -> bool:
    """Return whether there is a GPU, and all visible GPUs support bfloat16."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    capabilities = [gpu.get("compute_capability", ()) for gpu in gpus]
    return min(capabilities, default=()) >= _MIN_BFLOAT16_CAPABILITY


@contextmanager
def use_training_precision() -> Iterator[None]:
    """Make the layers created in the block compute in bfloat16, if the GPUs support it.

    Weights stay in float32, and networks are always served in float32.
    """
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if has_bfloat16_gpu() else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def iter_training_epochs(
    network: keras.Model,
    rng: np.random.Generator,
    epoch_count: int,
    steps_per_epoch: int,
    checkpoints: CheckpointStore,
    key: str,
) -> Iterator[int]:
    """Yield the remaining epochs of a compiled network whose batches are drawn by `rng`.

    The checkpoint holds the network, optimizer and `rng` state, so resuming is bit-identical.
    """
    network.optimizer.build(network.trainable_variables)
    variables = dict(enumerate([*network.variables, *network.optimizer.variables]))

    def get_state() -> Arrays:
        state = {str(index): ops.convert_to_numpy(value) for index, value in variables.items()}
        return state | {"random": json.dumps(rng.bit_generator.state)}

    def set_state(state: Arrays) -> None:
        rng.bit_generator.state = json.loads(str(state["random"]))
        for index, variable in variables.items():
            variable.assign(state[str(index)])

    interval = math.ceil(STEPS_PER_CHECKPOINT / steps_per_epoch)
    return checkpoints.iter_epochs(key, epoch_count, get_state, set_state, interval)


def export_network(network: keras.Model) -> bytes:
    """Export `network` with its weights, as a graph with one input, `INPUT_NAME`."""
    signature = [keras.InputSpec(shape=network.input_shape, dtype="float32", name=INPUT_NAME)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "network.onnx")
        with suppress_logging("absl", "tensorflow", "tf2onnx"):
            network.export(path, format="onnx", verbose=False, input_signature=signature)
        return path.read_bytes()


def export_two_layer_network(weights: Sequence[np.ndarray]) -> bytes:
    """Build the graph of Dense, ReLU, Dense from each layer's kernel and bias.

    `export_network` is unsuitable for large layers: it holds 50 copies of the weights in memory.
    """
    tensors = [numpy_helper.from_array(array, f"weights{i}") for i, array in enumerate(weights)]
    nodes = [
        helper.make_node("Gemm", [INPUT_NAME, "weights0", "weights1"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "weights2", "weights3"], ["logits"]),
    ]
    input_info, output_info = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, size])
        for name, size in ((INPUT_NAME, len(weights[0])), ("logits", len(weights[3])))
    )
    graph = helper.make_graph(nodes, "tree", [input_info], [output_info], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def export_parameterized_network(
    network: keras.Model, example: np.ndarray
) -> tuple[OnnxSession, dict[str, np.ndarray]]:
    """Export a graph that takes its weights as inputs, so that one export serves every node.

    The exporter renames and transposes weights, so each is first replaced by its index. This
    overwrites the weights of `network`. The result is verified on the input batch `example`.

    Returns:
        The graph's session and, for each weight input, its indices into `get_flat_weights`.
    """
    weight_count = len(get_flat_weights(network))
    _set_flat_weights(network, np.arange(weight_count) + _INDEX_OFFSET)
    model = onnx.load_from_string(export_network(network))
    weight_indices = {}
    for tensor in list(model.graph.initializer):
        values = numpy_helper.to_array(tensor)
        if values.dtype == np.float32 and values.size and (values >= _INDEX_OFFSET).all():
            weight_indices[tensor.name] = (values - _INDEX_OFFSET).astype(np.int64)
            model.graph.initializer.remove(tensor)
            input_info = helper.make_tensor_value_info(tensor.name, tensor.data_type, values.shape)
            model.graph.input.append(input_info)
    session = OnnxSession(model.SerializeToString())

    # Another exporter version might fold weights into constants, which would give wrong scores.
    weights = np.random.default_rng(0).normal(0, 0.05, weight_count).astype(np.float32)
    _set_flat_weights(network, weights)
    feed = {name: weights[indices] for name, indices in weight_indices.items()}
    expected = keras.ops.convert_to_numpy(network(example))
    if not np.allclose(session.run(feed | {INPUT_NAME: example}), expected, atol=1e-3):
        raise RuntimeError("The exported ONNX graph's outputs differ from the Keras network's.")
    return session, weight_indices


def get_flat_weights(network: keras.Model) -> np.ndarray:
    """Return all trainable weights of `network` as one vector."""
    return np.concatenate([weight.numpy().ravel() for weight in network.trainable_weights])


def _set_flat_weights(network: keras.Model, flat_weights: np.ndarray) -> None:
    sizes = [np.prod(weight.shape) for weight in network.trainable_weights]
    parts = np.split(flat_weights.astype(np.float32), np.cumsum(sizes)[:-1])
    for weight, part in zip(network.trainable_weights, parts, strict=True):
        weight.assign(part.reshape(weight.shape))
