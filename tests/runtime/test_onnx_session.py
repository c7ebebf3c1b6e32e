"""Tests of `OnnxSession`."""

import pickle

import numpy as np
from onnx.parser import parse_model

from hdlflow.runtime.onnx_session import OnnxSession

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
negate (float[N] x) => (float[N] negated, float[N] absolute) { negated = Neg(x) absolute = Abs(x) }
"""


def test_onnx_session_returns_first_output_after_pickling():
    session = pickle.loads(pickle.dumps(OnnxSession(parse_model(GRAPH).SerializeToString())))
    assert session.input_names == ["x"]
    assert session.output_names == ["negated", "absolute"]
    assert session.run({"x": np.float32([1, -2])}).tolist() == [-1, 2]
