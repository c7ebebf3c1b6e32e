"""Export of a copy of the source with the reviewed labels."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pandas as pd

from hdlflow.annotation.documents import ReviewCorpus, ReviewDocument
from hdlflow.annotation.store import ACCEPTED, REJECTED, LabelDecisions
from hdlflow.corpus.formats import detect_format
from hdlflow.corpus.formats.base import LabelUpdate, write_labeled_table
from hdlflow.corpus.labeling import UNCLASSIFIED, has_labels_elsewhere
from hdlflow.corpus.sources import Source
from hdlflow.io.content import open_content
from hdlflow.io.storage import commit_file, create_staging_directory
from hdlflow.io.table_writers import write_table
from hdlflow.taxonomy.hierarchy import Taxonomy

_STATUS_NAMES = {ACCEPTED: "confirmed", REJECTED: "rejected", None: "unchecked"}


@dataclass(frozen=True)
class ExportResult:
    """The outcome of an export.

    Attributes:
        path: The copy of the source.
        record: A CSV file with the review status of each label.
        changed: The number of documents whose labels changed.
    """

    path: Path
    record: Path
    changed: int

    def __str__(self) -> str:
        return (
            f"Exported to {self.path}. Documents with changed labels: {self.changed:,}. "
            f"The confirmed labels are listed in {self.record.name}."
        )


def get_export_suffix(source: Source) -> str:
    """Return the suffix of the export of `source`, or "" if the export is a directory."""
    if source.frame is not None:
        return ".parquet"
    if source.path.is_dir():
        return ".csv" if source.is_nber or source.layout else ""
    content = open_content(source.path)
    return detect_format(content).get_export_suffix(content)


def export_decisions(
    corpus: ReviewCorpus,
    taxonomy: Taxonomy,
    decisions: Mapping[str, LabelDecisions],
    output_path: Path,
    overwrite: bool = False,
) -> ExportResult:
    """Write a copy of the source with `decisions`, which are by document key, applied.

    If `output_path` exists, a number is appended to its stem, because an earlier export may have
    been edited since. `overwrite` replaces a file instead, but never a directory.
    """
    labels: dict[int, list[str]] = {}
    confirmed: dict[int, list[str]] = {}
    changed_count = 0
    has_fallback = has_labels_elsewhere(corpus.content.rows, taxonomy)
    for document in corpus.documents:
        label_decisions = decisions.get(document.key, {})
        accepted = [label for label, status in label_decisions.items() if status == ACCEPTED]
        confirmed[document.first_row] = accepted
        added = sorted(set(accepted) - document.source_labels)
        is_changed = False
        for row, row_labels in _apply_decisions(document, label_decisions, added).items():
            if row_labels != list(dict(document.labels_by_row[row])):
                is_changed = True
                # An empty cell would let the rejected labels return from the text or keywords.
                labels[row] = row_labels or ([UNCLASSIFIED] if has_fallback[row] else [])
            elif row_labels and (corpus.labeled_by_keywords or corpus.content.has_derived_labels):
                # Other columns are no longer read as labels once the export adds a label column.
                labels[row] = row_labels
        changed_count += is_changed

    update = LabelUpdate(corpus.content.table, corpus.label_columns, labels, confirmed)
    path, status_path = select_export_paths(output_path, corpus.source, overwrite)
    with create_staging_directory(path.resolve().parent) as staging_directory:
        _write_copy(corpus.source, staging_directory / path.name, update)
        write_table(_build_status_table(corpus, taxonomy, decisions), status_path)
        if (staging_directory / path.name).is_dir():
            (staging_directory / path.name).rename(path.resolve())
        else:
            commit_file(staging_directory / path.name, path)
    return ExportResult(path, status_path, changed_count)


def _apply_decisions(
    document: ReviewDocument, decisions: LabelDecisions, added: list[str]
) -> dict[int, list[str]]:
    """Return the labels of each row. Labels that are not rejected keep their source text."""
    rejected = {label for label, status in decisions.items() if status == REJECTED}
    result = {}
    for row, labels in document.labels_by_row.items():
        texts = [text for text, node in dict(labels).items() if node not in rejected]
        receives_added = row == document.first_row or not document.source_labels
        result[row] = texts + added if receives_added else texts
    return result


def select_export_paths(output_path: Path, source: Source, overwrite: bool) -> tuple[Path, Path]:
    """Return the paths of the copy and the status table. Without `overwrite`, neither exists."""
    suffix = get_export_suffix(source)
    stem = output_path.with_name(output_path.name.removesuffix(suffix))
    stems = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    pairs = ((Path(f"{stem}{suffix}"), Path(f"{stem}.labels.csv")) for stem in stems)
    if overwrite and (suffix or source.path.is_file()):
        return next(pairs)
    return next(pair for pair in pairs if not any(path.exists() for path in pair))


def _write_copy(source: Source, output_path: Path, update: LabelUpdate) -> None:
    if source.frame is not None or source.is_nber or source.layout:
        write_labeled_table(update, output_path)
    elif source.path.is_file():
        content = open_content(source.path)
        detect_format(content).write_labels(content, output_path, update)
    else:
        shutil.copytree(source.path, output_path, ignore_dangling_symlinks=True)
        rows_by_file = update.table.groupby(level="file").indices
        for file in source.files:
            rows = rows_by_file.get(source.get_relative_name(file), [])
            if any(row in update.labels for row in rows):
                content, copy = open_content(file), output_path / file.relative_to(source.path)
                # The copy may be read-only, like its original.
                copy.unlink()
                detect_format(content).write_labels(content, copy, update.select_rows(rows))


def _build_status_table(
    corpus: ReviewCorpus, taxonomy: Taxonomy, decisions: Mapping[str, LabelDecisions]
) -> pd.DataFrame:
    rows = []
    for document in corpus.documents:
        location = corpus.content.table.index[document.first_row]
        label_decisions, source_labels = decisions.get(document.key, {}), document.source_labels
        for label in sorted({*source_labels, *label_decisions}):
            name = taxonomy.names[taxonomy.index[label]]
            status = _STATUS_NAMES[label_decisions.get(label)]
            rows.append((document.id, *location, label, name, status, label in source_labels))
    return pd.DataFrame(rows, columns=["id", "file", "row", "label", "name", "status", "in_input"])
