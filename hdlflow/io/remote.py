"""Inputs and outputs that may be in S3, and HTTP downloads.

S3 objects are copied to the cache, so readers only handle local files.
"""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING

from hdlflow.errors import InputError, redact_credentials
from hdlflow.io.storage import (
    compute_digest,
    ensure_cached_file,
    get_cache_directory,
    get_cache_root,
    is_read_only,
    record_checksum,
    verify_checksum,
    write_atomically,
)
from hdlflow.runtime.console import create_progress_bar
from hdlflow.runtime.parallel import parallel_map

if TYPE_CHECKING:
    from cloudpathlib import S3Path

logger = logging.getLogger(__name__)

DOWNLOAD_RETRIES = 3
_RETRIED_STATUSES = (429, 500, 502, 503, 504)
_DOWNLOAD_TIMEOUT_SECONDS = 60
_DEFAULT_S3_ATTEMPTS = 5
# A key with one of these components could resolve to a path outside its cache directory.
_INVALID_KEY_PARTS = frozenset({"", ".", ".."})


def is_s3_uri(location: str) -> bool:
    """Return True for an S3 URI and False for a local path. Other URIs raise `InputError`."""
    if re.search(r"://|^s3:", location, re.IGNORECASE) and not location.lower().startswith("s3://"):
        raise InputError(f"Unsupported location {location}: expected a local path or an s3:// URI.")
    return "://" in location


def fetch_input(
    location: str, siblings: Collection[str] = (), include: Callable[[PurePath], bool] | None = None
) -> Path:
    """Return the absolute local path of `location`, downloading it first if it is an S3 URI.

    For an S3 object whose name is in `siblings`, the other `siblings` in its directory are
    downloaded too. For an S3 directory, its `siblings` are downloaded or, if it has none, the
    objects at any depth whose relative path `include` accepts.
    """
    if not is_s3_uri(location):
        return Path(location).expanduser().absolute()
    with _open_s3_path(location, "read") as path:
        if _is_object(path):
            etags = _list_siblings(path.parent, siblings) if path.name in siblings else {}
            etags[path.key] = path.etag
        else:
            etags = _list_siblings(path, siblings)
            if not etags and include:
                etags = _list_etags(path, include, delimiter="")
        if not etags:
            raise InputError(f"There is no object {location}, and no documents under that prefix.")
        # cloudpathlib's cache compares times in whole seconds, and can return a stale copy. A
        # directory that is named by the ETags cannot.
        version = compute_digest(path.client.client.meta.endpoint_url, *etags, *etags.values())
        root = get_cache_directory("s3") / version / path.bucket

        def download_object(key: str) -> None:
            s3_path = path.client.CloudPath(f"s3://{path.bucket}/{key}")
            ensure_cached_file(root / key, s3_path.download_to)

        list(parallel_map(download_object, list(etags)))
        return root / path.key


def resolve_output(location: str | os.PathLike[str]) -> Path | str:
    """Return an absolute `Path` for a local path, and a normalized string for an S3 URI."""
    location = os.fspath(location)
    if is_s3_uri(location):
        return f"s3://{location.partition('://')[2].rstrip('/')}"
    return Path(location).expanduser().absolute()


def check_output(
    destination: Path | str,
    option_name: str,
    inputs: Iterable[Path | str],
    is_earlier_output: Callable[[Path], bool],
    overwrite: bool,
) -> None:
    """Raise `InputError` unless a command may write the file `destination`.

    An input is never replaced. Without `overwrite`, only a writable file that is empty or an
    earlier output is replaced.

    Args:
        destination: A result of `resolve_output`.
        option_name: The option that names `destination`, for messages.
        inputs: The files and directories that the command reads, as paths or S3 URIs. Every file
            in such a directory is an input, unless it is an earlier output.
        is_earlier_output: Recognizes the command's output, given a local file of the same name.
        overwrite: Whether any other file may be replaced.
    """
    if isinstance(destination, Path):
        if not destination.exists():
            return
        if not destination.is_file():
            raise InputError(f"`{option_name}` must be a file, and {destination} is not one.")
    matches = [location for location in inputs if _contains_file(location, destination)]
    is_input = any(is_same_file(location, destination) for location in matches)
    if not is_input and overwrite and not matches:
        return
    is_replaceable = not is_input and _is_replaceable(destination, is_earlier_output)
    if matches and not is_replaceable:
        raise InputError(
            f"Writing {destination} would overwrite the input. Change `{option_name}`."
        )
    advice = f"Change `{option_name}`, or set `overwrite` to replace it."
    if not is_replaceable:
        raise InputError(f"{destination} exists and is not an earlier output. {advice}")
    if isinstance(destination, Path) and is_read_only(destination) and not overwrite:
        raise InputError(f"{destination} is read-only. {advice}")


