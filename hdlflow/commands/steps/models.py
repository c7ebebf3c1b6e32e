"""Load what the `model` and `corpus` options refer to.

A model is given as an MLflow URI, a directory, a `Classifier` or a fitted estimator. MLflow is
imported only for a URI.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from hdlflow.corpus.documents import StoredColumns
from hdlflow.corpus.sources import Source, resolve_source
from hdlflow.errors import InputError
from hdlflow.inference.classifier import MANIFEST_FILE, Classifier
from hdlflow.inference.explanation import SimilarDocumentIndex
from hdlflow.io.remote import resolve_output
from hdlflow.options import DataSource, ModelSource
from hdlflow.validation import format_option_value

_URI_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:/")


def load_classifier(model: ModelSource) -> Classifier:
    """Return the classifier of `model`. The code that a stored model carries is not run."""
    model = _normalize_model(model)
    if isinstance(model, Classifier):
        return model
    uri = resolve_model_uri(model)
    with open_model_directory(uri if _URI_PATTERN.match(model) else model) as directory:
        return replace(Classifier.load(directory), uri=uri)


def resolve_model_uri(model: str) -> str:
    """Return a URI or path of `model` that is independent of aliases and the working directory."""
    if not _URI_PATTERN.match(model):
        return str(Path(model).expanduser().absolute())
    from hdlflow.tracking.registry import resolve_model_version

    model_version = resolve_model_version(model)
    return model_version.uri if model_version else model


def describe_model(model: ModelSource) -> str:
    """Return the name of `model` for messages and run parameters: its URI, if it has one."""
    model = _normalize_model(model)
    return model if isinstance(model, str) else model.uri or format_option_value(model)


@contextmanager
def open_model_directory(model: ModelSource) -> Iterator[Path]:
    """Yield a directory with the classifier's files. It is temporary unless `model` is a path."""
    model = _normalize_model(model)
    if isinstance(model, Classifier):
        with TemporaryDirectory() as directory:
            model.save(directory)
            yield Path(directory)
    elif _URI_PATTERN.match(model):
        from hdlflow.tracking.registry import download_model

        with download_model(model) as download_directory:
            yield _find_classifier_directory(download_directory, model)
    else:
        yield _find_classifier_directory(Path(model).expanduser(), model)


def resolve_columns(
    source: Source, columns: Sequence[str] | None, classifier: Classifier
) -> Sequence[str] | None:
    """Return the caller's `columns`, or else the model's unless `source` is already prepared."""
    if columns or source.is_prepared:
        return columns
    return StoredColumns(classifier.preprocessor.columns)


def load_similar_index(
    corpus: DataSource | None, columns: Sequence[str] | None, classifier: Classifier
) -> SimilarDocumentIndex | None:
    """Index the labeled documents of `corpus`, or return None without one.

    `columns` describes `data`. It applies to `corpus` too if the corpus has those columns.
    """
    if corpus is None:
        return None
    from hdlflow.commands.steps.datasets import load_dataset_for_models

    source = resolve_source(corpus)
    if columns:
        with suppress(InputError):
            dataset = load_dataset_for_models(source, columns, [classifier])
            return SimilarDocumentIndex.from_dataset(dataset)
    return SimilarDocumentIndex.from_dataset(load_dataset_for_models(source, None, [classifier]))


def iter_input_locations(*values: object) -> Iterator[Path | str]:
    """Yield the paths and S3 URIs that option `values` refer to, for `check_output`.

    A `Classifier` or a DataFrame has none. A URI of the MLflow store yields its files' location.
    """
    for value in values:
        if not isinstance(value, str | os.PathLike):
            continue
        location = os.fspath(value)
        if location.startswith(("models:", "runs:")):
            from hdlflow.tracking.store import get_model_location

            location = get_model_location(resolve_model_uri(location))
        if location.startswith("file:"):
            yield Path.from_uri(location)
        elif location.lower().startswith("s3://") or not _URI_PATTERN.match(location):
            yield resolve_output(location)


def _normalize_model(model: ModelSource) -> str | Classifier:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    classifier = getattr(model, "classifier_", model)
    if not isinstance(classifier, Classifier):
        raise InputError(f"`model` must be a fitted hdlflow model, not {type(model).__name__}.")
    return classifier


def _find_classifier_directory(root: Path, location: str) -> Path:
    if not root.is_dir():
        raise InputError(
            f"There is no directory {location}. Write a registered model as models:/NAME@champion "
            "or models:/NAME/VERSION, and a run to compare as all 32 characters of its id."
        )
    for subdirectory in ("", "artifacts/classifier", "artifacts/artifacts/classifier"):
        if (root / subdirectory / MANIFEST_FILE).is_file():
            return root / subdirectory
    raise InputError(f"{location} is not an hdlflow model: it has no {MANIFEST_FILE}.")
