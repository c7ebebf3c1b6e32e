"""The `DocumentFormat` protocol, and its implementations for tables and for line-based files."""

import re
import shutil
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from hdlflow.errors import InputError
from hdlflow.io import table_readers
from hdlflow.io.columns import ColumnSpec, normalize_column_name, to_items, to_text
from hdlflow.io.content import FileContent, strip_compression_suffix, write_content
from hdlflow.io.records import ColumnSelection, RecordSource, SkippedInput
from hdlflow.io.table_writers import get_table_writer, write_delimited

CONFIRMED_COLUMN = "confirmed_labels"
_SUFFIX_ALIASES = {".ndjson": ".jsonl", ".pq": ".parquet"}
_SUFFIXES_WITH_LISTS = (".json", ".jsonl", ".parquet")

type ReadResult = Iterable[RecordSource | SkippedInput]


@dataclass(frozen=True)
class LabelUpdate:
    """The labels to write into a copy of a source.

    Attributes:
        table: Every row and column that was read, indexed by (file, row).
        label_columns: The columns of `table` that hold labels. If empty, one is added.
        labels: The new labels by position in `table`. Other rows are unchanged.
        confirmed_labels: The labels that a reviewer accepted, by position in `table`.
    """

    table: pd.DataFrame
    label_columns: Sequence[str]
    labels: Mapping[int, list[str]]
    confirmed_labels: Mapping[int, list[str]]

    def select_rows(self, rows: Sequence[int]) -> LabelUpdate:
        """Return the update of the rows at the positions `rows`."""
        labels, confirmed_labels = (
            {position: by_row[row] for position, row in enumerate(rows) if row in by_row}
            for by_row in (self.labels, self.confirmed_labels)
        )
        return LabelUpdate(self.table.iloc[rows], self.label_columns, labels, confirmed_labels)


class DocumentFormat(Protocol):
    """A file format that documents are read from and that reviewed labels are written to.

    Attributes:
        suffixes: The lowercase file suffixes that select the format.
        archive_priority: A source directory is searched recursively for files of this format if
            it is positive, and only the files with the highest priority are read.
    """

    suffixes: tuple[str, ...] = ()
    archive_priority: int = 0

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        """Return whether a .txt, .csv or similar file is in this format, by its first lines."""

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        """Return the records of a file, and the parts of it that are skipped."""

    def get_export_suffix(self, content: FileContent) -> str:
        """Return the suffix of the file that `write_labels` writes for `content`."""

    def write_labels(self, content: FileContent, output_path: Path, update: LabelUpdate) -> None:
        """Write a copy of `content` with the labels of `update` to `output_path`."""


class TableFormat(DocumentFormat):
    """CSV, Excel, JSON and Parquet. A copy keeps every row and column, and the CSV separator."""

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        return False

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        return table_readers.read_table(content, selection)

    def get_export_suffix(self, content: FileContent) -> str:
        suffix = content.suffix
        is_workbook = table_readers.TABLE_READERS[suffix] is table_readers.read_workbook
        return ".xlsx" if is_workbook else _SUFFIX_ALIASES.get(suffix, suffix)

    def write_labels(self, content: FileContent, output_path: Path, update: LabelUpdate) -> None:
        if content.suffix not in table_readers.PLAIN_TEXT_SUFFIXES:
            write_labeled_table(update, output_path)
            return
        if len(update.table.columns) == 1:
            separator = "," if content.suffix == ".csv" else "\t"
        else:
            specs = {name: ColumnSpec((normalize_column_name(name),)) for name in update.table}
            _, separator = table_readers.detect_layout(content, ColumnSelection(specs, ()))
        # A file with a BOM or a legacy encoding comes from Excel, which needs a BOM to read UTF-8.
        is_plain = content.encoding == "utf_8" and not content.read_bytes().startswith(BOM_UTF8)
        table = _build_labeled_table(update, supports_lists=False)
        write_delimited(separator, [table], output_path, "utf-8" if is_plain else "utf-8-sig")


class ReadOnlyFormat(DocumentFormat):
    """A format that is never written. Reviewed labels are exported as a CSV table."""

    def get_export_suffix(self, content: FileContent) -> str:
        return ".csv"

    def write_labels(self, content: FileContent, output_path: Path, update: LabelUpdate) -> None:
        write_labeled_table(update, output_path)


