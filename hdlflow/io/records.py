"""The record streams that readers produce, their conversion to a table, and the read report."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from hdlflow.errors import InputError
from hdlflow.io.columns import ColumnSpecs, deduplicate_column_names, is_missing, match_columns

logger = logging.getLogger(__name__)

MAX_COLUMNS = 2000
_MAX_NAME_LIST_LENGTH = 300
_MAX_LOGGED_SKIPS = 10

# A row number (the line number in a text file), and the row's cells by column name.
type Record = tuple[int, dict[str, Any]]


@dataclass(frozen=True)
class RecordSource:
    """The records of one file or worksheet.

    Records may have columns beyond `column_names`, which are those known in advance.
    `placeholder_names` replace blank header cells, and are dropped unless a record uses them.
    """

    name: str
    records: Iterable[Record]
    column_names: Sequence[str] = ()
    placeholder_names: Sequence[str] = ()

    @classmethod
    def from_frame(cls, name: str, frame: pd.DataFrame) -> RecordSource:
        """Read `frame` like a table file. Arrays and tuples in cells are converted to lists."""
        column_names = deduplicate_column_names(map(str, frame.columns))
        rows = (map(_to_python_value, row) for row in frame.itertuples(index=False, name=None))
        records = (dict(zip(column_names, row, strict=True)) for row in rows)
        return cls(name, enumerate(records, start=1), column_names)


def _to_python_value(cell: Any) -> Any:
    if isinstance(cell, np.ndarray | np.number | np.bool):
        cell = cell.tolist()
    return list(cell) if isinstance(cell, tuple) else None if is_missing(cell) else cell


@dataclass(frozen=True)
class SkippedInput:
    """A file, or a part of one, that is not read. `reason` is a sentence that names it."""

    name: str
    reason: str


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read. With `keep_all`, unmatched columns and empty rows are read too.

    Worksheets are concatenated if they use the same column names for the `key_columns`.
    """

    specs: ColumnSpecs
    key_columns: Sequence[str]
    keep_all: bool = False

    def includes(self, column_name: str) -> bool:
        """Return whether the cells of `column_name` are read."""
        return self.keep_all or self.is_named(column_name)

    def is_named(self, column_name: str) -> bool:
        """Return whether `column_name` matches one of `specs`."""
        return bool(match_columns([column_name], self.specs))


def check_column_count(name: str, column_count: int) -> None:
    """Raise `InputError` if the table called `name` has more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"{name} has more than {MAX_COLUMNS:,} columns, which is the limit.")


def batch_records(
    sources: Iterable[RecordSource | SkippedInput], batch_size: int
) -> Iterator[list[RecordSource | SkippedInput]]:
    """Regroup `sources` into batches of `batch_size` records. The last batch may have none."""
    batch: list[RecordSource | SkippedInput] = []
    capacity = batch_size
    for source in sources:
        if isinstance(source, SkippedInput):
            batch.append(source)
            continue
        iterator = iter(source.records)
        while True:
            records = list(islice(iterator, capacity))
            batch.append(replace(source, records=records))
            capacity -= len(records)
            if capacity:
                break
            yield batch
            batch, capacity = [], batch_size
    yield batch


def collect_records(
    sources: Iterable[RecordSource | SkippedInput], selection: ColumnSelection
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the records as a table, and the reason for each skipped input by name.

    The table has object dtype and is indexed by (file, row). Columns outside `selection` are
    present, but hold only None.
    """
    is_included = cache(selection.includes)
    columns: dict[str, list[Any]] = {}
    file_names: list[str] = []
    row_numbers: list[int] = []
    skipped: dict[str, str] = {}
    unused_placeholders: set[str] = set()
    for source in sources:
        if isinstance(source, SkippedInput):
            skipped[source.name] = source.reason
            continue
        unused_placeholders |= source.placeholder_names - columns.keys()
        columns |= {name: [] for name in source.column_names if name not in columns}
        for row_number, record in source.records:
            if unused_placeholders:
                unused_placeholders -= record.keys()
            for name, cell in record.items():
                if (cells := columns.get(name)) is None:
                    cells = columns[name] = []
                    check_column_count(source.name, len(columns))
                if is_included(name):
                    cells += [None] * (len(row_numbers) - len(cells))
                    cells.append(cell)
            file_names.append(source.name)
            row_numbers.append(row_number)
    series = {
        name: pd.Series(cells + [None] * (len(row_numbers) - len(cells)), dtype=object)
        for name, cells in columns.items()
        if name not in unused_placeholders
    }
    index = pd.MultiIndex.from_arrays([file_names, row_numbers], names=["file", "row"])
    return pd.DataFrame(series, range(len(index)), copy=False).set_axis(index), skipped


def format_column_names(column_names: Iterable[str]) -> str:
    """Join the non-blank `column_names` for a message, truncated to 300 characters."""
    return ", ".join(name for name in column_names if name.strip("_"))[:_MAX_NAME_LIST_LENGTH]


def build_read_report(
    column_names: list[str], specs: ColumnSpecs, skipped: dict[str, str]
) -> dict[str, Any]:
    """Return the matched columns, ignored columns and skipped inputs, as report.json has them."""
    matches = match_columns(column_names, specs)
    used = {name for names in matches.values() for name in names}
    ignored = [name for name in column_names if name not in used]
    return {"columns": matches, "other_columns": ignored, "left_out": skipped}


def log_read_report(source_name: str, report: dict[str, Any]) -> None:
    """Log the ignored columns and the skipped inputs of a `build_read_report` result."""
    if ignored := format_column_names(report["other_columns"]):
        used = format_column_names(name for names in report["columns"].values() for name in names)
        logger.info(f"{source_name}: reading the columns {used}; ignoring {ignored}")
    reasons = list(report["left_out"].values())
    for reason in reasons[:_MAX_LOGGED_SKIPS]:
        logger.warning(f"Skipped: {reason}")
    if len(reasons) > _MAX_LOGGED_SKIPS:
        logger.warning(f"Skipped {len(reasons) - _MAX_LOGGED_SKIPS:,} more files or parts of files")
