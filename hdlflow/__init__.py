"""Hierarchical, multi-label text classification for any tree or DAG.

The estimators follow scikit-learn's interface and need no MLflow store. The functions are the
commands: they read files, call an estimator or a model, and log to MLflow.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hdlflow.api import (
    compare,
    evaluate,
    load,
    predict,
    prepare,
    promote,
    review,
    study,
    train_ensemble,
    train_hdltex,
    train_svm,
)
from hdlflow.errors import InputError

if TYPE_CHECKING:
    from hdlflow.estimators.ensemble import EnsembleClassifier
    from hdlflow.estimators.hdltex import HdltexClassifier
    from hdlflow.estimators.svm import SvmClassifier
    from hdlflow.inference.classifier import Classifier
    from hdlflow.taxonomy.hierarchy import Taxonomy
    from hdlflow.tracking.pyfunc import PyfuncModel as PyfuncModel

# ONNX Runtime sends telemetry on import unless this variable is already set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.2.0"
__all__ = [
    "Classifier",
    "EnsembleClassifier",
    "HdltexClassifier",
    "InputError",
    "SvmClassifier",
    "Taxonomy",
    "compare",
    "evaluate",
    "load",
    "predict",
    "prepare",
    "promote",
    "review",
    "study",
    "train_ensemble",
    "train_hdltex",
    "train_svm",
]

# Imported on first use, so that `hdlflow --help` and served models load no training library.
_CLASS_MODULES = {
    "Classifier": "hdlflow.inference.classifier",
    "EnsembleClassifier": "hdlflow.estimators.ensemble",
    "HdltexClassifier": "hdlflow.estimators.hdltex",
    "PyfuncModel": "hdlflow.tracking.pyfunc",
    "SvmClassifier": "hdlflow.estimators.svm",
    "Taxonomy": "hdlflow.taxonomy.hierarchy",
}


def __getattr__(name: str) -> Any:
    if name not in _CLASS_MODULES:
        raise AttributeError(f"module 'hdlflow' has no attribute {name!r}")
    return getattr(import_module(_CLASS_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
