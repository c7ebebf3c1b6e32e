"""Fitting, calibration and pruning of hierarchical SVMs."""

import numpy as np
import pytest
from scipy.special import expit

from hdlflow.models.svm.trainer import SvmTrainer, prune_taxonomy
from hdlflow.thresholding.calibration import fit_margin_sigmoid
from tests.support import toy
from tests.support.toy import TAXONOMY


def test_fit_edges_uses_only_documents_of_parent():
    y_true = TAXONOMY.encode(toy.generate_documents()["labels"])
    matrix = np.random.default_rng(0).normal(size=(len(y_true), 8)).astype(np.float32)
    negated_except_birds = np.where(y_true[:, [TAXONOMY.index["bird"]]], matrix, -matrix)

    def fit_weights(features):
        fit = SvmTrainer(features, weighted=True, seed=0).fit_edges(TAXONOMY, y_true, c=1)
        return fit.weights.weights.toarray()

    is_unchanged = fit_weights(matrix) == fit_weights(negated_except_birds)
    assert is_unchanged[:, TAXONOMY.child_edges[TAXONOMY.index["bird"]]].all()
    assert not is_unchanged[:, TAXONOMY.child_edges[TAXONOMY.index["fish"]]].all()


def test_margin_sigmoid_recovers_true_parameters():
    row_count, slope, intercept = 20_000, 2.5, -1
    rng = np.random.default_rng(0)
    margins = rng.normal(size=row_count)
    y_true = rng.random(row_count) < expit(slope * margins + intercept)
    assert fit_margin_sigmoid(margins, y_true) == pytest.approx((slope, intercept), abs=0.1)
    assert fit_margin_sigmoid(margins, np.zeros(row_count, bool)) == (1, 0)


def get_pruned_edges(max_levels=None, max_parents=None):
    labels = ["owl", "owl", "duck", "flyingfish", "oak", "tree", "saw"]
    y_true = TAXONOMY.encode([[label] for label in labels])
    pruned = prune_taxonomy(TAXONOMY, y_true, max_levels, max_parents)
    return {(node, parent) for node, parent, _ in pruned.to_rows()}


def test_prune_taxonomy_keeps_all_edges_without_limits():
    assert get_pruned_edges() == set(toy.EDGES)


def test_prune_taxonomy_counts_levels_from_leaves():
    edges = get_pruned_edges(max_levels=2)
    assert {parent for _, parent in edges} == {"", "bird", "fish", "tree", "herb", "tool"}
    assert {("flyingfish", "bird"), ("flyingfish", "fish"), ("bird", "")} <= edges
    assert {parent for _, parent in get_pruned_edges(max_levels=1)} == {""}


def test_prune_taxonomy_keeps_most_frequent_parents_and_every_class():
    edges = get_pruned_edges(max_levels=2, max_parents=1)
    assert {node for node, parent in edges if parent} == {"owl", "duck", "flyingfish"}
    assert {("tree", ""), ("oak", ""), ("trout", "")} <= edges
