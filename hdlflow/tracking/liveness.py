"""Detect runs whose process has died, and mark them as KILLED.

A live process holds a file lock in the cache directory. For other machines, it also renews a
heartbeat tag on its run.
"""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Run

from hdlflow.io.storage import get_cache_directory
from hdlflow.tracking.store import STORE_ERRORS

logger = logging.getLogger(__name__)

# The UI hides tags with the prefix "mlflow.".
HEARTBEAT_TAG = "mlflow.hdlflow.heartbeat"
HEARTBEAT_TIMEOUT_SECONDS = 300
_HEARTBEAT_INTERVAL_SECONDS = 30
_LAUNCH_TAGS = ("mlflow.user", "mlflow.source.name", "mlflow.project.entryPoint")


def send_heartbeat(client: MlflowClient, run_id: str) -> None:
    """Set the run's heartbeat tag to the current time."""
    client.set_tag(run_id, HEARTBEAT_TAG, str(int(time.time())))


@contextmanager
def keep_alive(client: MlflowClient, run_id: str) -> Iterator[None]:
    """Hold the run's lock, and renew its heartbeat in a background thread.

    After an error the lock directory remains, in case the store did not record the end of the run.
    """
    stopped = Event()

    def send_heartbeats() -> None:
        while not stopped.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(*STORE_ERRORS):
                send_heartbeat(client, run_id)

    with FileLock(_get_lock_directory(run_id) / "lock"):
        Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
    shutil.rmtree(_get_lock_directory(run_id), ignore_errors=True)


def close_abandoned_runs(client: MlflowClient, current: Run, include_launches: bool) -> None:
    """Mark the dead runs in the experiment of `current`, and their child runs, as KILLED.

    `include_launches` adds earlier `mlflow run` launches of the same command that never reached
    hdlflow. A launch that is only slow becomes RUNNING again when it starts.
    """
    running = client.search_runs([current.info.experiment_id], "attributes.status = 'RUNNING'")
    dead_ids = {
        run.info.run_id
        for run in running
        if _is_dead(run) or (include_launches and _is_earlier_launch(run, current))
    }
    for run in running:
        run_id, parent_id = run.info.run_id, run.data.tags.get("mlflow.parentRunId", "")
        if run_id in dead_ids or parent_id in dead_ids or (parent_id and _is_unlocked(parent_id)):
            # The run may belong to another user, so this one may lack permission to change it.
            with suppress(*STORE_ERRORS):
                client.set_terminated(run_id, "KILLED")
                logger.info("Marked the interrupted run %s as KILLED", run_id)
    for run_id in dead_ids:
        shutil.rmtree(_get_lock_directory(run_id), ignore_errors=True)


def _is_dead(run: Run) -> bool:
    if _get_lock_directory(run.info.run_id).exists():
        return _is_unlocked(run.info.run_id)
    return time.time() - float(run.data.tags.get(HEARTBEAT_TAG, "inf")) > HEARTBEAT_TIMEOUT_SECONDS


def _is_earlier_launch(run: Run, current: Run) -> bool:
    tags = run.data.tags
    return (
        run.info.start_time < current.info.start_time
        and HEARTBEAT_TAG not in tags
        and all(tag in tags and tags[tag] == current.data.tags.get(tag) for tag in _LAUNCH_TAGS)
        and run.data.params.items() <= current.data.params.items()
    )


def _is_unlocked(run_id: str) -> bool:
    """Return whether the run started on this machine and no process holds its lock."""
    if _get_lock_directory(run_id).exists():
        with suppress(Timeout), FileLock(_get_lock_directory(run_id) / "lock", blocking=False):
            return True
    return False


def _get_lock_directory(run_id: str) -> Path:
    return get_cache_directory("runs") / run_id
