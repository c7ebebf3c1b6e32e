"""Processes that are killed, run out of disk space or race, and the same command afterwards."""

import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import keras
import psutil
import pytest

import hdlflow
from benchmarks.measure import build_environment
from hdlflow.corpus.dataset import Dataset
from hdlflow.estimators.search import ThresholdObjective
from hdlflow.features import encoder
from hdlflow.features.lsa import LsaVectorizer
from hdlflow.models.svm.trainer import SvmTrainer
from hdlflow.tracking.liveness import HEARTBEAT_TAG, HEARTBEAT_TIMEOUT_SECONDS
from hdlflow.tracking.runs import start_run
from tests.support import faults, toy

pytestmark = [pytest.mark.xdist_group("faults"), pytest.mark.usefixtures("empty_cache")]
DOCUMENTS = toy.generate_documents(20)
REPLACE_CHAMPION = "hdlflow.commands.steps.promotion:replace_champion"
C_TRIAL_COUNT = 5
THRESHOLD_TRIAL_COUNT = 30
MIN_MICRO_F1 = 0.9


@contextmanager
def record_calls(owner, name):
    """Yield a list that receives the positional arguments of each call of `owner.name`."""
    original, calls = getattr(owner, name), []

    def record_call(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, record_call)
        yield calls


def run_until_killed(target, call_number, command, options):
    process = faults.start_command("kill", target, call_number, command, options)
    assert process.wait() == -signal.SIGKILL, process.communicate()[1]


def find_child_processes(parent, module):
    with suppress(psutil.Error):
        children = parent.children(recursive=True)
        return [child for child in children if module in " ".join(child.cmdline())]


def list_running_runs(mlflow_client):
    return mlflow_client.search_runs(["0"], "attributes.status = 'RUNNING'")


def get_champion_version(mlflow_client, options):
    return int(mlflow_client.get_registered_model(options["name"]).aliases["champion"])


@pytest.fixture(scope="module")
def corrupted_data(tmp_path_factory):
    path = tmp_path_factory.mktemp("corrupted") / "documents.parquet"
    toy.corrupt_labels(toy.generate_documents()).to_parquet(path)
    return path


@pytest.fixture
def options(toy_corpus, corrupted_data, mlflow_client, request):
    """Training options whose registered model has a weak version 1 as its champion."""
    options = toy_corpus.options | {"name": re.sub(r"\W", "-", request.node.name)}
    hdlflow.train_svm(**options | {"data": corrupted_data}, c=1, trials=1, promote=False)
    mlflow_client.set_registered_model_alias(options["name"], "champion", 1)
    return options


