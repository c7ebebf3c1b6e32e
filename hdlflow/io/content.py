"""The bytes and lines of an input file, which may be compressed."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import IO

from hdlflow.errors import InputError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_FILE_BYTES = 16 * 10**9
# Text compresses about 5:1, so this rejects a decompression bomb long before MAX_FILE_BYTES.
MAX_COMPRESSION_RATIO = 100
_RATIO_CHECK_MIN_BYTES = 250 * 10**6
_CHUNK_BYTES = 2**24
# Formats that users bring and that are not read: how each starts, and what to do instead.
_UNSUPPORTED_FORMATS = (
    (rb"\A%PDF-", "a PDF", "Extract its text to a .txt file"),
    (rb"(?s)\A\W*<.*loc\.gov/MARC21", "MARCXML", "Export the records as CSV or RIS"),
    (rb"\A[0-9]{5}[acdnp][a-z].{13}4500", "MARC 21", "Export the records as CSV or RIS"),
    (rb"\A\W*format-version:|\A\W*\[Term\]", "OBO", "Convert it to SKOS or to id,parent,name"),
    (rb"(?s)\A\W*<.*<PubmedArticle", "PubMed XML", "Export it from PubMed in the PubMed format"),
    (rb"(?s)\APK.*word/", "a Word document", "Save it as a .txt file"),
)
_SIGNATURE_BYTES = 2048
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


@dataclass(frozen=True)
class FileContent:
    """The decompressed content of the file at `path`, streamed from disk on each access.

    `name` identifies the file in messages. `suffix` is the lower-case suffix of the decompressed
    file: ".csv" for papers.csv.gz.
    """

    path: Path
    name: str
    suffix: str

    @property
    def size(self) -> int:
        """The size on disk, in bytes."""
        return self.path.stat().st_size

    @property
    def is_compressed(self) -> bool:
        """Whether the file name ends in one of `COMPRESSION_SUFFIXES`."""
        return self.path.suffix.lower() in COMPRESSION_SUFFIXES

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content in binary mode."""
        from xopen import xopen

        if _is_zip(self.path):
            with zipfile.ZipFile(self.path) as archive, archive.open(_get_member(archive)) as file:
                yield file
        elif self.is_compressed:
            with xopen(self.path, "rb", threads=0) as file:
                yield file
        else:
            with self.path.open("rb") as file:
                yield file

    def check_supported(self) -> None:
        """Raise InputError, with what to do, if the content is of a known unsupported format."""
        with self.open() as file:
            prefix = file.read(_SIGNATURE_BYTES)
        for pattern, format_name, advice in _UNSUPPORTED_FORMATS:
            if re.search(pattern, prefix):
                raise InputError(f"{self.name} is {format_name}, which is not supported. {advice}.")

    def read_bytes(self) -> bytes:
        """Return all of the decompressed content."""
        with self.open() as file:
            return file.read()

    @cached_property
    def encoding(self) -> str:
        """The text encoding, detected from the first 16 MiB chunk that is not plain ASCII."""
        from charset_normalizer import from_bytes

        with self.open() as file:
            chunks = iter(lambda: file.read(_CHUNK_BYTES), b"")
            prefix = next((chunk for chunk in chunks if b"\0" in chunk or not chunk.isascii()), b"")
            # End on a character boundary. For UTF-16 and UTF-32, the chunk size ensures that.
            prefix += b"" if b"\0" in prefix else file.readline(_CHUNK_BYTES)
        if (match := from_bytes(prefix, cp_isolation=_ENCODINGS).best()) is None:
            raise InputError(
                f"{self.name} is not text in a known encoding. Save it as UTF-8 or, if it is a "
                "workbook, give it the suffix .xlsx."
            )
        return match.encoding

    @cached_property
    def exact_encoding(self) -> str:
        """A variant of `encoding` that keeps the byte order mark, so that bytes round-trip."""
        if self.encoding not in ("utf_16", "utf_32"):
            return self.encoding
        with self.open() as file:
            return self.encoding + ("_le" if file.read(2) == b"\xff\xfe" else "_be")

    def iter_lines(self) -> Iterator[str]:
        """Yield the lines, with every line ending converted to LF.

        A byte order mark is removed from each line, since concatenated files have several.
        """
        try:
            with self.open() as file:
                for line in io.TextIOWrapper(file, self.encoding, newline=None):
                    yield line.lstrip("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{self.name} is not valid {self.encoding} throughout. Save it as UTF-8."
            ) from None

    def iter_nonblank_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its one-based line number."""
        return ((number, line) for number, line in enumerate(self.iter_lines(), 1) if line.strip())

    def read_exact_lines(self) -> list[str]:
        """Return the lines of `iter_lines` with their original endings and byte order marks."""
        return list(io.StringIO(self.read_bytes().decode(self.exact_encoding), newline=""))

    def check_size(self, decompressed_size: int) -> None:
        """Raise `InputError` if `decompressed_size` exceeds the size or the compression limit."""
        limit = min(MAX_FILE_BYTES, max(_RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * self.size))
        if decompressed_size > limit:
            raise InputError(
                f"{self.name} contains more than {limit / 10**6:,.0f} MB. The limit is "
                f"{MAX_FILE_BYTES // 10**9} GB, and {MAX_COMPRESSION_RATIO} times the size of a "
                "compressed file."
            )


def open_content(path: Path, name: str | None = None) -> FileContent:
    """Return the content of `path`, after checking its size and that it can be decompressed."""
    if not path.is_file():
        raise InputError(f"File not found: {path}")
    content = FileContent(path, name or path.name, strip_compression_suffix(path).suffix.lower())
    content.check_size(content.size)
    if not content.is_compressed:
        return content
    try:
        with content.open() as file:
            while file.read(_CHUNK_BYTES):
                content.check_size(file.tell())
            suffix = PurePath(file.name).suffix.lower() if _is_zip(path) else content.suffix
    except InputError, MemoryError, PermissionError:
        raise
    # Each codec has its own exceptions for truncated, corrupt and encrypted files.
    except Exception as error:
        raise InputError(f"Cannot decompress {content.name}: {error}") from error
    return FileContent(path, content.name, suffix)


def write_content(path: Path, data: bytes, like: Path) -> None:
    """Write `data` to `path`, with the same compression as the file `like`."""
    from xopen import xopen

    if _is_zip(like):
        with zipfile.ZipFile(like) as template, zipfile.ZipFile(path, "w") as archive:
            archive.writestr(_get_member(template), data)
    else:
        with xopen(path, "wb", threads=0) as file:
            file.write(data)


def strip_compression_suffix(path: PurePath) -> PurePath:
    """Return the file name without a compression suffix: papers.csv for papers.csv.gz."""
    return PurePath(path.stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.name)


def is_hidden(path: PurePath) -> bool:
    """Return whether `path` is, or is inside, a dot file, an Excel lock file or macOS metadata."""
    return any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _get_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Return the only visible file in `archive`."""
    members = [m for m in archive.infolist() if not (m.is_dir() or is_hidden(PurePath(m.filename)))]
    if len(members) != 1:
        name = PurePath(str(archive.filename)).name
        raise InputError(f"{name} contains {len(members):,} files; expected 1. Extract it first.")
    return members[0]
