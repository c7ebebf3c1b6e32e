"""Resolution of the `data` option to files or a DataFrame."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import pandas as pd

from hdlflow.corpus import dataset
from hdlflow.corpus.formats import ARCHIVE_PRIORITIES, nber
from hdlflow.corpus.formats.plain_text import find_label_file
from hdlflow.corpus.splits import TEST, TRAIN, VALIDATION
from hdlflow.errors import InputError
from hdlflow.io.content import COMPRESSION_SUFFIXES, is_hidden, strip_compression_suffix
from hdlflow.io.records import RecordSource
from hdlflow.io.remote import fetch_input, restore_s3_uris
from hdlflow.io.storage import compute_digest, compute_file_digest, read_manifest
from hdlflow.io.table_readers import TABLE_READERS

logger = logging.getLogger(__name__)

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")
_FRAME_NAME = "dataframe"
_TABLE_SUFFIXES = [suffix for suffix in TABLE_READERS if suffix not in ("", ".txt", ".dat")]
_DOCUMENTS_FILES = {
    f"documents{suffix}{compression}"
    for suffix in _TABLE_SUFFIXES
    for compression in ("", *COMPRESSION_SUFFIXES)
}
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("dev", "val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


@dataclass(frozen=True)
class Source:
    """The files or the DataFrame that documents are read from.

    Attributes:
        path: The only file, or the directory of `files`. For a DataFrame, it is a nominal path
            in the current directory, from which default output paths can be derived.
        files: The files to read; empty for a DataFrame.
        name: Default name of the data set and its models, such as jel-documents.
        origin: A value of `data` that resolves to these files from any directory.
        frame: The DataFrame, or None.
        layout: "texts" for a directory with one document per .txt file, "splits" for one with
            a file per split, and otherwise "".
    """

    path: Path
    files: list[Path] = field(repr=False)
    name: str
    origin: str = field(repr=False)
    frame: pd.DataFrame | None = field(default=None, repr=False)
    layout: str = field(default="", repr=False)

    @property
    def is_prepared(self) -> bool:
        """Whether `path` is the documents file of a directory that prepare wrote."""
        return _is_prepared(self.path)

    @property
    def is_nber(self) -> bool:
        """Whether `files` are the NBER metadata tables."""
        return [file.name for file in self.files] == list(nber.TABLE_COLUMNS)

    @property
    def document_files(self) -> list[Path]:
        """`files` without those that hold only the labels of a text file."""
        is_texts = self.layout == "texts"
        return [file for file in self.files if not is_texts or file.suffix.lower() == ".txt"]

    @property
    def display_name(self) -> str:
        """The name of the source in messages."""
        return str(self.path) if self.frame is None else self.name

    def get_relative_name(self, file: Path) -> str:
        """Return the name of one of `files` in reports."""
        name = file.name if file == self.path else file.relative_to(self.path).as_posix()
        return os.fsencode(name).decode(errors="replace")

    def compute_digest(self) -> str:
        """Return a hash of the file names and contents, or of the DataFrame's columns and cells."""
        if self.frame is not None:
            records = RecordSource.from_frame(self.name, self.frame).records
            return compute_digest(*(compute_digest(repr(record)) for record in records))
        digests = {self.get_relative_name(file): compute_file_digest(file) for file in self.files}
        return compute_digest(*map(" ".join, digests.items()))

    @property
    def input_paths(self) -> list[Path]:
        """The files, and the directory of a prepared data set, which no output may replace."""
        return [*self.files, self.path.parent] if self.is_prepared else self.files


