"""A served model under concurrent load, and at its request limits."""

import json
from pathlib import Path

import pytest
import requests

import hdlflow
from benchmarks.measure import build_environment, serve_model
from benchmarks.soak import run_soak_test

pytestmark = pytest.mark.xdist_group("load")

REQUEST_COUNT = 10_000
MAX_MEMORY_RATIO = 1.15
MAX_DOCUMENTS = 10_000


@pytest.fixture(scope="module")
def model_uri():
    return hdlflow.train_svm(name="busy", trials=1, promote=False).model.uri


@pytest.fixture(scope="module")
def url(model_uri):
    with serve_model(model_uri, Path(), build_environment()) as url:
        yield url


def test_server_handles_mixed_concurrent_requests_in_bounded_memory(model_uri, url):
    results = run_soak_test(model_uri, url, REQUEST_COUNT)
    assert results["requests"] == {"oversized": 50, "malformed": 2450, "valid": 7500}
    assert results["failures"] == {}
    assert results["memory_ratio"] < MAX_MEMORY_RATIO, results


def build_instances_body(document_count):
    return json.dumps({"instances": [{"text": ""}] * document_count})


def build_split_body(document_count):
    return json.dumps({"dataframe_split": {"columns": ["text"], "data": [[""]] * document_count}})


def build_csv_body(document_count):
    return "id,text\n" + 'a,"\n"\n' * document_count


@pytest.mark.parametrize(
    ("content_type", "build_body"),
    [
        ("application/json", build_instances_body),
        ("application/json", build_split_body),
        ("text/csv", build_csv_body),
    ],
)
def test_document_limit_is_exact(url, content_type, build_body):
    at_limit, over_limit = (
        requests.post(url, build_body(count), headers={"Content-Type": content_type})
        for count in (MAX_DOCUMENTS, MAX_DOCUMENTS + 1)
    )
    assert len(at_limit.json()["predictions"]) == MAX_DOCUMENTS
    assert over_limit.status_code == 400
    assert "10,001 documents. The limit is 10,000" in over_limit.json()["message"]
