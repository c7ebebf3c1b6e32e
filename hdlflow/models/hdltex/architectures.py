"""The CNN and RNN of the paper's Table 3, and the DNN of the original HDLTex.

The CNN skips padding, over which every convolution is constant. Its input omits 25m padding
tokens, for some integer m. Each of the five branches then lacks 5m leading pooled positions, and
their concatenation, convolved and pooled by 5, lacks m for each branch. `_PrependPadding` and
`_RestorePadding` compensate for that.
"""

import keras
import numpy as np
from keras import layers, ops

from hdlflow.models.hdltex.model import MAX_TOKENS
from hdlflow.models.networks import Tensor

type Shape = tuple[int | None, ...]

FILTERS = 128
BRANCH_KERNEL_SIZES = (3, 4, 5, 6, 7)
KERNEL_SIZE = 5
POOL_SIZE = 5
LAST_POOL_SIZE = 30
GRU_UNITS = 100
DROPOUT = 0.25
DENSE_UNITS = 100
DENSE_LAYERS = 3
# At any offset in the concatenation, this many positions contain a whole window of the next stage.
_PADDING_POSITIONS = 15


def build_network(
    network_type: str, input_shape: Shape, output_count: int, serving: bool = False
) -> keras.Model:
    """Build a "cnn", "rnn" or "dnn" that outputs logits.

    The `serving` variant has the same weights, and exports to a faster graph.
    """
    inputs = keras.Input(input_shape)
    if network_type == "rnn":
        # Keras fuses a GRU's three gates into one matrix product only if it has no dropout.
        hidden = _apply_rnn(inputs, dropout=0 if serving else DROPOUT)
    else:
        hidden = {"cnn": _apply_cnn, "dnn": _apply_dnn}[network_type](inputs)
    return keras.Model(inputs, layers.Dense(output_count, dtype="float32")(hidden))


def _apply_cnn(tokens: Tensor) -> Tensor:
    """Compute the same output as on input padded to MAX_TOKENS, without most of that work."""
    full_lengths = [(MAX_TOKENS - size + 1) // POOL_SIZE for size in BRANCH_KERNEL_SIZES]
    branches = [
        _PrependPadding(length)(_apply_convolution(tokens, size, POOL_SIZE))
        for size, length in zip(BRANCH_KERNEL_SIZES, full_lengths, strict=True)
    ]
    hidden = _apply_convolution(layers.Concatenate(axis=1)(branches), KERNEL_SIZE, POOL_SIZE)
    hidden = _RestorePadding(full_lengths)(hidden)
    hidden = _apply_convolution(hidden, KERNEL_SIZE, LAST_POOL_SIZE)
    return layers.Dense(FILTERS, activation="relu")(layers.Flatten()(hidden))


def _apply_convolution(hidden: Tensor, kernel_size: int, pool: int) -> Tensor:
    # ReLU commutes with max pooling, and is cheaper after it.
    return layers.ReLU()(layers.MaxPooling1D(pool)(layers.Conv1D(FILTERS, kernel_size)(hidden)))


def _apply_rnn(tokens: Tensor, dropout: float) -> Tensor:
    # Padding and unknown tokens are zero vectors, and both are masked.
    mask = ops.any(ops.not_equal(tokens, 0), axis=-1)
    gru = layers.GRU(GRU_UNITS, dropout=dropout, recurrent_dropout=dropout)
    # The GRU applies the mask either way; without this, Keras warns that it does not.
    gru.supports_masking = True
    return gru(tokens, mask=mask)


def _apply_dnn(hidden: Tensor) -> Tensor:
    for _ in range(DENSE_LAYERS):
        hidden = layers.Dropout(DROPOUT)(layers.Dense(DENSE_UNITS, activation="relu")(hidden))
    return hidden


class _PrependPadding(layers.Layer):
    """Repeats a branch's first position, which covers only padding, up to `full_length`."""

    def __init__(self, full_length: int) -> None:
        super().__init__()
        self.full_length = full_length

    def call(self, hidden: Tensor) -> Tensor:
        padding = ops.tile(hidden[:, :1], (1, _PADDING_POSITIONS, 1))
        return ops.concatenate([padding, hidden], axis=1)[:, -self.full_length :]

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape[0], None, shape[2]


class _RestorePadding(layers.Layer):
    """Extends the pooled concatenation to its full length, by repeating each branch's padding."""

    def __init__(self, branch_lengths: list[int]) -> None:
        super().__init__()
        self.full_length = (sum(branch_lengths) - KERNEL_SIZE + 1) // POOL_SIZE
        padding_positions = np.ceil(np.cumsum([0, *branch_lengths[:-1]]) / POOL_SIZE)
        distances = np.arange(self.full_length)[:, None] - padding_positions
        # Shape (full_length, n_branches): how far each position lies after each branch's padding.
        self.distances = distances.clip(min=0).astype("int32")

    def call(self, hidden: Tensor) -> Tensor:
        omitted_per_branch = (self.full_length - ops.shape(hidden)[1]) // self.distances.shape[1]
        shifts = ops.sum(ops.minimum(self.distances, omitted_per_branch), axis=1)
        return ops.take(hidden, ops.arange(self.full_length, dtype="int32") - shifts, axis=1)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return shape[0], self.full_length, shape[2]