def resolve_source(data: str | os.PathLike[str] | pd.DataFrame) -> Source:
    """Resolve a DataFrame, a file, a directory, an S3 URI, "sample" or "nber".

    Remote files are downloaded to the cache. Named index levels of a DataFrame are columns.
    """
    if isinstance(data, pd.DataFrame):
        levels = [name for name in data.index.names if name is not None and name not in data]
        frame = data.reset_index(levels)
        return Source(Path(_FRAME_NAME).absolute(), [], _FRAME_NAME, _FRAME_NAME, frame)
    location = os.fspath(data)
    if location == "sample":
        return Source(SAMPLE_PATH, [SAMPLE_PATH], "jel-sample", location)
    if location.casefold() == "nber":
        directory = nber.fetch_tables()
        return Source(directory, [directory / name for name in nber.TABLE_COLUMNS], "nber", "nber")
    path = fetch_input(location, {dataset.MANIFEST_FILE, *_DOCUMENTS_FILES}, _is_candidate)
    if not path.exists():
        raise InputError(f"There is no file or directory {path}.")
    path, files, layout = _find_files(path) if path.is_dir() else (path, [path], "")
    if _is_prepared(path):
        name = read_manifest(path.with_name(dataset.MANIFEST_FILE), dataset.FORMAT_VERSION)["name"]
    elif path.is_dir():
        name = path.resolve().name
    else:
        name = f"{path.parent.resolve().name}-{strip_compression_suffix(path).stem}"
    name = re.sub(r"[^\w-]+", "-", name).strip("-")
    return Source(path, files, name, restore_s3_uris(path), layout=layout)


def get_file_split(path: PurePath) -> str | None:
    """Return the split that a file name contains, as in train.csv, wos_val.json or tags.test."""
    splits = {_SPLIT_BY_WORD.get(word) for word in re.split(r"[\W_]+", path.name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def _is_prepared(path: Path) -> bool:
    return path.name == dataset.DOCUMENTS_FILE and dataset.has_manifest(path.parent)


def _get_suffix(path: PurePath) -> str:
    return strip_compression_suffix(path).suffix.lower()


def _is_candidate(relative_path: PurePath) -> bool:
    """Return whether a file inside a source directory may contain documents."""
    suffix = _get_suffix(relative_path)
    is_readable = suffix in (*_TABLE_SUFFIXES, ".train", ".valid", ".test")
    is_top_level = len(relative_path.parts) == 1 and is_readable
    return not is_hidden(relative_path) and (
        is_top_level or suffix in (*ARCHIVE_PRIORITIES, ".txt")
    )


def _find_files(directory: Path) -> tuple[Path, list[Path], str]:
    """Return `path`, `files` and `layout` for the first kind of content that `directory` has."""
    files = [file for file in directory.iterdir() if file.name in _DOCUMENTS_FILES]
    if len(files) == 1:
        return files[0], files, ""
    files = [directory / name for name in nber.TABLE_COLUMNS]
    if all(file.is_file() for file in files):
        return directory, files, ""
    paths = (path for path in directory.rglob("*") if _is_candidate(path.relative_to(directory)))
    files = sorted(filter(Path.is_file, paths))
    priorities = {file: ARCHIVE_PRIORITIES.get(_get_suffix(file), 0) for file in files}
    if highest := max(priorities.values(), default=0):
        selected = [file for file in files if priorities[file] == highest]
        if skipped := ", ".join([file.name for file in files if priorities[file] < highest][:5]):
            logger.info(f"{directory.name}: reading {selected[0].suffix} files, skipping {skipped}")
        return directory, selected, ""
    split_files = [file for file in files if file.parent == directory and get_file_split(file)]
    splits = list(map(get_file_split, split_files))
    if TRAIN in splits and len(set(splits)) == len(splits) > 1:
        return directory, split_files, "splits"
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    texts = [file for file in texts if file.stem.lower() not in ("readme", "license", "licence")]
    label_files = set(filter(None, map(find_label_file, texts)))
    tables = [file for file in files if _get_suffix(file) in _TABLE_SUFFIXES]
    tables = [file for file in tables if file not in label_files]
    if len(tables) == 1 and not label_files:
        if sum(file.parent == directory for file in texts) > 1:
            raise InputError(
                f"{directory} contains both .txt files and {tables[0].name}. Set `data` to that "
                "table, or move it to read the .txt files."
            )
        return tables[0], tables, ""
    if texts and (label_files or not tables):
        return directory, [*texts, *sorted(label_files)], "texts"
    actual = f"several tables, such as {tables[0].name} and {tables[1].name}" if tables else "none"
    raise InputError(
        f"{directory} must contain ReDIF, RIS, BibTeX or .txt files, one file per split, or one "
        f"table, but it contains {actual}. Set `data` to the file itself."
    )
