import numpy as np
import pandas as pd
import pytest

from hdlflow.corpus.documents import to_document_frame
from hdlflow.errors import InputError


@pytest.mark.parametrize("container", [list, tuple, np.array, pd.Series, pd.Index, iter])
def test_to_document_frame_reads_strings_as_text_column(container):
    documents = to_document_frame(container(["Wages", "Banks"]))
    assert documents.to_dict("list") == {"text": ["Wages", "Banks"], "id": ["1", "2"]}
    assert documents.index.tolist() == [0, 1]


def test_to_document_frame_reads_string_as_one_document():
    assert to_document_frame("Wages")["text"].tolist() == ["Wages"]


def test_to_document_frame_accepts_empty_sequence():
    assert to_document_frame([]).to_dict("list") == {"text": [], "id": []}


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_to_document_frame_reads_missing_value_as_empty_text(missing):
    assert to_document_frame(["Wages", missing])["text"].tolist() == ["Wages", ""]


def test_to_document_frame_keeps_series_index():
    texts = pd.Series(["Wages", "Banks"], index=["x", "x"], name="title")
    assert to_document_frame(texts)["text"].equals(texts.astype(object))


def test_to_document_frame_matches_column_aliases_and_keeps_index():
    frame = pd.DataFrame({"DOI": [7.0, None], "Summary": ["Wages", None], 3: [1, 2]}, index=[9, 4])
    original = frame.copy()
    documents = to_document_frame(frame)
    assert documents.to_dict("list") == {"id": ["7", "2"], "abstract": ["Wages", ""]}
    assert documents.index.equals(frame.index)
    assert frame.equals(original)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        (None, "X must be a DataFrame, a string or a sequence of strings, not NoneType"),
        (b"Wages", "not bytes"),
        ({"title": "Wages"}, "not dict"),
        ({"Wages"}, "not set"),
        (["Wages", 3], "X, row 2: `text` must be text, not int"),
        (np.array([["Wages", "Banks"]]), "X, row 1: `text` must be text, not ndarray"),
        (pd.DataFrame({"year": [2020]}), "X has no text"),
        (pd.DataFrame({"text": ["a"], "sparse_features": ["8:1"]}), "X has both text and"),
    ],
)
def test_to_document_frame_rejects_invalid_input(documents, message):
    with pytest.raises(InputError, match=message):
        to_document_frame(documents, "X")
