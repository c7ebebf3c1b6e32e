"""Streaming writers for JSON, JSON Lines, CSV, TSV, Parquet and Excel."""

import csv
import datetime
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hdlflow.errors import InputError
from hdlflow.io.columns import to_text
from hdlflow.io.storage import write_atomically

# Writes batches of rows, all with the same columns, to one file.
type TableWriter = Callable[[Iterable[pd.DataFrame], Path], None]

_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*[=+\-@]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-][0-9]+(?:[.,][0-9]+)?(?:[eE][+-]?[0-9]+)?")
_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_EXCEL_ROWS = 2**20 - 1
_MAX_EXCEL_CELL_LENGTH = 2**15 - 1
_MAX_EXCEL_DIGITS = 15


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path` atomically, in the format of its suffix."""
    writer = get_table_writer(path)
    with write_atomically(path) as temporary_path:
        writer([table], temporary_path)


def get_table_writer(path: Path) -> TableWriter:
    """Return the writer for the suffix of `path`, raising `InputError` if there is none."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot write {path}: the suffix must be one of {', '.join(_WRITERS)}.")
    return _WRITERS[path.suffix.lower()]


def has_written_columns(path: Path, matches: Callable[[list[str]], bool]) -> bool:
    """Return whether `path` has the layout that its writer produces, and columns that `matches`.

    Only the start of the file is read. A JSON table without rows has no columns, and matches.
    """
    try:
        columns = _read_written_columns(path)
    # Each format's parser has its own exceptions for a file that is not in that format.
    except Exception:
        return False
    return columns is None or matches(columns)


def _read_written_columns(path: Path) -> list[str] | None:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return pq.read_schema(path).names
    if suffix == ".xlsx":
        # A second sheet was added by a user, and raises here.
        (sheet,) = pd.read_excel(path, sheet_name=None, nrows=0).values()
        return list(sheet.columns)
    with path.open(encoding="utf-8", newline="") as file:
        if suffix in (".csv", ".tsv"):
            return next(csv.reader(file, delimiter="," if suffix == ".csv" else "\t"))
        if suffix == ".json" and file.readline() != "[\n":
            return []
        line = file.readline()
        return None if line == "]\n" else list(json.loads(line.rstrip(",\n")).keys())


def check_output_limits(
    writer: TableWriter | None, batches: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Yield `batches`, raising `InputError` if `writer` is Excel's and would truncate them."""
    row_count = 0
    for batch in batches:
        if writer is _write_excel:
            row_count += len(batch)
            cells = (_to_scalar(cell) for row in _iter_rows(batch) for cell in row)
            max_length = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
            if row_count > _MAX_EXCEL_ROWS or max_length > _MAX_EXCEL_CELL_LENGTH:
                raise InputError(
                    f"Excel allows {_MAX_EXCEL_ROWS:,} rows and {_MAX_EXCEL_CELL_LENGTH:,} "
                    f"characters per cell, but the output needs at least {row_count:,} and "
                    f"{max_length:,}. Write a .csv or .parquet file."
                )
        yield batch


def to_json_lines(table: pd.DataFrame) -> Iterator[str]:
    """Yield each row of `table` as a JSON object followed by a newline."""
    for row in _iter_rows(table):
        record = dict(zip(table.columns, row, strict=True))
        yield json.dumps(record, ensure_ascii=False, default=str) + "\n"


def write_delimited(
    delimiter: str, batches: Iterable[pd.DataFrame], path: Path, encoding: str = "utf-8"
) -> None:
    """Write delimited text. Cells that a spreadsheet would evaluate get a leading apostrophe."""
    with path.open("w", encoding=encoding, newline="") as file:
        rows = (map(_to_csv_cell, row) for row in _iter_header_and_rows(batches))
        csv.writer(file, delimiter=delimiter).writerows(rows)


def _iter_rows(table: pd.DataFrame) -> Iterator[list[Any]]:
    for row in zip(*(column.tolist() for _, column in table.items()), strict=True):
        yield [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in row]


def _iter_header_and_rows(batches: Iterable[pd.DataFrame]) -> Iterator[list[Any]]:
    for index, batch in enumerate(batches):
        if index == 0:
            yield list(batch.columns)
        yield from _iter_rows(batch)


def _to_scalar(value: Any) -> Any:
    """Convert a cell to None, a number, a date or text, the types that a spreadsheet stores."""
    if value is None or isinstance(value, str | float):
        return value
    if isinstance(value, int):
        return value if abs(value) < 10**_MAX_EXCEL_DIGITS else str(value)
    if isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", None):
        return value
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, list):
        items = ("; ".join(map(str, item)) if isinstance(item, list) else item for item in value)
        return " | ".join(map(str, items))
    return str(value)


def _to_csv_cell(value: Any) -> Any:
    value = _to_scalar(value)
    is_formula = isinstance(value, str) and _FORMULA_PATTERN.match(value)
    return f"'{value}" if is_formula and not _SIGNED_NUMBER_PATTERN.fullmatch(value) else value


def _write_json_lines(batches: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(chain.from_iterable(map(to_json_lines, batches)))


def _write_json(batches: Iterable[pd.DataFrame], path: Path) -> None:
    lines = chain.from_iterable(map(to_json_lines, batches))
    items = ((",\n" if index else "\n") + line.rstrip("\n") for index, line in enumerate(lines))
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(chain(["["], items, ["\n]\n"]))


def _write_excel(batches: Iterable[pd.DataFrame], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet1")

    def to_excel_cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = _INVALID_XML_PATTERN.sub(" ", value)
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"
        if _FORMULA_PATTERN.match(text):
            # The prefix keeps the cell from becoming a formula when it is edited.
            cell.quotePrefix = True
        return cell

    for row in _iter_header_and_rows(check_output_limits(_write_excel, batches)):
        sheet.append([to_excel_cell(_to_scalar(value)) for value in row])
    workbook.save(path)


def _write_parquet(batches: Iterable[pd.DataFrame], path: Path) -> None:
    """Spool the batches to disk first, since a column's type is known only after the last one."""
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        sizes, schemas = [], []
        for batch in batches:
            table = pa.table({name: _to_arrow_array(column) for name, column in batch.items()})
            buffer = pa.BufferOutputStream()
            with pa.ipc.new_stream(buffer, table.schema) as stream:
                stream.write_table(table)
            sizes.append(spool.write(buffer.getvalue()))
            schemas.append(table.schema)
        schema = pa.schema(map(_unify_fields, zip(*schemas, strict=True)))
        spool.seek(0)
        with pq.ParquetWriter(path, schema) as writer:
            for size in sizes:
                columns = pa.ipc.open_stream(spool.read(size)).read_all().columns
                arrays = list(map(_cast_column, columns, schema.types, strict=True))
                writer.write_table(pa.table(arrays, schema))


def _to_arrow_array(column: pd.Series) -> pa.Array:
    """Infer the type, or use strings for mixed types and empty structs, which Parquet rejects."""
    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(column)
        if "struct<>" not in str(array.type):
            return array
    return _to_string_array(column)


def _to_string_array(cells: Iterable[Any]) -> pa.Array:
    return pa.array([to_text(_to_scalar(cell)) or None for cell in cells], pa.string())


def _unify_fields(fields: Sequence[pa.Field]) -> pa.Field:
    with suppress(pa.ArrowException):
        schemas = [pa.schema([field]) for field in fields]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    return pa.field(fields[0].name, pa.string())


def _cast_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == data_type:
        return column
    cells = column.to_pylist()
    return _to_string_array(cells) if data_type == pa.string() else pa.array(cells, data_type)


_WRITERS: dict[str, TableWriter] = {
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".csv": partial(write_delimited, ","),
    ".tsv": partial(write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_excel,
}
