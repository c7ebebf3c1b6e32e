"""The tagged export formats of reference managers and databases: RIS, MEDLINE, Web of Science."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

import rispy

from hdlflow.corpus.formats.base import (
    LineFormat,
    ReadOnlyFormat,
    ReadResult,
    get_line_ending,
    unwrap_lines,
)
from hdlflow.io.content import FileContent
from hdlflow.io.records import ColumnSelection, Record, RecordSource

_TAGGED_LINE = re.compile(r"([A-Z][A-Z0-9])(?:(\s\s)[-–]|\s[-–](?!\S))(.*)")
_END_LINE = "ER  - "
_YEAR = re.compile(r"[0-9]{4}")
_MONTH_NAME = re.compile(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")
_PROSE_FIELDS = {"AB": "abstract", "N2": "notes_abstract"}
_LEGACY_FIELDS = {"title": "primary_title", "abstract": "notes_abstract"}
_TAGS_BY_FIELD = {name: tag for tag, name in rispy.TAG_KEY_MAPPING.items()}


class _LenientParser(rispy.RisParser):
    """Also accepts one space before the dash, and treats "UK - " as a continuation line."""

    def parse_line(self, line: str) -> Any:
        match = _TAGGED_LINE.match(line)
        if match and match[1] != self.UNKNOWN_TAG and (match[2] or match[1] in self.mapping):
            return match[1], match[3].strip()
        return None, line.strip()


_PARSER = _LenientParser(
    list_tags=[*rispy.LIST_TYPE_TAGS, *_PROSE_FIELDS], delimiter_tags_mapping={}
)


class RisFormat(LineFormat):
    """RIS files. Labels are written to the LB tag by default, and no other line changes."""

    suffixes = (".ris",)
    start_pattern = re.compile(r"TY\s{1,2}[-–]")

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        return [RecordSource(content.name, _iter_records(content.iter_lines()))]

    def replace_labels(self, lines: list[str], keys: Sequence[str], labels: str) -> list[str]:
        label_tags = [_TAGS_BY_FIELD.get(name, name) for name in keys or ["label"]]
        output: list[str] = []
        tag_indices, is_label_field = [], False
        for line in lines:
            if tag := _PARSER.parse_line(line.lstrip("\ufeff"))[0]:
                is_label_field = tag in label_tags
                if not is_label_field:
                    tag_indices.append(len(output))
            if not (is_label_field and line.strip()):
                output.append(line)
        if labels:
            # Inserting directly before a tag cannot split a wrapped value.
            index = tag_indices[1] if len(tag_indices) > 1 else 0
            output.insert(index, f"{label_tags[0]}  - {labels}{get_line_ending(lines[0]) or '\n'}")
        return output


class _TaggedFormat(ReadOnlyFormat):
    """A format with one tag at the start of each field.

    A subclass sets `line_pattern`, which captures a tag and its value; `start_tag`, which starts a
    record; and `column_names` by tag. Repeated tags in `list_tags` form a list.
    """

    line_pattern: re.Pattern[str]
    start_tag: str
    column_names: ClassVar[dict[str, str]]
    list_tags: tuple[str, ...] = ()

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        tags = [match[1] for match in map(self.line_pattern.match, first_lines) if match]
        return self.start_tag in tags[:3] and len(tags) > 1 and suffix not in (".csv", ".tsv")

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        return [RecordSource(content.name, self._iter_records(content))]

    def _iter_records(self, content: FileContent) -> Iterator[Record]:
        start = 0
        fields: list[list[str]] = []
        for number, line in content.iter_nonblank_lines():
            match = self.line_pattern.match(line)
            if match and match[1] == self.start_tag:
                if start:
                    yield start, self._to_record(fields)
                start, fields = number, []
            if match:
                fields.append([match[1], match[2] or ""])
            elif fields:
                fields[-1].append(line)
        if start:
            yield start, self._to_record(fields)

    def _to_record(self, fields: list[list[str]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for tag, *lines in fields:
            name, value = self.column_names.get(tag), " ".join(map(str.strip, lines))
            if name and tag in self.list_tags:
                record.setdefault(name, []).append(value)
            elif name:
                record.setdefault(name, value)
        return record


class MedlineFormat(_TaggedFormat):
    """PubMed's export. The labels are the MeSH headings."""

    suffixes = (".nbib", ".medline")
    line_pattern = re.compile(r"(?=.{4}[-–])([A-Z]{2,4})\s*[-–]\s?(.*)")
    start_tag = "PMID"
    list_tags = ("MH", "OT")
    column_names: ClassVar = {
        "PMID": "id",
        "TI": "title",
        "BTI": "document_title",
        "AB": "abstract",
        "MH": "subjects",
        "OT": "keywords",
        "DP": "date",
    }

    def _to_record(self, fields: list[list[str]]) -> dict[str, Any]:
        record = super()._to_record(fields)
        # In *Music/education, the asterisk marks a major topic, and a slash starts a qualifier.
        headings = [text.partition("/")[0].strip("* ") for text in record.get("subjects", ())]
        return record | {"subjects": headings or None}


