"""The contract of every model family, on a DAG with an only child and unseen labels."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import hdlflow
from hdlflow.tracking.registry import download_model
from tests.support import toy

CONFIGURATIONS = {
    "flat": ("train_svm", {"structure": "flat"}),
    "hierarchical": ("train_svm", {"structure": "hierarchical", "weighted": False}),
    "cascade": ("train_svm", {"structure": "cascade"}),
    "short-cascade": ("train_svm", {"levels": 2, "parents": 2}),
    "glove-avg": ("train_svm", {"features": "glove-avg", "structure": "hierarchical"}),
    "glove-max": ("train_svm", {"features": "glove-max", "structure": "flat", "weighted": False}),
    "bert-avg": ("train_svm", {"features": "bert-avg", "structure": "flat"}),
    "bert-max": ("train_svm", {"features": "bert-max", "structure": "cascade"}),
    "shared": ("train_hdltex", {"epochs": 30}),
    "cnn": ("train_hdltex", {"architecture": "cnn", "epochs": 10}),
    "rnn": ("train_hdltex", {"architecture": "rnn", "epochs": 20, "vectors": "encoder"}),
    "dnn": ("train_hdltex", {"architecture": "dnn", "weighted": False}),
    "by-node": ("train_svm", {"thresholds": "node"}),
    "ensemble": ("train_ensemble", {}),
}
pytestmark = pytest.mark.usefixtures("fast_ensemble")
TEST_ROWS = toy.generate_documents().query("split == 'test'").reset_index(drop=True)

# Runs with no checkout on its path, no training library and no network access.
_RELOAD_SCRIPT = """
import socket, sys

def reject_connection(*_):
    raise OSError("no network")

socket.socket.connect = reject_connection
sys.modules.update(dict.fromkeys("tensorflow keras torch transformers numba optuna".split()))
import mlflow.pyfunc, pandas

