"""Intermediate results on disk, from which an interrupted training command resumes."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from hdlflow.io.storage import compute_digest, get_cache_directory, read_arrays, write_atomically

logger = logging.getLogger(__name__)

# Arrays by name. Scalars and strings are accepted, and are read back as 0-d arrays.
type Arrays = dict[str, Any]


@dataclass(frozen=True)
class CheckpointStore:
    """A key-value store of arrays in `directory`. With `directory=None` it stores nothing.

    A key must distinguish everything that the command's options and data do not determine.
    """

    directory: Path | None = None

    def read(self, key: str) -> Arrays | None:
        """Return the arrays stored under `key`, or None if they are absent or unreadable."""
        return (
            read_arrays(self.directory / f"{compute_digest(key)}.npz") if self.directory else None
        )

    def write(self, key: str, arrays: Arrays) -> None:
        """Store `arrays` under `key`, atomically."""
        if self.directory:
            with write_atomically(self.directory / f"{compute_digest(key)}.npz") as temporary_path:
                np.savez(temporary_path, allow_pickle=False, **arrays)

    def get_or_compute(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays stored under `key`, calling `compute` and storing them if absent."""
        if (arrays := self.read(key)) is None:
            arrays = compute()
            self.write(key, arrays)
        return arrays

    def create_child(self, key: str) -> CheckpointStore:
        """Return a store with its own key space, for a step that repeats with the same keys."""
        return CheckpointStore(self.directory and self.directory / compute_digest(key))

    def open_persistent(self, name: str, key: str) -> CheckpointStore:
        """Return a store in the cache directory `name` that is kept after the command succeeds.

        It stores nothing if this store does not.
        """
        return CheckpointStore(self.directory and get_cache_directory(name)).create_child(key)

    def iter_epochs(
        self,
        key: str,
        epoch_count: int,
        get_state: Callable[[], Arrays],
        set_state: Callable[[Arrays], None],
        interval: int = 1,
    ) -> Iterator[int]:
        """Yield the indices of the remaining epochs, after passing any checkpoint to `set_state`.

        `get_state()` is stored every `interval` epochs and after the last one. It must not use
        the name "done", which holds the number of completed epochs.
        """
        first_epoch = 0
        if state := self.read(key):
            first_epoch = int(state.pop("done"))
            set_state(state)
        for epoch in range(first_epoch, epoch_count):
            yield epoch
            if self.directory and ((epoch + 1) % interval == 0 or epoch + 1 == epoch_count):
                self.write(key, get_state() | {"done": epoch + 1})


NO_CHECKPOINTS = CheckpointStore()


@contextmanager
def open_checkpoints(command_key: str) -> Iterator[CheckpointStore]:
    """Yield the store of the command identified by `command_key`, and delete it on success.

    Concurrent runs of the same command each lock a separate directory.
    """
    from filelock import FileLock, Timeout

    for index in count():
        directory = get_cache_directory("unfinished") / f"{compute_digest(command_key)}-{index}"
        with suppress(Timeout):
            lock = FileLock(directory.with_suffix(".lock")).acquire(blocking=False)
            break
    with lock:
        directory.mkdir(exist_ok=True)
        if any(directory.iterdir()):
            logger.info("Resuming from the checkpoints of an interrupted run")
        yield CheckpointStore(directory)
        shutil.rmtree(directory, ignore_errors=True)
