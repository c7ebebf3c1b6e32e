"""A model reads its training columns and keywords wherever it is applied."""

import logging
from dataclasses import replace

import pandas as pd
import pytest

import hdlflow
from hdlflow.annotation.documents import ReviewCorpus
from hdlflow.commands.steps.datasets import load_dataset, load_held_out
from hdlflow.commands.steps.models import resolve_columns
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.preparation import build_dataset
from hdlflow.corpus.sources import resolve_source
from hdlflow.options import DataOptions
from hdlflow.taxonomy.jel import is_jel, load_jel_taxonomy
from hdlflow.taxonomy.readers import load_taxonomy
from tests.support import toy

DOCUMENTS = toy.generate_documents(200).drop(columns="split")
# Only `keywords` tells the labels.
KEYWORD_DOCUMENTS = DOCUMENTS.assign(
    title=[f"Report {row}" for row in range(len(DOCUMENTS))],
    keywords=DOCUMENTS["text"].str.split(),
).drop(columns="text")
MIN_SCORE = 0.8


@pytest.fixture(autouse=True)
def _use_empty_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_estimator(X, y):
    return hdlflow.SvmClassifier(taxonomy=toy.TAXONOMY, trials=3).fit(X, y)


def with_columns(classifier, *columns):
    return replace(classifier, preprocessor=replace(classifier.preprocessor, columns=columns))


@pytest.fixture(scope="module")
def text_classifier():
    return fit_estimator(DOCUMENTS["text"], DOCUMENTS["labels"]).classifier_


@pytest.fixture(scope="module")
def keyword_estimator():
    return fit_estimator(KEYWORD_DOCUMENTS, KEYWORD_DOCUMENTS["labels"])


def test_estimator_learns_from_keywords(keyword_estimator):
    assert keyword_estimator.score(KEYWORD_DOCUMENTS, KEYWORD_DOCUMENTS["labels"]) > MIN_SCORE


@pytest.mark.parametrize("convert", [pd.Series, list])
def test_estimator_ignores_keywords_that_are_its_labels(convert):
    documents = DOCUMENTS.rename(columns={"labels": "tags"})
    estimator = fit_estimator(documents, convert(documents["tags"]))
    assert not estimator.classifier_.preprocessor.reads_keywords


def test_predict_command_reads_keywords(keyword_estimator):
    predictions = hdlflow.predict(model=keyword_estimator, data=KEYWORD_DOCUMENTS)
    assert predictions["labels"].tolist() == keyword_estimator.predict(KEYWORD_DOCUMENTS)


def test_model_without_keywords_ignores_them(text_classifier):
    assert text_classifier.preprocess(KEYWORD_DOCUMENTS[:1]) == ["Report 0"]


def test_dataset_stores_keywords_and_preprocessor(tmp_path):
    source = resolve_source(KEYWORD_DOCUMENTS.rename(columns={"title": "Headline"}))
    build_dataset(source, ["title=Headline"], toy.TAXONOMY, "any").save(tmp_path)
    dataset = Dataset.load(tmp_path)
    assert dataset.preprocessor.input_columns == ["Headline", "keywords"]
    assert dataset.documents["keywords"][0] == "; ".join(KEYWORD_DOCUMENTS["keywords"][0])


def test_dataset_omits_keywords_that_are_its_labels(keyword_estimator):
    source = resolve_source(DOCUMENTS.rename(columns={"labels": "keywords"}))
    assert not build_dataset(source, None, toy.TAXONOMY, "any").preprocessor.reads_keywords
    _, (examples,) = load_held_out(source, None, "all", [keyword_estimator.classifier_])
    assert examples.texts == DOCUMENTS["text"].tolist()
    assert "keywords" not in ReviewCorpus.read(source, None, toy.TAXONOMY).texts


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        (pd.DataFrame({"NOTES": ["mapped"], "text": ["standard"]}), "mapped"),
        (pd.DataFrame({"Notes": [("two", "items")]}), "two items"),
        (pd.DataFrame({"text": ["standard"], "body": ["alias"]}), "standard alias"),
        (["string"], "string"),
    ],
)
def test_saved_classifier_applies_its_columns(text_classifier, tmp_path, documents, expected):
    with_columns(text_classifier, "text=Notes", "labels=Field").save(tmp_path)
    assert hdlflow.load(tmp_path).preprocess(documents) == [expected]


@pytest.mark.parametrize(
    ("name", "columns"), [("Notes", None), ("text", None), ("Other", "text=Other")]
)
def test_predict_command_applies_model_columns_by_default(text_classifier, name, columns):
    model = with_columns(text_classifier, "text=Notes", "labels=Field")
    data = pd.DataFrame({name: DOCUMENTS["text"]})
    predictions = hdlflow.predict(model=model, data=data, columns=columns)
    assert predictions["labels"].tolist() == text_classifier.predict(DOCUMENTS)["labels"].tolist()


def test_compared_models_each_read_their_own_columns(text_classifier):
    documents = DOCUMENTS.assign(Notes="note " + DOCUMENTS["text"])
    models = [with_columns(text_classifier, "text=Notes"), text_classifier]
    _, (mapped, standard) = load_held_out(resolve_source(documents), None, "all", models)
    assert mapped.texts == documents["Notes"].tolist()
    assert standard.texts == documents["text"].tolist()


def test_review_corpus_reads_model_columns(text_classifier):
    source = resolve_source(DOCUMENTS.rename(columns={"text": "Notes"}))
    columns = resolve_columns(source, None, with_columns(text_classifier, "text=Notes"))
    texts = ReviewCorpus.read(source, columns, toy.TAXONOMY).texts
    assert texts["text"].tolist() == DOCUMENTS["text"].tolist()


@pytest.mark.parametrize(
    ("format_name", "expected"), [("{}", True), ("Economics: {}", True), ("Disease", False)]
)
def test_user_taxonomy_is_jel_only_with_jel_headings(format_name, expected):
    frame = load_jel_taxonomy().to_frame()
    frame["name"] = frame["name"].map(format_name.format)
    assert is_jel(load_taxonomy(frame)) is expected


def test_default_taxonomy_is_logged_with_headings(caplog):
    documents = DOCUMENTS.assign(labels=["E52", "I10"] * (len(DOCUMENTS) // 2))
    with caplog.at_level(logging.INFO, "hdlflow"):
        load_dataset(DataOptions(documents, None, "jel", "any", "random", 0))
    assert "read as JEL codes, the default: E52 as 'Monetary Policy'" in caplog.text
