"""Progress bars, and control over the log output of third-party frameworks."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from tqdm.auto import tqdm

from hdlflow.errors import InputError

_FRAMEWORK_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
    "HF_HUB_VERBOSITY": "error",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_FRAMEWORK_LOGGERS = ("absl", "alembic", "matplotlib", "tensorflow", "tf2onnx")
_STDERR_DESCRIPTOR = 2


def create_progress_bar(description: str, total: int, unit: str) -> tqdm[Any]:
    """Create a progress bar on standard error that appears after 2 seconds.

    If standard error is not a terminal, the bar is redrawn at most every 15 seconds.
    """
    interval = 0.5 if sys.stderr.isatty() else 15
    return tqdm(
        desc=description, total=total, unit=f" {unit}", delay=2, mininterval=interval, miniters=0
    )


@contextmanager
def suppress_logging(*logger_names: str, level: int = logging.ERROR) -> Iterator[None]:
    """Set the named loggers to `level`, and restore their levels on exit."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, logger_names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables, and restore or remove them on exit."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)


def configure_framework_logging() -> None:
    """Limit the frameworks' output to errors, for the lifetime of the process.

    Environment variables that are already set take precedence. Only code that owns its process,
    such as the command line or a Ray worker, may call this function.
    """
    for name, value in _FRAMEWORK_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    for name in _FRAMEWORK_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    # This logger prints a traceback for database errors that MLflow also raises.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)


def import_keras() -> None:
    """Import and initialize Keras, preserving the levels of the frameworks' loggers.

    TensorFlow's C++ code writes to standard error before it reads `TF_CPP_MIN_LOG_LEVEL`. If that
    variable is 3 (fatal errors only), standard error is discarded during the import.
    """
    with suppress_logging(*_FRAMEWORK_LOGGERS), ExitStack() as stack:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3":
            sys.stderr.flush()
            original = stack.enter_context(open(os.dup(_STDERR_DESCRIPTOR), "wb"))
            stack.callback(os.dup2, original.fileno(), _STDERR_DESCRIPTOR)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), _STDERR_DESCRIPTOR)
        try:
            import_module("keras").ops.zeros(1)
        except (ImportError, ValueError) as error:
            backend = os.environ.get("KERAS_BACKEND", "that of ~/.keras/keras.json")
            raise InputError(
                f"Cannot import Keras with its back end ({backend}): {error}. Install that back "
                "end, or set KERAS_BACKEND=tensorflow."
            ) from None
