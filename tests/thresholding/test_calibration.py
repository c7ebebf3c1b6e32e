"""Platt scaling."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.calibration import (
    PRECISION_GRID,
    Calibrator,
    PrecisionThresholds,
    fit_level_sigmoid,
    fit_margin_sigmoid,
)
from tests.support import toy


def test_calibrator_recovers_probabilities_from_distorted_scores():
    rng = np.random.default_rng(0)
    taxonomy = Taxonomy([(f"n{node}", "", "") for node in range(8)])
    probabilities = rng.beta(0.5, 2, (4000, len(taxonomy))).astype(np.float32)
    y_true = rng.random(probabilities.shape) < probabilities
    # The odds are multiplied by 9, as a class weight would do.
    scores = 9 * probabilities / (1 + 8 * probabilities)

    calibrator = Calibrator.fit(taxonomy, scores, y_true, y_true.sum(axis=0))

    assert calibrator.transform(scores) == pytest.approx(probabilities, abs=0.03)


@pytest.mark.parametrize("document_count", [20, 2000])
def test_level_sigmoid_matches_scikit_learn(document_count):
    rng = np.random.default_rng(0)
    log_support = np.linspace(1, 6, 10)
    log_odds = rng.normal(-4, 3, (document_count, len(log_support)))
    y_true = rng.random(log_odds.shape) < expit(log_odds)
    features = np.column_stack([log_odds.ravel(), np.tile(log_support, document_count)])
    reference = LogisticRegression().fit(features, y_true.ravel())
    expected_slope, support_slope = reference.coef_[0]

    slope, intercepts = fit_level_sigmoid(log_odds, np.ones_like(y_true), y_true, log_support)

    assert slope == pytest.approx(expected_slope, abs=1e-5)
    assert intercepts == pytest.approx(support_slope * log_support + reference.intercept_, abs=1e-5)


def test_margin_sigmoid_fits_smoothed_targets_on_separable_sample():
    margins = np.array([-1.0, -1, 1, 1])
    slope, intercept = fit_margin_sigmoid(margins, margins > 0)
    # With two samples per class, Platt's targets are 1/4 and 3/4.
    assert expit(slope * margins + intercept) == pytest.approx([0.25, 0.25, 0.75, 0.75], abs=1e-3)


TAXONOMY = Taxonomy([("E", "", ""), ("E5", "E", ""), ("E52", "E5", ""), ("E58", "E5", "")])


def generate_noisy_scores(rng, taxonomy):
    y_true = toy.generate_labels(rng, taxonomy, 3000)
    scores = expit(2.5 * y_true - 2 + rng.normal(size=y_true.shape))
    return taxonomy.cap_by_parents(scores.astype(np.float32)), y_true


@pytest.mark.parametrize("seed", range(8))
def test_apply_reaches_requested_precision_on_test_data(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng, 30, max_parents=1 + seed % 2)
    scores, y_true = generate_noisy_scores(rng, taxonomy)
    calibrator = Calibrator.fit(taxonomy, scores, y_true, y_true.sum(axis=0))
    thresholds = PrecisionThresholds.fit(taxonomy, calibrator.transform(scores), y_true)
    test_scores, y_test = generate_noisy_scores(rng, taxonomy)

    previous_y_pred = np.ones_like(y_test)
    for precision in (0.6, 0.8, 0.9):
        y_pred = thresholds.apply(calibrator.transform(test_scores), precision)
        actual_precision = y_test[taxonomy.select_most_specific(y_pred)].mean()
        assert precision - 0.02 < actual_precision < precision + 0.1
        assert (taxonomy.cap_by_parents(y_pred.copy()) == y_pred).all()
        assert (y_pred <= previous_y_pred).all()
        previous_y_pred = y_pred


def test_apply_falls_back_to_parent_and_then_to_no_label():
    confident, tied, low = [0.99, 0.98, 0.95, 0.02], [0.99, 0.98, 0.5, 0.5], [0.3, 0.2, 0.1, 0.1]
    probabilities = np.array([confident] * 50 + [tied] * 50 + [low] * 100, np.float32)
    labels = [["E52"]] * 75 + [["E58"]] * 30 + [[]] * 95
    thresholds = PrecisionThresholds.fit(TAXONOMY, probabilities, TAXONOMY.encode(labels))

    y_pred = thresholds.apply(np.array([confident, tied, low], np.float32), precision=0.8)

    assert (y_pred == TAXONOMY.encode([["E52"], ["E5"], []])).all()


def test_fit_needs_more_than_three_samples_for_high_precision():
    probabilities = np.array([[1.0, 1, 1, 0]] * 3)
    thresholds = PrecisionThresholds.fit(TAXONOMY, probabilities, TAXONOMY.encode([["E52"]] * 3))
    assert thresholds.apply(probabilities, precision=0.5).any()
    assert not thresholds.apply(probabilities, PRECISION_GRID[-1]).any()
