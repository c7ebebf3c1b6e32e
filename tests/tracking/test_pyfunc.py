"""A registered model that `mlflow.pyfunc.load_model` loads into the caller's process."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

import hdlflow
from hdlflow.classifier import Classifier as Format1Classifier
from hdlflow.tracking.request_limits import PARAM_NAMES

TEXTS = ["Central banks set interest rates", "Minimum wages and the employment of young workers"]
GERMAN = "Die Steuererklärung muss bis zum Ende des Jahres beim Finanzamt eingereicht werden."
# Loads the models in order, and prints the labels or the error message of each.
LOAD_SCRIPT = f"""
import json, sys
import mlflow.exceptions, mlflow.pyfunc

results = []
for directory in sys.argv[1:]:
    try:
        results.append(mlflow.pyfunc.load_model(directory).predict({TEXTS})["labels"].tolist())
    except mlflow.exceptions.MlflowException as error:
        results.append(error.message)
print(json.dumps(results))
"""


@pytest.mark.parametrize(
    "model_input",
    [
        TEXTS,
        pd.Series(TEXTS),
        {"text": TEXTS},
        pd.DataFrame({"id": [1, 2], "ABSTRACT": TEXTS, "author": "Smith"}),
        [{"Article title": TEXTS[0]}, {"summary": TEXTS[1]}],
    ],
)
def test_predict_accepts_each_input_type(pyfunc_model, classifier, model_input):
    assert pyfunc_model.predict(model_input).to_dict() == classifier.predict(TEXTS).to_dict()


@pytest.fixture(scope="module")
def mapped_model(export_pyfunc, classifier):
    """A model that reads keywords, and remembers that its `text` is the column "Lead (EN)"."""
    settings = {"columns": ("text=Lead (EN)",), "reads_keywords": True}
    mapped = replace(classifier, preprocessor=replace(classifier.preprocessor, **settings))
    return mlflow.pyfunc.load_model(str(export_pyfunc(mapped)))


@pytest.mark.parametrize("field", ["Lead (EN)", "LEAD_EN", "keywords", "Author Keywords"])
def test_predict_reads_source_columns_and_keywords(mapped_model, classifier, field):
    predictions = mapped_model.predict(pd.DataFrame({"title": "", field: TEXTS}))
    assert predictions.to_dict() == classifier.predict(TEXTS).to_dict()


def test_predict_documents_reads_default_field_if_source_is_absent(mapped_model, classifier):
    documents = pd.DataFrame([{"text": TEXTS[0]}, {}, {"lead.en": TEXTS[1]}], dtype=object)
    predictions = mapped_model.unwrap_python_model().predict_documents(documents, {})
    assert predictions.to_dict() == classifier.predict([TEXTS[0], "", TEXTS[1]]).to_dict()


@pytest.mark.parametrize("field", ["laed_en", "keywrods"])
def test_predict_documents_rejects_misspelled_source_column(mapped_model, field):
    documents = pd.DataFrame({"title": TEXTS, field: TEXTS})
    with pytest.raises(hdlflow.InputError, match=f"Unknown field `{field}`"):
        mapped_model.unwrap_python_model().predict_documents(documents, {})


def test_predict_rejects_several_unnamed_columns(pyfunc_model):
    with pytest.raises(MlflowException, match="several columns without names"):
        pyfunc_model.predict([("an id", TEXTS[0])])


@pytest.mark.parametrize(
    "params", [{}, {"threshold": 0.01}, {"exclude": ["E", "J"]}, {"withhold": False}]
)
def test_predict_passes_params(pyfunc_model, classifier, params):
    texts = [*TEXTS, GERMAN]
    expected = classifier.predict(texts, **params)
    assert pyfunc_model.predict(texts, params).to_dict() == expected.to_dict()


def test_signature_lists_every_option(pyfunc_model):
    assert {param.name for param in pyfunc_model.metadata.get_params_schema()} == set(PARAM_NAMES)


def test_predict_returns_every_output_column_that_spark_udf_reads(pyfunc_model):
    output_names = pyfunc_model.metadata.get_output_schema().input_names()
    assert pyfunc_model.predict(TEXTS).columns.tolist() == output_names


def test_second_model_loads_only_if_it_carries_same_code(pyfunc_directory, classifier, tmp_path):
    same = shutil.copytree(pyfunc_directory, tmp_path / "same")
    changed = shutil.copytree(pyfunc_directory, tmp_path / "changed")
    with (changed / "code/hdlflow/inference/selection.py").open("a") as file:
        file.write("CHANGED = True\n")
    command = [sys.executable, "-I", "-c", LOAD_SCRIPT, pyfunc_directory, changed, same]
    first, second, third = json.loads(subprocess.check_output(command))
    assert first == third == classifier.predict(TEXTS)["labels"].tolist()
    assert "has imported a different hdlflow" in second


def test_load_rejects_imported_package_without_pyfunc_model(pyfunc_directory, monkeypatch):
    monkeypatch.delattr(hdlflow, "__getattr__")
    with pytest.raises(MlflowException, match="has imported a different hdlflow"):
        mlflow.pyfunc.load_model(str(pyfunc_directory))


def test_load_rejects_imported_release_older_than_model(pyfunc_directory, monkeypatch):
    monkeypatch.setattr("hdlflow.tracking.pyfunc.__version__", "0.1.9")
    with pytest.raises(hdlflow.InputError, match=r"has imported 0\.1\.9"):
        mlflow.pyfunc.load_model(str(pyfunc_directory))


def test_register_and_load_leave_import_path_unchanged(export_pyfunc, classifier):
    import_path = list(sys.path)
    mlflow.pyfunc.load_model(str(export_pyfunc(classifier)))
    assert sys.path == import_path


def test_format_1_classifier_removes_model_code_from_import_path(pyfunc_directory, monkeypatch):
    import_path = list(sys.path)
    monkeypatch.setattr(sys, "path", [str(pyfunc_directory / "code"), *import_path])
    Format1Classifier.load(Path(pyfunc_directory, "artifacts", "classifier"))
    assert sys.path == import_path


def test_format_1_classifier_withholds_only_on_request(jel_model_directory):
    classifier = Format1Classifier.load(jel_model_directory)
    assert classifier.predict(GERMAN, "The request")["labels"][0]
    assert not classifier.predict(GERMAN, "The request", withhold=True)["labels"][0]
