"""Select the MLflow store, follow it when it is moved, and translate its failures."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import mlflow
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock
from mlflow.exceptions import MlflowException
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from hdlflow.errors import InputError, redact_credentials
from hdlflow.io.storage import write_atomically
from hdlflow.runtime.console import override_environment

logger = logging.getLogger(__name__)

STORE_ERRORS = (
    MlflowException,
    RequestException,
    SQLAlchemyError,
    Boto3Error,
    BotoCoreError,
    ClientError,
)
_HTTP_ERROR_MESSAGES = {
    "401": "Not logged in. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.",
    "403": "Permission denied. The server's admin must let this user edit experiments and models.",
}
_SQLITE_PREFIX = "sqlite:///"
_MAX_CAUSE_LENGTH = 500
_LOCK_TIMEOUT_SECONDS = 30
_ARTIFACT_DIRECTORY = "mlruns"
# The columns in which MLflow stores absolute locations, as (table, column).
_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)
_LOCATION_PATTERN = re.compile(
    rf"(?P<root>(?:file://)?/(?:.*/)?)(?P<path>{_ARTIFACT_DIRECTORY}/.+)"
)


def get_local_database() -> Path | None:
    """Return the path of mlflow.db in the working directory, or None if a tracking URI is set."""
    return None if mlflow.is_tracking_uri_set() else Path("mlflow.db").absolute()


@contextmanager
def translate_store_errors(action: str) -> Iterator[None]:
    """Raise store errors as InputError "MLflow could not {action}: ...", without credentials.

    MLflow's artifact progress bars are off inside the block, unless the user has enabled them.
    """
    show_progress = os.environ.get("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    try:
        with override_environment(MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR=show_progress):
            yield
    except STORE_ERRORS as error:
        cause = " ".join(redact_credentials(error).partition("[SQL:")[0].split())
        if status := re.search(r"error code (40[13])", cause[:_MAX_CAUSE_LENGTH]):
            cause = _HTTP_ERROR_MESSAGES[status[1]]
        raise InputError(f"MLflow could not {action}: {cause[:_MAX_CAUSE_LENGTH]}") from None


@contextmanager
def open_store(action: str) -> Iterator[None]:
    """Use the configured store, or else the one in the working directory, creating it if needed.

    MLflow itself would keep its first default store after the working directory changes.
    """
    database = get_local_database()
    if database:
        mlflow.set_tracking_uri(f"{_SQLITE_PREFIX}{database}")
    # MLflow's default of 7 retries waits silently for four minutes; 4 take half a minute.
    max_retries = os.environ.get("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
    try:
        with (
            override_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES=max_retries),
            translate_store_errors(action),
        ):
            match = re.fullmatch(rf"{_SQLITE_PREFIX}([^?%]+\.\w+)", mlflow.get_tracking_uri())
            if match and not Path(match[1]).exists():
                _create_database(Path(match[1]).absolute())
            elif match:
                _relocate_artifacts(Path(match[1]))
            yield
    finally:
        if database:
            mlflow.set_tracking_uri(None)  # type: ignore[arg-type]
            os.environ.pop("MLFLOW_TRACKING_URI", None)


@contextmanager
def open_existing_store(target: str) -> Iterator[None]:
    """Open the store to look up `target`, without creating an empty local one."""
    database = get_local_database()
    if database and not database.exists():
        raise InputError(
            f"There is no {database} to look up {target} in. Train a model in this directory, "
            "or set MLFLOW_TRACKING_URI to the store that has it."
        )
    with open_store(f"find {target} in {database or 'the configured store'}"):
        yield


def get_model_location(uri: str) -> str:
    """Return where the files of models:/NAME/VERSION, models:/ID or runs:/ID/PATH are stored."""
    scheme, _, path = uri.partition(":")
    name, _, version = path.strip("/").partition("/")
    with open_existing_store(uri):
        client = mlflow.MlflowClient()
        if scheme == "runs":
            run = client.get_run(name)
            if not (run.outputs and run.outputs.model_outputs):
                return str(run.info.artifact_uri)
            name, version = run.outputs.model_outputs[0].model_id, ""
        if version:
            return client.get_model_version_download_uri(name, version)
        return client.get_logged_model(name).artifact_location


def format_ui_hint(page: str = "") -> str:
    """Return the URL of a page of the MLflow UI, or the command that starts a local UI."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith("http"):
        return f"{redact_credentials(uri).replace('***@', '').rstrip('/')}/{page}"
    return f"mlflow ui, then http://127.0.0.1:5000/{page}" if page else "mlflow ui"


