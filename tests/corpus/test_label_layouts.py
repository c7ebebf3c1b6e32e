"""Label, document and taxonomy layouts: the manual's examples, ambiguous files and properties."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.label_layouts import read_labeled_documents
from hdlflow.corpus.labeling import parse_row_labels
from hdlflow.corpus.preparation import build_dataset
from hdlflow.corpus.reading import read_documents
from hdlflow.corpus.sources import resolve_source
from hdlflow.errors import InputError
from hdlflow.options import LabelOptions
from hdlflow.taxonomy.hierarchy import Taxonomy
from hdlflow.taxonomy.readers import load_taxonomy

MANUAL = (Path(__file__).parents[2] / "docs/guides/layouts.md").read_text()
TAXONOMY = Taxonomy([("1", "", "Science"), ("11", "1", "Physics"), ("12", "1", "Biology")])
EXPECTED_LABELS = {"Lasers": ["11"], "Genes": ["12"]}
VARIATIONS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "blank_lines": lambda text: f"\n{text}\n\n".encode(),
    "no_final_newline": lambda text: text.rstrip("\n").encode(),
}
WORDS = st.text("abcdefghijklmnopqrstuvwxyzé", min_size=3, max_size=8).map("w{}".format)
SENTENCES = st.lists(WORDS, min_size=1, max_size=6).map(" ".join)
DOCUMENTS = st.lists(
    st.tuples(SENTENCES, st.lists(st.sampled_from(["11", "12"]), min_size=1, unique=True)),
    min_size=1,
    max_size=6,
)
SERIALIZERS = {
    "fasttext.txt": lambda text, ids: " ".join([*(f"__label__{id_}" for id_ in ids), text]),
    "annif.tsv": lambda text, ids: f"{text}\t" + " ".join(f"<http://a.org/{id_}>" for id_ in ids),
    "medline.ris": lambda text, ids: "\n".join(
        ["PMID- 1", "TI  - " + text.replace(" ", "\n      "), *(f"MH  - {id_}" for id_ in ids)]
    ),
    "wos.txt": lambda text, ids: f"PT J\nTI {text.replace(' ', '\n   ')}\nWC {'; '.join(ids)}\nER",
}


def get_examples(*section_names):
    """Return a pytest parameter (heading, suffix, content) for each example in those sections."""
    sections = [part for part in MANUAL.split("\n## ") if part.startswith(section_names)]
    pattern = re.compile(r"^### (.*?)$.*?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
    examples = [match for section in sections for match in pattern.findall(section)]
    return [pytest.param(*example, id=example[0]) for example in examples]


def read_labels(path, taxonomy=TAXONOMY):
    """Return the text and the node ids, without Science, of each document."""
    rows = read_labeled_documents(resolve_source(path), None, taxonomy).rows
    texts = rows["text" if "text" in rows else "title"]
    labels = [set(row.parsed.node_ids or ()) - {"1"} for row in parse_row_labels(rows, taxonomy)]
    return list(zip(texts, map(sorted, labels), strict=True))


def build_from_labels(path, **options):
    source, label_options = resolve_source(path), LabelOptions(**options)
    return build_dataset(source, None, None, "any", allow_paths=True, label_options=label_options)


def write_labels(write_file, cells):
    records = [{"text": f"Document w{row}", "labels": cell} for row, cell in enumerate(cells)]
    return write_file("a.jsonl", "\n".join(map(json.dumps, records)))


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize(("heading", "suffix", "content"), get_examples("Labels", "Documents"))
def test_document_example_is_read(tmp_path, heading, suffix, content, variation):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(VARIATIONS[variation](content))
    if "taxonomy=paths" in heading:
        assert build_from_labels(path).documents["labels"].map(list).tolist() == [["0"], ["1"]]
    else:
        assert read_labels(path) == [item for item in EXPECTED_LABELS.items() if item[0] in content]


@pytest.mark.parametrize("variation", VARIATIONS)
@pytest.mark.parametrize(("heading", "suffix", "content"), get_examples("Taxonomies"))
def test_taxonomy_example_is_read(tmp_path, heading, suffix, content, variation):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(VARIATIONS[variation](content))
    taxonomy_format = next(iter(re.findall(r"taxonomy_format=(\w+)", heading)), None)
    if taxonomy_format:
        with pytest.raises(InputError, match="taxonomy_format"):
            load_taxonomy(path)
    taxonomy = load_taxonomy(path, taxonomy_format=taxonomy_format)
    names = dict(zip(taxonomy.ids, taxonomy.names, strict=True))
    edges = {(name, names.get(parent)) for _, parent, name in taxonomy.to_rows()}
    if heading == "Flat list":
        assert edges == {("Physics", None), ("Biology", None)}
    else:
        assert edges == {("Science", None), ("Physics", "Science")}


@pytest.mark.parametrize(
    ("cells", "option", "value", "expected"),
    [
        (["a,b", "a,c", "b,c"], "label_separator", ",", ["a", "b"]),
        (["a,b", *"abababab"], "label_separator", ",", ["a", "b"]),
        (["a b", "a", "b"], "label_separator", " ", ["a", "b"]),
        ([["a", "b"], ["a", "c"]], "label_format", "levels", ["a/b"]),
        ([["a", "b"], ["a", "c"]], "label_format", "list", ["a", "b"]),
    ],
)
def test_ambiguous_labels_name_their_option(write_file, cells, option, value, expected):
    path = write_labels(write_file, cells)
    with pytest.raises(InputError, match=option):
        build_from_labels(path)
    assert list(build_from_labels(path, **{option: value}).documents["labels"][0]) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["a"] * 30, "have the same labels"),
        ([f"a{row}" for row in range(30)], "labels that no other has"),
        (["http://example.org/a/1", "http://example.org/a/2"], "is a URI, not a path"),
    ],
)
def test_implausible_labels_are_rejected(write_file, cells, message):
    with pytest.raises(InputError, match=message):
        build_from_labels(write_labels(write_file, cells))


@pytest.mark.parametrize(
    "content",
    [
        "text,labels,subjects\nLasers,,11\nGenes,,12\n",
        "text,labels,Physics,Biology\nLasers,,1,0\nGenes,,0,1\n",
        "text,labels,Cat1,Cat2\nLasers,,Science,Physics\nGenes,,Science,Biology\n",
    ],
)
def test_empty_label_column_does_not_hide_others(write_file, content):
    assert dict(read_labels(write_file("a.csv", content))) == EXPECTED_LABELS


def test_invalid_indicator_cell_is_named(write_file):
    path = write_file("a.csv", "text,Science,Physics,Biology\na,1,1,0\nb,1,#REF!,1\nc,1,0,1\n")
    with pytest.raises(InputError, match="row 3: Physics must be 0 or 1"):
        read_labels(path)


def test_level_table_ignores_title_and_letter_case(write_file):
    path = write_file("a.csv", "Subjects 2026\n\nLevel 1,Level 2\nArts,Music\nARTS,Dance\n")
    assert set(load_taxonomy(path).ids) == {"Arts", "Arts/Music", "Arts/Dance"}


@pytest.mark.parametrize(
    ("content", "taxonomy_format", "expected_parents"),
    [
        ("code\n1\n1.1\n1.10\n10\n", "prefixes", {"1": "", "1.1": "1", "1.10": "1", "10": ""}),
        ("code\nE1\nE1.1\nE1.10\n", "prefixes", {"E1": "", "E1.1": "E1", "E1.10": "E1.1"}),
        ("1,Arts,,\n2,Arts,Music,\n", "levels", {"1": "", "2": "1"}),
        ("Level 1 Name,Level 2 Name\nArts,Music\n", None, {"Arts": "", "Arts/Music": "Arts"}),
        ("<http://a.org/p1>\tArts\t50.1\n", None, {"http://a.org/p1": ""}),
    ],
)
def test_taxonomy_has_expected_parents(write_file, content, taxonomy_format, expected_parents):
    taxonomy = load_taxonomy(write_file("a.csv", content), taxonomy_format=taxonomy_format)
    assert {node_id: parent for node_id, parent, _ in taxonomy.to_rows()} == expected_parents


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.nbib", "PMID- 1\nTI  - Lasers\nMH  - *Physics/*methods/history\n", "Physics"),
        ("a.csv", "text,category,subcategory\nLasers,Science,Physics\n", "Science/Physics"),
    ],
)
def test_labels_define_taxonomy(write_file, name, content, expected):
    assert list(build_from_labels(write_file(name, content)).documents["labels"][0]) == [expected]


def test_directory_with_texts_and_table_is_ambiguous(write_file, tmp_path):
    for name in ("a.txt", "b.txt", "nested/c.txt"):
        write_file(name, "Lasers")
    assert len(read_documents(resolve_source(tmp_path), None).rows) == 3
    write_file("predictions.csv", "text\nLasers\n")
    with pytest.raises(InputError, match=r"both \.txt files and predictions\.csv"):
        resolve_source(tmp_path)


def test_code_without_leading_zeros_is_resolved(write_file):
    taxonomy = Taxonomy([("004", "", "Computing"), ("530", "", "Physics")])
    path = write_file("a.csv", "text,labels\nBits,4\n")
    assert read_labels(path, taxonomy) == [("Bits", ["004"])]


def test_deprecated_concept_and_synonym_survive_storage(write_file):
    vocabulary = """
        @prefix skos: <http://www.w3.org/2004/02/skos/core#> .
        @prefix xl: <http://www.w3.org/2008/05/skos-xl#> .
        @prefix : <http://example.org/> .
        :1 a skos:Concept; skos:prefLabel "Science" .
        :11 skos:broaderTransitive :1; xl:prefLabel [xl:literalForm "Physics"] .
        :12 skos:broader :1; skos:prefLabel "Biology"; skos:altLabel "Life science" .
        :99 a skos:Concept; <http://www.w3.org/2002/07/owl#deprecated> true;
            <http://purl.org/dc/terms/isReplacedBy> :11 .
    """
    manifest = load_taxonomy(write_file("a.ttl", vocabulary)).to_manifest()
    taxonomy = Taxonomy.from_manifest(json.loads(json.dumps(manifest)))
    assert taxonomy.to_rows() == TAXONOMY.to_rows()
    path = write_file("a.csv", "text,labels\nLasers,<http://example.org/99>\nGenes,life science\n")
    assert dict(read_labels(path, taxonomy)) == EXPECTED_LABELS


def test_directory_of_texts_is_read_with_its_label_files(tmp_path):
    for text, (node_id,) in EXPECTED_LABELS.items():
        (tmp_path / f"{text}.txt").write_text(text)
        (tmp_path / f"{text}.tsv").write_text(f"<http://example.org/{node_id}>\tA name\n")
    assert dict(read_labels(tmp_path)) == EXPECTED_LABELS


def test_directory_of_splits_declares_them(tmp_path):
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.csv").write_text(f"text,labels\n{name},11\n")
    rows = read_documents(resolve_source(tmp_path), None).rows
    expected = {"train": "train", "dev": "validation", "test": "test"}
    assert dict(zip(rows["text"], rows["split"], strict=True)) == expected


def test_line_in_quoted_cell_is_not_the_header(write_file):
    path = write_file("a.csv", 'text,note\nLasers,"see\ntitle,abstract,labels\nabove"\nGenes,x\n')
    assert read_documents(resolve_source(path), None).rows["text"].tolist() == ["Lasers", "Genes"]


def test_bibtex_keeps_text_and_reports_malformed_entry(write_file):
    entries = r"""@string{x = "Optics"}
        @book{a, title = x # { of \texttt{lasers}}, subtitle = {A \mbox{primer}}}
        @book{b, title = {Unclosed
        @book{c, title = {Genes}}"""
    documents = read_documents(resolve_source(write_file("a.bib", entries)), None)
    assert documents.rows["title"].tolist() == ["Optics of lasers: A primer", "Genes"]
    assert "line 3" in str(documents.read_report)


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.pdf", "%PDF-1.7", "a PDF"),
        ("a.xml", '<collection xmlns="http://www.loc.gov/MARC21/slim"/>', "MARCXML"),
        ("a.obo", "format-version: 1.2\n", "OBO"),
    ],
)
def test_unsupported_format_is_named(write_file, name, content, format_name):
    path = write_file(name, content)
    for read in (read_labels, load_taxonomy):
        with pytest.raises(InputError, match=f"is {format_name}, which is not supported"):
            read(path)


@pytest.mark.parametrize("name", SERIALIZERS)
@given(documents=DOCUMENTS)
def test_written_documents_are_read_back(tmp_path_factory, name, documents):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text("\n".join(SERIALIZERS[name](*document) for document in documents))
    assert read_labels(path) == [(text, sorted(ids)) for text, ids in documents]


@given(st.lists(st.lists(WORDS, min_size=2, max_size=4), min_size=1, max_size=8))
def test_taxonomy_of_paths_has_every_prefix(tmp_path_factory, node_paths):
    path = tmp_path_factory.getbasetemp() / "paths.txt"
    path.write_text("\n".join(map(" > ".join, node_paths)))
    prefixes = {"/".join(row[: end + 1]) for row in node_paths for end in range(len(row))}
    assert set(load_taxonomy(path).ids) == prefixes
