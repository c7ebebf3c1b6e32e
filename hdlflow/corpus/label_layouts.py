"""Convert indicator columns, multi-hot vectors and level columns to lists of labels.

A layout with one sensible reading is converted. One with two is an error that names the option.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hdlflow.corpus.documents import COLUMN_SPECS
from hdlflow.corpus.labels import LabelParser
from hdlflow.corpus.preprocessing import assign_object_columns
from hdlflow.corpus.reading import Documents, read_documents
from hdlflow.corpus.sources import Source
from hdlflow.errors import InputError
from hdlflow.io.columns import format_location, to_items, to_text
from hdlflow.options import LabelOptions
from hdlflow.taxonomy import paths
from hdlflow.taxonomy.hierarchy import Taxonomy

_TRUE_VALUES = {"1", "1.0", "true", "yes", "x"}
_BINARY_VALUES = _TRUE_VALUES | {"0", "0.0", "false", "no", ""}
_VECTOR_SEPARATOR = re.compile(r"[\s,;]+")
_MIN_PATH_FRACTION = 0.9
_MIN_SEPARATED_FRACTION = 0.2
_DEFAULT_OPTIONS = LabelOptions()


def read_labeled_documents(
    source: Source,
    columns: Sequence[str] | None,
    taxonomy: Taxonomy | None,
    options: LabelOptions = _DEFAULT_OPTIONS,
    keep_all: bool = False,
) -> Documents:
    """Read `source` with a list or a delimited string of labels in each cell of `labels`.

    `taxonomy` is None if the labels define it. `keep_all` is set for a review, which writes to an
    empty label column. Otherwise such a column does not hide the labels in another.
    """
    documents = read_documents(source, columns, keep_all)
    is_assigned = any(pair.startswith("labels=") for pair in columns or ())
    if not is_assigned and not keep_all and _has_no_labels(documents, source, taxonomy):
        columns = _reassign_label_column(source, columns, documents)
        documents = read_documents(source, columns)
    label_columns = documents.read_report["columns"].get("labels", [])
    label_format = options.label_format
    other_columns = documents.read_report["other_columns"]
    level_columns = paths.find_level_columns([*label_columns, *other_columns])
    if label_format != "list" and not is_assigned:
        if set(label_columns) < set(level_columns):
            columns = [*(columns or ()), *(f"labels={name}" for name in level_columns)]
            documents, label_format = read_documents(source, columns, keep_all), "levels"
        elif not label_columns:
            documents = _read_indicator_columns(
                source, columns, documents, other_columns, taxonomy, label_format
            )
            if documents.has_derived_labels:
                return documents
    if "labels" not in documents.rows:
        return _split_labels(documents, "keywords", taxonomy, options)
    rows = [[to_text(item) for item in to_items(cell)] for cell in documents.rows["labels"]]
    vectors = None if label_format in ("list", "levels") else _parse_vectors(rows)
    if len(label_columns) > 1 and (vectors or label_format == "indicator"):
        return _read_indicator_columns(
            source, columns, documents, label_columns, taxonomy, "indicator"
        )
    if vectors:
        return _replace_labels(documents, _decode_vectors(vectors, taxonomy, source))
    if label_format == "indicator":
        raise InputError(
            f"The labels of {source.display_name} are not equally long lists of 0 and 1."
        )
    if label_format == "levels" or (not label_format and _are_levels(rows, taxonomy, source)):
        return _replace_labels(documents, [_join_levels(row) for row in rows])
    return _split_labels(documents, "labels", taxonomy, options)


def _replace_labels(documents: Documents, labels: Sequence[Any]) -> Documents:
    rows = assign_object_columns(documents.rows, labels=labels)
    return replace(documents, rows=rows, has_derived_labels=True)


def _has_no_labels(documents: Documents, source: Source, taxonomy: Taxonomy | None) -> bool:
    """Return whether the label column is empty, or is an RIS file's LB with only free text."""
    if "labels" not in documents.rows:
        return False
    cells = documents.rows["labels"].dropna()
    if taxonomy is None or not any(file.suffix.lower() == ".ris" for file in source.files):
        return cells.empty
    parser = LabelParser(taxonomy)
    return not any(parser.parse(cell).node_ids for cell in cells)


def _reassign_label_column(
    source: Source, columns: Sequence[str] | None, documents: Documents
) -> list[str]:
    """Return `columns` with the next column that has labels, or else with no label column."""
    unused = documents.read_report["other_columns"]
    while names := COLUMN_SPECS["labels"].find_matches(unused):
        candidate = [*(columns or ()), *(f"labels={name}" for name in names)]
        if read_documents(source, candidate).rows["labels"].notna().any():
            return candidate
        unused = [name for name in unused if name not in names]
    return [*(columns or ()), "labels="]


def _read_indicator_columns(
    source: Source,
    columns: Sequence[str] | None,
    documents: Documents,
    names: Sequence[str],
    taxonomy: Taxonomy | None,
    label_format: str | None,
) -> Documents:
    """Use those of the columns `names` that hold 0 and 1 as labels, if they are labels."""
    parser = taxonomy and LabelParser(taxonomy)
    if parser and label_format != "indicator":
        names = [name for name in names if parser.find_node(name)]
    if len(names) < 2 and label_format != "indicator":
        return documents
    table = read_documents(source, columns, keep_all=True).table.loc[documents.rows.index]
    values = {name: [to_text(cell).lower() for cell in table[name]] for name in names}
    names = [name for name in names if _is_mostly_binary(values[name])]
    if label_format == "indicator" and not names:
        raise InputError(f"{source.display_name} has no column that holds only 0 and 1.")
    if label_format != "indicator" and (
        len(names) < 2 or (not parser and "keywords" in documents.rows)
    ):
        return documents
    if not parser and label_format != "indicator":
        raise InputError(
            f"{source.display_name} has no label column, and {names[0]} and {names[1]} hold only 0 "
            "and 1. If such columns are the labels, set `label_format` to indicator."
        )
    for name in names:
        for location, value in zip(table.index, values[name], strict=True):
            if value not in _BINARY_VALUES:
                raise InputError(
                    f"{format_location(location)}: {name} must be 0 or 1, not {value[:60]!r}."
                )
    rows = zip(*(values[name] for name in names), strict=True)
    labels = [
        [name for name, value in zip(names, row, strict=True) if value in _TRUE_VALUES]
        if any(row)
        else None
        for row in rows
    ]
    report = documents.read_report
    unused = [name for name in report["other_columns"] if name not in names]
    report = report | {"columns": report["columns"] | {"labels": names}, "other_columns": unused}
    return _replace_labels(replace(documents, read_report=report), labels)


