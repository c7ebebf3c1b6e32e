"""The speed benchmark's parts that multiply dense matrices. They need the `export` extra."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from joblib import cpu_count
from scipy.special import expit
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from transformers import AutoModel, AutoTokenizer

from benchmarks.measure import Measurement, call_with_timer, measure_seconds
from hdlflow.estimators.hdltex import MAX_ENCODER_TOKENS
from hdlflow.estimators.search import ThresholdSearch
from hdlflow.estimators.tuning import TrainingData
from hdlflow.features.encoder import tokenize_texts
from hdlflow.features.pretrained import fetch_encoder, resolve_trainable_weights
from hdlflow.features.word_vectors import PooledVectorizer
from hdlflow.metrics.classification import ConfusionCounts
from hdlflow.models.base import LabeledTexts
from hdlflow.models.svm.trainer import SvmTrainer
from hdlflow.options import DEFAULT_ENCODER
from hdlflow.runtime.checkpoints import NO_CHECKPOINTS
from hdlflow.runtime.console import import_keras
from hdlflow.runtime.parallel import compute_in_batches
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule

MAX_ENCODED_DOCUMENTS = 1024
TRANSFORMERS_BATCH_SIZE = 32
MAX_TRAINING_DOCUMENTS = 4096
EPOCH_COUNTS = (1, 13)
MAX_SVM_COUNT = 64
SVM_C = 0.1
LINEAR_SVC_VARIANTS = {"defaults": {}, "same loss and tolerance": {"loss": "hinge", "tol": 0.1}}


def measure_matmul_gflops(size: int = 4096) -> float:
    """Return the GFLOP/s of a float32 matrix product in PyTorch, the best of three runs."""
    matrix = torch.ones(size, size)
    return 2 * size**3 / min(measure_seconds(lambda: matrix @ matrix) for _ in range(3)) / 1e9


def measure_encoding(train: LabeledTexts) -> Iterator[Measurement]:
    """Compare the default encoder with the same model in `transformers`, in float32."""
    texts = train.texts[:MAX_ENCODED_DOCUMENTS]
    source = resolve_trainable_weights(DEFAULT_ENCODER)
    tokenizer: Any = AutoTokenizer.from_pretrained(source)
    model = AutoModel.from_pretrained(source)
    encoder = fetch_encoder(DEFAULT_ENCODER, MAX_ENCODER_TOKENS)

    @torch.inference_mode()
    def embed_batch(rows: slice) -> np.ndarray:
        inputs = tokenizer(
            texts[rows],
            truncation=True,
            max_length=MAX_ENCODER_TOKENS,
            padding=True,
            return_tensors="pt",
        )
        mask = inputs["attention_mask"][..., None]
        return ((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()

    baseline_vectors, baseline_seconds = call_with_timer(
        lambda: compute_in_batches(embed_batch, len(texts), batch_size=TRANSFORMERS_BATCH_SIZE)
    )
    vectors, seconds = call_with_timer(lambda: encoder.embed(texts))
    name = "encoding, documents/s, vs. transformers in float32"
    yield Measurement(name, len(texts) / seconds, len(texts) / baseline_seconds)
    cosines = torch.cosine_similarity(torch.tensor(baseline_vectors), torch.tensor(vectors))
    yield Measurement("encoding, mean cosine similarity to float32", float(cosines.mean()))

    token_counts = np.array([len(ids) for ids in tokenize_texts(encoder.tokenizer, texts)], float)
    weight_count = sum(parameter.numel() for parameter in model.encoder.parameters())
    attention_macs = 2 * model.config.num_hidden_layers * model.config.hidden_size * token_counts
    flop_count = (2 * token_counts * (weight_count + attention_macs)).sum()
    name = "encoding, GFLOP/s, vs. a float32 matrix product"
    yield Measurement(name, flop_count / seconds / 1e9, measure_matmul_gflops())


def measure_training(data: TrainingData) -> Iterator[Measurement]:
    """Time the shared-encoder model's training steps, from two fits with different epoch counts."""
    import_keras()
    from hdlflow.models.shared_encoder.trainer import HIDDEN_UNITS, fit_shared_encoder_model

    train = data.train[np.arange(min(len(data.train), MAX_TRAINING_DOCUMENTS))]
    fit = partial(
        fit_shared_encoder_model,
        data.taxonomy,
        train,
        fetch_encoder(DEFAULT_ENCODER, MAX_ENCODER_TOKENS).with_cache(True),
        weighted=True,
        seed=0,
        checkpoints=NO_CHECKPOINTS,
    )
    # This untimed fit also fills the encoder's cache.
    input_size = sum(part.shape[1] for part in fit(epochs=1).extract_features(train.texts[:1]))
    short_seconds, long_seconds = (measure_seconds(partial(fit, epochs=n)) for n in EPOCH_COUNTS)
    # No gradient flows into the inputs, so the first layer takes two matrix products, not three.
    flops_per_document = 2 * HIDDEN_UNITS * (2 * input_size + 3 * len(data.taxonomy.edges))
    flop_count = flops_per_document * len(train) * np.ptp(EPOCH_COUNTS)
    gflops = flop_count / (long_seconds - short_seconds) / 1e9
    name = "shared-encoder training, GFLOP/s, vs. a float32 matrix product"
    yield Measurement(name, gflops, measure_matmul_gflops())


