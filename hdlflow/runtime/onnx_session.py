"""A picklable ONNX Runtime session."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


class OnnxSession:
    """An inference session for `graph`, an ONNX file or a serialized model.

    Each call uses one thread, so floating-point sums do not depend on the core count. A session
    is pickled as its graph.
    """

    def __init__(self, graph: Path | bytes) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # Errors only.
        self.graph = graph
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.input_names: list[str] = [tensor.name for tensor in self._session.get_inputs()]
        self.output_names: list[str] = [tensor.name for tensor in self._session.get_outputs()]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.graph,)

    def run(self, feed: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the graph's first output for `feed`, which maps input names to arrays."""
        return self._session.run(self.output_names[:1], feed)[0]
