"""Assignment of labels to documents, from their label column, their keywords or their text."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import pandas as pd

from hdlflow.corpus.filtering import MERGED, REPAIRED, ChangeLog
from hdlflow.corpus.labels import LabelParser, ParsedLabels
from hdlflow.corpus.preprocessing import assign_object_columns, iter_text_cells, to_plain_text
from hdlflow.errors import InputError
from hdlflow.io.columns import to_items, to_text
from hdlflow.taxonomy import jel
from hdlflow.taxonomy.hierarchy import Taxonomy

# A label cell with this value marks a document as unlabeled, whatever its text and keywords say.
UNCLASSIFIED = "unclassified"
_JEL_MENTION = re.compile(r"[Jj]\.?[Ee]\.?[Ll]\b")


class RowLabels(NamedTuple):
    """A row's labels, and any JEL `codes` taken from its "text" or "keywords" (`origin`)."""

    parsed: ParsedLabels
    origin: str
    codes: list[str]


def get_cells(rows: pd.DataFrame, column_name: str) -> list[Any]:
    """Return the cells of a column, or None for each row if the column is absent."""
    return rows[column_name].tolist() if column_name in rows else [None] * len(rows)


def find_first_rows(rows: pd.DataFrame) -> Iterator[int]:
    """Yield, for each row, the position of the first row of its document.

    In a table with one row for each label, the other rows repeat the text or leave it empty.
    """
    ids = [to_text(cell) for cell in get_cells(rows, "given_id")]
    first_by_text: dict[object, int] = {}
    first_by_id: dict[str, int] = {}
    previous_first = 0
    cells = zip(ids, iter_text_cells(rows), rows["split"], get_cells(rows, "labels"), strict=True)
    for row, (document_id, texts, split, labels) in enumerate(cells):
        if any(texts):
            first = first_by_text.setdefault((document_id, texts, split), row)
        elif document_id:
            first = first_by_id.get(document_id, row)
        else:
            first = previous_first if ids[previous_first] and labels is not None else row
        previous_first = first_by_id[document_id] = first
        yield first


def merge_label_rows(rows: pd.DataFrame, changes: ChangeLog) -> pd.DataFrame:
    """Merge the rows of each document into its first row. `rows` has a RangeIndex."""
    if "labels" not in rows:
        return rows
    labels, merged_rows = rows["labels"].tolist(), []
    for row, first in enumerate(find_first_rows(rows)):
        if first != row:
            if labels[row] is not None:
                labels[first] = [*to_items(labels[first]), *to_items(labels[row])]
            changes.add(row, MERGED, "further row of a document", changes.describe_row(first))
            merged_rows.append(row)
    return assign_object_columns(rows, labels=labels).drop(merged_rows)


def is_labeled_by_keywords(rows: pd.DataFrame, taxonomy: Taxonomy) -> bool:
    """Return whether the keywords are parsed as labels, because there is no label column."""
    return "labels" not in rows and "keywords" in rows and not jel.is_jel(taxonomy)


def drop_label_keywords(rows: pd.DataFrame, taxonomy: Taxonomy) -> pd.DataFrame:
    """Return `rows` without `keywords` if they are the labels, which no model may read."""
    return rows.drop(columns="keywords") if is_labeled_by_keywords(rows, taxonomy) else rows


def parse_row_labels(rows: pd.DataFrame, taxonomy: Taxonomy) -> Iterator[RowLabels]:
    """Yield the labels of each row. Under JEL, an empty cell falls back to text and keywords."""
    parser, is_jel = LabelParser(taxonomy), jel.is_jel(taxonomy)
    parse_string = cache(parser.parse)
    cells = get_cells(rows, "keywords" if is_labeled_by_keywords(rows, taxonomy) else "labels")
    keyword_cells = get_cells(rows, "keywords")
    for cell, keywords, texts in zip(cells, keyword_cells, iter_text_cells(rows), strict=True):
        parsed = parse_string(cell) if isinstance(cell, str) else parser.parse(cell)
        if parsed.unknown_labels == [UNCLASSIFIED] and not parsed.node_ids:
            yield RowLabels(ParsedLabels(None), "", [])
        elif is_jel and not parsed.node_ids:
            origin, codes = _find_fallback_codes(texts, keywords, taxonomy)
            yield RowLabels(parser.parse(codes) if codes else parsed, origin, codes)
        else:
            yield RowLabels(parsed, "", [])