def measure_flat_svms(data: TrainingData, test: LabeledTexts) -> Iterator[Measurement]:
    """Compare the SVM solver with LinearSVC on encoder vectors, for frequent to rare nodes."""
    encoder = fetch_encoder(DEFAULT_ENCODER, MAX_ENCODER_TOKENS).with_cache(True)
    vectorizer, matrix = PooledVectorizer.fit_transform(encoder, "avg", data.train.texts)
    support = data.train.y_true.sum(axis=0)
    nodes = np.argsort(-support)
    nodes = nodes[(support[nodes] > 1) & (support[nodes] < len(data.train))]
    nodes = nodes[:: math.ceil(len(nodes) / MAX_SVM_COUNT)]
    flat_taxonomy = Taxonomy((f"{index:09}", "", "") for index in range(len(nodes)))

    def compute_test_f1(compute_margins: Callable[[np.ndarray], np.ndarray]) -> float:
        validation_scores = expit(compute_margins(vectorizer.transform(data.validation.texts)))
        test_scores = expit(compute_margins(vectorizer.transform(test.texts)))
        y_validation = data.validation.y_true[:, nodes]
        search = ThresholdSearch(
            ThresholdRule(flat_taxonomy, (), 0), y_validation, validation_scores
        )
        y_pred = search.to_rule(search.sweep()).apply(test_scores)
        return ConfusionCounts.from_matrices(test.y_true[:, nodes], y_pred).macro_f1

    y_train = data.train.y_true[:, nodes]
    trainer = SvmTrainer(matrix, weighted=True, seed=0)
    trainer.fit_flat(y_train[:, -1:], SVM_C)  # Warm-up, which compiles the solver.
    svm_fit, seconds = call_with_timer(lambda: trainer.fit_flat(y_train, SVM_C))
    f1 = compute_test_f1(svm_fit.weights.compute_margins)
    for variant, params in LINEAR_SVC_VARIANTS.items():
        svc = LinearSVC(C=SVM_C, class_weight="balanced", **params)
        baseline = OneVsRestClassifier(svc, n_jobs=cpu_count())
        baseline_seconds = measure_seconds(partial(baseline.fit, matrix, y_train.astype(int)))
        baseline_f1 = compute_test_f1(baseline.decision_function)
        name = f"{len(nodes)} flat SVMs vs. LinearSVC ({variant})"
        yield Measurement(f"{name}, seconds", seconds, baseline_seconds)
        yield Measurement(f"{name}, macro-F1", f1, baseline_f1)
