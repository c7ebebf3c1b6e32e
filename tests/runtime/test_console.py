"""Tests that changes to process state are scoped."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hdlflow.runtime import console


def test_suppress_logging_restores_level_after_exception():
    logger = logging.getLogger(__name__)
    levels = []

    def fail_while_suppressed():
        with console.suppress_logging(__name__):
            levels.append(logger.level)
            raise RuntimeError

    with pytest.raises(RuntimeError):
        fail_while_suppressed()
    assert levels == [logging.ERROR]
    assert logger.level == logging.NOTSET


def test_override_environment_restores_and_removes_variables(monkeypatch):
    monkeypatch.setenv("HDLFLOW_TEST_EXISTING", "old")
    with console.override_environment(HDLFLOW_TEST_EXISTING="new", HDLFLOW_TEST_ADDED="new"):
        assert os.environ["HDLFLOW_TEST_EXISTING"] == "new"
        assert os.environ["HDLFLOW_TEST_ADDED"] == "new"
    assert os.environ["HDLFLOW_TEST_EXISTING"] == "old"
    assert "HDLFLOW_TEST_ADDED" not in os.environ


@pytest.mark.parametrize(("log_level", "expected"), [("3", "after"), ("0", "import after")])
def test_import_keras_hides_stderr_only_at_log_level_3(monkeypatch, capfd, log_level, expected):
    logger = logging.getLogger("tensorflow")
    original_level = logger.level

    def import_verbose_module(_):
        os.write(2, b"import ")
        logger.setLevel(logging.INFO)
        return SimpleNamespace(ops=SimpleNamespace(zeros=int))

    monkeypatch.setattr(console, "import_module", import_verbose_module)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", log_level)
    console.import_keras()
    os.write(2, b"after")

    assert capfd.readouterr().err == expected
    assert logger.level == original_level


@pytest.mark.parametrize("backend", ["jax", "unknown"])
def test_import_keras_reports_missing_backend(backend):
    script = "import hdlflow.runtime.console as c; c.sys.modules['jax'] = None; c.import_keras()"
    environment = os.environ | {"KERAS_BACKEND": backend}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (
        f"InputError: Cannot import Keras with its back end ({backend})" in result.stderr.decode()
    )
