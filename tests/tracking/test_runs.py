import os

import pytest
from mlflow.utils import name_utils

from hdlflow.tracking.runs import _is_generated_name, start_run


def test_is_generated_name_recognizes_every_mlflow_noun():
    names = [f"bold-{noun}-12" for noun in name_utils._GENERATOR_NOUNS]
    assert [name for name in names if not _is_generated_name(name)] == []


@pytest.mark.parametrize(
    ("launch_name", "expected"), [("bold-fox-12", "svm on toy"), ("best-svm-2", "best-svm-2")]
)
def test_start_run_replaces_only_generated_name(mlflow_client, monkeypatch, launch_name, expected):
    run_id = mlflow_client.create_run("0", run_name=launch_name).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    with start_run("svm on toy", {}):
        pass
    assert mlflow_client.get_run(run_id).info.run_name == expected


@pytest.mark.parametrize(("configured", "expected"), [(None, "4"), ("1", "1")])
def test_start_run_scopes_retry_limit(monkeypatch, configured, expected):
    if configured:
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", configured)
    environment = dict(os.environ)
    with start_run("scoped", {}):
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == expected
    assert dict(os.environ) == environment
