import math

import numpy as np
import pytest

from hdlflow.estimators.search import (
    ThresholdSearch,
    Trial,
    search_c,
    select_best_trial,
)
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.thresholding.rule import ThresholdRule
from tests.support import toy

TRUE_THRESHOLDS = (0.6, 0.3, 0.1)


def create_search():
    """True labels score above their level's true threshold, and others up to slightly above it."""
    rng = np.random.default_rng(0)
    y_true = toy.TAXONOMY.encode(toy.generate_documents()["labels"])
    thresholds = np.array(TRUE_THRESHOLDS)[toy.TAXONOMY.levels - 1]
    factors = np.where(
        y_true, rng.uniform(1, 1.5, y_true.shape), rng.uniform(0, 1.01, y_true.shape)
    )
    return ThresholdSearch(
        ThresholdRule(toy.TAXONOMY, (), min_depth=0), y_true, thresholds * factors
    )


def test_optimize_finds_threshold_of_each_level():
    trials = create_search().optimize(30, seed=0)
    assert len(trials) == 30
    assert select_best_trial(trials).thresholds == pytest.approx(TRUE_THRESHOLDS, rel=0.05)


def test_optimize_depends_only_on_seed():
    first, repeated, other = (
        [trial.thresholds for trial in create_search().optimize(15, seed)] for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first != other


@pytest.mark.parametrize("optimal_c", [1e-4, 0.02, 0.4, 30, 1e4])
def test_search_c_approaches_optimum_in_five_fits(optimal_c):
    def fit(c):
        return c, Trial((), {1: -abs(math.log10(c / optimal_c))})

    best_c, trials = search_c(fit, initial_c=1, fit_count=5, seed=0)
    assert len(trials) == 5
    assert best_c == select_best_trial(trials).c
    assert abs(math.log10(best_c / optimal_c)) <= (1 if optimal_c == 1e4 else 0.5)


def test_max_mean_labels_prevents_overprediction_on_nodes_without_validation_labels():
    node_count, document_count = 200, 20
    taxonomy = Taxonomy((f"{node:03}", "", "") for node in range(node_count))
    y_true = np.eye(node_count, dtype=bool)[:document_count]
    # The scores are noise, except for two documents.
    scores = np.random.default_rng(0).random(y_true.shape)
    scores[:2, :2] += np.eye(2)

    def count_labels(max_mean_labels):
        search = ThresholdSearch(
            ThresholdRule(taxonomy, (), 0), y_true, scores, max_mean_labels=max_mean_labels
        )
        return search.to_rule(select_best_trial(search.optimize(20, seed=0))).apply(scores).sum()

    assert 0 < count_labels(1.5) <= 1.5 * document_count
    assert count_labels(math.inf) > 3 * document_count
