"""Tests of the table readers, through the same steps that read documents."""

import bz2
import csv
import gzip
import json
import lzma
import zipfile
from compression import zstd

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import resolve_source
from hdlflow.errors import InputError
from hdlflow.io.columns import ColumnSpec, select_columns
from hdlflow.io.content import open_content
from hdlflow.io.records import MAX_COLUMNS, ColumnSelection, collect_records
from hdlflow.io.table_readers import read_table

SPECS = {"id": ColumnSpec(("id",)), "title": ColumnSpec(("title",))}
SELECTION = ColumnSelection(SPECS, ["title"])
CSV_TEXT = "id,title\n007,Café prices in Zürich\nNA,Wages\n"
ROWS = [["007", "Café prices in Zürich"], ["NA", "Wages"]]
RECORDS = [dict(zip(SPECS, row, strict=True)) for row in ROWS]
CELLS = st.text(st.sampled_from('ab é,;|"\n\t'), min_size=1).map(lambda text: f"x{text}y")


def read_frame(path):
    table, _ = collect_records(read_table(open_content(path), SELECTION), SELECTION)
    return select_columns(table, SPECS)


def read_rows(path):
    return read_frame(path).to_numpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT.encode(),
        CSV_TEXT.encode("utf-8-sig"),
        CSV_TEXT.encode("utf-16"),
        CSV_TEXT.encode("cp1252"),
        CSV_TEXT.replace("\n", "\r\n").encode(),
        CSV_TEXT.replace("\n", "\r").encode(),
        CSV_TEXT.replace(",", ";").encode(),
        CSV_TEXT.replace(",", "\t").encode(),
        CSV_TEXT.replace(",", ", ").encode(),
        CSV_TEXT.replace("id,title", " ID ,Title").encode(),
        CSV_TEXT.replace("\n", "\n,\n\n").encode(),
        CSV_TEXT.replace("\n", ",,\n").encode(),
        f"Our papers, 2026\n\n{CSV_TEXT}".encode(),
    ],
)
def test_read_delimited_accepts_common_variants(tmp_path, content):
    path = tmp_path / "papers.CSV"
    path.write_bytes(content)
    assert read_rows(path) == ROWS


def test_read_delimited_keeps_literal_quotes_in_tsv_dump(tmp_path):
    path = tmp_path / "t.tsv"
    path.write_text('id\ttitle\n1\t"Big" banks\n2\t"Small\n3\tFirms\n')
    assert read_rows(path) == [["1", '"Big" banks'], ["2", '"Small'], ["3", "Firms"]]


def test_read_delimited_reads_long_field_without_changing_csv_limit(tmp_path):
    limit = csv.field_size_limit()
    long_title = "a" * (limit + 1)
    path = tmp_path / "t.csv"
    path.write_text(f"id,title\n1,{long_title}\n2,Wages\n")
    (source,) = read_table(open_content(path), SELECTION)

    assert next(source.records) == (2, {"id": "1", "title": long_title})
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "value",
    [
        RECORDS,
        {"count": 2, "papers": RECORDS},
        {row[0]: {"Title": row[1]} for row in ROWS},
        pd.DataFrame(RECORDS).to_dict(),
        pd.DataFrame(RECORDS).to_dict("list"),
        [RECORDS[0], {"ID": "NA", "TITLE": "Wages"}],
    ],
)
@pytest.mark.parametrize(("name", "indent"), [("t.json", None), ("t.json", 2), ("t.jsonl", 2)])
def test_read_json_records_accepts_common_layouts(tmp_path, value, name, indent):
    (tmp_path / name).write_text(json.dumps(value, indent=indent))
    assert read_rows(tmp_path / name) == ROWS


def test_read_workbook_handles_titles_merged_cells_and_hidden_sheets(tmp_path):
    workbook = Workbook()
    workbook.active.append(["Notes on this list"])
    first, second, hidden = (workbook.create_sheet(name) for name in ("2025", "2026", "old"))
    for cells in ([], [None, "Our papers"], [], [None, "ID", "Title"], [None, *ROWS[0]], []):
        first.append(cells)
    for cells in (["title", "id"], ["Wages", 12.0], [None, "NA"]):
        second.append(cells)
        hidden.append(cells)
    second.merge_cells("A2:A3")
    hidden.sheet_state = "hidden"
    path = tmp_path / "t.xlsx"
    workbook.save(path)

    assert read_rows(path) == [ROWS[0], [12, "Wages"], ROWS[1]]
    assert read_frame(path).index[:2].tolist() == [("t.xlsx [2025]", 5), ("t.xlsx [2026]", 2)]


