"""A no-op pyfunc model, which measures the overhead of MLflow's scoring server."""

from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class NoOpModel(PythonModel):
    """A model that ignores its input."""

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return an empty label list for each row."""
        return pd.DataFrame({"labels": [[]] * len(model_input)})


set_model(NoOpModel())
