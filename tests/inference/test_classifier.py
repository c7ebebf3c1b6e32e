"""The public interface of Classifier, on the stored models of tests/formats."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hdlflow
from hdlflow import Classifier, InputError
from hdlflow.inference.classifier import MANIFEST_FILE
from tests.support import toy

ARCHIVE = Path(__file__).parents[1] / "formats" / "1.zip"
TEXT_MODELS = ["cascade", "glove", "bert", "shared", "networks", "ensemble"]
TEXTS = ["owl owllike owlness bird birdlike animal", "hammer hammerlike hammerness tool toollike"]


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    shutil.unpack_archive(ARCHIVE, directory)
    return directory


@pytest.fixture(scope="module")
def classifier(models_directory):
    return Classifier.load(models_directory / "cascade")


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series])
def test_predict_accepts_sequence_of_strings(classifier, container):
    expected = classifier.predict(pd.DataFrame({"text": TEXTS}))
    pd.testing.assert_frame_equal(classifier.predict(container(TEXTS)), expected)


def test_predict_treats_string_as_one_document(classifier):
    predictions = classifier.predict(TEXTS[1])
    assert list(predictions.columns) == ["id", "labels", "names", "scores", "flag"]
    assert predictions["labels"].tolist() == [["hammer"]]


def test_predict_keeps_index_and_flags_missing_text(classifier):
    predictions = classifier.predict(pd.Series([TEXTS[1], None], index=["b", "a"]))
    assert predictions["labels"].to_dict() == {"b": ["hammer"], "a": []}
    assert predictions["flag"]["a"] == "empty"


@pytest.mark.parametrize("name", ["cascade", "bert"])
def test_predict_accepts_no_documents(models_directory, name):
    classifier = Classifier.load(models_directory / name)
    assert classifier.predict([]).shape == (0, len(classifier.predict(TEXTS).columns))
    assert classifier.predict_proba([]).shape == (0, len(classifier.classes_))


def test_predict_reads_strings_as_sparse_features(models_directory):
    classifier = Classifier.load(models_directory / "numbered")
    features = toy.to_sparse_features(TEXTS)
    expected = classifier.predict(pd.DataFrame({"sparse_features": features}))
    pd.testing.assert_frame_equal(classifier.predict(features), expected)
    with pytest.raises(InputError, match="8:1 18:2"):
        classifier.predict(TEXTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"topk": 2}, "no option `topk`"), ({"top_k": 0}, "`top_k` must be .* got 0")],
)
def test_predict_rejects_invalid_option(classifier, options, message):
    with pytest.raises(InputError, match=message):
        classifier.predict(TEXTS, **options)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_predict_proba_matches_confidences_in_class_order(models_directory, name):
    classifier = Classifier.load(models_directory / name)
    probabilities = pd.DataFrame(classifier.predict_proba(TEXTS), columns=classifier.classes_)
    predictions = classifier.predict(TEXTS, evidence=True)
    for row, prediction in predictions.iterrows():
        actual = probabilities.loc[row, prediction["labels"]].tolist()
        assert actual == pytest.approx(prediction["confidences"], abs=1e-3)
    assert ((probabilities >= 0) & (probabilities <= 1)).all(axis=None)
    assert (probabilities["owl"] <= probabilities["bird"]).all()


def test_predict_proba_is_zero_for_empty_document(classifier):
    assert not classifier.predict_proba("").any()


def test_classes_are_taxonomy_ids(classifier):
    assert isinstance(classifier.classes_, np.ndarray)
    assert classifier.classes_.tolist() == list(toy.TAXONOMY.ids)


@pytest.mark.parametrize("name", TEXT_MODELS[1:])
def test_embed_returns_one_vector_per_document(models_directory, name):
    classifier = Classifier.load(models_directory / name)
    owl, hammer, empty = classifier.embed([*TEXTS, ""])
    np.testing.assert_allclose(classifier.embed(f"<p>{TEXTS[0]}</p>"), [owl], atol=1e-6)
    assert not np.allclose(owl, hammer)
    assert np.isfinite(empty).all()
    assert len(classifier.embed([])) == 0


def test_embed_requires_encoder(classifier):
    with pytest.raises(InputError, match="has no encoder"):
        classifier.embed(TEXTS)


def test_repr_is_one_line(classifier, models_directory):
    summary = f"family='svm', nodes={len(toy.TAXONOMY)}"
    directory = str(models_directory / "cascade")
    assert repr(classifier) == f"Classifier({summary})"
    assert repr(hdlflow.load(directory)) == f"Classifier({summary}, uri={directory!r})"


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_pickle_round_trip_keeps_predictions(models_directory, name):
    classifier = Classifier.load(models_directory / name)
    expected = classifier.predict(TEXTS, evidence=True)
    restored = pickle.loads(pickle.dumps(classifier))
    pd.testing.assert_frame_equal(restored.predict(TEXTS, evidence=True), expected)


def test_save_records_release(classifier, models_directory, tmp_path):
    classifier.save(str(tmp_path))
    assert classifier.hdlflow_version == "0.1.0"
    assert Classifier.load(str(tmp_path)).hdlflow_version == hdlflow.__version__
    original, saved = (
        json.loads((directory / MANIFEST_FILE).read_bytes())
        for directory in (models_directory / "cascade", tmp_path)
    )
    unchanged_keys = original.keys() - {"format", "taxonomy"}
    values = saved | saved["preprocessor"]
    assert all(values[key] == original[key] for key in unchanged_keys)
    assert (saved["format"], saved["taxonomy"]["rows"]) == (2, original["taxonomy"])
