"""Readers for delimited text, workbooks, JSON and Parquet.

In delimited text and workbooks, the header is the first row that matches two columns of the
`ColumnSelection`, or else the first that matches one.
"""

import csv
import io
import json
import threading
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hdlflow.errors import InputError
from hdlflow.io.columns import (
    deduplicate_column_names,
    is_missing,
    match_columns,
    normalize_column_name,
    to_text,
)
from hdlflow.io.content import FileContent
from hdlflow.io.records import (
    MAX_COLUMNS,
    ColumnSelection,
    Record,
    RecordSource,
    SkippedInput,
    check_column_count,
)

type TableReader = Callable[[FileContent, ColumnSelection], Iterable[RecordSource | SkippedInput]]
# A row number and the row's cells.
type _Row = tuple[int, Sequence[Any]]

PLAIN_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", "")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50
# Shared by all empty rows, since one stray cell far below a table creates a million of them.
_EMPTY_ROW: list[Any] = [""]
_csv_limit_lock = threading.Lock()


def read_table(
    content: FileContent, selection: ColumnSelection
) -> Iterable[RecordSource | SkippedInput]:
    """Read `content` with the reader for its suffix."""
    if content.suffix not in TABLE_READERS:
        raise InputError(f"Cannot read {content.name}. Save it as CSV, Excel, JSON or Parquet.")
    return TABLE_READERS[content.suffix](content, selection)


# Delimited text


def read_delimited(
    content: FileContent, selection: ColumnSelection
) -> list[RecordSource | SkippedInput]:
    """Read text that is delimited by commas, semicolons, tabs or vertical bars."""
    header_index, delimiter = detect_layout(content, selection)
    is_unquoted = delimiter == "\t" and _has_literal_quotes(content, header_index)
    rows = _iter_csv_rows(content, header_index, delimiter, is_unquoted)
    lines_above = filter(str.strip, islice(content.iter_lines(), header_index))
    source = _build_record_source(content.name, rows, selection, {})
    return [
        source,
        *_report_preamble(content.name, [[line.strip(delimiter + "\n")] for line in lines_above]),
    ]


def has_header(content: FileContent, selection: ColumnSelection) -> bool:
    """Return whether delimited text starts with a header, or has one of several columns."""
    header_index, delimiter = detect_layout(content, selection)
    lines = list(islice(content.iter_lines(), header_index + 1))
    score = _score_header(lines[-1].split(delimiter), selection) if lines else 0
    is_first = not any(line.strip() and not line.startswith("#") for line in lines[:-1])
    return score > 1 or (score == 1 and is_first)


def detect_layout(content: FileContent, selection: ColumnSelection) -> tuple[int, str]:
    """Return the zero-based line index of the header of delimited text, and the delimiter."""
    header_rows = {
        (number - 1, delimiter): _read_csv_row(csv.reader([line], delimiter=delimiter)) or []
        for number, line in islice(content.iter_nonblank_lines(), _HEADER_SEARCH_ROWS)
        for delimiter in _DELIMITERS
    }
    scores = {layout: _score_header(cells, selection) for layout, cells in header_rows.items()}
    header_index, delimiter = next(filter(scores.__getitem__, scores), (0, ","))
    # A line inside a quoted cell below the first candidate is text, whatever it looks like.
    delimiter = max(_DELIMITERS, key=lambda candidate: scores.get((header_index, candidate), 0))
    inner_lines = _find_continuation_lines(content, header_index, delimiter)
    layouts = [layout for layout in scores if layout[0] not in inner_lines]
    header_index, delimiter = max(layouts, key=scores.__getitem__, default=(0, ","))
    reader = csv.reader(islice(content.iter_lines(), header_index, None), delimiter=delimiter)
    # In a table with a single column, commas are part of the text.
    return header_index, "\t" if len(_read_csv_row(reader) or []) == 1 else delimiter