@pytest.mark.parametrize(
    ("target", "call_number"),
    [("alembic.command:upgrade", 1), ("hdlflow.corpus.dataset:commit_file", 8)],
    ids=["creating the store", "writing"],
)
def test_prepare_recovers_from_kill(
    target, call_number, toy_corpus, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    options = toy_corpus.options | {"out": "out"}
    run_until_killed(target, call_number, "prepare", options)
    with pytest.raises(hdlflow.InputError):
        hdlflow.train_svm(data="out")
    hdlflow.prepare(**options)
    assert len(Dataset.load(Path("out")).documents) == toy.DOCUMENT_COUNT
    assert list_running_runs(request.getfixturevalue("mlflow_client")) == []


def test_launch_killed_before_start_run_is_closed(toy_corpus, tmp_path, mlflow_client):
    options = toy_corpus.options | {"out": tmp_path / "out"}
    command = ["mlflow", "run", faults.REPOSITORY_ROOT, "-e", "prepare", "--env-manager", "local"]
    command += [f"-P{name}={value}" for name, value in options.items()]
    launcher = psutil.Popen(command, env=build_environment())
    while not (children := find_child_processes(launcher, "entrypoints.prepare")):
        assert launcher.poll() is None
        time.sleep(0.02)
    for process in (launcher, *children):
        process.kill()
    launcher.wait()
    (killed_run,) = list_running_runs(mlflow_client)
    subprocess.run(command, env=build_environment(), check=True)
    assert mlflow_client.get_run(killed_run.info.run_id).info.status == "KILLED"


def test_start_run_closes_remote_runs_only_after_heartbeat_timeout(mlflow_client):
    def create_run(heartbeat_age):
        return mlflow_client.create_run("0", tags={HEARTBEAT_TAG: str(time.time() - heartbeat_age)})

    expired_run = create_run(HEARTBEAT_TIMEOUT_SECONDS + 60)
    child_run = mlflow_client.create_run("0", tags={"mlflow.parentRunId": expired_run.info.run_id})
    cases = [
        (expired_run, "KILLED"),
        (child_run, "KILLED"),
        (create_run(heartbeat_age=10), "RUNNING"),
        (mlflow_client.create_run("0"), "RUNNING"),
    ]
    with start_run("another", {}):
        pass
    for run, expected_status in cases:
        assert mlflow_client.get_run(run.info.run_id).info.status == expected_status
        mlflow_client.set_terminated(run.info.run_id)


def test_encoding_resumes_after_kill(options, toy_corpus, mlflow_client, tmp_path):
    documents = toy.generate_documents(700)
    documents.to_parquet(tmp_path / "larger.parquet")
    options |= {"data": tmp_path / "larger.parquet", "trials": 1}
    options |= {"features": "bert-avg", "encoder": toy_corpus.encoder}
    target = "hdlflow.features.encoder:Encoder.encode_document"
    call_in_second_batch = encoder.BATCH_SIZE + 44
    run_until_killed(target, call_in_second_batch, "train-svm", options)
    assert get_champion_version(mlflow_client, options) == 1
    assert len(list_running_runs(mlflow_client)) == 1
    with record_calls(encoder.Encoder, "encode_batch") as calls:
        hdlflow.train_svm(**options)
    _, first_batch = calls[0]
    assert len(first_batch) == (documents["split"] == "train").sum() - encoder.BATCH_SIZE
    assert list_running_runs(mlflow_client) == []


@pytest.mark.parametrize(
    ("target", "call_number", "remaining_fits", "max_remaining_trials"),
    [
        ("hdlflow.models.svm.trainer:SvmTrainer.fit_edges", 4, 2, THRESHOLD_TRIAL_COUNT),
        ("optuna:Study.ask", C_TRIAL_COUNT + 21, 0, 10),
    ],
    ids=["C", "thresholds"],
)
def test_search_resumes_after_kill(
    target, call_number, remaining_fits, max_remaining_trials, options, mlflow_client, empty_cache
):
    def read_trials(result):
        path = mlflow_client.download_artifacts(result.run_id, "search/trials.csv")
        return Path(path).read_text()

    options |= {"trials": THRESHOLD_TRIAL_COUNT, "promote": False}
    run_until_killed(target, call_number, "train-svm", options)
    with (
        record_calls(SvmTrainer, "fit_edges") as fits,
        record_calls(ThresholdObjective, "evaluate") as trials,
    ):
        resumed = hdlflow.train_svm(**options)
    assert len(fits) == remaining_fits
    if not remaining_fits:
        assert 0 < len(trials) <= max_remaining_trials
    assert list_running_runs(mlflow_client) == []
    assert not list(empty_cache.glob("unfinished/*/*"))
    assert read_trials(resumed) == read_trials(hdlflow.train_svm(**options))


def test_network_training_resumes_after_kill(options, toy_corpus, mlflow_client):
    epoch_count, killed_epoch, checkpoint_epoch = 130, 120, 100
    options |= {"encoder": toy_corpus.encoder, "epochs": epoch_count, "trials": 1, "promote": False}
    target = "hdlflow.models.shared_encoder.trainer:_apply_mixup"
    run_until_killed(target, killed_epoch, "train-hdltex", options)
    with (
        record_calls(keras.Model, "train_on_batch") as steps,
        record_calls(LsaVectorizer, "fit") as lsa_fits,
    ):
        resumed = hdlflow.train_hdltex(**options).classifier
    assert len(steps) == epoch_count - checkpoint_epoch
    assert lsa_fits == []
    assert list_running_runs(mlflow_client) == []
    uninterrupted = hdlflow.train_hdltex(**options).classifier
    assert resumed.predict(DOCUMENTS).to_dict() == uninterrupted.predict(DOCUMENTS).to_dict()


@pytest.mark.parametrize(
    "target", ["mlflow:MlflowClient.log_model_artifacts", REPLACE_CHAMPION], ids=["files", "alias"]
)
def test_registration_recovers_from_kill(target, options, mlflow_client):
    options |= {"trials": 1}
    run_until_killed(target, 1, "train-svm", options)
    assert get_champion_version(mlflow_client, options) == 1
    for version in mlflow_client.search_model_versions(f"name='{options['name']}'"):
        classifier = hdlflow.load(f"models:/{version.name}/{version.version}")
        assert len(classifier.predict(DOCUMENTS)) == len(DOCUMENTS)
    with record_calls(SvmTrainer, "fit_edges") as fits:
        result = hdlflow.train_svm(**options)
    assert fits == []
    assert list_running_runs(mlflow_client) == []
    assert get_champion_version(mlflow_client, options) == result.model.version


@pytest.mark.parametrize(
    "target",
    [
        "hdlflow.features.encoder:Encoder.encode_batch",
        "hdlflow.inference.classifier:Classifier.save",
    ],
    ids=["encoding", "saving"],
)
def test_training_recovers_from_full_disk(target, options, toy_corpus, mlflow_client):
    options |= {"features": "bert-avg", "encoder": toy_corpus.encoder, "trials": 1}
    process = faults.start_command("full", target, 1, "train-svm", options)
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert get_champion_version(mlflow_client, options) == 1
    assert stderr.splitlines()[-1].startswith("Error: ")
    assert "Traceback" not in stderr
    assert hdlflow.train_svm(**options).metrics["test/l1_micro_f1"] > MIN_MICRO_F1
    assert list_running_runs(mlflow_client) == []


def test_prepare_keeps_existing_dataset_on_full_disk(toy_corpus, tmp_path):
    out = tmp_path / "out"
    expected_digest = hdlflow.prepare(out=out).dataset.digest
    target = "pyarrow.parquet:ParquetWriter.write_table"
    process = faults.start_command("full", target, 2, "prepare", toy_corpus.options | {"out": out})
    _, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert process.returncode == 1
    assert Dataset.load(out).digest == expected_digest


def test_concurrent_trainings_promote_better_model(
    toy_corpus, corrupted_data, tmp_path, monkeypatch, request
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    options = toy_corpus.options | {"name": "concurrent", "trials": 2}
    options |= {"features": "bert-avg", "encoder": toy_corpus.encoder}
    # Both processes create the store, find no champion, and then continue at the same time.
    processes = [
        faults.start_command("wait", REPLACE_CHAMPION, 1, "train-svm", options | {"data": data})
        for data in (corrupted_data, toy_corpus.data)
    ]
    for process in processes:
        faults.wait_until_blocked(process)
    mlflow_client = request.getfixturevalue("mlflow_client")
    assert len(list_running_runs(mlflow_client)) == len(processes)
    for process in processes:
        print(file=process.stdin, flush=True)
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    champion = mlflow_client.get_model_version_by_alias("concurrent", "champion")
    assert champion.tags["data"] == str(toy_corpus.data)
    assert {run.info.status for run in mlflow_client.search_runs(["0"])} == {"FINISHED"}
