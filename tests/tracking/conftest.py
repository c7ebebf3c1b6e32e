import shutil

import mlflow.pyfunc
import pytest

import hdlflow
from hdlflow.tracking.registry import download_model, register_model
from hdlflow.tracking.runs import start_run


@pytest.fixture(scope="session")
def export_pyfunc(tmp_path_factory):
    """A function that registers a classifier, and returns a directory with the MLflow model."""

    def export(classifier):
        with start_run("register", {}):
            model = register_model(classifier, "pyfunc", "card", {})
        with download_model(model.uri) as directory:
            return shutil.copytree(directory, tmp_path_factory.mktemp("pyfunc") / "model")

    return export


@pytest.fixture(scope="session")
def classifier(jel_model_directory):
    return hdlflow.load(jel_model_directory)


@pytest.fixture(scope="session")
def pyfunc_directory(export_pyfunc, classifier):
    return export_pyfunc(classifier)


@pytest.fixture(scope="session")
def pyfunc_model(pyfunc_directory):
    return mlflow.pyfunc.load_model(str(pyfunc_directory))
