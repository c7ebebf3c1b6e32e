"""Fixtures for the tests of the review package."""

import pandas as pd
import pytest

from hdlflow.corpus.sources import SAMPLE_PATH


@pytest.fixture
def sample_documents():
    """The bundled JEL sample as a DataFrame that the test may modify."""
    return pd.read_json(SAMPLE_PATH, lines=True)
