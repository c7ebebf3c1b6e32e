"""The cache directory, content digests, atomic writes and JSON manifests."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from hdlflow.errors import InputError

_STAGING_PREFIX = ".hdlflow-partial-"
_STAGING_EXPIRY_SECONDS = 24 * 3600
_CACHE_SUBDIRECTORIES = frozenset(
    {
        *("checksums", "datasets", "encoders", "glove", "nber"),
        *("nodes", "runs", "s3", "unfinished", "vectors"),
    }
)


def get_cache_root() -> Path:
    """Return `HDLFLOW_CACHE` or, if that is not set, the platform's user cache directory."""
    return Path(os.environ.get("HDLFLOW_CACHE") or user_cache_path("hdlflow")).absolute()


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the cache, creating it if necessary.

    The cache holds texts, so only its owner may access it. A root that also holds other files,
    such as a home directory, keeps its mode, and only the cache's subdirectories are restricted.
    """
    root = get_cache_root()
    root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
    (root / name).mkdir(stat.S_IRWXU, exist_ok=True)
    names = {path.name for path in root.iterdir()}
    own_directories = [root / own_name for own_name in names & _CACHE_SUBDIRECTORIES]
    for directory in (
        [root, *own_directories] if names <= _CACHE_SUBDIRECTORIES else own_directories
    ):
        with suppress(OSError):
            status = directory.stat()
            is_owned = os.name == "posix" and status.st_uid == os.getuid()
            if is_owned and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                directory.chmod(stat.S_IRWXU)
    return root / name


def ensure_cached_file(path: Path, write: Callable[[Path], object]) -> Path:
    """Return `path`, after calling `write` with a temporary path if it is absent or corrupt."""
    if not path.exists() or not verify_checksum(path):
        with write_atomically(path) as temporary_path:
            write(temporary_path)
        record_checksum(path)
    return path


def record_checksum(path: Path) -> None:
    """Store the checksum of the cached file `path`, for `verify_checksum`."""
    with write_atomically(_get_checksum_path(path)) as temporary_path:
        temporary_path.write_text(compute_file_digest(path))


def verify_checksum(path: Path) -> bool | None:
    """Return whether the file at `path` matches its recorded checksum, or None without one."""
    checksum_path = _get_checksum_path(path)
    if not checksum_path.exists():
        return None
    return checksum_path.read_bytes() == compute_file_digest(path).encode()


def _get_checksum_path(path: Path) -> Path:
    # A file beside `path` would become part of a directory that was copied from S3.
    digest = compute_digest(os.fsencode(path))
    return get_cache_directory("checksums") / digest[:2] / digest


def compute_digest(*parts: str | bytes | memoryview) -> str:
    """Return a 16-digit hexadecimal hash of `parts`. ("ab", "c") and ("a", "bc") differ."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:16]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 hash of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    with create_staging_directory(path.resolve().parent) as directory:
        yield directory / path.name
        commit_file(directory / path.name, path)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, and therefore on the same file system.

    Staging directories that killed processes left in `parent` are deleted after 24 hours.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for existing in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if time.time() - existing.stat().st_mtime > _STAGING_EXPIRY_SECONDS:
                shutil.rmtree(existing)
    with tempfile.TemporaryDirectory(dir=parent, prefix=_STAGING_PREFIX) as directory:
        yield Path(directory)


def commit_file(temporary_path: Path, path: Path) -> None:
    """Flush `temporary_path` to disk and rename it to `path`.

    A replaced file keeps its mode. If `path` is a symbolic link, its target is replaced.
    """
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    with suppress(FileNotFoundError):
        shutil.copymode(path, temporary_path)
    shutil.move(temporary_path, path.resolve())


def is_read_only(path: Path) -> bool:
    """Return whether `path` is write-protected. The mode counts even for the superuser."""
    return path.exists() and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK))


def read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays in an .npz file, or None if it is absent, truncated or corrupt."""
    try:
        # NumPy checks a member's CRC only if the member's header makes it read to the end.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return None
        with np.load(path) as arrays:
            return dict(arrays)
    except MemoryError:
        raise
    # The type of the exception depends on which byte is corrupt.
    except Exception:
        return None


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, as UTF-8 JSON."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8")


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`, raising `InputError` if it is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def read_manifest(path: Path, max_version: int) -> dict[str, Any]:
    """Read the manifest of a stored data set or model, and check its format version."""
    manifest = read_json(path)
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise InputError(f"{path} was not written by hdlflow: it has no format version.")
    check_format_version(path.parent, manifest["format"], max_version)
    return manifest


def check_format_version(location: Path | str, version: int, max_version: int) -> None:
    """Raise `InputError` if the format `version` of `location` is newer than `max_version`."""
    if version > max_version:
        raise InputError(
            f"{location} has format {version}, and this release reads up to format {max_version}. "
            "Upgrade hdlflow."
        )
