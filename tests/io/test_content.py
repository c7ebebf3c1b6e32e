"""Tests of text decoding in `FileContent`."""

import pytest

from hdlflow.errors import InputError
from hdlflow.io.content import open_content

CHUNK_BYTES = 100
ASCII_PREFIX = "id,title\n" + "1,Wages and prices\n" * CHUNK_BYTES
TEXT = "1,Café prices in Zürich\n"
# In UTF-8, the first chunk ends inside the first "é".
SPLIT_CHARACTER_TEXT = ASCII_PREFIX[: CHUNK_BYTES - 1 - TEXT.index("é")] + TEXT * 9


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("hdlflow.io.content._CHUNK_BYTES", CHUNK_BYTES)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", [ASCII_PREFIX + TEXT, SPLIT_CHARACTER_TEXT], ids=["late", "split"])
def test_iter_lines_decodes_file_larger_than_chunk(tmp_path, text, encoding):
    path = tmp_path / "t.csv"
    path.write_text(text, encoding)
    assert "".join(open_content(path).iter_lines()) == text


@pytest.mark.usefixtures("small_chunks")
def test_iter_lines_detects_encoding_after_ascii_prefix(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(ASCII_PREFIX + TEXT, "cp1252")
    assert "".join(open_content(path).iter_lines()) == ASCII_PREFIX + TEXT


@pytest.mark.usefixtures("small_chunks")
def test_iter_lines_rejects_mixed_encodings(tmp_path):
    path = tmp_path / "t.csv"
    path.write_bytes((TEXT + ASCII_PREFIX).encode() + TEXT.encode("cp1252"))
    with pytest.raises(
        InputError, match=r"t\.csv is not valid utf_8 throughout\. Save it as UTF-8"
    ):
        list(open_content(path).iter_lines())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_read_exact_lines_round_trips_bytes(tmp_path, encoding):
    data = f"\ufeffid,title\r\n{TEXT}".encode(encoding)
    path = tmp_path / "t.csv"
    path.write_bytes(data)
    content = open_content(path)
    assert "".join(content.read_exact_lines()).encode(content.exact_encoding) == data
