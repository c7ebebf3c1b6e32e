"""A prepared data set, and its directory format."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from hdlflow.corpus.filtering import CHANGE_COLUMNS
from hdlflow.corpus.hashing import DocumentHashes
from hdlflow.corpus.preprocessing import (
    SPARSE_FEATURES,
    Preprocessor,
    assign_object_columns,
    get_text_columns,
    migrate_preprocessing,
)
from hdlflow.errors import InputError
from hdlflow.io import remote, storage
from hdlflow.io.storage import commit_file, compute_digest, create_staging_directory
from hdlflow.io.table_writers import write_table
from hdlflow.runtime.parallel import iter_batches
from hdlflow.taxonomy.hierarchy import Taxonomy

FORMAT_VERSION = 2
DOCUMENTS_FILE = "documents.parquet"
MANIFEST_FILE = "report.json"
_TAXONOMY_FILE = "taxonomy.csv"
_CHANGES_FILE = "changes.csv"
# The manifest is committed first: it marks the directory as a data set, and its digest detects
# an incomplete write.
_FILES = (MANIFEST_FILE, _TAXONOMY_FILE, _CHANGES_FILE, DOCUMENTS_FILE)
# The digest depends on this value.
_BATCH_SIZE = 20_000


@dataclass(frozen=True)
class Dataset:
    """Cleaned documents with their taxonomy and the record of their preparation.

    Attributes:
        documents: Has `id`, the input columns, `labels` (None if unlabeled) and `split`. Until
            `with_splits` is called, it also has `paper` (the group key) and `date`.
        changes: One row for each repaired, merged, grouped or dropped source row.
        report: The counts and settings that are stored in report.json.
        preprocessor: The settings with which the documents were read and cleaned.
        locations: The (file, row) of each document in its source. It is not stored.
    """

    name: str
    documents: pd.DataFrame = field(repr=False)
    taxonomy: Taxonomy
    changes: pd.DataFrame = field(repr=False)
    report: dict[str, Any] = field(repr=False)
    preprocessor: Preprocessor = field(default_factory=Preprocessor, repr=False)
    locations: pd.Index | None = field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        """A hash of the documents, their splits and the taxonomy."""
        digests = (compute_digest(json.dumps(batch)) for batch in self._iter_column_batches())
        return compute_digest(self.taxonomy.digest, *digests)

    @cached_property
    def document_hashes(self) -> DocumentHashes:
        """The hashes that identify the documents in other runs."""
        return DocumentHashes.from_documents(self.documents, self.preprocessor.uses_legacy_hashes)

    def compute_legacy_hashes(self) -> DocumentHashes:
        """Return the hashes that format 1 gave the documents."""
        legacy = self.preprocessor.to_legacy(self.taxonomy)
        columns = {
            name: legacy.convert_texts(self.documents[name].tolist(), self.preprocessor)
            for name in get_text_columns(self.documents.columns)
        }
        documents = assign_object_columns(self.documents, **columns)
        return DocumentHashes.from_documents(documents, legacy=True)

    def with_splits(self, splits: list[str], **report_fields: Any) -> Dataset:
        """Return a copy with `splits`, without `paper` and `date`, which only splitting uses."""
        documents = self.documents.drop(columns=["paper", "date"])
        documents["split"] = pd.Series(splits, dtype=object)
        report = self.report | {"splits": dict(Counter(splits))} | report_fields
        dataset = replace(self, documents=documents, report=report)
        if "document_hashes" in vars(self):
            # The texts are unchanged, and hashing them again would take seconds.
            vars(dataset)["document_hashes"] = self.document_hashes
        return dataset

    def get_labeled_rows(self, split: str) -> pd.DataFrame:
        """Return the labeled documents of `split`, or of every split if it is "all"."""
        rows = self.documents[self.documents["labels"].notna()]
        return rows if split == "all" else rows[rows["split"] == split]

    def save(self, destination: Path | str) -> None:
        """Write to a directory or an S3 URI, replacing an earlier data set but no other file."""
        check_output_directory(destination)
        is_local = isinstance(destination, Path)
        parent = Path(destination) if is_local else storage.get_cache_directory("datasets")
        # All files are staged before any is replaced, so a full disk keeps the earlier data set.
        with create_staging_directory(parent) as staging_directory:
            self._write_files(staging_directory)
            for name in _FILES:
                if is_local:
                    commit_file(staging_directory / name, parent / name)
                else:
                    remote.upload_file(staging_directory / name, f"{destination}/{name}")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a data set that `save` wrote, and verify its digest."""
        manifest = storage.read_manifest(directory / MANIFEST_FILE, FORMAT_VERSION)
        path = directory / DOCUMENTS_FILE
        try:
            batches = pq.ParquetFile(path).iter_batches(_BATCH_SIZE)
            frames = [pd.DataFrame(batch.to_pydict(), dtype=object) for batch in batches]
            documents = pd.concat(frames or [pd.DataFrame()], ignore_index=True)
        except pa.ArrowException as error:
            raise InputError(f"{path} is corrupt: {error}") from error
        changes = pd.DataFrame(manifest["changes"], columns=CHANGE_COLUMNS, dtype=object)
        report = manifest["report"]
        if manifest["format"] == 1:
            reads_text = SPARSE_FEATURES not in documents
            manifest |= migrate_preprocessing(manifest["taxonomy"], report["language"], reads_text)
        taxonomy = Taxonomy.from_manifest(manifest["taxonomy"])
        preprocessor = Preprocessor.from_manifest(manifest["preprocessor"])
        dataset = cls(manifest["name"], documents, taxonomy, changes, report, preprocessor)
        if dataset.digest != manifest["digest"]:
            raise InputError(
                f"{path} is not the file that prepare wrote. Run prepare again. To keep your "
                "edits, copy the file to another directory and prepare the copy."
            )
        return dataset

    def _iter_column_batches(self) -> Iterator[dict[str, list[Any]]]:
        for batch in iter_batches(len(self.documents), _BATCH_SIZE):
            yield self.documents[batch].to_dict("list")

    def _write_files(self, directory: Path) -> None:
        manifest = {
            "format": FORMAT_VERSION,
            "name": self.name,
            "digest": self.digest,
            "report": self.report,
            "taxonomy": self.taxonomy.to_manifest(),
            "preprocessor": self.preprocessor.to_manifest(),
            "changes": self.changes.to_numpy().tolist(),
        }
        storage.write_json(directory / MANIFEST_FILE, manifest)
        write_table(self.taxonomy.to_frame(), directory / _TAXONOMY_FILE)
        write_table(self.changes, directory / _CHANGES_FILE)
        types = dict.fromkeys(self.documents, pa.string()) | {"labels": pa.list_(pa.string())}
        with pq.ParquetWriter(directory / DOCUMENTS_FILE, pa.schema(types)) as writer:
            for batch in self._iter_column_batches():
                writer.write_table(pa.Table.from_pydict(batch, writer.schema))


