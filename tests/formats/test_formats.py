"""Every release must open the files that earlier ones stored. The archives are never rewritten."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hdlflow
from hdlflow.annotation import store
from hdlflow.corpus import dataset
from hdlflow.corpus.dataset import Dataset
from hdlflow.inference import classifier
from hdlflow.metrics import stored_predictions
from hdlflow.metrics.bootstrap import PairedBootstrap
from hdlflow.tracking import split_records
from tests.formats.make import MODELS, PREDICTED_ROW_COUNT, TARGET_PRECISION
from tests.support import toy

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
MODEL_NAMES = [*MODELS, "numbered"]
MIN_ARRAY_FILE_COUNT = 4


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def directory(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.fixture
def expected(directory):
    return json.loads((directory / "expected.json").read_bytes())


def test_current_format_version_has_archive():
    modules = (classifier, dataset, stored_predictions, split_records, store)
    current_version = max(module.FORMAT_VERSION for module in modules)
    assert str(current_version) in [archive.stem for archive in ARCHIVES]


def test_dataset_loads_documents_and_taxonomy(directory, expected):
    loaded = Dataset.load(directory / "prepared")
    assert loaded.documents.to_dict("list") == expected["documents"]
    assert loaded.taxonomy.names[loaded.taxonomy.index["owl"]] == "Owl"


def test_split_record_matches_its_documents(directory, expected):
    record = split_records.read_split_record(directory / "data" / "splits.npz")
    splits = Dataset.load(directory / "prepared").document_hashes.lookup_splits([record])
    assert splits.tolist() == expected["documents"]["split"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_reproduces_recorded_predictions(directory, expected, name):
    model = hdlflow.load(directory / name)
    texts = expected["documents"]["text"][:PREDICTED_ROW_COUNT]
    reads_text = model.preprocessor.reads_text
    documents = model.preprocessor.to_frame(texts if reads_text else toy.to_sparse_features(texts))
    predictions = model.predict(documents)
    assert predictions["labels"].tolist() == expected[name]["labels"]
    expected_scores = np.concatenate(expected[name]["scores"])
    assert np.concatenate(predictions["scores"]) == pytest.approx(expected_scores, abs=1e-3)
    if reads_text:
        precise = model.predict(documents, precision=TARGET_PRECISION)
        assert precise["labels"].tolist() == expected[name]["sure"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_predictions_reproduce_objective(directory, expected, name):
    model = hdlflow.load(directory / name)
    predictions = model.provenance.predictions["validation"]
    difference = PairedBootstrap(model.taxonomy, predictions, predictions).compare_objective()
    assert difference.baseline == pytest.approx(expected[name]["objective"])


def test_decision_store_matches_its_documents(directory):
    result = hdlflow.review(model=directory / "cascade", data=directory / "prepared", export=True)
    assert pd.read_parquet(result.exported.path)["labels"][0].tolist() == ["unicorn"]
    assert len(store.DecisionStore(directory / "prepared.review.sqlite").get_finished_keys()) == 1


def test_load_rejects_newer_format_version(directory):
    manifest = directory / "cascade" / "classifier.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(hdlflow.InputError, match=r"has format 99.*Upgrade hdlflow"):
        hdlflow.load(manifest.parent)


class UnpickleDetector:
    """Creates the directory "unpickled" when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_load_rejects_pickle_in_any_array_file(directory, name, monkeypatch):
    monkeypatch.chdir(directory)
    pickled_array = np.array([UnpickleDetector()])
    paths = list((directory / name).glob("*.np[yz]"))
    assert len(paths) >= MIN_ARRAY_FILE_COUNT
    for path in paths:
        original = path.read_bytes()
        if path.suffix == ".npy":
            np.save(path, pickled_array)
        else:
            with np.load(path) as arrays:
                keys = list(arrays)
            np.savez(path, **dict.fromkeys(keys, pickled_array))
        with pytest.raises(hdlflow.InputError, match="allow_pickle"):
            hdlflow.load(directory / name)
        path.write_bytes(original)
    assert not Path("unpickled").exists()
