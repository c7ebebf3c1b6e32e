"""The MLflow Project end to end, from `mlflow run` to predictions over HTTP."""

import subprocess
from pathlib import Path

import pandas as pd
import pytest
import requests

import hdlflow
from benchmarks.measure import build_environment, serve_model
from hdlflow.corpus.sources import SAMPLE_PATH

pytestmark = pytest.mark.xdist_group("project")

PROJECT_DIRECTORY = Path(__file__).parents[2]
MODEL_URI = "models:/my papers@champion"
TEST_DOCUMENT_COUNT = 60
MIN_LEVEL_1_MICRO_F1 = 0.6
MAX_EVIDENCE_DOCUMENTS = 40


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("a caller's directory")


def run_entry_point(working_directory, entry_point, **parameters):
    command = ["mlflow", "run", PROJECT_DIRECTORY, "-e", entry_point, "--env-manager", "local"]
    command += [f"-P{key}={value}" for key, value in parameters.items()]
    process = subprocess.run(
        command, cwd=working_directory, env=build_environment(), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module")
def training_process(working_directory):
    run_entry_point(working_directory, "prepare", out="my data", language="any")
    return run_entry_point(
        working_directory, "train_hdltex", data="my data", name="my papers", trials=10
    )


@pytest.fixture(scope="module")
def url(working_directory, training_process):
    with serve_model(MODEL_URI, working_directory, build_environment()) as url:
        yield url


def test_training_prints_metrics_and_next_commands(training_process):
    assert "macro-F1" in training_process.stdout
    assert "mlflow models serve -m 'models:/my papers/1'" in training_process.stdout


def test_training_prints_no_framework_messages(training_process):
    lines = [line for line in training_process.stderr.splitlines() if " INFO mlflow" not in line]
    keywords = ("warn", "tensorflow", "cuda")
    assert [line for line in lines if any(word in line.lower() for word in keywords)] == []


@pytest.mark.usefixtures("training_process")
def test_evaluate_reproduces_training_metrics(working_directory, monkeypatch, request):
    run_entry_point(working_directory, "evaluate", model=MODEL_URI, data="my data")
    monkeypatch.chdir(working_directory)
    client = request.getfixturevalue("mlflow_client")
    query = f"metrics.`test/documents` = {TEST_DOCUMENT_COUNT}"
    evaluation, training = client.search_runs(["0"], query)
    assert evaluation.info.run_name == "evaluate my papers@champion on jel-sample test"
    assert training.info.run_name == "hdltex shared weighted on jel-sample"
    assert evaluation.data.metrics.items() <= training.data.metrics.items()
    artifact_paths = [artifact.path for artifact in client.list_artifacts(evaluation.info.run_id)]
    assert "test_precision_against_coverage.png" in artifact_paths
    assert training.data.metrics["test/l1_micro_f1"] > MIN_LEVEL_1_MICRO_F1


def test_server_returns_predictions_that_evaluate_scored(url, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    records = pd.read_json(SAMPLE_PATH, lines=True).to_dict("records")
    predictions = requests.post(url, json={"dataframe_records": records}).json()["predictions"]
    report = hdlflow.evaluate(model=MODEL_URI, data="my data", split="all").report
    y_served = report.taxonomy.encode(prediction["labels"] for prediction in predictions)
    assert (y_served == report.y_pred).all()


@pytest.mark.parametrize(
    ("body", "has_labels_by_id"),
    [
        ({"inputs": [{"title": "Banks and interest rates"}]}, {"1": True}),
        ({"inputs": [{"id": 7, "text": "Banks"}, {"id": 8, "text": ""}]}, {"7": True, "8": False}),
        ({"instances": [{"id": "007", "title": "Banks", "abstract": None}]}, {"007": True}),
        (
            {"inputs": [{"title": "Banks"}, {"text": "Wages"}, {}]},
            {"1": True, "2": True, "3": False},
        ),
        (
            {"inputs": [{"Title": "Banks", "abstract": None}, {"summary": "Wages"}]},
            {"1": True, "2": True},
        ),
        ({"dataframe_records": [{"id": 7, "title": "Banks"}, {"id": 8}]}, {"7": True, "8": False}),
        (
            {"dataframe_records": [{"id": "a", "title": "Banks"}, {"title": None}]},
            {"a": True, "2": False},
        ),
        ({"dataframe_split": {"columns": ["text"], "data": [[None]]}}, {"1": False}),
        (
            {"instances": [{"title": "Banks"}, {"title": None}, {"ABSTRACT": "Wages"}]},
            {"1": True, "2": False, "3": True},
        ),
        ({"inputs": {"id": [7, 8], "text": ["", "Banks"]}}, {"7": False, "8": True}),
        ({"inputs": ["Banks", ""]}, {"1": True, "2": False}),
    ],
)
def test_server_accepts_each_json_format(url, body, has_labels_by_id):
    response = requests.post(url, json=body | {"params": {"withhold": False}})
    assert response.status_code == 200, response.text
    predictions = response.json()["predictions"]
    assert [row["id"] for row in predictions] == list(has_labels_by_id)
    assert [bool(row["labels"]) for row in predictions] == list(has_labels_by_id.values())


@pytest.mark.parametrize(
    "params",
    [
        {"precision": 0.6, "max_labels": 1},
        {"top_k": 2, "evidence": True},
        {"threshold": 0.05, "exclude": "D,E"},
    ],
)
def test_server_passes_params_to_predict(url, working_directory, monkeypatch, params):
    monkeypatch.chdir(working_directory)
    documents = pd.read_json(SAMPLE_PATH, lines=True)[:3]
    body = {"dataframe_records": documents.to_dict("records"), "params": params}
    expected = hdlflow.load(MODEL_URI).predict(documents, **params).to_dict("records")
    assert requests.post(url, json=body).json()["predictions"] == expected


@pytest.mark.parametrize(
    ("content_type", "serialize"),
    [
        ("text/csv", pd.DataFrame.to_csv),
        ("application/vnd.apache.parquet", pd.DataFrame.to_parquet),
    ],
)
def test_server_accepts_table(url, content_type, serialize):
    documents = pd.DataFrame({"id": ["007", "NA"], "title": ["1984", "2001"]})
    response = requests.post(url, serialize(documents), headers={"Content-Type": content_type})
    assert [row["id"] for row in response.json()["predictions"]] == ["007", "NA"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"dataframe_records": [{"author": "Banks"}]}, "needs `title` and `abstract`, or `text`"),
        ({"inputs": [{"author": "Banks"}]}, "needs `title` and `abstract`, or `text`"),
        ({"dataframe_records": [{"title": 5}]}, "title"),
        ({"dataframe_records": [{"title": "Banks"}, {"title": ["a"]}]}, "title"),
        ({"inputs": [{"title": 5}]}, "`title` must be text"),
        ({"inputs": [{"title": "Banks", "abstact": "Wages"}]}, "`abstact`"),
        ({"inputs": ["Banks"], "params": {"precison": 0.8}}, "`precison`"),
        ({"inputs": [{"title": "a"}], "params": {"precision": 80}}, "a number from 0.1 to 0.99"),
        (
            {
                "inputs": [{"title": "a"}] * (MAX_EVIDENCE_DOCUMENTS + 1),
                "params": {"evidence": True},
            },
            f"the limit is {MAX_EVIDENCE_DOCUMENTS}",
        ),
        ({"papers": []}, "dataframe_records"),
    ],
)
def test_server_rejects_malformed_request_with_cause(url, body, message):
    response = requests.post(url, json=body)
    assert response.status_code == 400
    assert message in response.json()["message"]
