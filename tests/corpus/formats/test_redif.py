import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hdlflow.corpus.formats.redif import RedifFormat, parse_documents
from hdlflow.io.content import open_content

ARCHIVE = """\
# A comment
Template-Type: ReDIF-Series 1.0
Classification-JEL: A1

template-type: ReDIF-Chapter 1.0
Book-Title: A Handbook
Author-Name: One
Author-Name: Two

TITLE:Café “prices”
Abstract: Cafés pass on the costs of three kinds of
Regulations: hours, wages and rents. Our data are at
http://example.org and
  Title: is no field here.
# Nor is this part of it.

A second paragraph.
Classification-JEL: L83,
K2
Misspelt-Field: dropped from the codes
Handle:
RePEc:abc:def:
 1
"""
CHAPTER = {
    "Template-Type": "ReDIF-Chapter 1.0",
    "Book-Title": "A Handbook",
    "Author-Name": "One; Two",
    "Title": "Café “prices”",
    "Abstract": "Cafés pass on the costs of three kinds of Regulations: hours, wages and rents. "
    "Our data are at http://example.org and Title: is no field here.\nA second paragraph.",
    "Classification-JEL": "L83, K2",
    "Misspelt-Field": "dropped from the codes",
    "Handle": "RePEc:abc:def:1",
}
CHAPTER_LINE_NUMBER = 5
PAPER_HEADER = "Template-Type: ReDIF-Paper 1.0\n"
WORDS = st.sampled_from(["wages", "Results:", "http://a.b", "é", "rise.", "X:y", "Book:"])
TEXTS = st.lists(WORDS, min_size=1, max_size=30).map(" ".join)
PAPERS = st.fixed_dictionaries({"Title": TEXTS, "Abstract": TEXTS, "Note": TEXTS})
ARBITRARY_LINES = st.sampled_from([PAPER_HEADER, *ARCHIVE.splitlines()[5:], ":", ""])
FIELD_LINES = st.sampled_from(
    ["Abstract: a", " more", "", "# note", "Classification-JEL: G21", "Handle: h", "Word: b"]
)


@pytest.fixture(scope="module")
def read_records(tmp_path_factory):
    path = tmp_path_factory.mktemp("redif") / "a.rdf"

    def read_records(data):
        path.write_bytes(data)
        return list(next(RedifFormat().read_records(open_content(path), None)).records)

    return read_records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_read_records_skips_metadata_and_unwraps_lines(read_records, encoding, line_ending):
    data = ARCHIVE.replace("\n", line_ending).encode(encoding)
    assert read_records(data) == [(CHAPTER_LINE_NUMBER, CHAPTER)]


def test_read_records_does_not_split_at_unicode_separators(read_records):
    text = f"{PAPER_HEADER}Title: Wages\x85Year: 1\u2028Year: 2 in the café"
    [(_, record)] = read_records(text.encode())
    assert record.keys() == {"Template-Type", "Title"}


@given(papers=st.lists(PAPERS, max_size=4), rng=st.randoms())
def test_read_records_round_trips_any_wrapping(read_records, papers, rng):
    text = ""
    for paper in papers:
        text += PAPER_HEADER
        for name, value in rng.sample(list(paper.items()), len(paper)):
            prefix = rng.choice([name, name.upper(), name.lower()]) + rng.choice([":", ": "])
            for line in textwrap.wrap(value, rng.randint(12, 60)):
                text += prefix + line + rng.choice(["\n", "\r\n", "\r", "\n\n", "\n#\n"])
                prefix = rng.choice(["", " ", "\t"])
    records = [record for _, record in read_records(text.encode("utf-8-sig"))]
    actual = [{name: " ".join(record[name].split()) for name in papers[0]} for record in records]
    assert actual == papers


@given(st.lists(ARBITRARY_LINES | st.text(max_size=9)))
def test_parse_documents_gives_record_or_error_for_each_template(lines):
    starts = [number for number, line in enumerate(lines, start=1) if line == PAPER_HEADER]
    errors = {}
    record_starts = [number for number, _ in parse_documents(lines, errors)]
    assert [number for number in sorted([*record_starts, *errors]) if number in starts] == starts
    assert set(record_starts) <= set(starts)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<html>Not found</html>", "is not ReDIF"),
        (f"Title: A\nHandle: 1\n{PAPER_HEADER}", "a record without a Template-Type"),
        (f"{PAPER_HEADER}Title: A\nHandle: 1\n\nTitle: B\nHandle: 2", "several papers"),
        ("Template-Type: ReDIF-Software 1.0\nTitle: A", "is a 'ReDIF-Software 1.0'"),
    ],
)
def test_parse_documents_reports_unreadable_template(text, message):
    errors = {}
    assert not any("Title" in record for _, record in parse_documents(text.splitlines(), errors))
    assert message in errors[1]


@given(st.lists(FIELD_LINES), st.sampled_from(["", "E58"]), st.sampled_from(["", "\n"]))
def test_replace_labels_changes_no_other_field(field_lines, labels, final_line_ending):
    text = PAPER_HEADER + "\n".join(["Title: t", *field_lines]) + final_line_ending
    relabeled = "".join(RedifFormat().replace_labels(text.splitlines(keepends=True), [], labels))
    _, before = next(parse_documents(text.splitlines(), {}))
    _, after = next(parse_documents(relabeled.splitlines(), {}))
    before.pop("Classification-JEL", None)
    assert after.pop("Classification-JEL", "") == labels
    assert after == before
