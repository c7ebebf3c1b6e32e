"""The connection to a Ray cluster, and the distributed back end of `parallel_map`."""

import logging
import os
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from itertools import islice
from typing import Any

from hdlflow.errors import InputError
from hdlflow.runtime.console import configure_framework_logging, override_environment

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10
_PENDING_TASKS_PER_CPU = 2
_MAX_TASK_RETRIES = 5
_is_connected = ContextVar("is_connected", default=False)
# A worker caches its latest function, and with it any state such as a compiled network.
_function_cache: dict[str, Callable[[Any], Any]] = {}


@contextmanager
def connect_cluster(address: str | None) -> Iterator[None]:
    """Run distributed maps on the Ray cluster at `address` (HOST:PORT), or locally if it is None.

    If the caller has already initialized Ray, that connection is used and left open.
    """
    with ExitStack() as stack:
        if address is not None:
            _initialize_ray(address, stack)
            stack.enter_context(_is_connected.set(True))
            logger.info(f"Connected to the Ray cluster. CPU count: {get_cluster_cpu_count()}")
        yield


def _initialize_ray(address: str, stack: ExitStack) -> None:
    """Connect unless Ray is already initialized, and register the shutdown with `stack`."""
    if find_spec("ray") is None:
        raise InputError(
            "`ray` requires the ray extra. In hdlflow's checkout: pip install '.[ray]'"
        )
    # Ray reads this on import. Its default of 20 blocks for ten minutes on another server's port.
    retries = os.environ.get("RAY_NUM_REDIS_GET_RETRIES", "1")
    with override_environment(RAY_NUM_REDIS_GET_RETRIES=retries):
        import ray
    if ray.is_initialized():
        return
    host, _, port = address.rpartition(":")
    try:
        # Fail fast on a closed port, where Ray would retry for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot connect to the Ray cluster at {address}: {error}") from error
    stack.callback(ray.shutdown)


def get_cluster_cpu_count() -> int:
    """Return the cluster's CPU count (at least 1), or 0 outside `connect_cluster`."""
    if not _is_connected.get():
        return 0
    import ray

    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


def map_on_cluster[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in input order, computed by the cluster's workers.

    `items` is consumed only as fast as tasks finish. Ray retries the tasks of a lost worker.
    """
    import ray

    task = ray.remote(max_retries=_MAX_TASK_RETRIES)(_run_task)
    function_id = uuid.uuid4().hex
    # Ray resolves a top-level reference argument for every task, but not one inside a list.
    references = [ray.put(function)]
    futures = (task.remote(function_id, references, item) for item in items)
    pending = deque(islice(futures, _PENDING_TASKS_PER_CPU * get_cluster_cpu_count()))
    try:
        while pending:
            result = ray.get(pending.popleft())
            pending.extend(islice(futures, 1))
            yield result
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, InputError):
            raise cause from None
        raise InputError(f"The Ray cluster failed: {cause or error}") from error


def _run_task(function_id: str, references: list[Any], item: Any) -> Any:
    import ray

    if function_id not in _function_cache:
        # Ray starts one worker per core, so each worker must use a single thread.
        os.environ["LOKY_MAX_CPU_COUNT"] = "1"
        configure_framework_logging()
        _function_cache.clear()
        _function_cache[function_id] = ray.get(references[0])
    return _function_cache[function_id](item)
