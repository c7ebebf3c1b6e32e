"""Threshold rules and per-node threshold scales."""

import numpy as np
import pytest
from scipy.special import expit, logit

from hdlflow.estimators.search import ThresholdSearch
from hdlflow.metrics.classification import ConfusionCounts
from hdlflow.thresholding.rule import (
    ThresholdRule,
    compute_max_expected_f1,
    compute_min_depth,
    compute_node_scales,
)
from tests.support import toy
from tests.support.probabilities import FLAT_TAXONOMY, NODE_COUNT, generate_probabilities

LEVEL_THRESHOLDS = (0.5, 0.4, 0.3)


def predict_node_ids(scores_by_id, min_depth=0, top_down=True):
    scores = np.array([[scores_by_id.get(node_id, 0) for node_id in toy.TAXONOMY.ids]], "f4")
    y_pred = ThresholdRule(toy.TAXONOMY, LEVEL_THRESHOLDS, min_depth, top_down).apply(scores)
    return {toy.TAXONOMY.ids[node] for node in np.flatnonzero(y_pred)}


def search_rule(scores, y_true, objective="macro_f1", node_scales=None):
    rule = ThresholdRule(FLAT_TAXONOMY, (), min_depth=0, node_scales=node_scales)
    search = ThresholdSearch(rule, y_true, scores, objective)
    return search.to_rule(search.sweep())


def compute_macro_f1(rule, scores, y_true):
    return ConfusionCounts.from_matrices(y_true, rule.apply(scores)).macro_f1


def test_apply_requires_threshold_and_all_parents():
    scores = {"animal": 0.5, "bird": 0.9, "fish": 0.39, "owl": 0.3, "flyingfish": 1}
    assert predict_node_ids(scores) == {"animal", "bird", "owl"}
    assert predict_node_ids(scores, top_down=False) == {"animal", "bird", "owl", "flyingfish"}


@pytest.mark.parametrize(
    ("min_depth", "expected"), [(0, set()), (1, {"animal"}), (3, {"plant", "tree", "oak"})]
)
def test_apply_falls_back_to_top_node_at_min_depth(min_depth, expected):
    scores = {"animal": 0.2, "plant": 0.1, "tree": 0.1, "oak": 0.05}
    assert predict_node_ids(scores, min_depth) == expected


def test_apply_never_predicts_zero_scores():
    assert predict_node_ids({}, min_depth=3) == set()


@pytest.mark.parametrize("seed", range(20))
def test_apply_includes_ancestors_and_reaches_min_depth(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    min_depth = int(rng.integers(1, taxonomy.depth + 1))
    rule = ThresholdRule(taxonomy, tuple(rng.random(taxonomy.depth)), min_depth)

    y_pred = rule.apply(rng.uniform(0.01, 1, (40, len(taxonomy))))

    assert (y_pred == y_pred @ taxonomy.ancestor_matrix.toarray()).all()
    assert y_pred[:, taxonomy.get_level_nodes(min_depth)].any(axis=1).all()


@pytest.mark.parametrize(("labels", "expected"), [(["oak"], 3), (["saw"], 2), ([], 0)])
def test_min_depth_is_depth_of_shallowest_document(labels, expected):
    assert compute_min_depth(toy.TAXONOMY, toy.TAXONOMY.encode([["owl"], labels])) == expected


def test_max_expected_f1_selects_best_prefix():
    # Predicting the top two of the three rows gives 2 * 1.5 / (2 + 1.6).
    assert compute_max_expected_f1(np.array([[0.6], [0.1], [0.9]])) == pytest.approx([3 / 3.6])


@pytest.mark.parametrize("rare_node_bias", [0, 2])
def test_node_scales_reach_optimal_test_f1(rare_node_bias):
    probabilities, y_true = generate_probabilities(seed=0)
    test_probabilities, y_test = generate_probabilities(seed=1)
    biases = np.linspace(rare_node_bias, 0, NODE_COUNT)
    scores = expit(logit(probabilities) + biases)
    test_scores = expit(logit(test_probabilities) + biases)
    optimal_scales = compute_max_expected_f1(test_probabilities)
    optimal_rule = ThresholdRule(FLAT_TAXONOMY, (0.5,), min_depth=0, node_scales=optimal_scales)

    scales = compute_node_scales(FLAT_TAXONOMY, scores, y_true, y_true.sum(axis=0))

    level_rule = search_rule(scores, y_true)
    node_rule = search_rule(scores, y_true, node_scales=scales)
    f1 = compute_macro_f1(node_rule, test_scores, y_test)
    assert f1 > compute_macro_f1(level_rule, test_scores, y_test)
    assert f1 == pytest.approx(compute_macro_f1(optimal_rule, test_probabilities, y_test), abs=0.01)


def test_node_scale_has_lower_bound_for_node_without_positives():
    scores, y_true = generate_probabilities(seed=0)
    scores[:, 0], y_true[:, 0] = 1e-4, False
    assert compute_node_scales(FLAT_TAXONOMY, scores, y_true, y_true.sum(axis=0))[0] > 0.03


@pytest.mark.parametrize(
    ("objective", "other_objective"), [("macro_f1", "micro_f1"), ("micro_f1", "macro_f1")]
)
def test_threshold_search_maximizes_its_objective(objective, other_objective):
    scores, y_true = generate_probabilities(seed=0)
    best_trial = ThresholdSearch(
        ThresholdRule(FLAT_TAXONOMY, (), 0), y_true, scores, objective
    ).sweep()
    other_rule = search_rule(scores, y_true, objective=other_objective)
    other_counts = ConfusionCounts.from_matrices(y_true, other_rule.apply(scores))
    assert best_trial.value > other_counts.compute_averages()[objective]