@contextmanager
def open_output(destination: Path | str) -> Iterator[Path]:
    """Yield a temporary path, and move or upload it to `destination` if the block succeeds.

    `destination` is a result of `resolve_output`.
    """
    if isinstance(destination, Path):
        with write_atomically(destination) as temporary_path:
            yield temporary_path
    else:
        with tempfile.TemporaryDirectory() as directory:
            temporary_path = Path(directory, PurePosixPath(destination).name)
            yield temporary_path
            upload_file(temporary_path, destination)


def list_existing_names(uri: str, names: Collection[str]) -> set[str]:
    """Return the `names` that exist in the S3 directory `uri`."""
    with _open_s3_path(uri, "read") as path:
        return {key.rpartition("/")[2] for key in _list_siblings(path, names)}


def is_s3_object(uri: str) -> bool:
    """Return whether an object, as opposed to a directory or nothing, exists at `uri`."""
    with _open_s3_path(uri, "read") as path:
        return _is_object(path)


def upload_file(path: Path, uri: str) -> None:
    """Upload the file at `path` to `uri`. S3 makes an object visible only when it is complete."""
    # S3Path.upload_from needs permission to list, and writes below `uri` if that is also a prefix.
    with _open_s3_path(uri, "write") as s3_path:
        s3_path.client.client.upload_file(str(path), s3_path.bucket, s3_path.key)


def restore_s3_uris(text: object) -> str:
    """Return `text` with the path of each cached S3 object replaced by the object's URI."""
    return re.sub(rf"{re.escape(str(get_cache_root() / 's3'))}/\w+/", "s3://", str(text))


def download_file(url: str, directory: Path, hint: str) -> Path:
    """Download `url` into `directory`, atomically, unless it is already there. Return its path.

    Connection failures and server errors are retried, and refusals are not. `hint` is the
    alternative that an error message offers.
    """
    import requests

    path, redacted_url = directory / url.rpartition("/")[2], redact_credentials(url)
    # Earlier releases recorded no checksum, and a download may be large or no longer available.
    if path.exists() and verify_checksum(path) is not False:
        return path
    logger.info(f"Downloading {redacted_url} to {directory}")
    retries = requests.adapters.Retry(
        DOWNLOAD_RETRIES,
        backoff_factor=1,
        status_forcelist=_RETRIED_STATUSES,
        raise_on_status=False,
    )
    try:
        with requests.Session() as session, write_atomically(path) as temporary_path:
            session.mount(url, requests.adapters.HTTPAdapter(max_retries=retries))
            response = session.get(url, stream=True, timeout=_DOWNLOAD_TIMEOUT_SECONDS)
            response.raise_for_status()
            size = int(response.headers.get("Content-Length", 0))
            progress = create_progress_bar("Downloading", size, "bytes")
            with temporary_path.open("wb") as file, progress:
                for chunk in response.iter_content(2**20):
                    progress.update(file.write(chunk))
    except requests.RequestException as error:
        failure = error.response
        cause = "no connection" if failure is None else f"{failure.status_code} {failure.reason}"
        advice = "Check the network, or"
        if failure is not None and failure.status_code == requests.codes.forbidden:
            advice = "The site refuses automated downloads. With a web browser,"
        raise InputError(f"Cannot download {redacted_url} ({cause}). {advice} {hint}.") from None
    record_checksum(path)
    return path


