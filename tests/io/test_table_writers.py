"""Tests of the table writers."""

import pandas as pd
import pytest
from openpyxl import load_workbook

from hdlflow.errors import InputError
from hdlflow.io.table_writers import write_table

TABLE = pd.DataFrame({"id": ["=1+1", "007"], "labels": [["E52", "G21"], []]})
FORMULA_LIKE_TEXTS = ["=1+1", " @SUM(A1)", "-2+3", "-2.5", "007"]
FORMULA_TABLE = pd.DataFrame({"=name": [*FORMULA_LIKE_TEXTS, ["+A1", "b"]]})


def test_write_csv_escapes_formulas(tmp_path):
    write_table(FORMULA_TABLE, tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["'=name", "'=1+1", "' @SUM(A1)", "'-2+3", "-2.5", "007", "'+A1 | b"]


def test_write_excel_stores_formulas_as_unchanged_text(tmp_path):
    write_table(FORMULA_TABLE, tmp_path / "out.xlsx")
    cells = load_workbook(tmp_path / "out.xlsx").active["A"]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells] == ["=name", *FORMULA_LIKE_TEXTS, "+A1 | b"]


def test_write_excel_rejects_oversized_cell(tmp_path):
    with pytest.raises(InputError, match="32,767 characters per cell"):
        write_table(pd.DataFrame({"text": ["a" * 40_000]}), tmp_path / "out.xlsx")


def test_write_parquet_stores_mixed_types_as_text(tmp_path):
    write_table(pd.DataFrame({"pages": [12, "i-iv"]}), tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["pages"].tolist() == ["12", "i-iv"]


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_write_json_keeps_lists(tmp_path, suffix):
    path = tmp_path / f"out.{suffix}"
    write_table(TABLE, path)
    assert pd.read_json(path, lines=suffix == "jsonl", dtype=False).equals(TABLE)


def test_write_parquet_keeps_lists(tmp_path):
    write_table(TABLE, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["labels"].map(list).equals(TABLE["labels"])


def test_write_table_keeps_existing_file_on_failure(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(UnicodeError):
        write_table(pd.DataFrame({"text": ["valid", "\ud800"]}), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