def has_manifest(directory: Path) -> bool:
    """Return whether `directory` contains the manifest of a prepared data set."""
    try:
        return {"format", "digest"} <= json.loads((directory / MANIFEST_FILE).read_bytes()).keys()
    except OSError, ValueError, AttributeError:
        return False


def check_output_directory(destination: Path | str, inputs: Sequence[Path | str] = ()) -> None:
    """Raise InputError if saving would overwrite an unrelated, read-only or `inputs` file."""
    if destination.is_file() if isinstance(destination, Path) else remote.is_s3_object(destination):
        raise InputError(f"{destination} is a file. `out` must be a directory.")
    if isinstance(destination, Path):
        existing = {name for name in _FILES if (destination / name).exists()}
    else:
        existing = remote.list_existing_names(destination, _FILES)
    manifest = f"{destination}/{MANIFEST_FILE}"
    is_dataset = MANIFEST_FILE in existing and has_manifest(remote.fetch_input(manifest).parent)
    if existing and not is_dataset:
        raise InputError(
            f"Writing to {destination} would overwrite its {min(existing)}. Choose another `out`."
        )
    for name in sorted(existing):
        path = destination / name if isinstance(destination, Path) else f"{destination}/{name}"
        if any(remote.is_same_file(location, path) for location in inputs):
            raise InputError(f"Writing {path} would overwrite the input. Change `out`.")
        if isinstance(path, Path) and storage.is_read_only(path):
            raise InputError(f"{path} is read-only. Choose another `out`.")
