"""NBER's public working paper metadata: three tables that are joined into one."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from hdlflow.errors import InputError
from hdlflow.io.content import open_content
from hdlflow.io.records import Record, RecordSource
from hdlflow.io.remote import download_file
from hdlflow.io.storage import compute_digest, get_cache_directory

BASE_URL = "https://data.nber.org/nber_paper_chapter_metadata/tsv"
# The column that each table must have in addition to `paper`.
TABLE_COLUMNS = {"ref.tsv": "title", "abs.tsv": "abstract", "jel.tsv": "jel"}
_ROW_START = re.compile(r"[a-z]{1,4}[0-9]+\w*\t")
_NULL_VALUES = ("", "NULL", "\\N")


def fetch_tables() -> Path:
    """Download the tables unless they are cached, and return their directory."""
    base_url = (os.environ.get("HDLFLOW_NBER_URL") or BASE_URL).rstrip("/")
    directory = get_cache_directory("nber") / compute_digest(base_url)
    hint = f"save {', '.join(TABLE_COLUMNS)} from that URL in a directory and pass it as `data`"
    for name in TABLE_COLUMNS:
        path = download_file(f"{base_url}/{name}", directory, hint)
        try:
            next(_iter_rows(path), None)
        except InputError as error:
            # The response may be a proxy's login page, which must not remain in the cache.
            path.unlink()
            raise InputError(f"{error} Try again, or {hint}.") from None
    return directory


def read_tables(directory: Path) -> RecordSource:
    """Return the working papers in ref.tsv, which also lists books and chapters."""
    abstracts = {row["paper"]: row.get("abstract") for _, row in _iter_rows(directory / "abs.tsv")}
    codes: dict[str, list[str]] = {}
    for _, row in _iter_rows(directory / "jel.tsv"):
        if "jel" in row:
            codes.setdefault(row["paper"], []).append(row["jel"])
    records = (
        (number, {"id": paper} | row | {"abstract": abstracts.get(paper), "jel": codes.get(paper)})
        for number, row in _iter_rows(directory / "ref.tsv")
        if (paper := row.pop("paper")).startswith("w")
    )
    return RecordSource("ref.tsv", records)


def _iter_rows(path: Path) -> Iterator[Record]:
    """Parse a database dump, in which quotes are literal and a cell may contain line breaks."""
    lines = open_content(path).iter_lines()
    header, required = next(lines, "").lower().split(), TABLE_COLUMNS[path.name]
    if header[:1] != ["paper"] or required not in header:
        raise InputError(f"{path.name} is not NBER's table of `paper` and `{required}`.")
    for number, text in _join_continuation_lines(lines):
        cells = zip(header, map(str.strip, text.split("\t", len(header) - 1)), strict=False)
        yield number, {name: cell for name, cell in cells if cell not in _NULL_VALUES}


def _join_continuation_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    start = 0
    row_lines: list[str] = []
    for number, line in enumerate(lines, start=2):
        if _ROW_START.match(line):
            if start:
                yield start, "".join(row_lines)
            start, row_lines = number, []
        row_lines.append(line)
    if start:
        yield start, "".join(row_lines)
