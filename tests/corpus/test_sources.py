"""Each kind of source, from its files or DataFrame to labeled documents."""

import gzip
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pandas as pd
import pytest

from hdlflow.corpus.preparation import build_dataset
from hdlflow.corpus.reading import DocumentBatches, read_documents
from hdlflow.corpus.sources import SAMPLE_PATH, resolve_source
from hdlflow.errors import InputError
from hdlflow.io.records import log_read_report
from hdlflow.options import Columns
from hdlflow.taxonomy.jel import load_jel_taxonomy
from hdlflow.validation import validate_options
from tests.support import toy

ENGLISH = "Banks lend less to small firms when the central bank raises its interest rate."
SPANISH = "Los bancos prestan menos a las pequeñas empresas cuando suben los tipos de interés."
EXPECTED_ROW = ["007", "Crédit & Banks", ENGLISH, ["E52", "G21"]]


def build_test_dataset(data, columns=None, taxonomy=None):
    taxonomy = taxonomy or load_jel_taxonomy()
    return build_dataset(resolve_source(data), columns, taxonomy, "en", allow_paths=True)


@validate_options
def parse_columns(columns: Columns = None):
    """Return the `columns` option as the public functions parse it."""
    return columns


def get_rows(dataset):
    return dataset.documents.drop(columns=["split", "paper", "date"]).to_numpy().tolist()


REDIF = f"""Template-Type: ReDIF-Article 1.0
Title: Crédit &amp; Banks
Abstract: {SPANISH}
Abstract: <p>{ENGLISH}</p>
Classification-JEL: E, E5, E520 and G21.
Handle: 007
"""
RIS = f"""Provider: A database

TY - JOUR
ID  - 007
T1  - Crédit & Banks
N2  - {ENGLISH[:24]}
{ENGLISH[25:]}
KW  - Monetary Policy E52
KW  - Banks; Depository Institutions; Micro Finance Institutions; Mortgages G21
KW  - credit
ZZ  - An unknown tag
"""
BIBTEX = f"""@string{{banks = "Cr{{\\'e}}dit \\& {{B}}anks"}}
@Article{{007,
  Title = banks,
  abstract = {{Banks lend 5% less to \\emph{{small}} firms{ENGLISH[30:]}}},
  keywords = {{credit, E52, G21}},
}}
"""
ROW = f"007,Crédit & Banks,{ENGLISH}"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.RDF", REDIF),
        ("a.redif.gz", gzip.compress(REDIF.encode("cp1252"))),
        ("a.ris", RIS),
        ("a.bib", BIBTEX),
        *(("export.txt", content) for content in (REDIF, RIS, BIBTEX)),
        ("a.csv", f'Key,Title,Abstract Note,Manual Tags\n{ROW},"credit; E52; G21"'),
        ("a.csv", f'doi,title,summary\n007,Crédit & Banks,"{ENGLISH} (JEL E52, G21)"'),
        ("a.csv", f"id,title,abstract,JEL 1,JEL 2,JEL 3\n{ROW},E52,G21,"),
        ("a.csv", f"id,title,abstract,code,split\n{ROW},E52,test\n{ROW},G21,test"),
        ("a.csv", f"id,title,abstract,code\n{ROW},E52\n007,,,G21"),
        ("a.csv", f"id,title,abstract,code\n{ROW},E52\n,,,G21"),
    ],
)
def test_build_dataset_reads_same_document_from_each_format(write_file, name, content):
    assert get_rows(build_test_dataset(write_file(name, content))) == [EXPECTED_ROW]


@pytest.mark.parametrize(
    ("name", "content", "line_numbers"), [("a.ris", RIS, [3, 14]), ("a.bib", BIBTEX, [2, 8])]
)
def test_read_documents_keeps_reference_with_missing_end_tag_or_duplicate_key(
    write_file, name, content, line_numbers
):
    titles = read_documents(resolve_source(write_file(name, content * 2))).rows["title"]
    assert titles.to_dict() == {(name, number): "Crédit & Banks" for number in line_numbers}


