"""Train all edges of the shared-encoder model in one compiled step."""

import math
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import layers
from scipy import sparse

from hdlflow.features.encoder import Encoder
from hdlflow.features.lsa import LsaVectorizer
from hdlflow.features.tfidf import TfidfVectorizer
from hdlflow.models import edges, networks
from hdlflow.models.base import LabeledTexts
from hdlflow.models.networks import export_two_layer_network
from hdlflow.models.shared_encoder.model import SharedEncoderModel, concatenate_normalized
from hdlflow.runtime.checkpoints import Arrays, CheckpointStore
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.onnx_session import OnnxSession
from hdlflow.runtime.parallel import compute_in_batches
from hdlflow.taxonomy.hierarchy import ROOT, Taxonomy

HIDDEN_UNITS = 2048
INPUT_DROPOUT = 0.1
HIDDEN_DROPOUT = 0.3
BATCH_SIZE = 256
LEARNING_RATE = 0.0014
# Rare nodes keep improving after validation loss starts to rise, so there is no early stopping.
# The default is the number of epochs that makes TARGET_STEPS, within these bounds.
TARGET_STEPS = 450
MIN_EPOCHS = 6
MAX_EPOCHS = 100
# The standard deviation of the standardized LSA vectors; that of the embeddings is 1.
_LSA_STD = 0.5
_MAX_STANDARDIZATION_ROWS = 30_000
# Equation 18 with exponent 1 overweights rare children, above all among the well-learned top nodes.
_WEIGHT_EXPONENT = 0.5
_TOP_WEIGHT_EXPONENT = 0.25


def fit_shared_encoder_model(
    taxonomy: Taxonomy,
    train: LabeledTexts,
    encoder: Encoder,
    *,
    weighted: bool,
    epochs: int | None,
    seed: int,
    checkpoints: CheckpointStore,
    parent_mask: np.ndarray | None = None,
) -> SharedEncoderModel:
    """Fit the LSA vectorizer and the network, with `encoder` frozen.

    `weighted` enables class weights, and `epochs=None` derives the count from the corpus size.
    `parent_mask` is `train.y_true` without the parents whose children a document's labels omit.
    """
    parent_mask = train.y_true if parent_mask is None else parent_mask
    names = _build_name_examples(taxonomy, train.y_true)
    lsa, vectors = _extract_features(train, names.texts, encoder, seed, checkpoints)
    positives, totals = edges.count_edge_documents(taxonomy, train.y_true, parent_mask)
    label_matrices = [
        sparse.vstack([sparse.csr_array(labels), sparse.csr_array(names.y_true)], format="csr")
        for labels in (train.y_true, parent_mask)
    ]

    is_top_edge = taxonomy.edges[:, 0] == ROOT
    exponents = np.where(is_top_edge, _TOP_WEIGHT_EXPONENT, _WEIGHT_EXPONENT) * weighted
    class_weights = edges.compute_class_weights(positives, totals) ** exponents.astype(np.float32)
    odds = (positives * class_weights[1] + 0.5) / ((totals - positives) * class_weights[0] + 0.5)
    with networks.seed_keras(seed), networks.use_training_precision():
        network = _build_network(vectors.shape[1], np.log(odds))
    mean, std = _fit_standardization(vectors[: len(train)], lsa.components.shape[1])

    steps = math.ceil(len(vectors) / BATCH_SIZE)
    epochs = epochs or int(np.clip(math.ceil(TARGET_STEPS / steps), MIN_EPOCHS, MAX_EPOCHS))
    schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, epochs * steps)
    network.compile(keras.optimizers.Adam(schedule), _compute_mixup_loss)
    rng = np.random.default_rng(seed)
    key = encoder.digest
    with create_progress_bar("Training nodes", epochs * steps, "steps") as progress:
        for epoch in networks.iter_training_epochs(network, rng, epochs, steps, checkpoints, key):
            progress.n = epoch * steps
            for rows in np.array_split(rng.permutation(len(vectors)), steps):
                batch_labels = [labels[rows].toarray() for labels in label_matrices]
                has_parent, has_child = edges.get_edge_targets(taxonomy, *batch_labels)
                targets = networks.encode_targets(has_parent, has_child, class_weights)
                network.train_on_batch(*_apply_mixup((vectors[rows] - mean) / std, targets, rng))
                progress.update()

    # Fold the standardization into the hidden layer, so that serving does not need it.
    kernel, bias, *output_layer = network.get_weights()
    hidden_layer = kernel / std[:, None], bias - (mean / std) @ kernel
    session = OnnxSession(export_two_layer_network([*hidden_layer, *output_layer]))
    fixed_logits = edges.compute_fixed_logits(positives, totals)
    return SharedEncoderModel(taxonomy, encoder, lsa, session, fixed_logits)