def _find_fallback_codes(
    texts: tuple[str, ...], keywords: Any, taxonomy: Taxonomy
) -> tuple[str, list[str]]:
    candidates = [to_plain_text(text) for text in texts if _JEL_MENTION.search(text)]
    if codes := [field for text in candidates for field in jel.find_announced_codes(text)]:
        return "text", codes
    return "keywords", jel.find_keyword_codes(map(to_text, to_items(keywords)), taxonomy)


def has_labels_elsewhere(rows: pd.DataFrame, taxonomy: Taxonomy) -> list[bool]:
    """Return whether each row would still have labels if its label cell were empty."""
    if jel.is_jel(taxonomy):
        rows = rows.drop(columns="labels", errors="ignore")
    elif "labels" in rows:
        return [False] * len(rows)
    return [bool(labels.parsed.node_ids) for labels in parse_row_labels(rows, taxonomy)]


def assign_labels(
    rows: pd.DataFrame, taxonomy: Taxonomy, changes: ChangeLog, source_name: str
) -> tuple[pd.DataFrame, dict[str, dict[str, int]]]:
    """Replace `labels` with node ids (None if unlabeled), and add `unknown_labels`.

    Returns the rows, and the counts of unknown and of replaced labels under their report keys.
    Raises InputError if most labels are unknown.
    """
    is_jel, known_count = jel.is_jel(taxonomy), 0
    unknown_counts: Counter[str] = Counter()
    replaced_counts: Counter[str] = Counter()
    labels, unknown_labels = [], []
    row_labels = parse_row_labels(rows, taxonomy)
    for row, (parsed, origin, codes) in zip(rows.index, row_labels, strict=True):
        if codes:
            changes.add(row, REPAIRED, f"codes taken from the {origin}", "; ".join(codes))
        known = [(text, node_id) for text, node_id in parsed.labels or () if node_id]
        known_count += len(known)
        # In other taxonomies, a name or a path is as valid as an id and is not a repair.
        if is_jel and (replaced := [f"{old} -> {new}" for old, new in known if old.upper() != new]):
            replaced_counts.update(replaced)
            changes.add(row, REPAIRED, "codes respelled or retired", "; ".join(replaced))
        if unknown := parsed.unknown_labels:
            unknown_counts.update(label[:100] for label in unknown)
            changes.add(row, REPAIRED, "unknown labels left out", "; ".join(unknown))
        labels.append(parsed.node_ids)
        unknown_labels.append(unknown)

    # Keywords are free text, so one known label among them is enough.
    allows_unknown = known_count > 0 and is_labeled_by_keywords(rows, taxonomy)
    if unknown_counts.total() > known_count and not allows_unknown:
        examples = ", ".join(repr(label[:40]) for label, _ in unknown_counts.most_common(5))
        raise InputError(
            f"Most labels in {source_name} are not in the taxonomy, such as {examples}. "
            f"Its ids look like {taxonomy.ids[-1][:40]!r}, and its names like "
            f"{taxonomy.names[-1][:40]!r}. Check how the labels are spelled and separated. For "
            "training, set `taxonomy` (default: JEL) to the labels' own, or to paths to build one "
            "from them."
        )
    report = {
        "unknown_labels": dict(unknown_counts.most_common()),
        "replaced_labels": dict(replaced_counts.most_common()),
    }
    return assign_object_columns(rows, labels=labels, unknown_labels=unknown_labels), report
