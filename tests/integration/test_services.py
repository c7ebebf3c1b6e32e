"""End-to-end tests against real services: S3, and MLflow with PostgreSQL and authentication."""

import io
import os
import subprocess
import sys
from contextlib import closing
from http import HTTPStatus

import pandas as pd
import pytest
import requests
from mlflow import MlflowClient

import hdlflow
from benchmarks.measure import build_environment, serve_model
from hdlflow.estimators.search import ThresholdObjective
from tests.support import faults, toy
from tests.support.services import DOCKER_DIRECTORY, REQUIRED_PROGRAMS, LocalServices

pytestmark = pytest.mark.xdist_group("services")

TAXONOMY_URI = "s3://data/toy/tree.csv"
PREPARED_URI = "s3://data/prepared/toy"
NO_RETRY_VARIABLES = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "AWS_MAX_ATTEMPTS": "1"}
S3_LISTING_PAGE_SIZE = 1000
REQUEST_DOCUMENT_COUNT = 5
MIN_TOP_LEVEL_F1 = 0.9


@pytest.fixture(scope="module")
def services(require_programs):
    require_programs(*REQUIRED_PROGRAMS)
    with closing(LocalServices()) as services:
        services.start_s3()
        services.start_database()
        services.start_mlflow()
        yield services


@pytest.fixture(scope="module")
def s3_client(services):
    return services.create_s3_client()


@pytest.fixture(scope="module", autouse=True)
def _upload_corpus_and_log_in(services, s3_client, toy_corpus):
    for path in (toy_corpus.data, toy_corpus.taxonomy):
        s3_client.upload_file(str(path), "data", f"toy/{path.name}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (services.s3_variables | services.get_login_variables()).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def training_output():
    """The output of the commands that prepare the corpus and register version 1 of `team`."""
    output = ""
    data_options = f"--data s3://data/toy --taxonomy {TAXONOMY_URI} --language any"
    for arguments in (
        f"prepare {data_options} --out {PREPARED_URI}",
        f"train-svm --data {PREPARED_URI} --name team --c 0.1 --trials 2",
    ):
        process = run_hdlflow(arguments)
        assert process.returncode == 0, process.stderr
        output += process.stdout + process.stderr
    return output


@pytest.fixture
def read_only_login(services, training_output, monkeypatch):
    for name, value in services.get_login_variables("serving").items():
        monkeypatch.setenv(name, value)


def run_hdlflow(arguments):
    command = ["hdlflow", *arguments.split()]
    return subprocess.run(command, env=build_environment(), capture_output=True, text=True)


def read_object(s3_client, bucket, key):
    return s3_client.get_object(Bucket=bucket, Key=key)["Body"].read()


def test_train_tags_version_with_s3_uri(training_output):
    version = MlflowClient().get_model_version_by_alias("team", "champion")
    assert version.tags["data"] == f"{PREPARED_URI}/documents.parquet"


def test_served_model_matches_predictions_in_s3(services, s3_client, training_output, tmp_path):
    # With a wrong S3 key, the artifacts can only come through the MLflow server.
    login_variables = services.get_login_variables("serving")
    environment = build_environment(**login_variables, AWS_SECRET_ACCESS_KEY="dummy")
    if serving_bin := os.environ.get("HDLFLOW_TEST_SERVING_BIN"):
        environment["PATH"] = os.pathsep.join([serving_bin, os.defpath])
    documents = toy.generate_documents(REQUEST_DOCUMENT_COUNT)[["id", "text"]]
    with serve_model("models:/team@champion", tmp_path, environment) as url:
        response = requests.post(url, json={"inputs": documents.to_dict("records")}).json()

    hdlflow.predict(model="models:/team/1", data="s3://data/toy", out="s3://data/out/codes.jsonl")
    output = pd.read_json(io.BytesIO(read_object(s3_client, "data", "out/codes.jsonl")), lines=True)
    expected = output["labels"][:REQUEST_DOCUMENT_COUNT].tolist()
    assert [prediction["labels"] for prediction in response["predictions"]] == expected


def test_mlflow_rejects_anonymous_request(services):
    response = requests.get(f"{services.tracking_uri}/api/2.0/mlflow/registered-models/search")
    assert response.status_code == HTTPStatus.UNAUTHORIZED


def test_s3_rejects_anonymous_request(services):
    response = requests.get(f"{services.s3_url}/data/toy/tree.csv")
    assert response.status_code == HTTPStatus.FORBIDDEN


def test_read_only_user_cannot_roll_back(read_only_login):
    with pytest.raises(hdlflow.InputError, match="Permission denied"):
        hdlflow.promote("team", rollback=True)


def test_read_only_user_can_compare(read_only_login):
    assert "mean macro-F1" in str(hdlflow.compare("models:/team/1", "models:/team/1"))


def test_train_checks_write_permission_before_fitting(read_only_login, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "read-only user's experiment")
    stderr = run_hdlflow(f"train-svm --data {PREPARED_URI} --name team").stderr
    assert "could not add a version to the model team: Permission denied" in stderr
    assert "validation F1" not in stderr


def test_added_member_can_train_promote_and_roll_back(training_output, monkeypatch):
    command = [sys.executable, DOCKER_DIRECTORY / "add_member.py", "ana"]
    password = subprocess.check_output(command, text=True).strip()
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ana")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
    model = hdlflow.train_svm(data=PREPARED_URI, name="team", trials=1, promote=False).model
    assert hdlflow.promote(model.uri, force=True).promoted
    assert hdlflow.promote("team", rollback=True).model.version == 1


def test_prepare_reads_paginated_s3_listing(s3_client, toy_corpus):
    for index in range(S3_LISTING_PAGE_SIZE + 1):
        s3_client.put_object(Bucket="data", Key=f"paginated/a{index}.txt", Body=b"")
    s3_client.upload_file(str(toy_corpus.data), "data", "paginated/documents.parquet")
    assert s3_client.list_objects_v2(Bucket="data", Prefix="paginated/")["IsTruncated"]
    result = hdlflow.prepare(data="s3://data/paginated/", taxonomy=TAXONOMY_URI, language="any")
    assert result.dataset.name == "paginated-documents"
    assert len(result.dataset.documents) == toy.DOCUMENT_COUNT


def test_prepare_reads_redif_archive_recursively(s3_client):
    for key in ("arc/one/1.rdf", "arc/two/2.rdf", "arc/two/2.pdf", "arc2/3.rdf"):
        record = f"Template-Type: ReDIF-Paper 1.0\nTitle: {key}\nClassification-JEL: J31\n"
        s3_client.put_object(Bucket="data", Key=key, Body=record)
    report = hdlflow.prepare(data="s3://data/arc").dataset.report
    assert report["files"] == {"one/1.rdf": 1, "two/2.rdf": 1}


def test_predict_downloads_modified_object_again(s3_client, training_output):
    for document_id, text in (("saw", "tool saw sawlike"), ("hammer", "tool hammer hammerlike")):
        s3_client.put_object(Bucket="data", Key="new.csv", Body=f"id,text\n{document_id},{text}\n")
        predictions = hdlflow.predict(model="models:/team/1", data="s3://data/new.csv")
        assert predictions["id"].tolist() == [document_id]


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("prepare", {"data": "s3://data/nothing.csv"}, "no object s3://data/nothing.csv"),
        ("prepare", {"data": "s3://nobucket/a.csv"}, "bucket does not exist"),
        ("prepare", {"data": "s3://data/../a.csv"}, "should be s3://BUCKET/KEY"),
        ("prepare", {"data": TAXONOMY_URI}, f"^{TAXONOMY_URI} has no column `title`"),
        ("prepare", {"out": "s3://data/toy"}, "would overwrite its documents.parquet"),
        ("prepare", {"out": TAXONOMY_URI}, "is a file"),
        (
            "predict",
            {"model": "m", "data": TAXONOMY_URI, "out": TAXONOMY_URI},
            "would overwrite the input",
        ),
    ],
)
def test_invalid_s3_uri_raises_input_error(command, options, message):
    with pytest.raises(hdlflow.InputError, match=message):
        getattr(hdlflow, command)(**options)


