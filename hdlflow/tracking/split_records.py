"""Record each document's split in the store, so that it keeps that split as the corpus grows."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np
from mlflow.entities import ViewType

from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.hashing import DocumentHashes
from hdlflow.io.storage import check_format_version, compute_digest, read_arrays
from hdlflow.tracking.runs import Run, download_run_artifact
from hdlflow.tracking.store import get_local_database, open_store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
# The value is "SEED DIGEST SKETCH". The UI hides tags with the prefix "mlflow.".
_SPLITS_TAG = "mlflow.hdlflow.splits"
# The DIGEST of a record of legacy hashes lacks this prefix.
_DIGEST_PREFIX = "symbols:"
_RECORD_DIRECTORY = "data"
_RECORD_FILE = "splits.npz"

type SplitRecord = dict[str, np.ndarray]


def log_split_record(
    run: Run, document_hashes: DocumentHashes, splits: Sequence[str], seed: int
) -> None:
    """Log the hashes of each split's documents, and tag the run so that later runs find them."""
    record = document_hashes.to_split_record(splits)
    with TemporaryDirectory() as directory:
        np.savez(Path(directory, _RECORD_FILE), allow_pickle=False, format=FORMAT_VERSION, **record)
        mlflow.log_artifacts(directory, _RECORD_DIRECTORY, run_id=run.id)
    digest = compute_digest(*(np.sort(hashes).tobytes() for hashes in record.values()))
    prefix = "" if document_hashes.is_legacy else _DIGEST_PREFIX
    run.set_tag(_SPLITS_TAG, f"{seed} {prefix}{digest} {document_hashes.to_sketch()}")


def find_previous_splits(dataset: Dataset, seed: int) -> np.ndarray:
    """Return the split that each document was first assigned with `seed`, or ""."""
    splits = np.full(len(dataset.documents), "", dtype=object)
    if (database := get_local_database()) and not database.exists():
        return splits
    with open_store("look up the splits of earlier runs"):
        for document_hashes, record in _iter_records(dataset, seed):
            splits = np.where(splits == "", document_hashes.lookup_splits([record]), splits)
    return splits


def read_split_record(path: Path) -> SplitRecord:
    """Read a file that `log_split_record` logged."""
    with np.load(path) as record:
        name = f"An earlier run's {_RECORD_FILE}"
        check_format_version(name, int(record["format"]), FORMAT_VERSION)
        return dict(record)


def _iter_records(dataset: Dataset, seed: int) -> Iterator[tuple[DocumentHashes, SplitRecord]]:
    """Yield the distinct records of `seed` that overlap `dataset`, oldest first.

    Each comes with the hashes of `dataset` that are of the same kind as its own.
    """
    get_legacy_hashes = cache(dataset.compute_legacy_hashes)
    runs = mlflow.search_runs(
        filter_string=f"tags.`{_SPLITS_TAG}` LIKE '{seed} %'",
        run_view_type=ViewType.ALL,
        order_by=["attributes.start_time ASC"],
        search_all_experiments=True,
        output_format="list",
    )
    seen_digests = set()
    for run in runs:
        _, digest, sketch = run.data.tags[_SPLITS_TAG].split(" ", 2)
        is_legacy = not digest.startswith(_DIGEST_PREFIX)
        document_hashes = get_legacy_hashes() if is_legacy else dataset.document_hashes
        is_relevant = digest not in seen_digests and document_hashes.overlaps_sketch(sketch)
        if is_relevant and (record := _download_record(run)):
            seen_digests.add(digest)
            yield document_hashes, record


def _download_record(run: mlflow.entities.Run) -> SplitRecord | None:
    """Return None for a deleted or corrupt file. An outage raises, or else splits would change."""
    with TemporaryDirectory() as directory:
        path = download_run_artifact(run, f"{_RECORD_DIRECTORY}/{_RECORD_FILE}", directory)
        if path and "format" not in (read_arrays(path) or ()):
            logger.warning(f"Skipped the corrupt {_RECORD_FILE} of run {run.info.run_id}")
            return None
        return read_split_record(path) if path else None
