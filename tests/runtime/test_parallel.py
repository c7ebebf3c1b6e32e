"""Tests of the parallel map and the batch loops."""

import threading

import numpy as np
import pytest

from hdlflow.runtime.parallel import compute_in_batches, iter_batches, parallel_map


@pytest.mark.parametrize("item_count", [0, 1, 50])
@pytest.mark.parametrize("options", [{}, {"max_threads": 1}, {"distributed": True}])
def test_parallel_map_preserves_order(item_count, options):
    results = parallel_map(str, iter(range(item_count)), **options)
    assert list(results) == [str(number) for number in range(item_count)]


@pytest.mark.parametrize(("item_count", "max_threads"), [(1, None), (5, 1)])
def test_parallel_map_runs_serial_work_in_calling_thread(item_count, max_threads):
    results = parallel_map(
        lambda _: threading.get_ident(), range(item_count), max_threads=max_threads
    )
    assert set(results) == {threading.get_ident()}


@pytest.mark.parametrize("description", [None, "Scoring"])
def test_iter_batches_ends_last_slice_at_count(description):
    assert list(iter_batches(5, 2, description)) == [slice(0, 2), slice(2, 4), slice(4, 5)]


@pytest.mark.parametrize("row_count", [0, 2, 5])
@pytest.mark.parametrize("dtype", [None, np.float16])
def test_compute_in_batches_matches_single_call(row_count, dtype):
    matrix = np.arange(row_count * 3).reshape(row_count, 3)
    result = compute_in_batches(matrix.__getitem__, row_count, dtype, batch_size=2)
    np.testing.assert_array_equal(result, np.asarray(matrix, dtype), strict=True)
