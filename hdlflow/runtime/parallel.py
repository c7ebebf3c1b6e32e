"""The parallel map and the batch loops."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice

import numpy as np
from joblib import cpu_count

from hdlflow.runtime.cluster import get_cluster_cpu_count, map_on_cluster
from hdlflow.runtime.console import create_progress_bar

DEFAULT_BATCH_SIZE = 4096


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    max_threads: int | None = None,
    distributed: bool = False,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in input order.

    With `distributed=True` inside `connect_cluster`, the calls run on the Ray cluster. Otherwise
    they run on at most `max_threads` threads (None: one per core; 1: serially), which is faster
    only if `function` releases the GIL. A single item always runs in the calling thread.
    """
    iterator = iter(items)
    first_items = list(islice(iterator, 2))
    items = chain(first_items, iterator)
    if distributed and len(first_items) > 1 and get_cluster_cpu_count():
        yield from map_on_cluster(function, items)
    elif len(first_items) > 1 and (max_threads is None or max_threads > 1):
        core_count = cpu_count()
        with ThreadPoolExecutor(min(max_threads or core_count, core_count)) as executor:
            yield from executor.map(function, items)
    else:
        yield from map(function, items)


def iter_batches(
    count: int, batch_size: int = DEFAULT_BATCH_SIZE, description: str | None = None
) -> Iterator[slice]:
    """Yield consecutive slices of `range(count)`, each of at most `batch_size` elements.

    A `description` enables a progress bar that counts documents.
    """
    batches = (slice(i, min(i + batch_size, count)) for i in range(0, count, batch_size))
    if description is None:
        yield from batches
        return
    with create_progress_bar(description, count, "documents") as progress_bar:
        for batch in batches:
            yield batch
            progress_bar.update(batch.stop - batch.start)


def compute_in_batches(
    function: Callable[[slice], np.ndarray],
    row_count: int,
    dtype: type | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    description: str | None = None,
) -> np.ndarray:
    """Fill an array of shape `(row_count, ...)` with `function(rows)` for each batch of rows.

    Only the result and one batch are in memory at a time. The trailing shape and the default
    `dtype` are those of the first batch, which is empty if `row_count` is 0.
    """
    batches = iter_batches(row_count, batch_size, description)
    first_rows = next(batches, slice(0, 0))
    first_batch = function(first_rows)
    result = np.empty((row_count, *first_batch.shape[1:]), dtype or first_batch.dtype)
    result[first_rows] = first_batch
    del first_batch
    for rows in batches:
        result[rows] = function(rows)
    return result
