import gzip
import json
import zipfile

import pandas as pd
import pytest

from hdlflow.annotation.documents import ReviewCorpus
from hdlflow.annotation.export import export_decisions, get_export_suffix
from hdlflow.annotation.store import ACCEPTED, REJECTED
from hdlflow.corpus.sources import resolve_source
from hdlflow.errors import InputError
from hdlflow.io.table_writers import write_table
from hdlflow.taxonomy.jel import load_jel_taxonomy
from tests.support import toy

JEL = load_jel_taxonomy()
REJECT_G21 = {"G21": REJECTED}
REPLACE_G21_BY_E58 = {"G21": REJECTED, "E58": ACCEPTED}
REDIF_TEMPLATE = "Template-Type: ReDIF-Paper 1.0\nTitle: Löhne {0}\n{1}Handle: RePEc:a:b:{0}\n\n"


@pytest.fixture
def export_and_read(tmp_path):
    """Apply decisions to the first documents; return the export's path and its parsed labels."""

    def export_and_read(data, *decisions, taxonomy=JEL, columns=None):
        corpus = ReviewCorpus.read(resolve_source(data), columns, taxonomy)
        keys = [document.key for document in corpus.documents]
        decisions_by_key = dict(zip(keys, decisions, strict=False))
        output_path = tmp_path / f"out{get_export_suffix(corpus.source)}"
        path = export_decisions(corpus, taxonomy, decisions_by_key, output_path).path
        documents = ReviewCorpus.read(resolve_source(path), columns, taxonomy).documents
        assert [document.key for document in documents] == keys
        return path, [sorted(document.source_labels) for document in documents]

    return export_and_read


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "bom"),
    [("utf-8", ""), ("utf-8", "\ufeff"), ("cp1252", ""), ("utf-16-be", "\ufeff")],
)
def test_export_changes_only_label_lines_in_redif(
    export_and_read, write_file, encoding, bom, line_ending
):
    def encode_archive(*fields):
        text = bom + "".join(REDIF_TEMPLATE.format(*item) for item in enumerate(fields))
        return text.replace("\n", line_ending).encode(encoding)

    wrapped = "classification-jel : d03, G21,\n  Z99x\n# kept\nYear: 1\nClassification-JEL: E52\n"
    unchanged = ["Classification-JEL:E52  ,G21\n"] * 2
    path = write_file("a.rdf", encode_archive(wrapped, "", "Classification-JEL: G21\n", *unchanged))
    decisions = [REPLACE_G21_BY_E58, REPLACE_G21_BY_E58, REJECT_G21, {"E52": ACCEPTED}]
    output_path, labels = export_and_read(path, *decisions)
    changed = "classification-jel : d03; Z99x; E52; E58\n# kept\nYear: 1\n"
    expected = encode_archive(changed, "Classification-JEL: E58\n", "", *unchanged)
    assert output_path.read_bytes() == expected
    assert labels[:3] == [["D0", "E52", "E58"], ["E58"], []]


def test_export_copies_directory_and_changes_only_relabeled_files(export_and_read, write_file):
    unchanged = write_file("archive/a.rdf", REDIF_TEMPLATE.format(0, ""))
    write_file("archive/b/c.rdf", REDIF_TEMPLATE.format(1, "") + REDIF_TEMPLATE.format(2, ""))
    write_file("archive/notes.txt", "notes")
    output_path, labels = export_and_read(unchanged.parent, {}, {}, REPLACE_G21_BY_E58)
    assert labels == [[], [], ["E58"]]
    assert (output_path / "a.rdf").read_bytes() == unchanged.read_bytes()
    assert (output_path / "notes.txt").read_text() == "notes"


@pytest.mark.parametrize("suffix", [".gz", ".zip"])
def test_export_keeps_compression(export_and_read, write_file, tmp_path, suffix):
    text = REDIF_TEMPLATE.format(1, "")
    if suffix == ".gz":
        path = write_file("a.rdf.gz", gzip.compress(text.encode()))
    else:
        path = tmp_path / "a.zip"
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("a.rdf", text)
    output_path, labels = export_and_read(path, REPLACE_G21_BY_E58)
    assert output_path.suffix == suffix
    assert labels == [["E58"]]


def test_export_keeps_other_records_and_fields_in_ris(export_and_read, write_file):
    text = "TY  - JOUR\r\nTI  - One\r\nKW  - G21\r\nKW  - E52\r\nER  - \r\n\r\n"
    text += "TY  - JOUR\r\nTI  - Two\r\nER  - "
    output_path, labels = export_and_read(write_file("a.ris", text), REPLACE_G21_BY_E58)
    assert output_path.read_bytes().replace(b"LB  - E52; E58\r\n", b"") == text.encode()
    assert labels == [["E52", "E58"], []]


def test_export_keeps_other_records_and_fields_in_bibtex(export_and_read, write_file):
    unchanged = "\n% note\n@book{b, title={Two}, jel={G21}}"
    path = write_file("a.bib", '@article{a, Title="O{n}e", JEL={G21}, month=jan}' + unchanged)
    output_path, labels = export_and_read(path, REPLACE_G21_BY_E58)
    changed = '@article{a,\n  Title = "O{n}e",\n  month = jan,\n  jel = {E58},\n}'
    assert output_path.read_text() == changed + unchanged
    assert labels == [["E58"], ["G21"]]