def test_build_dataset_skips_unreadable_and_unrelated_archive_files(write_file):
    write_file("abc/abcarch.rdf", "Template-Type: ReDIF-Archive 1.0\nName: An archive\n")
    write_file("abc/wpaper/1.rdf", REDIF)
    write_file("abc/wpaper/2.rdf.gz", b"not gzip")
    write_file("abc/wpaper/3.rdf", "Template-Type: ReDIF-Paper 1.0\nTitle: Wages\nHandle: 008\n")
    write_file("abc/wpaper/4.rdf", "<html>Not found</html>")
    for name in ("wpaper/1.pdf", "wpaper/._1.rdf", "index.html", ".git/1.rdf", "index.csv"):
        path = write_file(f"abc/{name}", REDIF)
    dataset = build_test_dataset(path.parent)
    assert dataset.name == "abc"
    assert get_rows(dataset) == [EXPECTED_ROW]
    assert [name for name, count in dataset.report["files"].items() if count] == [
        "wpaper/1.rdf",
        "wpaper/3.rdf",
    ]
    assert list(dataset.report["left_out"]) == ["wpaper/2.rdf.gz", "wpaper/4.rdf, line 1"]
    assert dataset.changes.to_numpy().tolist() == [
        ["wpaper/1.rdf", 1, "007", "repaired", "codes respelled or retired", "E520 -> E52"],
        ["wpaper/1.rdf", 1, "007", "repaired", "translation cut", "es"],
        ["wpaper/3.rdf", 1, "008", "dropped", "unlabelled", ""],
    ]


def test_build_dataset_uses_columns_option_and_reports_ignored_columns(write_file, caplog):
    caplog.set_level("INFO", "hdlflow")
    path = write_file("a.csv", f'id,"Name, full",Description,Main,Other,split\n{ROW},E52,G21,yes')
    option = "title=name, full,abstract=Description, labels=Main,labels=Other,split="
    dataset = build_test_dataset(path, parse_columns(option))
    log_read_report(dataset.name, dataset.report)
    assert get_rows(dataset) == [EXPECTED_ROW]
    assert "Description, Main, Other; ignoring split" in caplog.text


def test_build_dataset_builds_taxonomy_from_paths(write_file):
    dataset = build_test_dataset(
        write_file("a.csv", "text,category\nLenses,Science/Physics/Optics\nOil,Arts")
    )
    assert dataset.taxonomy.depth == 3
    assert dataset.documents["labels"].tolist() == [["Science/Physics/Optics"], ["Arts"]]


def test_build_dataset_uses_keywords_as_labels_under_custom_taxonomy(write_file):
    path = write_file("a.bib", "@misc{a, title={Night}, keywords={owl, dark, forests}}")
    dataset = build_test_dataset(path, taxonomy=toy.TAXONOMY)
    assert get_rows(dataset) == [["a", "Night", ["owl"]]]
    assert dataset.report["unknown_labels"] == {"dark": 1, "forests": 1}


@pytest.mark.parametrize(
    "content",
    [
        "5, 32 8:1 18:2\n5 81:1 8:2\n",
        "Id,Data\n1,5,32 8:1  18:2\n\n2,5 81:1 8:2",
        "Data\n5,32 8:1 18:2\n5 81:1 8:2",
    ],
)
def test_read_documents_parses_lshtc_variants(write_file, content):
    table = read_documents(resolve_source(write_file("train.csv", content))).rows
    assert table["labels"].tolist() == [["5", "32"], ["5"]]
    assert [cell.split() for cell in table["sparse_features"]] == [["8:1", "18:2"], ["81:1", "8:2"]]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", "", None, "contains no documents"),
        ("a.rdf", "<?xml version='1.0'?><rdf:RDF/>", None, "is not ReDIF"),
        ("a.csv", "x,y\n1,2\n", None, "It has: x, y. Name them with `columns`"),
        ("a.csv", "title,field\nWages,J31\n", None, "no label column"),
        (
            "a.csv",
            "title,field\nWages,J31\n",
            ["labels=jel"],
            "no column 'jel'. It has: title, field",
        ),
        ("a.csv", "title,jel\nWages,110; 440\n", None, "not in the taxonomy, such as '110'"),
        ("a.csv", f"title,jel\n\n{'a' * 201},J31\n", None, r"a.csv, row 3: `title` has 201"),
        ("a.jsonl", '{"id": 1, "title": {"en": "Wages"}}', None, "must be text, not dict"),
        ("a.bib", "\n@article{a, title={Wages}\n", None, "line 2: this entry"),
        ("a.svm", "1 8:1\n2 8:x\n", None, "row 2: `sparse_features` must be index:value pairs"),
        ("a.svm", "1 8:1\nowl 8:1\n", None, "line 2, must have labels and then features"),
    ],
)
def test_build_dataset_error_names_cause(write_file, monkeypatch, name, content, columns, message):
    monkeypatch.setattr("hdlflow.corpus.documents.MAX_TEXT_LENGTH", 200)
    with pytest.raises(InputError, match=message):
        build_test_dataset(write_file(name, content), columns)