@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_read_table_decompresses_file_unless_truncated(tmp_path, suffix, codec):
    compressed = codec.compress("\n".join(map(json.dumps, RECORDS)).encode())
    path = tmp_path / f"t.jsonl.{suffix}"
    path.write_bytes(compressed)
    assert read_rows(path) == ROWS

    path.write_bytes(compressed[: len(compressed) // 2])
    with pytest.raises(InputError, match=r"Cannot decompress t\.jsonl"):
        read_rows(path)


def test_read_parquet_accepts_compressed_file(tmp_path):
    path = tmp_path / "t.parquet.gz"
    path.write_bytes(gzip.compress(pd.DataFrame(RECORDS).to_parquet()))
    assert read_rows(path) == ROWS


def test_read_table_requires_one_visible_file_in_zip(tmp_path):
    path = tmp_path / "t.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("papers/t.csv", CSV_TEXT)
        archive.writestr("__MACOSX/papers/._t.csv", "")
    assert read_rows(path) == ROWS

    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", CSV_TEXT)
    with pytest.raises(InputError, match=r"t\.zip contains 2 files"):
        read_rows(path)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.csv.xz", "t.xlsx", "t.parquet"])
def test_read_table_rejects_excessive_compression_ratio(tmp_path, monkeypatch, name):
    monkeypatch.setattr("hdlflow.io.content._RATIO_CHECK_MIN_BYTES", 10**6)
    table = pd.DataFrame({"title": [f"{index}{'a' * 30_000}" for index in range(100)]})
    path = tmp_path / name
    if path.suffix == ".parquet":
        table.to_parquet(path, compression="zstd")
    elif path.suffix == ".xlsx":
        table.to_excel(path)
    else:
        table.to_csv(path)
    with pytest.raises(InputError, match="100 times the size of a compressed file"):
        read_rows(path)


@given(st.lists(st.tuples(CELLS, CELLS).map(list), min_size=1), st.sampled_from(",;\t|"))
def test_read_table_round_trips_every_format(tmp_path_factory, rows, delimiter):
    directory = tmp_path_factory.mktemp("tables")
    with (directory / "t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([list(SPECS), *rows])
    lines = [json.dumps(dict(zip(SPECS, row, strict=True)), ensure_ascii=False) for row in rows]
    (directory / "t.jsonl").write_text("\n".join(lines), encoding="utf-8")
    pd.DataFrame(rows, columns=list(SPECS)).to_parquet(directory / "t.parquet")
    for name in ("t.csv", "t.jsonl", "t.parquet"):
        assert read_rows(directory / name) == rows


@given(st.binary(max_size=60), st.sampled_from(["csv", "tsv", "jsonl", "parquet", "xlsx", "zip"]))
def test_read_documents_reads_any_bytes_or_raises_input_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.mktemp("bytes") / f"t.{suffix}"
    path.write_bytes(b"id,title\n" + content)
    try:
        message, columns = "", list(read_documents(resolve_source(str(path))).rows)
    except InputError as error:
        message, columns = str(error), []
    assert "id" in columns or path.name in message


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "id,title\n1,Wages, prices\n", "line 2, has 3 cells, but the header has 2"),
        ("t.csv", 'id,title\n1,ok\n2,"Wages\n3,Prices\n', "line 3, has a stray or unclosed quote"),
        ("t.csv", "id,title,Title\n1,a,b\n", "two columns named"),
        ("t.jsonl", '{"id": 1}\n{"id"\n', "line 2, is not valid JSON"),
        ("t.jsonl", "[1]\n", "one JSON object"),
        ("t.parquet", "id,title\n", "not a readable Parquet file"),
        ("t.docx", "", "Save it as CSV"),
        ("t.xlsx", CSV_TEXT, "not a readable workbook"),
        pytest.param("t.csv", "id" + ",x" * MAX_COLUMNS, "more than 2,000 columns", id="wide"),
    ],
)
def test_read_table_reports_cause_of_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)
