import uuid
from unittest.mock import Mock

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import NOT_FOUND, PERMISSION_DENIED

import hdlflow
from hdlflow.tracking.registry import ModelVersion, check_write_permission, resolve_model_version


@pytest.fixture
def model_name(mlflow_client):
    """A model whose version 1 is the champion and in Production, and whose version 2 is neither."""
    name = uuid.uuid4().hex
    mlflow_client.create_registered_model(name)
    for _ in range(2):
        mlflow_client.create_model_version(name, "unused")
    mlflow_client.set_registered_model_alias(name, "champion", "1")
    with pytest.warns(FutureWarning):
        mlflow_client.transition_model_version_stage(name, "1", "Production")
    return name


@pytest.mark.parametrize(
    ("suffix", "version"),
    [("/1", 1), ("@champion", 1), ("/latest", 2), ("/production", 1), ("/None", 2)],
)
def test_resolve_model_version_accepts_each_uri_form(model_name, suffix, version):
    uri = f"models:/{model_name}{suffix}"
    assert resolve_model_version(uri) == ModelVersion(model_name, version)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("", "names no version"), ("/Staging", "matches no version"), ("@missing", "missing")],
)
def test_resolve_model_version_rejects_uri_without_version(model_name, suffix, message):
    with pytest.raises(hdlflow.InputError, match=message):
        resolve_model_version(f"models:/{model_name}{suffix}")


def inject_error(monkeypatch, method_name, error_code):
    method = Mock(side_effect=MlflowException("rejected", error_code))
    monkeypatch.setattr(MlflowClient, method_name, method)


def test_check_write_permission_needs_no_search(model_name, monkeypatch):
    monkeypatch.delattr(MlflowClient, "search_registered_models")
    check_write_permission(model_name)
    check_write_permission("a new name")


def test_check_write_permission_rejects_read_only_model(model_name, monkeypatch):
    inject_error(monkeypatch, "delete_registered_model_tag", PERMISSION_DENIED)
    with pytest.raises(hdlflow.InputError, match="could not add a version"):
        check_write_permission(model_name)


@pytest.mark.parametrize(
    ("method_name", "error_code"),
    [("get_registered_model", PERMISSION_DENIED), ("delete_registered_model_tag", NOT_FOUND)],
)
def test_check_write_permission_ignores_inconclusive_error(
    model_name, monkeypatch, method_name, error_code
):
    inject_error(monkeypatch, method_name, error_code)
    check_write_permission(model_name)