class FlakyHandler(SimpleHTTPRequestHandler):
    """Responds to the first request with status 503."""

    def do_GET(self):
        self.server.request_count += 1
        if self.server.request_count == 1:
            self.send_error(503)
        else:
            super().do_GET()


def test_nber_download_is_retried_validated_and_cached(write_file, empty_cache, monkeypatch):
    with write_file("site/ref.tsv", "").open("w") as table:
        table.write("paper\tauthor\ttitle\tissue_date\n")
        table.write('w1\tA\t"Banks\t2020-01-02\nc2\tB\tA chapter\tNULL\nw3\tC\tWages"\tNULL\n')
    write_file("site/abs.tsv", f"paper\tabstract\nw1\t{ENGLISH[:30]}\n{ENGLISH[30:]}\nw3\tNULL\n")
    site = write_file("site/jel.tsv", "<html>Please log in</html>").parent
    with HTTPServer(("127.0.0.1", 0), partial(FlakyHandler, directory=site)) as server:
        server.request_count = 0
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HDLFLOW_NBER_URL", f"http://127.0.0.1:{server.server_port}/")
        with pytest.raises(InputError, match=r"jel\.tsv is not NBER's table"):
            build_test_dataset("nber")
        write_file("site/jel.tsv", "paper\tjel\nw1\tE52\nc2\tJ31\nw1\tG21\nw3\tJ\nw3\t820\n")
        dataset = build_test_dataset("nber")
        server.shutdown()
    expected = [["w1", '"Banks', *EXPECTED_ROW[2:]], ["w3", 'Wages"', "", ["J"]]]
    assert dataset.name == "nber"
    assert get_rows(dataset) == expected
    assert get_rows(build_test_dataset("nber")) == expected
    assert get_rows(build_test_dataset(site)) == expected

    monkeypatch.setenv("HDLFLOW_CACHE", str(empty_cache / "other"))
    monkeypatch.setattr("hdlflow.io.remote.DOWNLOAD_RETRIES", 0)
    with pytest.raises(InputError, match=r"ref.tsv \(no connection\). Check the network, or save"):
        build_test_dataset("nber")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("overflow.csv", "title,jel,,\nWages,E52,G21,\n"),
        ("r.csv", 'title,jel\nWages,"c(""E52"", ""G21"")"\nNo codes,character(0)\n'),
        ("objects.json", '[{"title": "Wages", "jel": [{"Code": "E52"}, {"code": "G21"}]}]'),
        ("scopus.csv", "title,Author Keywords,Index Keywords\nWages,E52,banks; G21\n"),
    ],
)
def test_build_dataset_reads_label_cells_of_other_programs(write_file, name, content):
    assert get_rows(build_test_dataset(write_file(name, content))) == [
        ["1", "Wages", ["E52", "G21"]]
    ]


def test_build_dataset_concatenates_matching_worksheets_and_reports_others(tmp_path):
    sheets = {
        "2025": {"id": ["a"], "title": ["Wages"], "JEL": ["J31"]},
        "2026": {"Title": ["Banks"], "JEL codes": ["G21"]},
        "Key": {"code": ["J31", "G21"], "description": ["Wage Level", "Banks"]},
    }
    path = tmp_path / "a.xlsx"
    with pd.ExcelWriter(path) as workbook:
        for name, columns in sheets.items():
            pd.DataFrame(columns).to_excel(workbook, sheet_name=name, index=False)
    dataset = build_test_dataset(path)
    assert get_rows(dataset) == [["a", "Wages", ["J31"]], ["2", "Banks", ["G21"]]]
    assert list(dataset.report["left_out"].values()) == [
        "a.xlsx [Key] has different columns (2 rows)."
    ]


