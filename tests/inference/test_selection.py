import numpy as np
import pytest

from hdlflow import InputError, SvmClassifier
from hdlflow.inference.selection import (
    compute_terminal_fractions,
    extend_to_min_labels,
    qualify_names,
)
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.taxonomy.jel import load_jel_taxonomy
from tests.support import toy

TAXONOMY = Taxonomy([("E", "", ""), ("E5", "E", ""), ("E52", "E5", ""), ("E58", "E5", "")])


@pytest.mark.parametrize(
    ("labels", "min_labels", "expected"),
    [(["E5"], 1, ["E5"]), (["E5"], 2, ["E58", "E52"]), ([], 9, ["E58", "E52"])],
)
def test_extend_to_min_labels_replaces_ancestors(labels, min_labels, expected):
    terminal_fractions = compute_terminal_fractions(TAXONOMY, TAXONOMY.encode([["E52"]]))
    ranking_scores = np.array([0.9, 0.8, 0.3, 0.4]) * terminal_fractions
    nodes = [TAXONOMY.index[label] for label in labels]
    extended = extend_to_min_labels(TAXONOMY, nodes, ranking_scores, min_labels)
    assert [TAXONOMY.ids[node] for node in extended] == expected


@pytest.fixture(scope="module")
def toy_classifier():
    documents = toy.generate_documents(299)
    estimator = SvmClassifier(taxonomy=toy.TAXONOMY, c=1, trials=2)
    return estimator.fit(documents["text"], documents["labels"]).classifier_


@pytest.mark.parametrize("threshold", [0.01, 0.5, 1])
def test_threshold_selects_by_probability(toy_classifier, threshold):
    texts = toy.generate_documents(30)["text"]
    y_pred = toy.TAXONOMY.encode(toy_classifier.predict(texts, threshold=threshold)["labels"])
    assert (y_pred == (toy_classifier.predict_proba(texts) >= threshold)).all()


@pytest.mark.parametrize("exclude", [["bird", "tool"], "bird, tool"])
@pytest.mark.parametrize("options", [{}, {"top_k": 8}, {"precision": 0.5}, {"threshold": 0.01}])
def test_exclude_removes_subtrees(toy_classifier, exclude, options):
    texts = toy.generate_documents(30)["text"]
    labels = set(toy_classifier.predict(texts, exclude=exclude, **options)["labels"].sum())
    assert "oak" in labels
    assert not labels & {"bird", "owl", "duck", "flyingfish", "tool", "hammer", "saw"}


def test_exclude_adds_no_other_label(toy_classifier):
    texts, taxonomy = toy.generate_documents(30)["text"], toy_classifier.taxonomy
    complete = taxonomy.encode(list(toy_classifier.predict(texts)["labels"]))
    reduced = taxonomy.encode(list(toy_classifier.predict(texts, exclude="bird")["labels"]))
    assert (reduced <= complete).all()
    assert reduced.sum() < complete.sum()


def test_exclude_rejects_unknown_node(toy_classifier):
    with pytest.raises(InputError, match="`exclude` has 'dragon'"):
        toy_classifier.predict("the owl and the bird", exclude="dragon")


def test_flagged_text_is_withheld_by_default(toy_classifier):
    text = "Die Steuerreform senkt die Einkommensteuer der Familien mit Kindern"
    assert toy_classifier.predict(text)["labels"][0] == []
    assert toy_classifier.predict(text, withhold=False)["labels"][0] != []


def test_qualify_names_prefixes_only_ambiguous_names():
    taxonomy = load_jel_taxonomy()
    names = dict(zip(taxonomy.ids, qualify_names(taxonomy), strict=True))
    assert names["E52"] == "Monetary Policy"
    assert names["E40"] == "Money and Interest Rates: General"
    assert names["E00"] == "Macroeconomics and Monetary Economics: General: General"
    assert names["P"] == "Political Economy and Comparative Economic Systems"
