"""ReDIF, the metadata format of RePEc archives. A template is one record."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from hdlflow.corpus.formats.base import LineFormat, ReadResult, get_line_ending, unwrap_lines
from hdlflow.io.content import FileContent
from hdlflow.io.records import ColumnSelection, Record, RecordSource, SkippedInput

_TEMPLATE_START = re.compile(r"template-type[ \t]*:", re.IGNORECASE)
_DOCUMENT_TYPE = re.compile(r"\W*redif\W*(?:paper|article|chapter|book)", re.IGNORECASE)
_METADATA_TYPE = re.compile(
    r"\W*redif\W*(?:archive|series|person|institution|mirror|authority)", re.IGNORECASE
)
_FIELD = re.compile(r"([A-Za-z][A-Za-z0-9-]{0,60})[ \t]*:(?!//)(.*)")
# In a prose field, a line that starts with any other "Word:" is a continuation line.
_KNOWN_FIELD = re.compile(
    r"template-type|title|abstract|handle|language|number|note|length|series|availability|price"
    r"|restriction|notification|journal|volume|year|issue|month|pages|chapter|edition|is[bs]n|doi"
    r"|keywords(?:-\w+)?|(?:creation|revision|publication)-date|publication-(?:status|type)"
    r"|book-title|in-book|haschapter|contact-email|order-(?:url|email)|classification-\w+|x-[\w-]+"
    r"|(?:paper|article|chapter|book|software)-handle|file-(?:url|format|function|size|restriction)"
    r"|(?:author|editor|provider|publisher|sponsor)-(?:x-|workplace-)?"
    r"(?:[\w-]*name|name-\w+|e-?mail|homepage|postal|location|phone|fax|person|institution)"
)
_LABEL_FIELD = "Classification-JEL"
_PROSE_FIELDS = ("title", "abstract", "note", "book-title")
_ACRONYM = re.compile(r"\b(?:Jel|Url|Doi|Isbn|Issn)\b")

# The lowercase name and the value lines of each field of a template.
type Fields = list[tuple[str, list[str]]]


class RedifFormat(LineFormat):
    """ReDIF files. Only the lines of the label field change on write-back."""

    suffixes = (".rdf", ".redif")
    archive_priority = 2
    start_pattern = _TEMPLATE_START

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        errors: dict[int, str] = {}
        yield RecordSource(content.name, parse_documents(content.iter_lines(), errors))
        # The caller has consumed the records at this point, so `errors` is complete.
        for line_number, error in errors.items():
            location = f"{content.name}, line {line_number}"
            yield SkippedInput(location, f"{location}, {error}.")

    def replace_labels(self, lines: list[str], keys: Sequence[str], labels: str) -> list[str]:
        stripped = [line.lstrip("\ufeff").rstrip("\r\n") for line in lines]
        _, fields = next(islice(_iter_templates(stripped), 1, None))
        indices = (index for index, line in enumerate(stripped) if not line.startswith("#"))
        spans = [(name, list(islice(indices, len(value)))) for name, value in fields]
        keys = keys or [_LABEL_FIELD]
        names = [name.lower() for name in keys]
        label_lines = chain.from_iterable(span for name, span in spans if name in names)
        if removed := [index for index in label_lines if stripped[index].strip("\x1a \t")]:
            start = removed[0]
            field_name, ending = stripped[start].partition(":")[0], get_line_ending(lines[start])
        else:
            # Before Handle or after Template-Type, it cannot split an Author-* or File-* cluster.
            start = next((span[0] for name, span in spans if name == "handle"), spans[1][1][0])
            field_name, ending = keys[0], get_line_ending(lines[0])
        output = [line for index, line in enumerate(lines) if index not in removed]
        if labels:
            output.insert(start, f"{field_name}: {labels}{ending}")
        return output


def parse_documents(lines: Iterable[str], errors: dict[int, str]) -> Iterator[Record]:
    """Yield the papers, articles, chapters and books, numbered by their first line.

    The reason for each unreadable template is added to `errors` under its line number.
    """
    templates = _iter_templates(lines)
    _, preamble = next(templates)
    if (first_template := next(templates, None)) is None:
        if len(preamble) > 1 or any(map(str.strip, preamble[0][1])):
            errors[1] = "is not ReDIF: there is no Template-Type line"
        return
    if any(name == "handle" for name, _ in preamble):
        errors[1] = "starts a record without a Template-Type line"
    for number, fields in chain([first_template], templates):
        kind = "".join(fields[0][1]).strip()
        if not _DOCUMENT_TYPE.match(kind):
            if not _METADATA_TYPE.match(kind):
                errors[number] = f"is a {kind[:40]!r}, and no paper, article, chapter or book"
        elif _has_multiple_values(fields, "handle") and _has_multiple_values(fields, "title"):
            errors[number] = "starts several papers without a Template-Type line between them"
        else:
            yield number, _build_record(fields)


def _has_multiple_values(fields: Fields, field_name: str) -> bool:
    return len({"".join(value).strip() for name, value in fields if name == field_name} - {""}) > 1


def _iter_templates(lines: Iterable[str]) -> Iterator[tuple[int, Fields]]:
    """Yield the preamble as a template without a type, then each template, with line numbers."""
    start = 1
    fields: Fields = [("", [""])]
    for number, line in enumerate(lines, start=1):
        match = _FIELD.match(line)
        if match and _TEMPLATE_START.match(line):
            yield start, fields
            start, fields = number, [("template-type", [match[2]])]
        elif match and _is_field_start(match[1].lower(), *fields[-1]):
            fields.append((match[1].lower(), [match[2]]))
        elif not line.startswith("#"):
            fields[-1][1].append(line)
    yield start, fields


def _is_field_start(name: str, previous_name: str, previous_value: list[str]) -> bool:
    """Return whether `name:` starts a field rather than continuing the previous one.

    A misspelled name starts a field after a non-prose value such as a handle or a date, unless
    that value is still empty because it begins on this line.
    """
    if _KNOWN_FIELD.fullmatch(name):
        return True
    return previous_name not in _PROSE_FIELDS and any(map(str.strip, previous_value[:2]))


def _build_record(fields: Fields) -> dict[str, str]:
    values_by_name: dict[str, list[str]] = {}
    for name, lines in fields:
        if value := unwrap_lines(lines).strip("\x1a "):
            values_by_name.setdefault(name, []).append(value)
    record = {}
    for name, values in values_by_name.items():
        column_name = _ACRONYM.sub(lambda match: match[0].upper(), name.title())
        if name == "handle":
            record[column_name] = "".join(values[0].split())
        elif name in ("title", "creation-date", "year"):
            record[column_name] = values[0]
        else:
            record[column_name] = ("\n" if name == "abstract" else "; ").join(values)
    return record
