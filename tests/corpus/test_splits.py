import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.splits import (
    SPLIT_FRACTIONS,
    SPLITS,
    complete_splits,
    parse_dates,
    split_by_date,
    split_groups,
    stratify,
)
from hdlflow.errors import InputError
from tests.support import toy


def create_single_label_matrix(row_count):
    return np.ones((row_count, 1), bool)


@pytest.mark.parametrize("seed", range(15))
def test_stratify_divides_rows_and_labels_close_to_fractions(seed):
    rng, row_count = np.random.default_rng(seed), 600
    labels = toy.generate_labels(rng, toy.generate_taxonomy(rng), row_count)
    folds = stratify(labels, SPLIT_FRACTIONS, seed)
    assert np.bincount(folds) == pytest.approx(row_count * np.array(SPLIT_FRACTIONS), abs=1)
    for fold, fraction in enumerate(SPLIT_FRACTIONS):
        label_fractions = labels[folds == fold].sum(axis=0) / labels.sum(axis=0)
        assert label_fractions == pytest.approx(fraction, abs=0.05)


def test_stratify_assigns_rare_labels_to_every_fold():
    label_count, rows_per_label = 40, 6
    labels = np.eye(label_count, dtype=bool).repeat(rows_per_label, axis=0)
    folds_by_label = stratify(labels, SPLIT_FRACTIONS, 0).reshape(label_count, rows_per_label)
    assert np.mean([len(set(folds)) == len(SPLITS) for folds in folds_by_label]) > 0.9


def test_stratify_is_determined_by_seed():
    labels = toy.TAXONOMY.encode(toy.generate_documents()["labels"])
    folds = stratify(labels, SPLIT_FRACTIONS, seed=1).tolist()
    assert stratify(labels, SPLIT_FRACTIONS, seed=1).tolist() == folds
    assert stratify(labels, SPLIT_FRACTIONS, seed=2).tolist() != folds


def test_complete_splits_takes_missing_validation_rows_from_train():
    train_count, test_count = 50, 10
    declared = ["train"] * train_count + ["test"] * test_count
    splits = complete_splits(declared, create_single_label_matrix(len(declared)), 0).tolist()
    assert splits[train_count:] == ["test"] * test_count
    assert splits.count("validation") == train_count // 5


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "choices", [[""], ["train", "train", "test"], ["", "train", "train", "test"]]
)
def test_complete_splits_keeps_previous_splits_as_corpus_grows(seed, choices):
    rng, row_count = np.random.default_rng(seed), 400
    labels = toy.generate_labels(rng, toy.generate_taxonomy(rng), row_count)
    declared, splits = rng.choice(choices, row_count).tolist(), []
    for size in [*sorted(rng.integers(40, row_count, 5)), row_count, row_count]:
        previous = np.array([*splits, *[""] * (size - len(splits))], dtype=object)
        new_splits = complete_splits(declared[:size], labels[:size], seed, previous).tolist()
        assert new_splits[: len(splits)] == splits
        splits = new_splits
    assert "validation" in splits


def test_complete_splits_reaches_fractions_when_rows_are_added_singly():
    initial_count, final_count = 20, 100
    splits = complete_splits([""] * initial_count, create_single_label_matrix(initial_count), 0)
    for size in range(initial_count + 1, final_count + 1):
        previous = np.append(splits, "")
        splits = complete_splits([""] * size, create_single_label_matrix(size), 0, previous)
    counts = [np.count_nonzero(splits == split) for split in SPLITS]
    assert counts == pytest.approx([64, 16, 20], abs=1)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2010-08", "2010/08//", "201008", "August 2010", "Aug-10", "8/2010"], "2010-08-01"),
        (["2010-08-03 10:00:00", "20100803", "3 Aug 2010", "Aug 3, 2010"], "2010-08-03"),
        (["2010-08-03T23:00:00-05:00", "2010/08/03/Summer", "3-Aug-10"], "2010-08-03"),
        (["2010", "2010///", "Spring 2010", "2010 Diciembre", "2010-00-00"], "2010-01-01"),
        (["20100000", "2010-2011", "12 Diciembre 2010"], "2010-01-01"),
        (["2019/20", "2019.0"], "2019-01-01"),
        (["2010-08-00", "2010/08//Summer"], "2010-08-01"),
        (["03.08.2010", "40393", "40393.5"], "2010-08-03"),
        (["03.08.2010", "2010-08-03", "03.08.2010 10:00"], "2010-08-03"),
        ([], ""),
    ],
)
def test_parse_dates_accepts_common_formats(cells, expected):
    assert parse_dates(cells) == dict.fromkeys(cells, expected)


@pytest.mark.parametrize("cell", ["", "forthcoming", "12", "today", "March", "0000-00-00"])
def test_parse_dates_leaves_cell_without_date_undated(cell):
    assert parse_dates([cell]) == {cell: ""}


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-13-45", "2010-02-30", "2024-13-01", "2024-13", "20100230", "2010-02-30 10:00"),
        *("30.02.2010", "13/13/2010", "13/2010", "30 Feb 2010", "February 30, 2010"),
    ],
)
def test_parse_dates_rejects_impossible_date(cell):
    with pytest.raises(InputError, match=f"impossible date '{cell}'"):
        parse_dates(["2010-01-01", cell])


@pytest.mark.parametrize(
    ("other_cell", "expected"), [("13/08/2010", "2010-08-03"), ("08/13/10", "2010-03-08")]
)
def test_parse_dates_infers_field_order_from_column(other_cell, expected):
    assert parse_dates(["03/08/2010", other_cell])["03/08/2010"] == expected


@pytest.mark.parametrize("other_cells", [[], ["13/08/2010", "08/13/2010"]])
def test_parse_dates_rejects_ambiguous_field_order(other_cells):
    with pytest.raises(InputError, match="day or the month comes first, as in 03/08/2010"):
        parse_dates(["03/08/2010", *other_cells])


@given(st.lists(st.integers(2000, 2009), max_size=60))
def test_split_by_date_orders_splits_chronologically(years):
    dates = np.array([str(year) for year in [2001, 2002, 2003, *years]], dtype=object)
    splits = split_by_date(np.arange(len(dates)), np.full(len(dates), ""), dates)
    train, validation, test = (dates[splits == split] for split in SPLITS)
    assert max(train) < min(validation)
    assert max(validation) < min(test)


def split_unlabeled_groups(groups, previous=None, seed=0):
    unset = np.full(len(groups), "", object)
    labels = create_single_label_matrix(len(groups))
    return split_groups(groups, unset, labels, seed, unset if previous is None else previous)


@pytest.mark.parametrize("seed", range(5))
def test_split_groups_balances_document_counts(seed):
    splits = split_unlabeled_groups(np.append(np.zeros(50), np.arange(1, 51)), seed=seed)
    assert [np.count_nonzero(splits == split) for split in SPLITS] == [64, 16, 20]


def test_split_groups_ignores_previous_splits_that_divide_the_groups():
    previous = split_unlabeled_groups(np.arange(250))
    splits = split_unlabeled_groups(np.arange(250) // 10, previous)
    assert [np.count_nonzero(splits == split) for split in SPLITS] == [160, 40, 50]
