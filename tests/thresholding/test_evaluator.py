"""The sparse evaluator, compared with the rule that it accelerates."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from hdlflow.metrics.classification import ConfusionCounts
from hdlflow.thresholding.evaluator import SparseThresholdEvaluator
from hdlflow.thresholding.rule import ThresholdRule
from tests.support import toy


@pytest.mark.parametrize("seed", range(24))
def test_evaluator_matches_rule(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    y_true = toy.generate_labels(rng, taxonomy, 50)
    # Rounding creates ties, and the mask creates excluded nodes.
    scores = (rng.random(y_true.shape).round(1) * (rng.random(y_true.shape) > 0.4)).astype("f4")
    node_scales = rng.uniform(0.5, 1.5, len(taxonomy)).astype("f4") if seed % 3 else None
    min_thresholds = rng.uniform(0, 0.8, taxonomy.depth)
    min_depth, top_down = min(seed % 4, taxonomy.depth), seed < 16
    max_labels = [None, 1, 2][seed // 4 % 3] if top_down else None
    lowest_rule = ThresholdRule(
        taxonomy, tuple(min_thresholds), min_depth, top_down, node_scales, max_labels
    )
    evaluator = SparseThresholdEvaluator(lowest_rule, scores, y_true)

    for increments in rng.uniform(-0.2, 0.5, (5, taxonomy.depth)).clip(min=0):
        rule = replace(lowest_rule, thresholds=tuple(min_thresholds + increments))
        expected = rule.apply(scores)
        expected_counts = ConfusionCounts.from_matrices(y_true, expected)

        pair_mask = evaluator.apply(rule)

        assert (evaluator.to_matrix(pair_mask).toarray() == expected).all()
        assert np.array_equal(astuple(evaluator.count(pair_mask)), astuple(expected_counts))
        if top_down:
            label_counts = taxonomy.select_most_specific(expected).sum(axis=1)
            assert evaluator.count_labels(pair_mask)[-1] == pytest.approx(label_counts.mean())
            assert label_counts.max() <= (max_labels or len(taxonomy))