class LineFormat(DocumentFormat, ABC):
    """A text format whose records span whole lines. A copy changes only relabeled records.

    A subclass sets `suffixes` and `start_pattern`, which matches the first line of a record. It
    implements `read_records`, numbering each record by its first line, and `replace_labels`.
    """

    archive_priority = 1
    start_pattern: re.Pattern[str]

    @abstractmethod
    def replace_labels(self, lines: list[str], keys: Sequence[str], labels: str) -> list[str]:
        """Return the `lines` of one record, with line endings, after setting its labels.

        The fields named in `keys` are replaced by one with `labels`, or removed if it is "".
        If `keys` is empty, the format's default field is used.
        """

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        return suffix not in (".csv", ".tsv") and any(map(self.start_pattern.match, first_lines))

    def get_export_suffix(self, content: FileContent) -> str:
        return content.path.name.removeprefix(strip_compression_suffix(content.path).stem)

    def write_labels(self, content: FileContent, output_path: Path, update: LabelUpdate) -> None:
        path = content.path
        if not update.labels:
            shutil.copyfile(path, output_path)
            return
        lines = content.read_exact_lines()
        starts = [line_number - 1 for _, line_number in update.table.index]
        output = lines[: starts[0]]
        for row, (start, end) in enumerate(pairwise([*starts, len(lines)])):
            if start == end:
                raise InputError(f"{path}, line {start + 1}, has two records. Split the line.")
            record = lines[start:end]
            if row in update.labels:
                labels = "; ".join(update.labels[row])
                record = self.replace_labels(record, update.label_columns, labels)
            output += record
        try:
            write_content(output_path, "".join(output).encode(content.exact_encoding), like=path)
        except UnicodeError as error:
            raise InputError(f"{path} cannot encode a label: {error}. Save it as UTF-8.") from None


def unwrap_lines(lines: Sequence[str]) -> str:
    """Join the lines of a wrapped value into one line for each paragraph.

    An empty line ends a paragraph, and so does a line that ends a sentence.
    """
    if len(lines) == 1:
        return lines[0].strip()
    parts = []
    for line in map(str.strip, lines):
        if line:
            parts += [line, "\n" if line[-1] in ".?!" else " "]
        elif parts:
            parts[-1] = "\n"
    return "".join(parts[:-1])


def get_line_ending(line: str) -> str:
    """Return the trailing CR and LF characters of `line`."""
    return line[len(line.rstrip("\r\n")) :]


def write_labeled_table(update: LabelUpdate, output_path: Path) -> None:
    """Write `update.table` with its new labels, in the format of the suffix of `output_path`."""
    table = _build_labeled_table(update, output_path.suffix in _SUFFIXES_WITH_LISTS)
    get_table_writer(output_path)([table], output_path)


def _build_labeled_table(update: LabelUpdate, supports_lists: bool) -> pd.DataFrame:
    """Apply `update` and add `CONFIRMED_COLUMN`. Label cells keep their type, list or string."""
    table = update.table.reset_index(drop=True)
    is_name_used = "labels" in map(normalize_column_name, table)
    names = update.label_columns or ["reviewed_labels" if is_name_used else "labels"]
    missing = [None] * len(table)
    columns = {name: list(table.get(name, missing)) for name in [*names, CONFIRMED_COLUMN]}
    values = [cell for cell in columns[names[0]] if cell is not None]
    uses_lists = any(isinstance(cell, list) for cell in values) if values else supports_lists
    for row, labels in update.labels.items():
        for index, name in enumerate(names):
            # Of numbered columns (jel1, jel2, jel3), the last takes all remaining labels.
            items = labels[index:] if name == names[-1] else labels[index : index + 1]
            cell = _restore_items(items, columns[name][row]) if uses_lists else "; ".join(items)
            columns[name][row] = cell or None
    for row, cell in enumerate(columns[CONFIRMED_COLUMN]):
        # The input may be an earlier export, whose confirmations hold while the label remains.
        previous = [label for item in to_items(cell) for label in to_text(item).split("; ")]
        remaining = [label for label in previous if label in update.labels.get(row, previous)]
        confirmed = list(dict.fromkeys([*remaining, *update.confirmed_labels.get(row, [])]))
        columns[CONFIRMED_COLUMN][row] = confirmed if uses_lists else "; ".join(confirmed)
    for name, cells in columns.items():
        table[name] = pd.Series(cells, dtype=object)
    return table


def _restore_items(labels: list[str], cell: Any) -> list[Any]:
    """Replace each label by the object or number that represented it in the list `cell`."""
    items = cell if isinstance(cell, list) else []
    items_by_label = dict(zip(map(to_text, to_items(items)), items, strict=True))
    return [items_by_label.get(label, label) for label in labels]