def _find_continuation_lines(content: FileContent, start: int, delimiter: str) -> set[int]:
    """Return the indices of the lines that continue a quoted cell, in the rows from `start` on."""
    reader = csv.reader(islice(content.iter_lines(), start, None), delimiter=delimiter)
    indices: set[int] = set()
    for _ in range(_HEADER_SEARCH_ROWS):
        first_line = reader.line_num
        _read_csv_row(reader)
        indices.update(range(start + first_line + 1, start + reader.line_num))
    return indices


def _read_csv_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Return the next row or None, lifting the process-wide field size limit for that row only."""
    with _csv_limit_lock:
        previous_limit = csv.field_size_limit(2**31 - 1)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)


def _has_literal_quotes(content: FileContent, header_index: int) -> bool:
    """Detect a database dump: invalid CSV quoting, but the same number of tabs in every line."""
    with suppress(InputError):
        deque(_iter_csv_rows(content, header_index, "\t", is_unquoted=False), maxlen=0)
        return False
    lines = islice(content.iter_lines(), header_index, None)
    return len({line.count("\t") for line in lines if line != "\n"}) == 1


def _iter_csv_rows(
    content: FileContent, header_index: int, delimiter: str, is_unquoted: bool
) -> Iterator[_Row]:
    reader = csv.reader(
        islice(content.iter_lines(), header_index, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    line_number, column_count = header_index + 1, 0
    try:
        while (cells := _read_csv_row(reader)) is not None:
            column_count = column_count or len(cells)
            if any(map(str.strip, cells[column_count:])):
                raise InputError(
                    f"{content.name}, line {line_number}, has {len(cells)} cells, but the header "
                    f"has {column_count}. Quote every cell that contains {delimiter!r}."
                )
            yield line_number, cells
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{content.name}, line {line_number}, has a stray or unclosed quote: {error}"
        ) from None


# Workbooks


def read_workbook(
    content: FileContent, selection: ColumnSelection
) -> Iterator[RecordSource | SkippedInput]:
    """Read the visible worksheet that matches the most columns, and any with its key columns."""
    tables, matches, preambles = {}, {}, {}
    for title, rows in _load_worksheets(content).items():
        scores = [_score_header(cells, selection) for _, cells in rows[:_HEADER_SEARCH_ROWS]]
        header_index = scores.index(max(scores))
        tables[title] = rows[header_index:]
        preambles[title] = [cells for _, cells in rows[:header_index]]
        header = deduplicate_column_names(map(to_text, tables[title][0][1]))
        matches[title] = match_columns(header, selection.specs)
    best_match = max(matches.values(), key=len, default={})

    def get_key_names(match: dict[str, list[str]]) -> set[str]:
        names = (name for key in selection.key_columns for name in match.get(key, ()))
        return set(map(normalize_column_name, names))

    for title, rows in tables.items():
        name = f"{content.name} [{title}]"
        if get_key_names(matches[title]) == get_key_names(best_match):
            # Worksheets may use different aliases for one column, such as "JEL" and "JEL codes".
            renames: dict[str, str] = {}
            for key, column_names in matches[title].items():
                renames.update(zip(column_names, best_match.get(key, ()), strict=False))
            yield _build_record_source(name, rows, selection, renames)
            yield from _report_preamble(name, preambles[title])
        else:
            row_count = sum(cells is not _EMPTY_ROW for _, cells in rows[1:])
            yield SkippedInput(name, f"{name} has different columns ({row_count:,} rows).")


def _load_worksheets(content: FileContent) -> dict[str, list[_Row]]:
    """Return the rows of each visible, non-empty worksheet, by title."""
    import python_calamine as calamine

    data = content.read_bytes()
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        content.check_size(sum(member.file_size for member in archive.infolist()))
    supports_merges = content.suffix != ".ods"
    worksheets: dict[str, list[_Row]] = {}
    try:
        workbook = calamine.load_workbook(io.BytesIO(data))
        for metadata in workbook.sheets_metadata:
            if metadata.visible != calamine.SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=supports_merges)
            if not sheet.start:
                continue
            check_column_count(content.name, sheet.width)
            grid = [
                _EMPTY_ROW if cells.count("") == len(cells) else [*map(_restore_integer, cells)]
                for cells in sheet.iter_rows()
            ]
            first_row, first_column = sheet.start
            if supports_merges:
                _fill_merged_cells(grid, sheet.merged_cell_ranges, first_column)
            worksheets[metadata.name] = [*enumerate(grid[first_row:], start=first_row + 1)]
    except calamine.CalamineError as error:
        raise InputError(
            f"{content.name} is not a readable workbook ({error}). If a spreadsheet application "
            "opens it, save it from there as .xlsx or .csv."
        ) from error
    return worksheets


def _restore_integer(cell: Any) -> Any:
    """Convert an integral float to int, since workbooks store every number as a float."""
    is_integer = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if is_integer else cell


def _fill_merged_cells(grid: list[list[Any]], ranges: Iterable[Any], first_column: int) -> None:
    """Copy the value of each vertically merged cell to all the rows that it spans."""
    for (top, left), (bottom, _) in ranges:
        column = left - first_column
        if top < len(grid) and 0 <= column < len(grid[top]):
            for cells in grid[top + 1 : bottom + 1]:
                if cells is not _EMPTY_ROW:
                    cells[column] = grid[top][column]


# Headers of delimited text and workbooks


def _score_header(cells: Sequence[Any], selection: ColumnSelection) -> int:
    """Count the columns of `selection` that `cells` would match as a header, up to two.

    A later row that matches more is data.
    """
    matches = match_columns([*map(to_text, cells[:MAX_COLUMNS])], selection.specs)
    return min(sum(map(len, matches.values())), 2)


def _report_preamble(source_name: str, rows: Sequence[Sequence[Any]]) -> list[SkippedInput]:
    """Describe the non-empty `rows` above a header, if there are any."""
    texts = [text for cells in rows if (text := " ".join(map(to_text, cells)).strip())]
    if not texts:
        return []
    reason = f"{source_name} has rows above its header ({len(texts):,}), such as {texts[0][:60]!r}."
    return [SkippedInput(f"{source_name} [above the header]", reason)]


def _build_record_source(
    source_name: str, rows: Iterable[_Row], selection: ColumnSelection, renames: dict[str, str]
) -> RecordSource:
    """Convert `rows`, of which the first is the header, to records."""
    rows = iter(rows)
    _, header = next(rows, (0, []))
    check_column_count(source_name, len(header))
    header_names = [renames.get(name, name) for name in map(to_text, header)]
    column_names = deduplicate_column_names(_fill_blank_names(header_names, selection))
    placeholder_names = [column_names[i] for i, name in enumerate(header_names) if not name]

    def iter_records() -> Iterator[Record]:
        for row_number, cells in rows:
            record = {
                name: None if is_missing(cell) else cell
                for name, cell in zip(column_names, cells, strict=False)
            }
            for name in placeholder_names:
                if record.get(name) is None:
                    record.pop(name, None)
            is_empty = all(cell is None for cell in record.values())
            # Concatenated files repeat their header.
            if cells and cells != header and (selection.keep_all or not is_empty):
                yield row_number, record

    return RecordSource(source_name, iter_records(), column_names, placeholder_names)


def _fill_blank_names(header: list[str], selection: ColumnSelection) -> Iterator[str]:
    """Name each blank header cell after the list column that it continues, or "column N"."""
    list_specs = (spec for spec in selection.specs.values() if spec.is_list)
    list_names = {name for spec in list_specs for name in spec.find_matches(header)}
    name = ""
    for number, cell in enumerate(header, start=1):
        name = cell or (name if name in list_names else f"column {number}")
        yield name


# JSON and Parquet


def read_json_records(content: FileContent, selection: ColumnSelection) -> list[RecordSource]:
    """Read JSON Lines or a single JSON value."""
    lines = content.iter_nonblank_lines()
    first_lines = list(islice(lines, 2))
    values: Iterable[tuple[int, Any]]
    if not first_lines or (len(first_lines) == 2 and _is_json(first_lines[0][1])):
        values = ((n, _parse_json(line, content.name, n)) for n, line in chain(first_lines, lines))
    else:
        root = _parse_json("".join(content.iter_lines()), content.name, 1)
        matches = match_columns(list(root), selection.specs) if isinstance(root, dict) else {}
        # One line of JSON Lines is one record, although its lists may look like columns.
        is_one_line = content.suffix != ".json" and len(first_lines) == 1
        is_record = is_one_line and matches.keys() & selection.key_columns
        values = enumerate([root] if is_record else _extract_json_records(root, selection), start=1)

    def iter_records() -> Iterator[Record]:
        for row_number, value in values:
            if not isinstance(value, dict):
                raise InputError(f"{content.name}, row {row_number}, should be one JSON object.")
            yield row_number, value

    return [RecordSource(content.name, iter_records())]


def _is_json(line: str) -> bool:
    with suppress(InputError):
        _parse_json(line, "", 0)
        return True
    return False


def _parse_json(text: str, source_name: str, first_line_number: int) -> Any:
    try:
        value = json.loads(text.rstrip(), strict=False)
        if "\\ud" in text or "\\uD" in text:
            # A lone surrogate, as in a truncated emoji, is valid JSON but cannot be encoded.
            value = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        number = first_line_number + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise InputError(f"{source_name}, line {number}, is not valid JSON: {cause}") from error
    return value


def _extract_json_records(root: Any, selection: ColumnSelection) -> list[Any]:
    """Return the records of a list, an object around a list, records by id, or columns by name."""
    if not isinstance(root, dict):
        return root if isinstance(root, list) else [root]

    def count_matches(value: Any) -> int:
        return len(match_columns(list(value), selection.specs)) if isinstance(value, dict) else 0

    values = list(root.values())
    lists = [value for value in values if isinstance(value, list)]
    record_lists = [items for items in lists if items and count_matches(items[0])]
    if len(record_lists) == 1 and count_matches(record_lists[0][0]) >= count_matches(root):
        return record_lists[0]
    if len(lists) == len(values) and len(set(map(len, lists))) == 1:
        return [dict(zip(root, row, strict=True)) for row in zip(*lists, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return [root]
    if count_matches(values[0]) > count_matches(root):
        return [{"id": key} | record for key, record in root.items()]
    return [{name: cells.get(row) for name, cells in root.items()} for row in values[0]]


def read_parquet(content: FileContent, selection: ColumnSelection) -> list[RecordSource]:
    """Read the selected columns of a Parquet file, one batch of rows at a time."""
    parquet_errors = (pa.ArrowException, OSError, UnicodeError, OverflowError)
    message = f"{content.name} is not a readable Parquet file"
    try:
        source = pa.BufferReader(content.read_bytes()) if content.is_compressed else content.path
        file = pq.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        column_names = file.schema_arrow.names
    except parquet_errors as error:
        raise InputError(f"{message}: {error}") from error

    def iter_rows() -> Iterator[dict[str, Any]]:
        decompressed_size = 0
        try:
            for batch in file.iter_batches(
                1024, columns=[*filter(selection.includes, column_names)]
            ):
                decompressed_size += batch.nbytes
                content.check_size(decompressed_size)
                unique_names = deduplicate_column_names(batch.column_names)
                yield from batch.rename_columns(unique_names).to_pylist()
        except parquet_errors as error:
            raise InputError(f"{message}: {error}") from error

    return [RecordSource(content.name, enumerate(iter_rows(), start=1), column_names)]


TABLE_READERS: dict[str, TableReader] = {
    **dict.fromkeys(PLAIN_TEXT_SUFFIXES, read_delimited),
    **dict.fromkeys((".xlsx", ".xls", ".xlsm", ".xlsb", ".ods"), read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_records),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
}
