"""Reading of a source into a table of documents, as a whole or in batches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from hdlflow.corpus.documents import (
    StoredColumns,
    build_column_specs,
    coerce_to_text,
    validate_documents,
)
from hdlflow.corpus.formats import detect_format, nber
from hdlflow.corpus.formats.base import ReadResult
from hdlflow.corpus.formats.plain_text import read_text_file
from hdlflow.corpus.preprocessing import TEXT_COLUMNS, get_text_columns
from hdlflow.corpus.sources import Source, get_file_split
from hdlflow.errors import InputError
from hdlflow.io import records
from hdlflow.io.columns import match_columns, normalize_column_name, select_columns
from hdlflow.io.content import open_content
from hdlflow.io.records import ColumnSelection, RecordSource, SkippedInput
from hdlflow.io.table_writers import TableWriter, check_output_limits
from hdlflow.runtime.console import create_progress_bar

BATCH_SIZE = 4096


@dataclass(frozen=True)
class Documents:
    """The documents of a source. Both DataFrames are indexed by (file, row).

    Attributes:
        rows: `id` and the text columns. If the source has them, also its unparsed `labels`,
            `keywords`, `split`, `date` and `month`, and its ids as `given_id`.
        table: The source's columns under their original names; no rows unless `keep_all` is set.
        read_report: Which files and columns were read, and which were skipped.
        has_derived_labels: Whether `labels` was derived from indicator or level columns.
    """

    rows: pd.DataFrame
    table: pd.DataFrame
    read_report: dict[str, Any]
    has_derived_labels: bool = False


def read_documents(
    source: Source, columns: Sequence[str] | None = None, keep_all: bool = False
) -> Documents:
    """Read `source` with the `columns` option. `keep_all` keeps unused columns and empty rows."""
    selection = ColumnSelection(build_column_specs(columns), TEXT_COLUMNS, keep_all)
    table, skipped = records.collect_records(_iter_inputs(source, selection), selection)
    report = _build_report(source, columns, list(table), _count_rows_by_file(table), skipped)
    rows = _select_rows(source, table, selection)
    return Documents(rows, table if keep_all else table.iloc[:0].copy(), report)


class DocumentBatches:
    """An iterable over every row and column of a source, as `Documents` of `BATCH_SIZE` rows.

    The constructor reads the source once in constant memory, to find its columns and to raise any
    InputError before output is written. It also rejects a table that `writer` cannot store.
    """

    def __init__(
        self, source: Source, columns: Sequence[str] | None, writer: TableWriter | None
    ) -> None:
        self._source = source
        self._selection = ColumnSelection(build_column_specs(columns), TEXT_COLUMNS, True)
        self._column_names: dict[str, None] = {}
        # A source that fits in one batch is not read again.
        self._only_table: pd.DataFrame | None = None
        row_counts: Counter[str] = Counter()
        skipped: dict[str, str] = {}
        for index, table in enumerate(check_output_limits(writer, self._iter_tables(skipped))):
            self._only_table = table if index == 0 else None
            self._column_names |= dict.fromkeys(table)
            records.check_column_count(source.path.name, len(self._column_names))
            row_counts.update(_count_rows_by_file(table))
            if get_text_columns(match_columns(list(table), self._selection.specs)):
                _select_rows(source, table, self._selection)
        self.row_count = row_counts.total()
        column_names = list(self._column_names)
        self.read_report = _build_report(source, columns, column_names, row_counts, skipped)

    def __iter__(self) -> Iterator[Documents]:
        first_id = 1
        for batch in self._iter_tables({}) if self._only_table is None else [self._only_table]:
            missing = pd.Series([None] * len(batch), batch.index, object)
            table = pd.DataFrame({name: batch.get(name, missing) for name in self._column_names})
            rows = _select_rows(self._source, table, self._selection, first_id)
            yield Documents(rows, table, self.read_report)
            first_id += len(table)

    def _iter_tables(self, skipped: dict[str, str]) -> Iterator[pd.DataFrame]:
        """Yield the batches, and add the skipped inputs to `skipped`."""
        for batch in records.batch_records(_iter_inputs(self._source, self._selection), BATCH_SIZE):
            table, batch_skipped = records.collect_records(batch, self._selection)
            skipped |= batch_skipped
            yield table


def _iter_inputs(source: Source, selection: ColumnSelection) -> ReadResult:
    if source.frame is not None:
        yield RecordSource.from_frame(source.name, source.frame)
    elif source.is_nber:
        yield nber.read_tables(source.path)
    elif source.layout == "splits":
        for file in source.files:
            content = open_content(file, source.get_relative_name(file))
            for item in detect_format(content).read_records(content, selection):
                yield _add_split(item, get_file_split(file))
    elif source.path.is_file():
        content = open_content(source.path, source.get_relative_name(source.path))
        yield from detect_format(content).read_records(content, selection)
    else:
        yield from _iter_archive_inputs(source, selection)


def _add_split(item: RecordSource | SkippedInput, split: str | None) -> RecordSource | SkippedInput:
    if isinstance(item, SkippedInput):
        return item
    return replace(item, records=((row, record | {"split": split}) for row, record in item.records))


def _iter_archive_inputs(source: Source, selection: ColumnSelection) -> ReadResult:
    """Read each file of a directory. An unreadable file is skipped and reported."""
    with create_progress_bar("Reading", len(source.document_files), "files") as progress_bar:
        for file in source.document_files:
            name = source.get_relative_name(file)
            try:
                content = open_content(file, name)
                items: ReadResult
                if source.layout == "texts":
                    items = [read_text_file(content)]
                else:
                    items = detect_format(content).read_records(content, selection)
                for item in items:
                    if isinstance(item, RecordSource):
                        # Records are lazy, and their errors must be raised inside this block.
                        item = replace(item, records=list(item.records))
                    yield item
            except (InputError, PermissionError) as error:
                yield SkippedInput(name, str(error))
            progress_bar.update()


def _select_rows(
    source: Source, table: pd.DataFrame, selection: ColumnSelection, first_id: int = 1
) -> pd.DataFrame:
    rows = select_columns(table, selection.specs)
    for name in get_text_columns(rows.columns):
        rows[name] = pd.Series(map(coerce_to_text, rows[name].tolist()), rows.index, object)
    if "id" in rows:
        rows["given_id"] = rows["id"]
    return validate_documents(rows, source.display_name, first_id)


def _count_rows_by_file(table: pd.DataFrame) -> Counter[str]:
    return Counter(table.index.get_level_values("file").tolist())


def _build_report(
    source: Source,
    columns: Sequence[str] | None,
    column_names: list[str],
    row_counts: Counter[str],
    skipped: dict[str, str],
) -> dict[str, Any]:
    """Check that the source has the required columns, and return its read report."""
    name, available = source.display_name, records.format_column_names(column_names)
    if not available:
        raise InputError(
            next(iter(skipped.values()), None)
            or f"{name} contains no documents: no table with a header, and no paper, article, "
            "chapter or book in ReDIF, RIS or BibTeX."
        )
    normalized_names = set(map(normalize_column_name, column_names))
    required_columns = () if isinstance(columns, StoredColumns) else columns or ()
    for _, _, requested in (pair.partition("=") for pair in required_columns):
        if requested and normalize_column_name(requested) not in normalized_names:
            raise InputError(f"{name} has no column {requested!r}. It has: {available}.")
    specs = build_column_specs(columns)
    if not get_text_columns(match_columns(column_names, specs)):
        is_text_file = source.path.suffix.lower() == ".txt"
        raise InputError(
            f"{name} has no column `title`, `abstract` or `text`. It has: {available}. "
            "Name them with `columns`, as in title=Headline,labels=Field."
            + (" If the file is one document, set `data` to its directory." if is_text_file else "")
        )
    # An archive's report also lists the files without documents.
    archive_files = source.document_files if len(source.files) > 1 and not source.is_nber else []
    files = dict.fromkeys(map(source.get_relative_name, archive_files), 0) | dict(row_counts)
    return records.build_read_report(column_names, specs, skipped) | {"files": files}