class WosFormat(_TaggedFormat):
    """The tagged export of Web of Science. The labels are its categories."""

    suffixes = (".ciw", ".isi")
    line_pattern = re.compile(r"([A-Z][A-Z0-9])(?:[^\S\t](?!\s[-–])(.*))?$")
    start_tag = "PT"
    column_names: ClassVar = {
        "UT": "id",
        "TI": "title",
        "AB": "abstract",
        "WC": "wos_categories",
        "SC": "research_areas",
        "DE": "author_keywords",
        "ID": "keywords_plus",
        "PY": "year",
    }


class WosTableFormat(ReadOnlyFormat):
    """The tab-delimited export of Web of Science, whose header has the tags of `WosFormat`."""

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        return bool(first_lines) and {"PT", "TI"} <= set(first_lines[0].strip().split("\t"))

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        # Cells are not quoted, and each line but the header ends in an extra tab.
        lines = content.iter_nonblank_lines()
        header = next(lines)[1].strip().split("\t")
        # A tag that `columns` names keeps its name. ID is Keywords Plus, and not an id.
        names = [
            tag if tag != "ID" and selection.is_named(tag) else WosFormat.column_names.get(tag, tag)
            for tag in header
        ]
        rows = ((number, line.rstrip("\n").split("\t")) for number, line in lines)
        records = (
            (number, dict(zip(names, cells, strict=False)))
            for number, cells in rows
            if cells[: len(header)] != header
        )
        return [RecordSource(content.name, records, names)]


def _iter_records(lines: Iterable[str]) -> Iterator[Record]:
    for number, reference in _split_references(lines):
        (record,) = _PARSER.parse_lines(iter(reference))
        for name in record.keys() & _PROSE_FIELDS.values():
            record[name] = unwrap_lines(record[name])
        unknown_tags = record.pop("unknown_tag", {})
        record |= {tag: " ".join(values) for tag, values in unknown_tags.items() if tag}
        for name, legacy_name in _LEGACY_FIELDS.items():
            if not record.get(name):
                record[name] = record.pop(legacy_name, None)
        # In a whole book, BT is the title. In a chapter, it is that of the book.
        if not record["title"] and record.get("type_of_reference") in ("BOOK", "EDBOOK", "UNPB"):
            record["title"] = record.pop("BT", None)
        year = record.get("year") or record.get("publication_year")
        if year and record.get("date") and not _YEAR.search(record["date"]):
            record["date"] = _join_date(year, record["date"])
        yield number, {name: _strip_value(value) for name, value in record.items()}


def _join_date(year: str, date_without_year: str) -> str:
    """Return `year`, with the month if `date_without_year` names one, as in "Mar 15"."""
    month = _MONTH_NAME.search(date_without_year)
    return f"{month[0]} {year[:4]}" if month else year[:4]


def _strip_value(value: Any) -> Any:
    return list(filter(None, value)) if isinstance(value, list) else value and value.strip()


def _split_references(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the lines of each reference.

    rispy reports no line numbers, and it drops a reference that lacks its start or end tag.
    """
    start = 0
    reference: list[str] = []
    for number, line in enumerate(chain(lines, [_END_LINE]), start=1):
        tag, value = _PARSER.parse_line(line)
        if reference and tag in (_PARSER.START_TAG, _PARSER.END_TAG):
            yield start, [*reference, _END_LINE]
            reference = []
        if tag == _PARSER.START_TAG:
            start, reference = number, [f"TY  - {value}"]
        elif reference:
            reference.append(line)
        elif tag and tag != _PARSER.END_TAG:
            start, reference = number, ["TY  - ", line]
