"""Fit the base models, and fit the stacker on their out-of-fold scores."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import keras
import numpy as np
from keras import layers

from hdlflow.errors import InputError
from hdlflow.features.encoder import Encoder
from hdlflow.features.pretrained import resolve_trainable_weights
from hdlflow.features.tfidf import MAX_TERMS, TfidfVectorizer
from hdlflow.models import edges, networks
from hdlflow.models.base import LabeledTexts
from hdlflow.models.ensemble.base_models import (
    BaseModels,
    KernelRidge,
    NearestNeighbors,
    to_neighbor_vectors,
    to_ridge_vectors,
)
from hdlflow.models.ensemble.model import StackingFeatureExtractor
from hdlflow.models.shared_encoder.model import SharedEncoderModel
from hdlflow.models.shared_encoder.trainer import fit_shared_encoder_model
from hdlflow.models.svm.model import SvmModel
from hdlflow.models.svm.trainer import SvmTrainer
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.parallel import compute_in_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

logger = logging.getLogger(__name__)

FOLD_COUNT = 5
# All nodes share the stacker, so this many documents suffice. Further folds are not fitted.
MAX_STACKING_DOCUMENTS = 6000
MIN_FINE_TUNING_DOCUMENTS = 1000
STACKER_UNITS = 64
STACKER_BATCH_SIZE = 1024
STACKER_EPOCHS = 6
MIN_STACKER_STEPS = 1000
MAX_STACKER_STEPS = 6000
STACKER_LEARNING_RATE = 0.005
STACKER_WEIGHT_DECAY = 0.1
_SVM_C = 1.0
# One in 20 leaves, drawn from the rarest quarter, is hidden from a fold's base models. Their
# documents are removed too, so those are also limited to a quarter of all documents.
_HIDDEN_LEAF_DIVISOR = 20
_RARE_LEAF_DIVISOR = 4
# Every third document of a fold is also scored after truncation to a word count in this range.
_TRUNCATION_STRIDE = 3
_TRUNCATED_WORD_RANGE = (3, 50)


@dataclass(frozen=True, repr=False)
class EnsembleTrainer:
    """Fits base models, and computes the stacker's training data by cross-validation.

    `max_folds` is 1 if `encoder` was fine-tuned, since only the first fold is held out from it.
    """

    taxonomy: Taxonomy
    encoder: Encoder
    seed: int
    checkpoints: CheckpointStore
    max_folds: int = FOLD_COUNT

    def with_fine_tuned_encoder(self, source: str, train: LabeledTexts, epochs: int) -> Self:
        """Fine-tune the encoder, whose name or directory is `source`, on all folds but the first.

        Raises:
            InputError: If `train` is smaller than MIN_FINE_TUNING_DOCUMENTS.
        """
        if len(train) < MIN_FINE_TUNING_DOCUMENTS:
            raise InputError(
                f"`fine_tune` needs {MIN_FINE_TUNING_DOCUMENTS:,} training documents, because only "
                f"a fifth of them remain to calibrate the scores; got {len(train):,}."
            )
        weights = resolve_trainable_weights(source)
        logger.info("Fine-tuning %s", weights)
        from hdlflow.models.ensemble.fine_tuning import FineTuner

        # The stacker's documents must be unseen by the encoder, as documents at prediction are.
        examples = train[np.setdiff1d(np.arange(len(train)), self.split_folds(train)[0])]
        tuner = FineTuner(self.taxonomy, examples, self.encoder, self.seed, self.checkpoints)
        return replace(self, encoder=tuner.fit(weights, epochs), max_folds=1)

    def fit_base_models(self, examples: LabeledTexts, checkpoint_key: str) -> BaseModels:
        """Fit all base models. `checkpoint_key` distinguishes this call from the run's others."""
        taxonomy, y_true = self.taxonomy, examples.y_true
        complete, mask = self._split_partial_labels(examples)
        fit_network = partial(fit_shared_encoder_model, taxonomy, examples, self.encoder)
        checkpoints = self.checkpoints.create_child(checkpoint_key)
        network = fit_network(
            weighted=True, epochs=None, seed=self.seed, checkpoints=checkpoints, parent_mask=mask
        )
        return BaseModels(
            network,
            self._fit_svm(examples, mask),
            *self._fit_instance_models(network, complete),
            *self._name_and_path_vectors,
            support=y_true.sum(axis=0),
            most_specific_counts=taxonomy.select_most_specific(complete.y_true).sum(axis=0),
            document_count=len(examples),
        )

    def compute_out_of_fold_features(self, examples: LabeledTexts) -> tuple[np.ndarray, np.ndarray]:
        """Return stacking features, (n_pairs, n_features), and boolean targets, (n_pairs,)."""
        folds = []
        for number, rows in enumerate(self.split_folds(examples), start=1):
            logger.info("Fitting the base models without fold %d", number)
            key = f"{self.encoder.digest} fold {number}"
            compute = partial(self._compute_fold, examples, rows, key)
            folds.append(self.checkpoints.get_or_compute(key, compute))
        features = np.concatenate([fold["values"] for fold in folds])
        return features, np.concatenate([fold["applies"] for fold in folds])

    def split_folds(self, examples: LabeledTexts) -> list[np.ndarray]:
        """Return each fold's sorted row indices. Partially labeled documents are in no fold."""
        is_partial = edges.find_partial_label_nodes(self.taxonomy, examples.y_true).any(axis=1)
        rows = np.random.default_rng(self.seed).permutation(np.flatnonzero(~is_partial))
        size = min(math.ceil(len(rows) / FOLD_COUNT), MAX_STACKING_DOCUMENTS)
        starts = range(0, min(len(rows), MAX_STACKING_DOCUMENTS), size)[: self.max_folds]
        return [np.sort(rows[start : start + size]) for start in starts]

    def _split_partial_labels(self, examples: LabeledTexts) -> tuple[LabeledTexts, np.ndarray]:
        """Return the completely labeled examples, and the `parent_mask` of all examples."""
        partial_nodes = edges.find_partial_label_nodes(self.taxonomy, examples.y_true)
        if not partial_nodes.any():
            return examples, examples.y_true
        # A partial label carries no information about the children of its most specific nodes.
        complete = examples[np.flatnonzero(~partial_nodes.any(axis=1))]
        return complete, examples.y_true & ~partial_nodes

    def _fit_svm(self, examples: LabeledTexts, parent_mask: np.ndarray) -> SvmModel:
        vectorizer, matrix = TfidfVectorizer.fit_transform(examples.texts, MAX_TERMS)
        trainer = SvmTrainer(matrix, weighted=True, seed=self.seed)
        weights = trainer.fit_edges(self.taxonomy, examples.y_true, _SVM_C, parent_mask).weights
        return SvmModel(self.taxonomy, vectorizer, self.taxonomy, weights)

    def _fit_instance_models(
        self, network: SharedEncoderModel, examples: LabeledTexts
    ) -> tuple[NearestNeighbors, KernelRidge]:
        texts = examples.texts
        compute = partial(compute_in_batches, row_count=len(texts), dtype=np.float16)
        vectors = compute(lambda rows: to_neighbor_vectors(self.encoder.embed(texts[rows])))
        neighbors = NearestNeighbors.fit(vectors, examples.y_true, self.seed)
        del vectors  # Lowers the peak memory of the next step.
        vectors = compute(lambda rows: to_ridge_vectors(*network.extract_features(texts[rows])))
        return neighbors, KernelRidge.fit(vectors, examples.y_true, self.seed)

    @cached_property
    def _name_and_path_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        node_count = len(self.taxonomy)
        paths = map(self.taxonomy.get_name_with_parents, range(node_count))
        vectors = to_neighbor_vectors(self.encoder.embed([*self.taxonomy.names, *paths]))
        return vectors[:node_count], vectors[node_count:]

    def _compute_fold(self, examples: LabeledTexts, fold_rows: np.ndarray, key: str) -> Arrays:
        hidden_leaves = self._select_hidden_leaves(examples.y_true, int(fold_rows[0]))
        visible_rows = np.flatnonzero(~examples.y_true[:, hidden_leaves].any(axis=1))
        base_models = self.fit_base_models(examples[np.setdiff1d(visible_rows, fold_rows)], key)
        held_out = examples[fold_rows] + self._build_truncated_examples(examples[fold_rows])
        batches = list(StackingFeatureExtractor(base_models).iter_features(held_out.texts))
        features = np.concatenate([batch.values for batch in batches])
        targets = np.concatenate([held_out.y_true[batch.rows, batch.nodes] for batch in batches])
        return {"values": features, "applies": targets}

    def _build_truncated_examples(self, examples: LabeledTexts) -> LabeledTexts:
        """Simulate inputs such as a title alone, on which base scores are less reliable."""
        sample = examples[np.arange(0, len(examples), _TRUNCATION_STRIDE)]
        word_counts = np.geomspace(*_TRUNCATED_WORD_RANGE, len(sample))
        shuffled_counts = np.random.default_rng(self.seed).permutation(word_counts)
        pairs = zip(sample.texts, shuffled_counts, strict=True)
        texts = [" ".join(text.split()[: round(word_count)]) for text, word_count in pairs]
        return LabeledTexts(texts, sample.y_true)

    def _select_hidden_leaves(self, y_true: np.ndarray, fold_seed: int) -> np.ndarray:
        """If some node has no documents, pick leaves from which the stacker can learn that case."""
        support = y_true.sum(axis=0)
        if support.all():
            return np.empty(0, int)
        leaves = self.taxonomy.leaves[support[self.taxonomy.leaves] > 0]
        leaves = leaves[np.argsort(support[leaves], kind="stable")]
        rng = np.random.default_rng([self.seed, fold_seed])
        rare_leaves = rng.permutation(leaves[: len(leaves) // _RARE_LEAF_DIVISOR])
        is_within_limit = support[rare_leaves].cumsum() <= len(y_true) // _RARE_LEAF_DIVISOR
        return rare_leaves[is_within_limit][: math.ceil(len(leaves) / _HIDDEN_LEAF_DIVISOR)]


def fit_stacker(features: np.ndarray, targets: np.ndarray, seed: int) -> bytes:
    """Train the stacker on the result of `compute_out_of_fold_features`; return its ONNX graph.

    The loss is unweighted cross-entropy, so the outputs are calibrated log-odds.
    """
    mean, std = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
    # A feature that is constant in training is ignored, whatever its value at prediction.
    scale = np.where(std > 1e-4, 1 / std.clip(min=1e-4), 0)
    prior_logit = np.log((targets.sum() + 0.5) / (np.count_nonzero(~targets) + 0.5))
    with networks.seed_keras(seed):
        stack = [
            keras.Input((features.shape[1],)),
            layers.Dense(STACKER_UNITS, activation="silu"),
            layers.Dense(STACKER_UNITS, activation="silu"),
            layers.Dense(1, bias_initializer=keras.initializers.Constant(float(prior_logit))),
        ]
        network = keras.Sequential(stack)
    steps = STACKER_EPOCHS * len(features) // STACKER_BATCH_SIZE
    steps = int(np.clip(steps, MIN_STACKER_STEPS, MAX_STACKER_STEPS))
    schedule = keras.optimizers.schedules.CosineDecay(STACKER_LEARNING_RATE, steps)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=STACKER_WEIGHT_DECAY)
    network.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    standardized = ((features - mean) * scale).astype(np.float32)
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.integers(len(features), size=STACKER_BATCH_SIZE)
        network.train_on_batch(standardized[rows], targets[rows, None].astype(np.float32))

    # Fold the standardization into the first layer, so that serving does not need it.
    kernel, bias, *other_weights = network.get_weights()
    network.set_weights([kernel * scale[:, None], bias - (mean * scale) @ kernel, *other_weights])
    return networks.export_network(network)
