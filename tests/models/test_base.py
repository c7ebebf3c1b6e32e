"""Model loading by family."""

import pytest

from hdlflow.errors import InputError
from hdlflow.models.base import load_model
from tests.support import toy


def test_load_model_rejects_unknown_family(tmp_path):
    with pytest.raises(InputError, match="unknown family 'forest'; supported: svm, shared"):
        load_model("forest", tmp_path, toy.TAXONOMY)