def _create_database(database: Path) -> None:
    """Create the schema atomically: a kill or a second process would corrupt its migrations."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    lock_path = Path(f"{database}.lock")
    with FileLock(lock_path):
        if not database.exists():
            with write_atomically(database) as temporary_path:
                artifact_root = str(Path(_ARTIFACT_DIRECTORY).absolute())
                SqlAlchemyStore(f"{_SQLITE_PREFIX}{temporary_path}", artifact_root).engine.dispose()
    lock_path.unlink(missing_ok=True)


def _relocate_artifacts(database: Path) -> None:
    """Update the absolute artifact locations of a store whose directory was moved or copied.

    MLflow has no API for this. Relative locations would depend on the working directory.
    """
    with closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        try:
            updates = _find_moved_locations(connection, database.parent.resolve())
        except sqlite3.Error:
            # MLflow reports a corrupt database or an outdated schema itself.
            return
        try:
            with connection:
                for table, column, old, new in updates:
                    query = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
                    connection.execute(query, [new, old])
        except sqlite3.Error as error:
            logger.warning(f"{database} was moved, and its paths cannot be updated: {error}")


def _find_moved_locations(
    connection: sqlite3.Connection, directory: Path
) -> list[tuple[str, str, str, str]]:
    """Return (table, column, old location, new location) for a store that is now in `directory`.

    Another directory is a former location of the store if files that the database expects there
    are in `directory`. Their paths contain a random id, so they cannot match by chance. Locations
    that were always outside the store's directory fail this test.
    """
    locations: dict[Path, list[tuple[str, str, str, str]]] = {}
    for table, column in _LOCATION_COLUMNS:
        query = f"SELECT DISTINCT {column} FROM {table} WHERE instr({column}, ?) != 1"
        for (location,) in connection.execute(query, [f"{directory / _ARTIFACT_DIRECTORY}/"]):
            if match := _LOCATION_PATTERN.fullmatch(location):
                is_uri = location.startswith("file:")
                root = Path.from_uri(match["root"]) if is_uri else Path(match["root"])
                locations.setdefault(root, []).append((table, column, location, match["path"]))
    updates = []
    for root, rows in locations.items():
        if (root / _ARTIFACT_DIRECTORY).resolve() == (directory / _ARTIFACT_DIRECTORY).resolve():
            continue
        paths = {path for table, _, _, path in rows if table != "experiments"}
        moved_paths = {path for path in paths if os.path.exists(directory / path)}
        unmoved_paths = paths - moved_paths
        if moved_paths or _is_unused_former_root(connection, root):
            for table, column, location, path in rows:
                # Files that exist only in the former directory stay reachable there.
                if path not in unmoved_paths or not os.path.exists(root / path):
                    updates.append((table, column, location, str(directory / path)))
    return updates


def _is_unused_former_root(connection: sqlite3.Connection, root: Path) -> bool:
    """Detect a store that was moved from `root` before any of its runs had finished."""
    query = """
        SELECT 1 FROM experiments WHERE experiment_id = 0 AND artifact_location = ?
        AND NOT EXISTS (SELECT 1 FROM runs WHERE status = 'FINISHED')
    """
    location = str(root / _ARTIFACT_DIRECTORY / "0")
    return not os.path.exists(root) and bool(connection.execute(query, [location]).fetchone())
