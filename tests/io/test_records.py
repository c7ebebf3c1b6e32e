"""Tests of record sources and batching."""

import numpy as np
import pandas as pd

from hdlflow.io.records import RecordSource, batch_records


def test_from_frame_converts_arrays_and_missing_values():
    frame = pd.DataFrame({"labels": [np.array(["E52"]), ("G21",)], 0: pd.array([1, pd.NA])})
    assert list(RecordSource.from_frame("frame", frame).records) == [
        (1, {"labels": ["E52"], "0": 1}),
        (2, {"labels": ["G21"], "0": None}),
    ]


def test_batch_records_spans_sources():
    sources = [RecordSource(name, [(number, {}) for number in range(3)]) for name in "ab"]
    batches = batch_records(sources, batch_size=4)
    sizes = [[(source.name, len(source.records)) for source in batch] for batch in batches]
    assert sizes == [[("a", 3), ("b", 1)], [("b", 2)]]
