"""The metrics and tables of an evaluation report."""

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from hdlflow.metrics.report import (
    EvaluationReport,
    compute_calibration_error,
    compute_ranking_metrics,
)
from tests.support import toy
from tests.support.probabilities import generate_probabilities

TRAIN_TO_TEST_RATIO = 12


def build_report(true_labels, predicted_labels):
    y_true, y_pred = toy.TAXONOMY.encode(true_labels), toy.TAXONOMY.encode(predicted_labels)
    train_support = TRAIN_TO_TEST_RATIO * y_true.sum(axis=0)
    return EvaluationReport(toy.TAXONOMY, y_true, y_pred.astype("f4"), y_pred, train_support)


@pytest.mark.parametrize("seed", range(20))
def test_flat_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    taxonomy = toy.generate_taxonomy(rng)
    y_true, y_pred = (toy.generate_labels(rng, taxonomy, 12) for _ in range(2))
    report = EvaluationReport(taxonomy, y_true, y_pred.astype("f4"), y_pred, y_true.sum(axis=0))

    metrics = report.compute_metrics()

    for level in report.levels:
        nodes = taxonomy.get_level_nodes(level)
        for average, labels in (("macro", nodes[y_true[:, nodes].any(axis=0)]), ("micro", nodes)):
            *expected, _ = precision_recall_fscore_support(
                y_true, y_pred, labels=labels, average=average, zero_division=0
            )
            keys = [f"l{level}_{average}_{name}" for name in ("precision", "recall", "f1")]
            assert [metrics[key] for key in keys] == pytest.approx(expected)


def test_hierarchical_f1_gives_partial_credit_to_sibling():
    metrics = build_report([["owl"], ["oak"]], [["duck"], ["oak"]]).compute_metrics()
    assert metrics["l3_macro_f1"] == 0.5
    assert metrics["l3_micro_f1"] == 0.5
    # The paths to duck and owl share two of their three nodes.
    assert metrics["l3_hier_f1"] == pytest.approx((2 / 3 + 1) / 2)
    assert metrics["l1_hier_f1"] == 1
    assert metrics["l1_macro_f1"] == 1
    assert metrics["l3_nodes"] == 2


def test_f1_of_macros_differs_from_macro_f1():
    # owl has precision 1 and recall 1/2, and duck has precision 1/2 and recall 1.
    report = build_report([["owl"], ["owl"], ["duck"]], [["owl"], ["duck"], ["duck"]])
    metrics = report.compute_metrics()
    assert metrics["l3_f1_of_macros"] == pytest.approx(3 / 4)
    assert metrics["l3_macro_f1"] == pytest.approx(2 / 3)


def test_metrics_are_zero_without_predictions():
    metrics = build_report([["owl"]], [[]]).compute_metrics()
    assert {value for key, value in metrics.items() if "f1" in key or "recall" in key} == {0}


def test_metrics_are_zero_without_true_labels():
    report = build_report([[]], [["owl"]])
    assert report.levels == []
    assert set(report.compute_f1_metrics().values()) == {0}


def test_prefix_is_added_once_to_every_key():
    report = build_report([["owl"]], [["owl"]])
    assert list(report.compute_metrics("test")) == [
        f"test/{key}" for key in report.compute_metrics()
    ]
    assert report.compute_f1_metrics("test")["test/l1_macro_f1"] == 1


def test_tables_list_confusions_and_support_bins():
    report = build_report([["owl"]] * 9 + [["oak"]], [["duck"]] * 9 + [["oak"]])
    confusions = report.build_confusion_table().to_numpy().tolist()
    support_bins = report.build_support_table().query("level == 3").to_numpy().tolist()
    assert confusions == [[3, 9, "owl", "Owl", "duck", "Duck"]]
    assert support_bins == [[3, "10 to 99", 1, 1], [3, "100 to 999", 1, 0]]


def test_ranking_metrics_skip_zero_scores_and_unlabeled_documents():
    y_true = np.array([[1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
    scores = np.array([[0.9, 0.8, 0.7, 0.1], [0.9, 0.8, 0.7, 0], [1, 1, 1, 1]])

    metrics = compute_ranking_metrics(y_true, scores, np.arange(y_true.shape[1]))

    assert metrics == pytest.approx(
        {"precision_at_1": 1 / 2, "precision_at_3": 1 / 3, "precision_at_5": 1 / 5}
        | {"recall_at_1": 1 / 4, "recall_at_3": 1 / 2, "recall_at_5": 1 / 2}
    )


def test_calibration_error_is_low_only_for_true_probabilities():
    probabilities, y_true = generate_probabilities(seed=0)
    assert compute_calibration_error(y_true, probabilities) < 0.01
    assert compute_calibration_error(y_true, probabilities**0.5) > 0.1


def test_calibration_error_ignores_scores_near_zero():
    y_true, scores = np.array([[1, 0, 1, 1]], bool), np.array([[0.75, 0.75, 1, 0.01]])
    # Two of the three counted pairs are in a bin whose error is 0.75 - 0.5.
    assert compute_calibration_error(y_true, scores) == pytest.approx(2 * 0.25 / 3)
