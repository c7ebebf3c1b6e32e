"""Text without a header: one labeled document per line (LSHTC, fastText, Annif) or per file."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from hdlflow.corpus.formats.base import ReadOnlyFormat, ReadResult
from hdlflow.corpus.preprocessing import SPARSE_FEATURES
from hdlflow.errors import InputError
from hdlflow.io.content import FileContent, open_content
from hdlflow.io.records import ColumnSelection, Record, RecordSource

_LABELS = r"\s*+(?:[0-9]++(?:, ?[0-9]++)*+,?)?"
_LINE = re.compile(rf"(?i:id,)?(?i:data)\s*$|{_LABELS}(?:\s++[0-9]++:[-+.0-9eE]++)++\s*$")
_FIRST_FEATURE = re.compile(r"(?<![0-9])[0-9]++:|$")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_BRACKETED_URI = re.compile(r"<[A-Za-z][\w+.-]*:[^<>\s]+>")
_LABEL_FILE_SUFFIXES = (".tsv", ".key")


class _LabeledLineFormat(ReadOnlyFormat, ABC):
    """One document per line. A subclass implements `parse_line`."""

    @abstractmethod
    def parse_line(self, line: str) -> tuple[str, list[str]]:
        """Return the text and the labels of one line."""

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        labeled_count = sum(bool(self.parse_line(line)[1]) for line in first_lines)
        return 2 * labeled_count > len(first_lines) and bool(self.parse_line(first_lines[0])[1])

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        parsed = (
            (number, *self.parse_line(line)) for number, line in content.iter_nonblank_lines()
        )
        records = ((row, {"text": text, "labels": labels or None}) for row, text, labels in parsed)
        return [RecordSource(content.name, records, ["text", "labels"])]


class FastTextFormat(_LabeledLineFormat):
    """fastText: each word that starts with `__label__` is a label."""

    suffixes = (".train", ".valid", ".test")

    def parse_line(self, line: str) -> tuple[str, list[str]]:
        return _FASTTEXT_LABEL.sub("", line).strip(), _FASTTEXT_LABEL.findall(line)


class AnnifTsvFormat(_LabeledLineFormat):
    """Annif's short-text corpus: the text, a tab, and URIs in angle brackets."""

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        # A line without a tab, such as a title, is a document without labels.
        return super().matches_content(suffix, [line for line in first_lines if "\t" in line])

    def parse_line(self, line: str) -> tuple[str, list[str]]:
        text, _, labels = line.partition("\t")
        # A spreadsheet may have quoted the cell.
        if text.startswith('"') and text.endswith('"'):
            text = text[1:-1].replace('""', '"')
        return text.strip(), _BRACKETED_URI.findall(labels)


def find_label_file(text_path: Path) -> Path | None:
    """Return the file beside `text_path` that has its labels in Annif's full-text layout."""
    return next(filter(Path.is_file, map(text_path.with_suffix, _LABEL_FILE_SUFFIXES)), None)


def read_text_file(content: FileContent) -> RecordSource:
    """Read a file as one document. Each line of its label file starts with a label."""
    record: dict[str, object] = {"id": content.name, "text": "".join(content.iter_lines())}
    if label_path := find_label_file(content.path):
        lines = open_content(label_path).iter_nonblank_lines()
        record["labels"] = [line.strip().partition("\t")[0] for _, line in lines] or None
    return RecordSource(content.name, [(1, record)])


class LshtcFormat(ReadOnlyFormat):
    """LSHTC and LIBSVM files: `545, 32 8:1 18:2` has two labels and two features."""

    suffixes = (".svm", ".libsvm")

    def matches_content(self, suffix: str, first_lines: Sequence[str]) -> bool:
        return bool(first_lines) and all(map(_LINE.match, first_lines[:2]))

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        return [
            RecordSource(content.name, _iter_lshtc_records(content), ["labels", SPARSE_FEATURES])
        ]


def _iter_lshtc_records(content: FileContent) -> Iterator[Record]:
    has_ids = False
    for number, line in enumerate(content.iter_lines(), start=1):
        if (header := line.strip().lower()) in ("", "data", "id,data"):
            has_ids = has_ids or header == "id,data"
            continue
        record: dict[str, object] = {}
        if has_ids:
            record["id"], _, line = line.partition(",")
        start = next(_FIRST_FEATURE.finditer(line)).start()
        if not re.fullmatch(_LABELS, line[:start].strip()):
            raise InputError(
                f"{content.name}, line {number}, must have labels and then features, "
                "as in 545, 32 8:1 18:2."
            )
        labels = re.findall("[0-9]+", line[:start])
        yield number, record | {"labels": labels or None, SPARSE_FEATURES: line[start:].strip()}
