"""A local store that is moved, copied or partly corrupt, and the paths in its models."""

import os
import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import gettempdir

import pytest
from mlflow import MlflowClient

import hdlflow
from hdlflow.tracking.registry import download_model
from hdlflow.tracking.runs import find_step_result, save_step_result, start_run
from hdlflow.tracking.store import open_store

pytestmark = pytest.mark.xdist_group("local store")
MODEL_URI = "models:/toy/1"


@pytest.fixture(scope="module")
def trained(toy_corpus, tmp_path_factory):
    """The directory of a store with one model, and the id of its training run."""
    directory = tmp_path_factory.mktemp("store")
    with chdir(directory):
        result = hdlflow.train_svm(**toy_corpus.options, name="toy", c=1, trials=1, promote=False)
    return directory, result.run_id


@pytest.fixture
def store_copy(trained, tmp_path, monkeypatch):
    """A copy of the trained store, which is the working directory."""
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "copy"))
    return tmp_path / "copy"


def create_client(directory):
    uri = f"sqlite:///{directory / 'mlflow.db'}"
    return MlflowClient(uri, uri)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def log_text_artifact():
    with start_run("text", {}) as run:
        run.log_text("text", "new.txt")
    return Path("mlruns", "0", run.id, "artifacts", "new.txt")


def test_copy_uses_its_own_files(trained, store_copy):
    original_files = read_files(trained[0])
    assert (store_copy / log_text_artifact()).exists()
    location = create_client(store_copy).get_model_version_download_uri("toy", "1")
    assert Path(location).is_relative_to(store_copy)
    assert read_files(trained[0]) == original_files


def test_moved_store_works_under_mlflow_run(trained, store_copy, tmp_path, monkeypatch):
    hdlflow.load(MODEL_URI)
    monkeypatch.chdir(tmp_path)
    moved = store_copy.rename(tmp_path / "new name")
    # `mlflow run` creates the run first, and starts hdlflow in another directory.
    monkeypatch.setenv("MLFLOW_RUN_ID", create_client(moved).create_run("0").info.run_id)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{moved / 'mlflow.db'}")

    assert (moved / log_text_artifact()).exists()
    assert hdlflow.load(MODEL_URI).uri == MODEL_URI
    assert hdlflow.load(f"runs:/{trained[1]}/model")
    assert not store_copy.exists()


def test_store_without_runs_can_be_moved(tmp_path, monkeypatch):
    (tmp_path / "old").mkdir()
    with chdir(tmp_path / "old"), open_store("create the store"):
        pass
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert log_text_artifact().exists()
    assert not (tmp_path / "old").exists()


def test_artifacts_outside_store_directory_keep_their_location(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(trained[0] / "mlflow.db", tmp_path)
    (tmp_path / "mlruns" / "0").mkdir(parents=True)
    hdlflow.load(MODEL_URI)
    location = create_client(tmp_path).get_experiment("0").artifact_location
    assert Path(location).is_relative_to(trained[0])


def test_predict_never_replaces_file_of_registered_model(trained, store_copy, toy_corpus):
    (path,) = store_copy.rglob("classifier/taxonomy.csv")
    model_id = next(part for part in path.parts if part.startswith("m-"))
    for model in (MODEL_URI, f"models:/{model_id}", f"runs:/{trained[1]}/model"):
        with pytest.raises(hdlflow.InputError, match="would overwrite the input"):
            hdlflow.predict(model=model, data=toy_corpus.data, out=path, overwrite=True)


def test_truncated_split_record_is_skipped(store_copy, toy_corpus, caplog):
    data = {"data": store_copy / "unsplit.parquet"}
    hdlflow.prepare(**toy_corpus.options).dataset.documents.drop(columns="split").to_parquet(
        data["data"]
    )
    hdlflow.prepare(**toy_corpus.options | data)
    for path in store_copy.rglob("splits.npz"):
        path.write_bytes(path.read_bytes()[:100])
    hdlflow.prepare(**toy_corpus.options | data)
    assert "Skipped the corrupt splits.npz" in caplog.text


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("report.json", lambda content: content[:100]),
        ("report.json", lambda content: content.replace(b'"changes"', b'"changez"')),
        ("documents.parquet", lambda content: content[:100]),
    ],
    ids=["truncated manifest", "missing field", "truncated documents"],
)
@pytest.mark.usefixtures("store_copy")
def test_corrupt_dataset_cache_is_rebuilt(empty_cache, toy_corpus, name, corrupt):
    expected_digest = hdlflow.prepare(**toy_corpus.options).dataset.digest
    (path,) = empty_cache.glob(f"datasets/*/{name}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert hdlflow.prepare(**toy_corpus.options).dataset.digest == expected_digest


def test_truncated_step_result_counts_as_unfinished(store_copy):
    with start_run("step", {}) as run:
        save_step_result("key", run.id, {"outcomes": []})
        assert find_step_result("key") == {"outcomes": []}
        next(store_copy.rglob("step.json")).write_text("{")
        assert find_step_result("key") is None


def test_model_files_have_no_absolute_local_path(trained, store_copy, toy_corpus):
    directories = [trained[0], toy_corpus.data.parent, gettempdir(), sys.prefix]
    directories.append(Path(hdlflow.__file__).parent)
    pattern = re.compile(b"|".join(re.escape(f"{path}/".encode()) for path in directories))
    with download_model(MODEL_URI) as directory:
        files = read_files(directory)
    assert [path.name for path, content in files.items() if pattern.search(content)] == []
    assert (
        "/documents.parquet"
        not in create_client(store_copy).get_model_version("toy", "1").description
    )


@pytest.mark.parametrize(("configured", "has_progress_bar"), [(None, False), ("true", True)])
@pytest.mark.usefixtures("store_copy")
def test_load_hides_artifact_progress_bar(monkeypatch, capsys, configured, has_progress_bar):
    variable = "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"
    monkeypatch.delenv(variable, raising=False)
    if configured:
        monkeypatch.setenv(variable, configured)
    hdlflow.load(MODEL_URI)
    assert ("Downloading artifacts" in capsys.readouterr().err) == has_progress_bar
    assert os.environ.get(variable) == configured
