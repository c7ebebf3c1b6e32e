"""The columns of a document table, and the validation of its ids and texts."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hdlflow.corpus import preprocessing
from hdlflow.corpus.preprocessing import KEYWORDS, MAX_TEXT_LENGTH, SPARSE_FEATURES, TEXT_COLUMNS
from hdlflow.errors import InputError
from hdlflow.io.columns import (
    ColumnSpec,
    ColumnSpecs,
    MergePolicy,
    deduplicate_column_names,
    format_location,
    match_columns,
    normalize_column_name,
    select_columns,
    to_text,
)

type DocumentInput = pd.DataFrame | str | Iterable[str | None]


class StoredColumns(tuple[str, ...]):
    """A model's `columns` option. Unlike a caller's, its source columns may be absent."""


COLUMN_SPECS = {
    "id": ColumnSpec.from_words(
        "id identifier doc_id document_id paper_id handle key accession_number ref_id pmid "
        "ut_unique_wos_id doi"
    ),
    "title": ColumnSpec.from_words(
        "title article_title document_title paper_title title_primary primary_title dc_title "
        "display_name"
    ),
    "abstract": ColumnSpec.from_words("abstract summary abstract_note dc_description_abstract"),
    "text": ColumnSpec.from_words(
        "text description content body doc_token token tokens", MergePolicy.CONCATENATE
    ),
    SPARSE_FEATURES: ColumnSpec.from_words(SPARSE_FEATURES),
    "labels": ColumnSpec.from_words(
        "labels label jel jel_codes jel_code jelcodes jels classification_jel jel_classification "
        "codes code categories category classification subjects subject topics topic "
        "subject_uris doc_label dc_subject wos_categories topics_display_name",
        MergePolicy.NUMBERED,
    ),
    "keywords": ColumnSpec.from_words(
        "keywords keyword author_keywords index_keywords tags manual_tags automatic_tags "
        "doc_keyword keywords_display_name",
        MergePolicy.CONCATENATE,
    ),
    "split": ColumnSpec.from_words("split", MergePolicy.FIRST),
    "date": ColumnSpec.from_words(
        "date creation_date publication_date issue_date dc_date_issued year publication_year "
        "pub_year"
    ),
    "month": ColumnSpec.from_words("month"),
    "group": ColumnSpec.from_words("group"),
}
_CONCATENATED_COLUMNS = ("labels", "keywords", *TEXT_COLUMNS)
_SPARSE_FEATURES_PATTERN = re.compile(
    r"\s*+(?:[0-9]{1,15}+:[-+]?(?:[0-9]{1,15}+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,2})?+"
    r"(?:\s++|$))*+"
)


def build_column_specs(columns: Sequence[str] | None) -> ColumnSpecs:
    """Return `COLUMN_SPECS` overridden by the `columns` option, such as ["title=Headline"].

    A source column that `columns` assigns no longer matches by its default alias. With
    `StoredColumns`, the default aliases apply to a table that lacks the assigned columns.
    """
    overrides: dict[str, list[str]] = {}
    for name, _, column_name in (pair.partition("=") for pair in columns or ()):
        overrides.setdefault(name, []).extend(filter(None, [normalize_column_name(column_name)]))
    assigned = {alias for aliases in overrides.values() for alias in aliases}
    specs = {
        name: replace(spec, aliases=tuple(alias for alias in spec.aliases if alias not in assigned))
        for name, spec in COLUMN_SPECS.items()
    }
    for name, aliases in overrides.items():
        policy = MergePolicy.CONCATENATE if name in _CONCATENATED_COLUMNS else MergePolicy.COALESCE
        fallback = specs.get(name) if aliases and isinstance(columns, StoredColumns) else None
        specs[name] = ColumnSpec(tuple(aliases), policy, fallback)
    return specs


def to_document_frame(
    X: DocumentInput,
    source_name: str = "The input",
    columns: Sequence[str] = (),
    with_keywords: bool = False,
) -> pd.DataFrame:
    """Convert a caller's documents to a validated DataFrame with `id` and the text columns.

    Args:
        X: A DataFrame, whose columns are matched as those of a file are; or a string, or a
            sequence, array or Series of strings, which become the `text` column. None and NaN
            are empty texts.
        source_name: Name of `X` in error messages.
        columns: A model's stored `columns`, which apply if `X` is a DataFrame that has them.
        with_keywords: Whether to return the unparsed `keywords` too, if `X` has them.

    Returns:
        One row for each document, with the index of `X` if `X` is a DataFrame or a Series.
    """
    if isinstance(X, pd.DataFrame):
        frame = X.set_axis(deduplicate_column_names(map(str, X.columns)), axis=1)
    elif isinstance(X, pd.Series):
        frame = X.to_frame("text")
    elif isinstance(X, str):
        frame = pd.DataFrame({"text": [X]}, dtype=object)
    elif pd.api.types.is_list_like(X, allow_sets=False) and not isinstance(X, Mapping):
        frame = pd.Series(list(X), dtype=object).to_frame("text")
    else:
        raise InputError(
            f"{source_name} must be a DataFrame, a string or a sequence of strings, "
            f"not {type(X).__name__}."
        )
    locations = [(source_name, number) for number in range(1, len(frame) + 1)]
    table = frame.set_axis(pd.Index(locations, dtype=object, tupleize_cols=False))
    columns = columns if isinstance(X, pd.DataFrame) else ()
    documents = _select_input_columns(table, columns, with_keywords)
    return validate_documents(documents, source_name).set_axis(frame.index)


def _select_input_columns(
    table: pd.DataFrame, columns: Sequence[str], with_keywords: bool
) -> pd.DataFrame:
    all_specs = build_column_specs(StoredColumns(columns)) if columns else COLUMN_SPECS
    names = ("id", *TEXT_COLUMNS, *([KEYWORDS] if with_keywords else []))
    specs = {name: all_specs[name] for name in names}
    if not columns and not with_keywords:
        documents = select_columns(table, specs)
        if len(specs["text"].find_matches(table)) > 1:
            joined = list(map(coerce_to_text, documents["text"].tolist()))
            return preprocessing.assign_object_columns(documents, text=joined)
        return documents
    matches = match_columns(list(table), specs)
    if columns and not preprocessing.get_text_columns(matches):
        return _select_input_columns(table, (), with_keywords)
    # These columns may hold lists, numbers or dates, as they may in a file.
    assigned = {pair.partition("=")[0] for pair in columns}
    sources = {source for name in (*assigned, KEYWORDS) for source in matches.get(name, ())}
    cells = {source: list(map(_convert_array, table[source].tolist())) for source in sources}
    documents = select_columns(preprocessing.assign_object_columns(table, **cells), specs)
    texts = {
        name: list(map(coerce_to_text, documents[name].tolist()))
        for name in preprocessing.get_text_columns(matches)
        if name in assigned or len(matches[name]) > 1
    }
    return preprocessing.assign_object_columns(documents, **texts)


def _convert_array(cell: Any) -> Any:
    return np.asarray(cell, object).tolist() if isinstance(cell, np.ndarray | tuple) else cell


def coerce_to_text(cell: Any) -> Any:
    """Convert a number (the title 1984 in a spreadsheet), a date or a list of paragraphs."""
    if isinstance(cell, int | float | datetime.date | datetime.time | datetime.timedelta):
        return to_text(cell)
    if isinstance(cell, list):
        parts = [coerce_to_text(part) for part in cell if part is not None]
        return "\n\n".join(parts) if all(isinstance(part, str) for part in parts) else cell
    return cell


def validate_documents(table: pd.DataFrame, source_name: str, first_id: int = 1) -> pd.DataFrame:
    """Check the text columns, and return `table` with missing texts as "" and no missing id.

    `table` is indexed by (file, row). A row without an id gets its position plus `first_id`.
    """
    text_columns = preprocessing.get_text_columns(table.columns)
    if not text_columns:
        raise InputError(f"{source_name} has no text: it needs `title` and `abstract`, or `text`.")
    if SPARSE_FEATURES in text_columns and len(text_columns) > 1:
        raise InputError(f"{source_name} has both text and `{SPARSE_FEATURES}`. Keep only one.")
    columns = {name: _validate_texts(table[name]) for name in text_columns}
    cells = table["id"].tolist() if "id" in table else [None] * len(table)
    # The round trip replaces lone surrogates, which no output format can encode.
    ids = (to_text(cell).encode(errors="replace").decode() for cell in cells)
    columns["id"] = [value or str(number) for number, value in enumerate(ids, first_id)]
    return preprocessing.assign_object_columns(table, **columns)


def _validate_texts(column: pd.Series) -> list[str]:
    texts = ["" if cell is None else cell for cell in column.tolist()]
    for position, text in enumerate(texts):
        if not isinstance(text, str):
            problem = f"must be text, not {type(text).__name__}"
        elif len(text) > MAX_TEXT_LENGTH:
            problem = f"has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}"
        elif column.name == SPARSE_FEATURES and not _SPARSE_FEATURES_PATTERN.fullmatch(text):
            problem = "must be index:value pairs, as in 8:1 18:2"
        else:
            continue
        raise InputError(f"{format_location(column.index[position])}: `{column.name}` {problem}.")
    return texts
