"""The documents under review, with their rows and labels in the source."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import pandas as pd

from hdlflow.corpus.label_layouts import read_labeled_documents
from hdlflow.corpus.labeling import find_first_rows, is_labeled_by_keywords, parse_row_labels
from hdlflow.corpus.preprocessing import SPARSE_FEATURES, get_input_columns, get_text_columns
from hdlflow.corpus.reading import Documents
from hdlflow.corpus.sources import Source
from hdlflow.errors import InputError
from hdlflow.io.columns import to_text
from hdlflow.io.storage import compute_digest
from hdlflow.taxonomy.hierarchy import Taxonomy

MAX_ROWS = 100_000


@dataclass(frozen=True)
class ReviewDocument:
    """One document, which may span several rows of its source.

    Attributes:
        key: A digest of the id and the text, so that no other document inherits a decision.
        id: The id shown to the user.
        labels_by_row: For each row index, the labels as (source text, node id) pairs.
            The node id is None for a label that is not in the taxonomy.
    """

    key: str
    id: str
    labels_by_row: dict[int, list[tuple[str, str | None]]] = field(default_factory=dict)

    @property
    def first_row(self) -> int:
        """The index of the row that holds the text."""
        return next(iter(self.labels_by_row))

    @property
    def source_labels(self) -> set[str]:
        """The node ids that the source assigns to the document."""
        return {node for labels in self.labels_by_row.values() for _, node in labels if node}

    @property
    def unknown_labels(self) -> list[str]:
        """The source's labels that are not in the taxonomy."""
        return [text for labels in self.labels_by_row.values() for text, node in labels if not node]


@dataclass(frozen=True)
class ReviewCorpus:
    """A file, directory or DataFrame under review.

    Attributes:
        source: Where the documents were read from.
        content: Every row and column of the source, including rows without text.
        documents: The documents that have text, in source order.
        labeled_by_keywords: Whether the labels come from the keywords column.
    """

    source: Source
    content: Documents
    documents: list[ReviewDocument]
    labeled_by_keywords: bool

    @classmethod
    def read(cls, source: Source, columns: Sequence[str] | None, taxonomy: Taxonomy) -> Self:
        """Read `source` and parse its labels as nodes of `taxonomy`."""
        content = read_labeled_documents(source, columns, taxonomy, keep_all=True)
        rows = content.rows.assign(split="").reset_index()
        if SPARSE_FEATURES in rows:
            raise InputError(f"{source.display_name} has sparse features; a review requires text.")
        if len(rows) > MAX_ROWS:
            raise InputError(
                f"{source.display_name} has {len(rows):,} rows; the limit for a review is "
                f"{MAX_ROWS:,}. Set `data` to a subset."
            )
        labeled_by_keywords = is_labeled_by_keywords(rows, taxonomy)
        source_ids = [to_text(value) for value in rows.get("given_id", [""] * len(rows))]
        texts = rows[get_text_columns(rows.columns)].to_numpy()
        documents: dict[str, ReviewDocument] = {}
        parsed_rows = zip(find_first_rows(rows), parse_row_labels(rows, taxonomy), strict=True)
        for row, (first_row, (parsed, _, _)) in enumerate(parsed_rows):
            if text := " ".join(" ".join(texts[first_row]).split()):
                key = compute_digest(source_ids[first_row], text.encode(errors="replace"))
                document = documents.setdefault(key, ReviewDocument(key, rows["id"].iat[first_row]))
                # A keyword that is not in the taxonomy is free text, not an unknown label.
                document.labels_by_row[row] = [
                    label for label in parsed.labels or () if label[1] or not labeled_by_keywords
                ]
        corpus = cls(source, content, list(documents.values()), labeled_by_keywords)
        corpus._validate()
        return corpus

    @property
    def label_columns(self) -> list[str]:
        """The names of the source's columns that hold labels."""
        names = self.content.read_report["columns"].get("labels", [])
        return [] if self.content.has_derived_labels else list(names)

    @property
    def texts(self) -> pd.DataFrame:
        """The text columns, and keywords that are not labels, for each of `documents`."""
        rows = self.content.rows.iloc[[document.first_row for document in self.documents]]
        get_columns = get_text_columns if self.labeled_by_keywords else get_input_columns
        return rows[get_columns(rows.columns)]

    def _validate(self) -> None:
        if not self.documents:
            raise InputError(f"{self.source.display_name} has no document with text.")
        unknown = [label for document in self.documents for label in document.unknown_labels]
        label_count = sum(
            len(labels) for document in self.documents for labels in document.labels_by_row.values()
        )
        if self.label_columns and len(unknown) > label_count / 2:
            raise InputError(
                f"Most labels in column {self.label_columns[0]!r} of {self.source.display_name}, "
                f"such as {unknown[0][:40]!r}, are not in the model's taxonomy. If that column "
                "does not hold labels, set `columns` to labels= and the export adds a new column."
            )
