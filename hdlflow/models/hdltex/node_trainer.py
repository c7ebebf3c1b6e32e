"""Train the networks of successive parents in one compiled Keras model."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np

from hdlflow.models import networks
from hdlflow.models.edges import compute_class_weights
from hdlflow.models.hdltex.architectures import Shape, build_network
from hdlflow.models.hdltex.model import NetworkInputs
from hdlflow.models.networks import get_flat_weights
from hdlflow.runtime.console import suppress_logging

BATCH_SIZE = 128
LEARNING_RATE = 0.001
# A CNN batch is split into separately padded micro-batches, whose gradients are accumulated.
# A GRU would lose more time to small matrix products than it would save.
MICRO_BATCH_COUNTS = {"cnn": 4}
# A round is the fewest whole epochs with this many steps. Validation loss is computed after each.
_MIN_STEPS_PER_ROUND = 4
_PATIENCE = 2
_MAX_ROUNDS = 30
_ROUNDS_WITHOUT_VALIDATION = 3
# Texts of similar length share a batch; this much log-normal noise varies the batches.
_LENGTH_JITTER = 0.1


class NodeExamples(NamedTuple):
    """The `rows` of `inputs` that have one parent, and `targets` of shape (n_rows, n_children)."""

    inputs: NetworkInputs
    rows: np.ndarray
    targets: np.ndarray


class NodeTrainer:
    """Reuses one Keras model, since building and tracing takes longer than training most nodes.

    `output_count` is the largest number of children of any parent. Unused outputs have no loss.
    """

    def __init__(self, network_type: str, input_shape: Shape, output_count: int, seed: int) -> None:
        self._seed, self._output_count = seed, output_count
        self._micro_batch_count = MICRO_BATCH_COUNTS.get(network_type, 1)
        with networks.seed_keras(seed), networks.use_training_precision():
            self._network = build_network(network_type, input_shape, output_count)
        accumulation = MICRO_BATCH_COUNTS.get(network_type)
        optimizer = keras.optimizers.Adam(LEARNING_RATE, gradient_accumulation_steps=accumulation)
        self._network.compile(optimizer, networks.compute_weighted_loss)
        optimizer.build(self._network.trainable_variables)
        self._variables = [*self._network.variables, *optimizer.variables]
        self._initial_values = [keras.ops.convert_to_numpy(value) for value in self._variables]

    # TensorFlow warns when it retraces for the first few batch shapes, which is expected here.
    @suppress_logging("tensorflow")
    def fit(
        self,
        train: NodeExamples,
        validation: NodeExamples,
        weighted: bool,
        epochs: int | None,
        on_step: Callable[[], object] | None = None,
    ) -> np.ndarray:
        """Train one parent's network from the initial weights, and return its flat weights.

        With `epochs=None`, training stops early and returns the weights with the lowest loss on
        `validation`. `weighted` enables class weights. `on_step` is called after each step.
        """
        for variable, value in zip(self._variables, self._initial_values, strict=True):
            variable.assign(value)
        rng = np.random.default_rng(self._seed)
        positives, total = train.targets.sum(axis=0), len(train.rows)
        class_weights = compute_class_weights(positives, total) if weighted else np.ones((2, 1))
        class_weights = class_weights * ((positives > 0) & (positives < total))

        def train_epochs(epoch_count: int) -> np.ndarray:
            for _ in range(epoch_count):
                for batch in self._iter_batches(train, class_weights, rng):
                    self._network.train_on_batch(*batch)
                    if on_step:
                        on_step()
            return get_flat_weights(self._network)

        epochs_per_round = math.ceil(_MIN_STEPS_PER_ROUND / math.ceil(total / BATCH_SIZE))
        if epochs is not None or not len(validation.rows):
            return train_epochs(epochs or _ROUNDS_WITHOUT_VALIDATION * epochs_per_round)
        losses = []
        for round_index in range(_MAX_ROUNDS):
            weights = train_epochs(epochs_per_round)
            losses.append(self._compute_loss(validation, class_weights))
            rounds_since_best = round_index - np.argmin(losses)
            if rounds_since_best == 0:
                best_weights = weights
            elif rounds_since_best >= _PATIENCE:
                break
        return best_weights

    def _compute_loss(self, examples: NodeExamples, class_weights: np.ndarray) -> float:
        loss, rng = 0.0, np.random.default_rng(0)
        for inputs, targets in self._iter_batches(examples, class_weights, rng):
            logits = self._network.predict_on_batch(inputs)
            loss += float(keras.ops.mean(networks.compute_weighted_loss(targets, logits)))
        return loss

    def _iter_batches(
        self, examples: NodeExamples, class_weights: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the inputs and encoded targets of each micro-batch of one epoch."""
        row_count, child_count = examples.targets.shape
        split_count = self._micro_batch_count
        lengths = examples.inputs.get_lengths(examples.rows)
        noisy_lengths = lengths * rng.lognormal(0, _LENGTH_JITTER, row_count)
        batches = np.array_split(np.argsort(noisy_lengths), math.ceil(row_count / BATCH_SIZE))
        padding = ((0, 0), (0, self._output_count - child_count))
        for batch_index in rng.permutation(len(batches)):
            batch = batches[batch_index].repeat(split_count if row_count < split_count else 1)
            batch = batch[np.argsort(lengths[batch], kind="stable")]
            for indices in np.array_split(batch, split_count):
                # Keras averages within each micro-batch, and then over the micro-batches.
                scale = np.array(len(indices) * split_count / len(batch))
                targets = networks.encode_targets(scale, examples.targets[indices], class_weights)
                yield examples.inputs.get_batch(examples.rows[indices]), np.pad(targets, padding)
