"""The paired bootstrap."""

import numpy as np
import pytest

from hdlflow.metrics.bootstrap import PairedBootstrap
from hdlflow.metrics.classification import OBJECTIVE_NAMES
from hdlflow.metrics.report import EvaluationReport
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.taxonomy.hierarchy import Taxonomy
from tests.support import toy

OBJECTIVES_BY_NAME = {name: objective for objective, name in OBJECTIVE_NAMES.items()}


def build_bootstrap(taxonomy, y_true, baseline, candidate):
    hashes = np.arange(len(y_true), dtype=np.uint64)
    predictions = (
        StoredPredictions.from_dense(hashes, y_true, y_pred, "") for y_pred in (baseline, candidate)
    )
    return PairedBootstrap(taxonomy, *predictions)


@pytest.mark.parametrize("seed", range(5))
def test_compare_by_level_matches_report_and_is_antisymmetric(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    y_true, baseline, candidate = (toy.generate_labels(rng, taxonomy, 40) for _ in range(3))
    baseline_metrics, candidate_metrics = (
        EvaluationReport(taxonomy, y_true, y_pred, y_pred, y_true.sum(axis=0)).compute_f1_metrics()
        for y_pred in (baseline, candidate)
    )

    results = build_bootstrap(taxonomy, y_true, baseline, candidate).compare_by_level()
    swapped_results = build_bootstrap(taxonomy, y_true, candidate, baseline).compare_by_level()

    for (level, name, difference), (*_, swapped) in zip(results, swapped_results, strict=True):
        key = f"l{level}_{OBJECTIVES_BY_NAME[name]}"
        assert difference.baseline == pytest.approx(baseline_metrics[key])
        assert difference.candidate == pytest.approx(candidate_metrics[key])
        assert difference.low == pytest.approx(-swapped.high)
        assert difference.high == pytest.approx(-swapped.low)


def test_interval_matches_paired_standard_error():
    # Both models are correct on 500 of 1,000 documents, and only the candidate on 40 more.
    # Micro-F1 equals accuracy here, so its difference has the standard error of a proportion.
    document_count, gain = 1000, 0.04
    margin = 1.96 * (gain * (1 - gain) / document_count) ** 0.5
    y_true = np.eye(2, dtype=bool)[np.arange(document_count) % 2]
    baseline, candidate = (np.vstack([y_true[:count], ~y_true[count:]]) for count in (500, 540))
    taxonomy = Taxonomy([("a", "", ""), ("b", "", "")])

    results = build_bootstrap(taxonomy, y_true, baseline, candidate).compare_by_level()

    difference = next(difference for _, name, difference in results if name == "micro-F1")
    assert difference.low == pytest.approx(gain - margin, abs=0.002)
    assert difference.high == pytest.approx(gain + margin, abs=0.002)
    assert difference.conclusion == "better"