@pytest.mark.parametrize("service", ["mlflow", "s3"])
def test_train_resumes_after_service_outage(services, training_output, service, monkeypatch):
    client = MlflowClient()
    expected_aliases = client.get_registered_model("team").aliases
    options = {"data": PREPARED_URI, "name": "team", "trials": 3, "c": 1}
    # The threshold search is complete when this method is called.
    target = "hdlflow.tracking.runs:Run.log_report"
    process = faults.start_command("wait", target, 1, "train-svm", options, **NO_RETRY_VARIABLES)
    faults.wait_until_blocked(process)
    (run,) = client.search_runs(["0"], "attributes.status = 'RUNNING'")
    services.kill_service(service)
    try:
        _, stderr = process.communicate("\n")
    finally:
        getattr(services, f"start_{service}")()
    assert process.returncode == 1
    assert stderr.splitlines()[-1].startswith("Error: MLflow could not log the run")
    assert "Traceback" not in stderr
    assert client.get_registered_model("team").aliases == expected_aliases

    monkeypatch.setattr(
        ThresholdObjective, "evaluate", lambda *_: pytest.fail("A checkpointed trial was repeated.")
    )
    assert hdlflow.train_svm(**options).metrics["test/l1_micro_f1"] > MIN_TOP_LEVEL_F1
    assert client.get_run(run.info.run_id).info.status in ("KILLED", "FAILED")


def test_credentials_are_not_stored_or_printed(services, s3_client, training_output, monkeypatch):
    uri = services.tracking_uri.replace("://", f"://admin:{services.secrets['admin']}@")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    summary = str(hdlflow.train_svm(data=PREPARED_URI, name="team", trials=1))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{uri}/nonexistent")
    with pytest.raises(hdlflow.InputError) as error:
        hdlflow.load("models:/team/1")

    environment = build_environment(**services.database_variables)
    database_dump = subprocess.check_output(["pg_dump"], env=environment)
    pages = s3_client.get_paginator("list_objects_v2").paginate(Bucket="mlflow")
    keys = [entry["Key"] for page in pages for entry in page["Contents"]]
    artifacts = b"".join(read_object(s3_client, "mlflow", key) for key in keys)
    assert b"hdlflow.model" in database_dump
    assert b"python_function" in artifacts
    printed = training_output + summary + str(error.value) + services.read_log("mlflow")
    content = database_dump + artifacts + printed.encode()
    assert [name for name, secret in services.secrets.items() if secret.encode() in content] == []
