"""The `group` column, in the splits of a data set and of an estimator."""

import numpy as np
import pytest

import hdlflow
from hdlflow.corpus.splits import SPLITS
from hdlflow.errors import InputError
from hdlflow.estimators.cross_validation import split_folds
from tests.support import toy

ROW_COUNT = 100
GROUP_SIZE = 4


@pytest.fixture
def documents():
    frame = toy.generate_documents()[["text", "labels"]][:ROW_COUNT]
    rows = np.arange(ROW_COUNT)
    return frame.assign(group=rows // GROUP_SIZE, date=2000 + rows // 3)


@pytest.fixture
def prepare(tmp_path):
    def prepare_documents(documents, **options):
        options |= {"taxonomy": toy.TAXONOMY, "language": "any", "out": tmp_path / "out"}
        return hdlflow.prepare(data=documents, **options).dataset.documents

    return prepare_documents


@pytest.mark.parametrize("split_by", ["random", "date"])
def test_prepare_keeps_each_group_in_one_split(documents, prepare, split_by):
    prepared = prepare(documents, split_by=split_by)
    assert prepared.groupby("group")["split"].nunique().max() == 1
    assert set(prepared["split"]) == set(SPLITS)


@pytest.mark.parametrize("split_by", ["random", "date"])
def test_prepare_rejects_too_few_groups_unless_ignored(documents, prepare, split_by):
    documents["group"] %= 2
    with pytest.raises(InputError, match="`columns=group=`"):
        prepare(documents, split_by=split_by)
    assert "group" not in prepare(documents, split_by=split_by, columns="group=")


def test_prepare_rejects_declared_splits_that_divide_a_group(documents, prepare):
    with pytest.raises(InputError, match="divide the rows whose `group` is '0'"):
        prepare(documents.assign(split=["validation"] + ["train"] * (ROW_COUNT - 1)))


def test_fit_rejects_groups_that_are_the_labels(documents):
    labels = [f"class{row % 10}" for row in range(ROW_COUNT)]
    with pytest.raises(InputError, match=r"a label that no training document has.*columns=group="):
        hdlflow.SvmClassifier().fit(documents.assign(group=labels), labels)


def test_fit_keeps_each_group_in_one_fold(documents, monkeypatch):
    folds = []

    def record_folds(data, seed):
        folds.extend(split_folds(data, seed))
        return folds

    monkeypatch.setattr("hdlflow.estimators.base.split_folds", record_folds)
    documents["text"] += [f" group{chr(ord('a') + group)}" for group in documents["group"]]

    hdlflow.SvmClassifier(taxonomy=toy.TAXONOMY, trials=1).fit(documents, documents["labels"])

    assert len(folds) == 5
    for fold in folds:
        train, held_out = (
            {text.split()[-1] for text in part.texts} for part in (fold.train, fold.validation)
        )
        assert not train & held_out
