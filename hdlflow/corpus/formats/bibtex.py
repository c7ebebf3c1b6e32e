"""BibTeX and BibLaTeX."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from hdlflow.corpus.formats.base import LineFormat, ReadResult, get_line_ending, unwrap_lines
from hdlflow.io.content import FileContent
from hdlflow.io.records import ColumnSelection, Record, RecordSource, SkippedInput
from hdlflow.runtime.console import suppress_logging

_VERBATIM_FIELDS = ("url", "doi", "file", "eprint")
# Exports leave these characters unescaped. After a %, LaTeX would ignore the rest of an abstract.
_UNESCAPED = re.compile(r"(?<!\\)([%&#]|\$(?= ?[0-9]))")
_VALUE_SYNTAX = re.compile(r'\\.|[{}"#]')
# Macros can refer to each other, which would otherwise let a small file expand exponentially.
_MAX_MACRO_LENGTH = 10_000
# The decoder would drop the argument of these commands.
_TEXT_COMMAND = re.compile(r"\\(?:text(?:tt|sf|up|md|sc)|textnormal|[hm]box|url|enquote)\s*(?=\{)")
_MARKUP = re.compile(r"[\\$~]|--|``|''")


class BibtexFormat(LineFormat):
    """BibTeX files. A relabeled entry is reformatted with one field on each line."""

    suffixes = (".bib", ".bibtex")
    start_pattern = re.compile(r"@\w+\s*[{(]")

    def read_records(self, content: FileContent, selection: ColumnSelection) -> ReadResult:
        with suppress_logging("bibtexparser", "pylatexenc", level=logging.CRITICAL):
            strings, entries, invalid_lines = _parse_blocks("".join(content.iter_lines()))
            records = _read_entries(strings, entries, selection)
        reason = "this entry is not valid BibTeX. Check for a missing brace, quote or comma."
        locations = [f"{content.name}, line {number}" for number in invalid_lines]
        skipped = [SkippedInput(location, f"{location}: {reason}") for location in locations]
        return [RecordSource(content.name, records), *skipped]

    def replace_labels(self, lines: list[str], keys: Sequence[str], labels: str) -> list[str]:
        text, ending = "".join(lines), get_line_ending(lines[0]) or "\n"
        with suppress_logging("bibtexparser", level=logging.CRITICAL):
            _, (entry, *_), _ = _parse_blocks(text)
        names = keys or ["labels"]
        fields = [(item.key, item.value) for item in entry.fields if item.key.lower() not in names]
        if labels:
            fields.append((names[0], "{" + re.sub(r"[{}\\]", " ", labels) + "}"))
        body = "".join(f"  {name} = {value},{ending}" for name, value in fields)
        return [text.replace(entry.raw, f"@{entry.entry_type}{{{entry.key},{ending}{body}}}", 1)]


def _parse_blocks(text: str) -> tuple[list[Any], list[Any], list[int]]:
    """Return the @string blocks, the entries, and the first line of each malformed block."""
    from bibtexparser import model, parse_string

    strings, entries, invalid_lines = [], [], []
    for block in parse_string(text, parse_stack=[]).blocks:
        # Duplicate keys and fields are common, and harmless here.
        while isinstance(block, model.ParsingFailedBlock) and block.ignore_error_block is not None:
            block = block.ignore_error_block
        if isinstance(block, model.ParsingFailedBlock):
            invalid_lines.append((block.start_line or 0) + 1)
        elif isinstance(block, model.String):
            strings.append(block)
        elif isinstance(block, model.Entry):
            entries.append(block)
    return strings, entries, invalid_lines


def _read_entries(
    strings: list[Any], entries: list[Any], selection: ColumnSelection
) -> list[Record]:
    macros: dict[str, str] = {}
    for string in strings:
        macros[string.key.lower()] = _evaluate_value(string.value, macros)[:_MAX_MACRO_LENGTH]
    records: list[Record] = []
    for entry in entries:
        record = {"id": entry.key, "entry_type": entry.entry_type}
        for field in entry.fields:
            name = field.key.lower()
            value = unwrap_lines(_evaluate_value(field.value, macros).split("\n"))
            is_text = name == "subtitle" or selection.includes(name)
            needs_decoding = is_text and name not in _VERBATIM_FIELDS
            record.setdefault(name, _decode_latex(value) if needs_decoding else value)
        if record.get("title") and (subtitle := record.pop("subtitle", None)):
            record["title"] += f": {subtitle}"
        records.append(((entry.start_line or 0) + 1, record))
    return records


def _evaluate_value(raw_value: str, macros: dict[str, str]) -> str:
    """Concatenate the parts between `#` signs: braced or quoted text, numbers and macro names."""
    parts, start, depth, is_quoted = [], 0, 0, False
    for match in _VALUE_SYNTAX.finditer(raw_value):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        is_quoted ^= match[0] == '"' and not depth
        if match[0] == "#" and not depth and not is_quoted:
            parts.append(raw_value[start : match.start()].strip())
            start = match.end()
    parts.append(raw_value[start:].strip())
    return "".join(
        part[1:-1] if part.startswith(("{", '"')) else macros.get(part.lower(), part)
        for part in parts
    )


def _decode_latex(latex: str) -> str:
    latex = _TEXT_COMMAND.sub("", latex)
    if _MARKUP.search(latex):
        try:
            return str(_load_decoder().latex_to_text(_UNESCAPED.sub(r"\\\1", latex)))
        # pylatexenc raises many exception types for a command that lacks its arguments.
        except Exception:
            latex = re.sub(r"\\[A-Za-z]*", " ", latex)
    return re.sub("[{}]", "", latex)


@cache
def _load_decoder() -> Any:
    from pylatexenc.latex2text import LatexNodes2Text

    return LatexNodes2Text()
