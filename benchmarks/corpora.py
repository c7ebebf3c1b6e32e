"""Benchmark corpora. A corpus is a directory with documents.parquet and taxonomy.csv."""

import shutil
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from benchmarks.synthetic_corpus import generate_documents
from hdlflow.commands.steps.datasets import load_dataset
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.splits import SPLITS
from hdlflow.estimators.tuning import TrainingData
from hdlflow.models.base import LabeledTexts
from hdlflow.options import DataOptions

CORPUS_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def get_corpus_options(corpus: Path) -> dict[str, Any]:
    """Return the `data` and `taxonomy` options. A corpus named jel uses the built-in taxonomy."""
    taxonomy = "jel" if corpus.name == "jel" else str(corpus.resolve() / "taxonomy.csv")
    return {"data": str(corpus.resolve() / "documents.parquet"), "taxonomy": taxonomy}


def load_corpus(corpus: Path) -> Dataset:
    """Return the prepared data set, from the cache if possible."""
    return load_dataset(DataOptions(**get_corpus_options(corpus)))


def split_dataset(dataset: Dataset) -> tuple[TrainingData, LabeledTexts]:
    """Return an estimator's input, and the test split."""
    train, validation, test = (LabeledTexts.from_dataset(dataset, split) for split in SPLITS)
    return TrainingData(dataset.taxonomy, train, validation, dataset.preprocessor), test


def read_raw_documents(corpus: Path) -> pd.DataFrame:
    """Return the documents without preprocessing."""
    return pd.read_parquet(corpus / "documents.parquet")


def write_corpus_variant(
    corpus: Path,
    parent_directory: Path,
    *,
    extra_file: str | None = None,
    fraction: float | None = None,
    document_count: int | None = None,
) -> Path:
    """Write a modified copy of `corpus` under `parent_directory`, and return its directory.

    `extra_file` names a file in `corpus` with more training rows, `fraction` takes a seeded
    sample, and `document_count` replaces the documents with that many synthetic ones.
    """
    directory = parent_directory / corpus.name
    directory.mkdir()
    shutil.copyfile(corpus / "taxonomy.csv", directory / "taxonomy.csv")
    documents = read_raw_documents(corpus)
    if extra_file:
        extra_documents = pd.read_parquet(corpus / extra_file).assign(split="train")
        documents = pd.concat([documents, extra_documents])
    if fraction:
        documents = documents.sample(frac=fraction, random_state=0)
    if document_count:
        splits = np.random.default_rng(0).choice(SPLITS, document_count, p=(0.7, 0.1, 0.2))
        documents = generate_documents(documents, document_count).assign(split=splits)
    documents.to_parquet(directory / "documents.parquet", index=False)
    return directory
