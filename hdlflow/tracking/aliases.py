"""Move the alias `champion` under a distributed lock, and keep its history for rollbacks."""

import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from hdlflow.errors import InputError

CHAMPION_ALIAS = "champion"
# The lock is held for a few calls to the store, so one this old belongs to a dead process.
LOCK_TIMEOUT_SECONDS = 60
_LOCK_TAG_PREFIX = "hdlflow.moving."
# A tag on each champion: the versions that rollbacks return to, oldest first.
_HISTORY_TAG = "earlier_champions"
_MAX_HISTORY_LENGTH = 100


def get_champion_version(name: str) -> int | None:
    """Return the champion version of the registered model `name`, or None if it has none."""
    version = MlflowClient().get_registered_model(name).aliases.get(CHAMPION_ALIAS)
    return None if version is None else int(version)


def replace_champion(name: str, expected_version: int | None, version: int) -> bool:
    """Make `version` the champion if `expected_version` still is. Return whether it was set."""
    with _lock_alias(name):
        if (current := get_champion_version(name)) != expected_version:
            return False
        _set_champion(name, version, [*_get_history(name, current), current] if current else [])
    return True


def roll_back_champion(name: str) -> tuple[int, int]:
    """Restore the latest earlier champion that still exists. Return the old and the new version."""
    with _lock_alias(name):
        if (current := get_champion_version(name)) is None:
            raise InputError(f"{name} has no {CHAMPION_ALIAS}.")
        history = _get_history(name, current)
        while history and not _has_version(name, history[-1]):
            history.pop()
        if not history:
            raise InputError(
                f"No earlier {CHAMPION_ALIAS} of {name} is recorded before version {current}. "
                "Promote a specific version with `force`."
            )
        _set_champion(name, history[-1], history[:-1])
    return current, history[-1]


def _set_champion(name: str, version: int, history: list[int]) -> None:
    """Set the alias last, so that an interruption before that leaves the champion unchanged."""
    client, value = MlflowClient(), " ".join(map(str, history[-_MAX_HISTORY_LENGTH:]))
    client.set_model_version_tag(name, str(version), _HISTORY_TAG, value or "none")
    client.set_registered_model_alias(name, CHAMPION_ALIAS, str(version))


def _get_history(name: str, version: int) -> list[int]:
    value = MlflowClient().get_model_version(name, str(version)).tags.get(_HISTORY_TAG, "")
    return [int(word) for word in value.split() if word.isdecimal()]


def _has_version(name: str, version: int) -> bool:
    try:
        return bool(MlflowClient().get_model_version(name, str(version)))
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False


@contextmanager
def _lock_alias(name: str) -> Iterator[None]:
    """Hold a lock on the registered model `name`, across processes and machines.

    MLflow has no compare-and-set. Each process sets a lock tag, and backs off if it sees another.
    """
    client = MlflowClient()
    first_seen: dict[str, float] = {}
    while True:
        # Each attempt has a new tag, so that repeated contention does not look like a stale lock.
        lock_tag = _LOCK_TAG_PREFIX + uuid.uuid4().hex
        client.set_registered_model_tag(name, lock_tag, "the alias is being moved")
        tags = client.get_registered_model(name).tags
        other_locks = [tag for tag in tags if tag.startswith(_LOCK_TAG_PREFIX) and tag != lock_tag]
        if not other_locks:
            break
        client.delete_registered_model_tag(name, lock_tag)
        now = time.monotonic()
        for tag in other_locks:
            if now - first_seen.setdefault(tag, now) > LOCK_TIMEOUT_SECONDS:
                with suppress(MlflowException):
                    client.delete_registered_model_tag(name, tag)
        time.sleep(random.SystemRandom().uniform(0.05, 0.5))
    try:
        yield
    finally:
        client.delete_registered_model_tag(name, lock_tag)
