"""Summary tables of a data set and of an evaluation."""

import numpy as np
import pandas as pd
import pytest

from hdlflow.corpus.dataset import Dataset
from hdlflow.reporting.tables import (
    build_imbalance_table,
    build_label_count_table,
    compute_imbalance_ratios,
    format_f1_table,
    format_precision_summary,
)
from tests.support import toy


@pytest.fixture
def dataset():
    labels = [["owl"], ["owl", "bird"], ["owl", "saw"], []]
    documents = pd.DataFrame({"labels": labels, "split": "train"})
    return Dataset("toy", documents, toy.TAXONOMY, pd.DataFrame(), {})


def test_imbalance_ratios_match_worked_example():
    # The ratios are 1, 2 and 6: their mean is 3, and their variance is (4 + 1 + 9) / 2.
    mean_ir, cvir = compute_imbalance_ratios(np.array([12, 6, 2]))
    assert mean_ir == pytest.approx(3)
    assert cvir == pytest.approx(7**0.5 / 3)


def test_imbalance_ratios_of_single_node_have_no_variance():
    assert compute_imbalance_ratios(np.array([5])) == (1, 0)


def test_label_count_table_counts_most_specific_labels(dataset):
    percentages = {"0": 25, "1": 50, "2": 25, "3": 0, "4": 0, "5": 0, "6+": 0}
    row = build_label_count_table(dataset).iloc[0].to_dict()
    assert row == {"split": "train", "documents": 4, **percentages}


def test_imbalance_table_summarizes_support_by_level(dataset):
    support = {"mean": 2, "min": 1, "max": 3, "mean_ir": 2, "cvir": 0.71}
    row = build_imbalance_table(dataset).iloc[0].to_dict()
    assert row == {"level": 1, "split": "train", "nodes": 2, **support}


def test_f1_table_has_one_line_per_split_and_level():
    metrics = {"test/l1_macro_f1": 0.5, "test/l1_micro_f1": 0.25, "test/l1_hier_f1": 0.75}
    _, line = format_f1_table(metrics | {"paper/test/l1_hier_f1": 1}).splitlines()
    assert line.split() == ["test", "1", "0.500", "0.250", "0.750"]


def test_f1_table_reports_absence_of_labels():
    assert format_f1_table({}) == "No labels to score."


@pytest.mark.parametrize(
    ("label_count", "expected"),
    [(0, "no label is predicted"), (1200, "81.0% of 1,200 labels are correct")],
)
def test_precision_summary_describes_default_target(label_count, expected):
    row = {"asked": 0.8, "precision": 0.81, "labels": label_count, "l1_coverage": 0.5}
    assert expected in format_precision_summary(pd.DataFrame([row]))