def is_same_file(location: Path | str, destination: Path | str) -> bool:
    """Return whether both name one S3 object, or one local file through any kind of link."""
    if isinstance(destination, str):
        return restore_s3_uris(location) == destination
    return os.path.exists(location) and destination.samefile(location)


def _contains_file(location: Path | str, destination: Path | str) -> bool:
    """Return whether `destination` is the file `location`, or a file in that directory."""
    if isinstance(destination, str):
        return f"{destination}/".startswith(f"{restore_s3_uris(location).rstrip('/')}/")
    return any(is_same_file(path, destination) for path in [location, *Path(location).rglob("*")])


def _is_replaceable(destination: Path | str, is_earlier_output: Callable[[Path], bool]) -> bool:
    """Return whether `destination` is absent, empty or an earlier output."""
    if isinstance(destination, Path):
        return not destination.stat().st_size or is_earlier_output(destination)
    with _open_s3_path(destination, "read") as s3_path, tempfile.TemporaryDirectory() as directory:
        if not _is_object(s3_path):
            return True
        return _is_replaceable(
            s3_path.download_to(Path(directory, s3_path.name)), is_earlier_output
        )


@contextmanager
def _open_s3_path(uri: str, action: str) -> Iterator[S3Path]:
    """Yield `uri` as an `S3Path`, and convert S3 errors to `InputError` without credentials."""
    import botocore.session
    from boto3.exceptions import Boto3Error
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from cloudpathlib import S3Client
    from cloudpathlib.exceptions import CloudPathException

    bucket_and_key = uri[len("s3://") :].rstrip("/")
    if not _INVALID_KEY_PARTS.isdisjoint(bucket_and_key.split("/")):
        raise InputError(f"{uri} should be s3://BUCKET/KEY, with no empty, . or .. component.")
    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", _DEFAULT_S3_ATTEMPTS))
    retries = {"mode": "standard", "total_max_attempts": attempts}
    session = botocore.session.Session()
    session.set_default_client_config(Config(retries=retries, connect_timeout=10))
    # cloudpathlib falls back to AWS_ENDPOINT_URL, but boto3 gives the S3 variable precedence.
    endpoint = os.environ.get("MLFLOW_S3_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3")
    try:
        client = S3Client(botocore_session=session, endpoint_url=endpoint)
        yield client.CloudPath(f"s3://{bucket_and_key}")
    except (Boto3Error, BotoCoreError, ClientError, CloudPathException) as error:
        raise InputError(f"Cannot {action} {uri}: {redact_credentials(error)}") from None


def _is_object(path: S3Path) -> bool:
    """Return whether `path` is an object. Unlike `S3Path.is_file`, this raises server errors."""
    from cloudpathlib.exceptions import NoStatError

    with suppress(NoStatError):
        return bool(path.key and path.stat())
    return False


def _list_siblings(directory: S3Path, names: Collection[str]) -> dict[str, str]:
    return _list_etags(directory, lambda path: str(path) in names, delimiter="/")


def _list_etags(
    directory: S3Path, include: Callable[[PurePath], bool], delimiter: str
) -> dict[str, str]:
    """Return the ETag by key of each object in `directory` whose relative path `include` accepts.

    An empty `delimiter` lists recursively. `S3Path.iterdir` would need a request for each ETag.
    """
    prefix = f"{directory.key}/" if directory.key else ""
    paginator = directory.client.client.get_paginator("list_objects_v2")
    pages = paginator.paginate(Bucket=directory.bucket, Prefix=prefix, Delimiter=delimiter)
    entries = ((item["Key"], item["ETag"]) for page in pages for item in page.get("Contents", ()))
    return {
        key: etag
        for key, etag in entries
        if key.startswith(prefix)
        and _INVALID_KEY_PARTS.isdisjoint(key.split("/"))
        and include(PurePath(key.removeprefix(prefix)))
    }