model = mlflow.pyfunc.load_model(sys.argv[1])
predictions = model.predict(pandas.read_json(sys.stdin, dtype=False))
assert sys.modules["hdlflow"].__file__.startswith(sys.argv[1])
print(predictions.to_json(orient="records"))
"""


def train(toy_corpus, name):
    command, options = CONFIGURATIONS[name]
    common = {"encoder": toy_corpus.encoder, "trials": 3, "name": name, "promote": False}
    if command != "train_ensemble":
        common["vectors"] = toy_corpus.glove
    return getattr(hdlflow, command)(**toy_corpus.options | common | options)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CONFIGURATIONS],
)
def trained(request, toy_corpus, fast_ensemble):
    return train(toy_corpus, request.param)


@pytest.fixture(scope="module")
def predictions(trained):
    return trained.classifier.predict(TEST_ROWS)


def test_training_learns_corpus(trained):
    assert trained.metrics["test/l1_micro_f1"] > 0.9
    assert trained.metrics["test/all_micro_f1"] > 0.8


@pytest.mark.parametrize("method", ["predict_scores", "predict_proba"])
def test_score_matrix_is_documents_by_nodes_from_0_to_1(trained, method):
    scores = getattr(trained.classifier, method)(TEST_ROWS["text"].tolist())
    assert scores.shape == (len(TEST_ROWS), len(toy.TAXONOMY))
    assert ((scores >= 0) & (scores <= 1)).all()


def test_repr_is_one_short_line(trained):
    for value in (
        trained,
        trained.classifier,
        trained.classifier.model,
        trained.classifier.taxonomy,
    ):
        assert re.fullmatch(r".{1,200}", repr(value))


def test_predict_returns_most_specific_nodes_best_first(predictions):
    assert list(predictions.columns) == ["id", "labels", "names", "scores", "flag"]
    assert predictions["id"].tolist() == TEST_ROWS["id"].tolist()
    most_specific = toy.TAXONOMY.select_most_specific(toy.TAXONOMY.encode(predictions["labels"]))
    assert most_specific.sum(axis=1).tolist() == predictions["labels"].map(len).tolist()
    for _, labels, names, scores, _ in predictions.itertuples(index=False):
        assert names == [label.title() for label in labels]
        assert len(scores) == len(labels)
        assert scores == sorted(scores, reverse=True)


def test_scores_are_probabilities_of_predict_proba(trained, predictions):
    probabilities = trained.classifier.predict_proba(TEST_ROWS)
    for row, labels, scores in zip(
        probabilities, predictions["labels"], predictions["scores"], strict=True
    ):
        expected = row[[toy.TAXONOMY.index[label] for label in labels]]
        assert scores == pytest.approx(expected, abs=1e-3)


def test_label_count_is_bounded_by_training_data(trained):
    rng = np.random.default_rng(3)
    texts = [toy.generate_text(list(rng.choice(toy.LABELS, 6)), rng) for _ in range(20)]
    max_training_labels = 2
    assert trained.classifier.predict(texts)["labels"].map(len).max() <= max_training_labels


def test_subtree_pruning_gives_labels_of_full_matrix(trained):
    rng = np.random.default_rng(1)
    texts = [*TEST_ROWS["text"], *(" ".join(rng.choice(toy.VOCABULARY, 6)) for _ in range(60))]
    classifier = trained.classifier
    y_pred = toy.TAXONOMY.encode(classifier.predict(texts, withhold=False)["labels"])
    assert (y_pred == classifier.rule.apply(classifier.predict_scores(texts))).all()


def test_prediction_does_not_depend_on_batch(trained, predictions):
    long_document = pd.DataFrame({"id": ["long"], "text": ["owl saw oak " * 400]})
    for row in range(0, len(TEST_ROWS), 12):
        document = TEST_ROWS[row : row + 1]
        for batch in (document, pd.concat([long_document, document])):
            prediction = trained.classifier.predict(batch).iloc[-1]
            assert prediction.tolist() == predictions.iloc[row].tolist()


def test_predict_labels_every_text_that_is_not_empty(trained):
    texts = ["", None, " <p> </p>", "zzz qqq", "the"]
    labels = trained.classifier.predict(pd.DataFrame({"text": texts}), withhold=False)["labels"]
    assert labels.map(bool).tolist() == [False, False, False, True, True]
    assert trained.classifier.predict(pd.DataFrame({"text": []})).shape == (0, 5)


def test_only_ensemble_predicts_node_without_training_documents(trained):
    rng = np.random.default_rng(0)
    texts = [toy.generate_text([node], rng) for node in ("unicorn", "pine") * 6]
    labels = trained.classifier.predict(texts, withhold=False)["labels"]
    predicts_unseen = bool({"unicorn", "pine"} & set(labels.sum()))
    assert predicts_unseen == (trained.model.name == "ensemble")
    assert predicts_unseen == trained.classifier.model.capabilities.predicts_unseen_nodes


@pytest.mark.parametrize("label", ["mint", "flyingfish", "tree"])
def test_predict_reaches_only_child_and_node_with_two_parents_and_inner_node(trained, label):
    rng = np.random.default_rng(2)
    texts = [toy.generate_text([label], rng) for _ in range(10)]
    assert trained.classifier.predict(texts)["labels"].sum().count(label) >= 3


def test_predict_honors_precision_and_top_k(trained):
    predict, y_true = trained.classifier.predict, toy.TAXONOMY.encode(TEST_ROWS["labels"])
    y_pred = toy.TAXONOMY.encode(predict(TEST_ROWS, precision=0.8)["labels"])
    assert y_true[toy.TAXONOMY.select_most_specific(y_pred)].mean() >= 0.7
    assert y_pred.any(axis=1).mean() > 0.7
    assert set(predict(TEST_ROWS, top_k=4)["labels"].map(len)) == {4}


def test_removing_evidence_phrase_lowers_score_of_its_label(trained):
    rows, classifier = TEST_ROWS[:8], trained.classifier
    explained = classifier.predict(rows, evidence=True).assign(text=rows["text"])
    phrase_count = 0
    for row in explained.itertuples():
        for label, phrases in zip(row.labels, row.phrases, strict=True):
            ablated = [re.sub(rf"\b{phrase}\b", "", row.text) for phrase in phrases]
            scores = classifier.predict_scores([row.text, *ablated])[:, toy.TAXONOMY.index[label]]
            assert (scores[1:] < scores[0]).all()
            phrase_count += len(phrases)
    assert phrase_count


def test_evaluate_reproduces_training_metrics(trained, toy_corpus):
    metrics = hdlflow.evaluate(model=trained.model.uri, data=toy_corpus.data).metrics
    assert metrics == pytest.approx({key: trained.metrics[key] for key in metrics}, abs=1e-12)


def test_same_seed_gives_same_model(trained, predictions, toy_corpus, empty_cache):
    repeated = train(toy_corpus, trained.model.name)
    assert repeated.params == trained.params
    assert repeated.classifier.predict(TEST_ROWS).to_dict() == predictions.to_dict()


def test_model_loads_in_subprocess_from_its_files_alone(trained, predictions, tmp_path):
    with download_model(trained.model.uri) as directory:
        requirements = (directory / "requirements.txt").read_text()
        output = subprocess.check_output(
            [sys.executable, "-I", "-c", _RELOAD_SCRIPT, directory],
            input=TEST_ROWS[["id", "text"]].to_json(orient="records"),
            text=True,
            cwd=tmp_path,
            env=os.environ | {"HDLFLOW_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)},
        )
        assert not [*directory.rglob("*.pkl")]
    assert json.loads(output) == predictions.to_dict("records")
    assert not any(name in requirements for name in ("hdlflow", "tensorflow", "keras", "torch"))
