"""An MLflow store that release 0.1.0 wrote must stay usable. The archive is never rewritten.

It holds the model "toy", whose version 1 is an SVM and whose version 2, the champion, is a shared
encoder, and an evaluation run of version 1. expected.json records their results.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hdlflow
from benchmarks.measure import build_environment

ARCHIVE = Path(__file__).with_name("1-store.tar.xz")
VERSIONS = ["1", "2"]
DATA_OPTIONS = {"data": "rows.parquet", "taxonomy": "tree.csv", "language": "any"}
PREDICTED_ROW_COUNT = 10
TOP_K = 3
# Runs in a subprocess, because loading a pyfunc model changes sys.path and sys.modules.
PYFUNC_SCRIPT = f"""
import json, sys
import mlflow.pyfunc, pandas

documents = pandas.read_parquet("rows.parquet", columns=["id", "text"])[:{PREDICTED_ROW_COUNT}]
results = {{}}
for version in {VERSIONS}:
    model = mlflow.pyfunc.load_model(f"models:/toy/{{version}}")
    results[version] = {{
        "predictions": model.predict(documents).to_dict("list"),
        "top_k": model.predict(documents, params={{"top_k": {TOP_K}}})["labels"].tolist(),
    }}
print(json.dumps([sys.modules["hdlflow"].__version__, results]))
"""


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the store outside its original directory, and return its expected.json."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_bytes())


def assert_same_predictions(actual, recorded):
    assert actual["top_k"] == recorded["top_k"]
    actual, recorded = actual["predictions"], recorded["predictions"]
    assert actual | {"scores": None} == recorded | {"scores": None}
    recorded_scores = np.concatenate(recorded["scores"])
    assert np.concatenate(actual["scores"]) == pytest.approx(recorded_scores, abs=1e-3)


@pytest.mark.parametrize("version", VERSIONS)
def test_load_reproduces_recorded_predictions(expected, version):
    model = hdlflow.load(f"models:/toy/{version}")
    documents = pd.read_parquet("rows.parquet")[:PREDICTED_ROW_COUNT]
    actual = {
        "predictions": model.predict(documents).to_dict("list"),
        "top_k": model.predict(documents, top_k=TOP_K)["labels"].tolist(),
    }
    assert_same_predictions(actual, expected["versions"][version])
    assert model.hdlflow_version == "0.1.0"


@pytest.mark.parametrize(
    ("preamble", "expected_release"),
    [("", "0.1.0"), ("import hdlflow", hdlflow.__version__)],
    ids=["stored code", "installed code"],
)
def test_pyfunc_reproduces_recorded_predictions(expected, preamble, expected_release):
    # Opening the store updates its locations, which MLflow then uses.
    hdlflow.load("models:/toy/1")
    environment = build_environment(PYTHONPATH=str(Path(hdlflow.__file__).parents[1]))
    command = [sys.executable, "-c", preamble + PYFUNC_SCRIPT]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    release, results = json.loads(process.stdout.splitlines()[-1])
    assert release == expected_release
    for version in VERSIONS:
        assert_same_predictions(results[version], expected["versions"][version])


def test_compare_reads_training_and_evaluation_runs(expected):
    svm, champion = expected["versions"].values()
    (pair,) = hdlflow.compare(expected["evaluation_run_id"], champion["run_id"], split="test").pairs
    macro_f1 = pair.levels.query("measure == 'macro-F1'")
    for column, version in (("A", svm), ("B", champion)):
        recorded = [version["metrics"][f"test/l{level}_macro_f1"] for level in (1, 2, 3)]
        assert macro_f1[column].tolist() == pytest.approx(recorded)


@pytest.mark.usefixtures("expected")
def test_rollback_restores_earlier_champion():
    assert hdlflow.load("models:/toy@champion").uri == "models:/toy/2"
    hdlflow.promote("toy", rollback=True)
    assert hdlflow.load("models:/toy@champion").uri == "models:/toy/1"


def test_split_records_keep_splits_of_subset(expected, monkeypatch):
    subset_size = 120
    subset = pd.read_parquet("rows.parquet")[:subset_size]
    # Format 1 removed numbers and ignored symbols, so these are the recorded documents.
    subset.assign(text=subset["text"] + "++ 2.5").to_parquet("rows.parquet")
    recorded_splits = expected["splits"][:subset_size]
    dataset = hdlflow.prepare(**DATA_OPTIONS, out="prepared").dataset
    assert dataset.documents["split"].tolist() == recorded_splits

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('empty.db').absolute()}")
    without_records = hdlflow.prepare(**DATA_OPTIONS, out="without records").dataset
    assert without_records.documents["split"].tolist() != recorded_splits