def _build_name_examples(taxonomy: Taxonomy, y_true: np.ndarray) -> LabeledTexts:
    """Turn each used node's name, with its parents' names, into an example. Helps rare nodes."""
    used_nodes = np.flatnonzero(y_true.any(axis=0)).tolist()
    nodes = [node for node in used_nodes if taxonomy.names[node] != taxonomy.ids[node]]
    texts = [taxonomy.get_name_with_parents(node) for node in nodes]
    return LabeledTexts(texts, taxonomy.encode([taxonomy.ids[node]] for node in nodes))


def _extract_features(
    train: LabeledTexts, names: list[str], encoder: Encoder, seed: int, checkpoints: CheckpointStore
) -> tuple[LsaVectorizer, np.ndarray]:
    """Fit LSA on `train`; return it, and the float16 vectors of `train.texts` and then `names`."""
    texts = [*train.texts, *names]

    def fit_lsa() -> Arrays:
        lsa = LsaVectorizer.fit(train.texts, train.y_true, seed)
        return lsa.tfidf.to_arrays() | {"components": lsa.components}

    # Fitting LSA is mostly single-threaded, so the encoder runs on the other cores meanwhile.
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(checkpoints.get_or_compute, "lsa", fit_lsa)
        embeddings = encoder.embed(texts)
    arrays = future.result()
    lsa = LsaVectorizer(TfidfVectorizer.from_arrays(arrays), arrays["components"])

    def compute_vectors(rows: slice) -> np.ndarray:
        return concatenate_normalized(embeddings[rows], lsa.transform(texts[rows]))

    return lsa, compute_in_batches(compute_vectors, len(texts), np.float16)


def _fit_standardization(vectors: np.ndarray, lsa_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and divisor.

    The embedding and the LSA vector (the last `lsa_size` columns) have one divisor each, which
    preserves the relative scales of their dimensions.
    """
    sample = vectors[:: math.ceil(len(vectors) / _MAX_STANDARDIZATION_ROWS)].astype(np.float32)
    variances = sample.var(axis=0)
    variances[:-lsa_size] = variances[:-lsa_size].mean()
    variances[-lsa_size:] = variances[-lsa_size:].mean() / _LSA_STD**2
    return sample.mean(axis=0), np.sqrt(variances.clip(min=1e-6))


def _build_network(input_size: int, prior_logits: np.ndarray) -> keras.Model:
    """Build the network. A parent's classifier is the hidden layer and its edges' outputs."""
    prior_bias = keras.initializers.Constant(prior_logits.astype(np.float32))
    output_options = {"kernel_initializer": "zeros", "bias_initializer": prior_bias}
    stack = [
        keras.Input((input_size,)),
        layers.Dropout(INPUT_DROPOUT),
        layers.Dense(HIDDEN_UNITS, activation="relu"),
        layers.Dropout(HIDDEN_DROPOUT),
        layers.Dense(len(prior_logits), dtype="float32", **output_options),
    ]
    return keras.Sequential(stack)


def _apply_mixup(
    inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Mix up to half of another row into each row; stack both rows' weighted targets on axis 1."""
    fraction = rng.random((len(inputs), 1), dtype=np.float32) / 2
    pairs = np.stack([(1 - fraction) * targets, fraction * np.roll(targets, 1, axis=0)], axis=1)
    return (1 - fraction) * inputs + fraction * np.roll(inputs, 1, axis=0), pairs


def _compute_mixup_loss(target_pairs: networks.Tensor, logits: networks.Tensor) -> networks.Tensor:
    return keras.ops.sum(networks.compute_weighted_loss(target_pairs, logits[:, None]), axis=-1)