def test_export_prevents_rereading_rejected_codes_from_text(export_and_read, write_file):
    path = write_file("a.csv", "title,jel\nOne (JEL G21),\nTwo (JEL G21),G21\nThree,G21")
    output_path, labels = export_and_read(path, REJECT_G21, REJECT_G21, REJECT_G21)
    assert labels == [[], [], []]
    cells = pd.read_csv(output_path)["jel"].fillna("").tolist()
    assert cells == ["unclassified", "unclassified", ""]


def test_export_keeps_keyword_labels_of_unreviewed_documents(export_and_read, write_file):
    record = "TY  - JOUR\nTI  - {}\nKW  - Owl\nKW  - night\nER  - \n"
    path = write_file("a.ris", record.format("One") + record.format("Two"))
    _, labels = export_and_read(path, {"saw": ACCEPTED}, taxonomy=toy.TAXONOMY)
    assert labels == [["owl", "saw"], ["owl"]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "Title;JEL;Note\nÖne;G21,E52;=1+1\n;;\nTwo;g21;x\n",
            'Title;JEL;Note;confirmed_labels\nÖne;"E52; E58";\'=1+1;E58\n;;;\nTwo;g21;x;\n',
        ),
        (
            "title,jel,confirmed_labels\nOne,E52; G21,E52; G21\nTwo,G21,G21\n",
            "title,jel,confirmed_labels\nOne,E52; E58,E52; E58\nTwo,G21,G21\n",
        ),
        ("title\nOne, two\n", 'title,labels,confirmed_labels\n"One, two",E58,E58\n'),
        (
            "id,title,jel\n007,One,E52\n007,,G21\n",
            "id,title,jel,confirmed_labels\n007,One,E52; E58,E58\n007,,,\n",
        ),
        ("title,jel1,jel2\nOne,G21,\n", "title,jel1,jel2,confirmed_labels\nOne,E58,,E58\n"),
    ],
)
def test_export_keeps_csv_separator_rows_and_columns(
    export_and_read, write_file, content, expected
):
    path = write_file("a.csv", content.encode("utf-8-sig"))
    output_path, labels = export_and_read(path, REPLACE_G21_BY_E58)
    assert output_path.read_text(encoding="utf-8") == "\ufeff" + expected
    assert "E58" in labels[0]


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".json", ".jsonl"])
def test_export_keeps_table_format(export_and_read, tmp_path, suffix):
    table = pd.DataFrame({"title": ["One", "Two"], "codes": [["G21", "E52"], ["G21"]], "n": [1, 2]})
    path = tmp_path / f"a{suffix}"
    write_table(table, path)
    output_path, labels = export_and_read(path, REPLACE_G21_BY_E58)
    assert output_path.suffix == suffix
    assert labels == [["E52", "E58"], ["G21"]]
    if suffix == ".json":
        expected = {"title": "One", "codes": ["E52", "E58"], "n": 1, "confirmed_labels": ["E58"]}
        assert json.loads(output_path.read_text())[0] == expected


def test_export_writes_dataframe_as_parquet(export_and_read):
    frame = pd.DataFrame({"title": ["One", "Two"], "codes": [["G21", "E52"], ["G21"]]})
    output_path, labels = export_and_read(frame, REPLACE_G21_BY_E58)
    assert output_path.suffix == ".parquet"
    assert labels == [["E52", "E58"], ["G21"]]
    assert frame["codes"].tolist() == [["G21", "E52"], ["G21"]]


def test_export_overwrites_nothing_and_records_label_status(export_and_read, write_file, tmp_path):
    path = write_file("a.csv", 'id,title,jel\nx,One,"G21 E52"\n')
    first_path, _ = export_and_read(path, {})
    first_content = first_path.read_bytes()
    second_path, _ = export_and_read(path, REPLACE_G21_BY_E58)
    assert second_path.name == "out-2.csv"
    assert (tmp_path / "out.csv").read_bytes() == first_content
    statuses = pd.read_csv(tmp_path / "out-2.labels.csv").set_index("label")["status"]
    assert statuses.to_dict() == {"E52": "unchecked", "E58": "confirmed", "G21": "rejected"}


def test_export_never_writes_to_column_without_labels(export_and_read, write_file):
    path = write_file("a.csv", "title,category\nOne,Working paper\n")
    with pytest.raises(InputError, match="Most labels in column 'category'"):
        export_and_read(path, REPLACE_G21_BY_E58)
    output_path, _ = export_and_read(path, REPLACE_G21_BY_E58, columns=["labels="])
    assert output_path.read_text().splitlines()[1] == "One,Working paper,E58,E58"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("indicator.csv", "text,G21,E52,J31\nBanks,1,1,0\nWages,0,0,1\n"),
        ("levels.csv", "text,Cat1,Cat2,Cat3\nBanks,G,G2,G21\nWages,J,J3,J31\n"),
        ("fasttext.txt", "__label__G21 __label__E52 Banks\n__label__J31 Wages\n"),
        ("medline.nbib", "PMID- 1\nTI  - Banks\nMH  - G21\n\nPMID- 2\nTI  - Wages\nMH  - J31\n"),
    ],
)
def test_export_of_other_layouts_keeps_all_labels(export_and_read, write_file, name, content):
    _, (reviewed, unchanged) = export_and_read(write_file(name, content), REPLACE_G21_BY_E58)
    assert "E58" in reviewed
    assert "G21" not in reviewed
    assert ("E52" in reviewed) == ("E52" in content)
    assert set(unchanged) - {"J", "J3"} == {"J31"}
