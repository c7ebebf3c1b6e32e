"""Format 1 identified documents without their numbers and symbols, and must still match them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import hdlflow
from hdlflow.commands.steps.datasets import load_held_out
from hdlflow.commands.steps.promotion import compare_with_champion
from hdlflow.corpus.dataset import Dataset
from hdlflow.corpus.preparation import build_dataset
from hdlflow.corpus.sources import resolve_source
from hdlflow.metrics.stored_predictions import StoredPredictions
from hdlflow.tracking.split_records import read_split_record


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format 1")
    shutil.unpack_archive(Path(__file__).with_name("1.zip"), directory)
    return directory


@pytest.fixture(scope="module")
def champion(directory):
    return hdlflow.load(directory / "cascade")


@pytest.fixture(scope="module")
def documents(directory):
    """The fixture's corpus, with additions that do not change its hashes in format 1."""
    documents = Dataset.load(directory / "prepared").documents
    suffixes = [f"++ {row}.5 <int>" for row in range(len(documents))]
    return documents.assign(text=documents["text"] + pd.Series(suffixes), keywords="keyword")


@pytest.fixture(scope="module")
def candidate(documents, champion, tmp_path_factory):
    train, validation = (documents.query(f"split == '{name}'") for name in ("train", "validation"))
    estimator = hdlflow.SvmClassifier(taxonomy=champion.taxonomy, trials=3)
    estimator.fit(train, train["labels"], validation_data=(validation, validation["labels"]))
    directory = tmp_path_factory.mktemp("candidate")
    estimator.classifier_.save(directory)
    return hdlflow.load(directory)


def test_model_and_dataset_keep_their_preprocessing(directory, champion):
    assert champion.preprocess(["Type 1 vector<int>", "1984"]) == ["Type vector", ""]
    assert Dataset.load(directory / "prepared").preprocessor == champion.preprocessor


def test_split_record_matches_source_with_numbers(directory, documents, champion):
    source = resolve_source(documents.drop(columns="split"))
    hashes = build_dataset(source, None, champion.taxonomy, "any").compute_legacy_hashes()
    splits = hashes.lookup_splits([read_split_record(directory / "data" / "splits.npz")])
    assert splits.tolist() == documents["split"].tolist()


def test_evaluation_excludes_rows_that_either_format_was_fitted_on(documents, champion, candidate):
    source, test = (
        resolve_source(documents.drop(columns="split")),
        documents.query("split == 'test'"),
    )
    for models in ([champion], [champion, candidate]):
        _, examples = load_held_out(source, None, "test", models)
        assert [item.texts for item in examples] == [model.preprocess(test) for model in models]


def test_evaluation_on_format_1_dataset_excludes_fitted_rows(directory, candidate):
    source = resolve_source(directory / "prepared")
    provenance = replace(candidate.provenance, fitted_hashes=candidate.provenance.all_hashes)
    with pytest.raises(hdlflow.InputError, match="no labeled validation documents"):
        load_held_out(source, None, "validation", [replace(candidate, provenance=provenance)])


def test_champion_is_scored_against_candidate(champion, candidate):
    assert compare_with_champion(candidate, champion, None).was_scored


def test_stored_predictions_keep_legacy_hashes(champion, candidate, tmp_path):
    candidate.provenance.predictions["validation"].save(tmp_path / "predictions.npz")
    hashes = StoredPredictions.load(tmp_path / "predictions.npz").to_legacy().hashes
    assert set(champion.provenance.predictions["validation"].hashes) <= set(hashes)