def test_read_documents_keeps_unnamed_columns_only_if_not_empty(write_file):
    path = write_file("a.csv", ",title,,note,\n0,Wages,,old,\n")
    assert list(read_documents(resolve_source(path), keep_all=True).table) == [
        "column 1",
        "title",
        "note",
    ]


def test_read_documents_does_not_split_single_column_at_commas(write_file):
    path = write_file("a.csv", 'title\nWages, prices; rents\n"Banks, again"\n')
    titles = read_documents(resolve_source(path)).rows["title"].tolist()
    assert titles == ["Wages, prices; rents", "Banks, again"]


def test_build_dataset_groups_short_duplicates_with_different_labels(write_file):
    lines = "title,jel\nAnnual Report 2019,E52\nAnnual Report 2020,G21\nAnnual report,E52\n"
    documents = build_test_dataset(write_file("a.csv", lines)).documents
    assert documents["labels"].tolist() == [["E52"], ["G21"]]
    assert documents["paper"].nunique() == 1


def test_dataframe_source_gives_same_dataset_as_its_file(tmp_path):
    path = tmp_path / "sample.parquet"
    pd.read_json(SAMPLE_PATH, lines=True).to_parquet(path)
    dataset = build_test_dataset(pd.read_parquet(path))
    assert dataset.name == "dataframe"
    assert dataset.digest == build_test_dataset(path).digest


@pytest.mark.parametrize("container", [list, tuple, set, np.array, "; ".join])
def test_dataframe_source_reads_label_containers(container):
    frame = pd.DataFrame({"Headline": ["Wages", None], "JEL": [container(["E52", "G21"]), np.nan]})
    dataset = build_test_dataset(frame, ["title=Headline"])
    assert get_rows(dataset) == [["1", "Wages", ["E52", "G21"]]]
    assert dataset.changes.to_numpy().tolist() == [["dataframe", 2, "2", "dropped", "no text", ""]]


def test_dataframe_source_reads_named_index_as_column():
    frame = pd.DataFrame({"id": ["x"], "title": ["Wages"], "jel": ["J31"]}).set_index("id")
    assert get_rows(build_test_dataset(frame)) == [["x", "Wages", ["J31"]]]


def test_dataframe_source_digest_depends_only_on_content():
    def compute_digest(**columns):
        return resolve_source(pd.DataFrame(columns)).compute_digest()

    digest = compute_digest(title=["Wages"], jel=[["J31"]])
    assert compute_digest(title=["Wages"], jel=[np.array(["J31"])]) == digest
    assert compute_digest(title=["Wages"], jel=[["J32"]]) != digest
    assert compute_digest(text=["Wages"], jel=[["J31"]]) != digest


def test_dataframe_source_is_read_in_batches(monkeypatch):
    monkeypatch.setattr("hdlflow.corpus.reading.BATCH_SIZE", 2)
    batches = DocumentBatches(resolve_source(pd.DataFrame({"title": list("abc")})), None, None)
    assert batches.row_count == 3
    assert [batch.rows["id"].tolist() for batch in batches] == [["1", "2"], ["3"]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "dataframe contains no documents"),
        ({"title": []}, "dataframe has no documents"),
        ({"year": [2020]}, "dataframe has no column `title`"),
        ({"title": ["Wages", {"en": "Banks"}]}, "dataframe, row 2: `title` must be text"),
    ],
)
def test_dataframe_source_error_names_cause(columns, message):
    with pytest.raises(InputError, match=message):
        build_test_dataset(pd.DataFrame(columns))


def test_source_input_paths_are_its_files(write_file):
    path = write_file("a.csv", "title\nWages")
    assert resolve_source(path).input_paths == [path]
    assert resolve_source(pd.read_csv(path)).input_paths == []
