"""The nearest-neighbors and kernel ridge base models."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge as ExactKernelRidge

from hdlflow.models.ensemble import base_models
from hdlflow.models.ensemble.base_models import KernelRidge, NearestNeighbors, to_neighbor_vectors

TRAIN_COUNT = 200
TEST_COUNT = 40
DIMENSION_COUNT = 300
RNG = np.random.default_rng(0)
TRAIN_VECTORS = to_neighbor_vectors(RNG.normal(size=(TRAIN_COUNT, DIMENSION_COUNT)))
TEST_VECTORS = to_neighbor_vectors(RNG.normal(size=(TEST_COUNT, DIMENSION_COUNT)))
Y_TRUE = TRAIN_VECTORS[:, :3] > 0.03
PRIORS = Y_TRUE.mean(axis=0)


def test_quantized_similarities_are_exact_in_float32():
    expected = TRAIN_VECTORS.astype(float) @ TEST_VECTORS.T.astype(float)
    assert np.array_equal(TRAIN_VECTORS @ TEST_VECTORS.T, expected)


def test_quantized_vectors_are_exact_in_float16():
    assert np.array_equal(TRAIN_VECTORS.astype(np.float16), TRAIN_VECTORS)


def test_kernel_ridge_matches_exact_solution_if_all_rows_are_landmarks():
    exact = ExactKernelRidge(alpha=0.3, kernel="rbf", gamma=0.75)
    expected = exact.fit(TRAIN_VECTORS, Y_TRUE - PRIORS).predict(TEST_VECTORS) + PRIORS
    scores = KernelRidge.fit(TRAIN_VECTORS, Y_TRUE, seed=0).predict_scores(TEST_VECTORS)
    assert scores == pytest.approx(expected, abs=0.005)


def test_kernel_ridge_predicts_priors_for_identical_documents():
    ridge = KernelRidge.fit(TRAIN_VECTORS[:1].repeat(TRAIN_COUNT, axis=0), Y_TRUE, seed=0)
    assert ridge.predict_scores(TRAIN_VECTORS[:1])[0] == pytest.approx(PRIORS, abs=0.01)


def test_nearest_neighbor_dominates_vote():
    scores = NearestNeighbors.fit(TRAIN_VECTORS, Y_TRUE, seed=0).predict_scores(TRAIN_VECTORS)
    assert scores == pytest.approx(Y_TRUE.astype(float), abs=0.01)


def test_neighbor_sampling_favors_rare_nodes(monkeypatch):
    max_vectors, rare_support = 50, 4
    monkeypatch.setattr(base_models, "MAX_STORED_VECTORS", max_vectors)
    y_true = np.column_stack([np.ones(TRAIN_COUNT, bool), np.arange(TRAIN_COUNT) < rare_support])
    common_count, rare_count = NearestNeighbors.fit(TRAIN_VECTORS, y_true, 0).labels.sum(axis=0)
    assert common_count == max_vectors
    assert rare_count in (rare_support - 1, rare_support)
