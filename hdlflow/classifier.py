"""Part of stored format 1: the module that the script inside release 0.1.0's models imports.

That script runs against the installed package if `hdlflow` is imported before the model is loaded.
It also needs the last three names in `hdlflow.tracking.request_limits`. Other code uses
`hdlflow.Classifier`.
"""

import sys
from os import PathLike
from pathlib import Path
from typing import Any, Self

import pandas as pd

from hdlflow.inference import classifier


class Classifier(classifier.Classifier):
    """A classifier with the interface and the defaults that the script expects."""

    @classmethod
    def load(cls, directory: str | PathLike[str]) -> Self:
        """Load a model's artifacts/classifier, and remove the model's code from `sys.path`.

        MLflow has prepended that code, which would shadow this package in subprocesses.
        """
        code_directory = Path(directory, "..", "..", "code").resolve()
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != code_directory]
        return super().load(directory)

    def predict(self, X: Any, source_name: str = "", **options: Any) -> pd.DataFrame:
        """Predict as the base class does, but withhold only on request. Ignores `source_name`."""
        options.setdefault("withhold", False)
        return super().predict(X, **options)