def _is_mostly_binary(values: list[str]) -> bool:
    """Return whether a column is an indicator. An invalid cell must not hide one."""
    is_binary = [value in _BINARY_VALUES for value in values if value]
    return 2 * sum(is_binary) > len(is_binary)


def _parse_vectors(rows: list[list[str]]) -> list[list[str]] | None:
    """Return the multi-hot vectors of `rows`, or None unless every non-empty row is one."""
    vectors = []
    for row in rows:
        text = " ".join(row).strip("[]() ").lower()
        vector = [value.rstrip(".") for value in _VECTOR_SEPARATOR.split(text)] if text else []
        if not set(vector) <= _BINARY_VALUES:
            return None
        vectors.append(vector)
    lengths = set(map(len, vectors)) - {0}
    return vectors if len(lengths) == 1 and min(lengths) > 1 else None


def _decode_vectors(
    vectors: list[list[str]], taxonomy: Taxonomy | None, source: Source
) -> list[list[str] | None]:
    """The label of a position is its number from 0, since a taxonomy has no order of its own."""
    ids = [str(position) for position in range(max(map(len, vectors)))]
    if taxonomy and not all(node_id in taxonomy.index for node_id in ids):
        raise InputError(
            f"The labels of {source.display_name} are multi-hot vectors. The taxonomy must have "
            f"their positions as ids, from 0 to {ids[-1]}, or `taxonomy` must be paths."
        )
    return [
        [ids[index] for index, value in enumerate(vector) if value in _TRUE_VALUES]
        if vector
        else None
        for vector in vectors
    ]


def _join_levels(names: list[str]) -> list[str] | None:
    return [" > ".join(names)] if names else None


def _are_levels(rows: list[list[str]], taxonomy: Taxonomy | None, source: Source) -> bool:
    """Return whether each list is one path. Without a taxonomy, raise InputError if it may be."""
    lists = {tuple(row) for row in rows if len(row) > 1}
    if not lists:
        return False
    if taxonomy:
        # A list of node ids needs no conversion, whether or not it is a path.
        parser = LabelParser(taxonomy)
        lists = {row for row in lists if not all(item in taxonomy.index for item in row)}
        path_count = sum(bool(parser.find_node(" > ".join(row))) for row in lists)
        return path_count > _MIN_PATH_FRACTION * len(lists)
    first_names = {row[0] for row in rows if row}
    later_names = {name for row in lists for name in row[1:]}
    if first_names.isdisjoint(later_names) and not paths.is_mostly_paths(map(list, lists)):
        raise InputError(
            f"The labels of {source.display_name}, such as {list(min(lists))}, may be one path or "
            "several labels. Set `label_format` to levels or to list."
        )
    return False


def _split_labels(
    documents: Documents, column: str, taxonomy: Taxonomy | None, options: LabelOptions
) -> Documents:
    """Split `column` at `label_separator`. Without a taxonomy, ask for it where it is unclear."""
    if column not in documents.rows:
        return documents
    cells = documents.rows[column]
    if separator := options.label_separator:
        labels = [_split_cell(cell, separator) for cell in cells]
        return replace(documents, rows=assign_object_columns(documents.rows, **{column: labels}))
    if taxonomy is None:
        _check_separators(cells)
    return documents


def _split_cell(cell: Any, separator: str) -> list[str] | None:
    parts = (part for item in to_items(cell) for part in to_text(item).split(separator))
    return (
        None if cell is None else [label for part in parts if (label := paths.strip_wrappers(part))]
    )


def _check_separators(cells: pd.Series) -> None:
    """Raise InputError if flat labels contain commas or spaces between parts that recur."""
    cells = cells.dropna()
    if not all(isinstance(cell, str) for cell in cells) or paths.is_mostly_paths(cells):
        return
    texts = set(cells)
    if any(map(paths.LABEL_SEPARATOR_PATTERN.search, texts)):
        return
    for separator, value in ((",", "a comma"), (" ", "space")):
        parts = {text: _split_cell(text, separator) or [] for text in texts}
        counts = Counter(part for row in parts.values() for part in set(row))
        # Names share words, so for spaces each part must also occur alone.
        known = texts if separator == " " else {part for part in counts if counts[part] > 1}
        combine = all if separator == " " else any
        separated = {
            text
            for text, row in parts.items()
            if row[1:] and combine(part in known for part in row)
        }
        is_separated = cells.isin(separated)
        # One cell suffices if commas separate labels that all occur alone too.
        is_certain = separator == "," and any(set(parts[text]) <= texts for text in separated)
        if is_certain or is_separated.mean() > _MIN_SEPARATED_FRACTION:
            location = cells.index[is_separated.argmax()]
            raise InputError(
                f"{format_location(location)}: {cells[is_separated].iloc[0][:60]!r} may be one "
                f"label or several. Set `label_separator` to {value}, or to ; if it is one."
            )
