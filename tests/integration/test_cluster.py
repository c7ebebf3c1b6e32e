"""Tests on a real Ray cluster on the loopback interface: a head without CPUs, and two workers."""

import os
import socket
from collections import Counter

import psutil
import pytest

import hdlflow
from hdlflow.features.encoder import Encoder
from hdlflow.inference.classifier import Classifier
from hdlflow.runtime.parallel import parallel_map
from tests.support import toy

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.usefixtures("empty_cache")]
DOCUMENTS = toy.generate_documents()
WORKER_COUNT = 2
KILLED_PARENT = 1
# The driver encodes only the input example that MLflow validates the model with.
MAX_LOCALLY_ENCODED_DOCUMENTS = 4


@pytest.fixture(scope="module")
def ray_address(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file the head queries cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # The head sends a report even to say that statistics are disabled.
        patch.setenv("RAY_USAGE_STATS_REPORT_URL", "http://127.0.0.1:9")
        # This binds Ray to 127.0.0.1.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        from ray.cluster_utils import Cluster

        resources = {"object_store_memory": 10**8, "num_gpus": 0}
        head_options = {"num_cpus": 0, "include_dashboard": False} | resources
        with pytest.MonkeyPatch.context() as startup_patch:
            startup_patch.setenv("HOME", str(home))
            cluster = Cluster(initialize_head=True, head_node_args=head_options)
            for _ in range(WORKER_COUNT):
                cluster.add_node(num_cpus=1, **resources)
        yield cluster.address
        cluster.shutdown()


def forbid_local_calls(monkeypatch, owner, name):
    """Fail if the driver calls the method. Workers import their own, unpatched class."""
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} ran in the driver"))


def get_params_and_predictions(result):
    return result.params, result.classifier.predict(DOCUMENTS).to_dict()


def test_cluster_training_and_prediction_match_local_results(
    toy_corpus, ray_address, tmp_path, monkeypatch
):
    from hdlflow.models.hdltex.node_trainer import NodeTrainer

    options = toy_corpus.options | {"architecture": "dnn", "epochs": 3}
    options |= {"trials": 2, "promote": False}
    local = hdlflow.train_hdltex(**options)
    monkeypatch.setenv("HDLFLOW_CACHE", str(tmp_path))
    forbid_local_calls(monkeypatch, NodeTrainer, "fit")
    distributed = hdlflow.train_hdltex(**options, ray=ray_address)
    assert get_params_and_predictions(distributed) == get_params_and_predictions(local)

    predict_options = {"model": local.model.uri, "data": toy_corpus.data}
    expected = hdlflow.predict(**predict_options)
    monkeypatch.setattr("hdlflow.corpus.reading.BATCH_SIZE", 50)
    forbid_local_calls(monkeypatch, Classifier, "predict_with_options")
    assert hdlflow.predict(**predict_options, ray=ray_address).to_dict() == expected.to_dict()


def test_cluster_retries_only_task_of_killed_worker(toy_corpus, ray_address, tmp_path, monkeypatch):
    options = toy_corpus.options | {"features": "bert-avg", "encoder": toy_corpus.encoder, "c": 1}
    options |= {"trials": 2, "promote": False}
    expected = get_params_and_predictions(hdlflow.train_svm(**options))
    task_log = tmp_path / "tasks"
    locally_encoded = []
    encode_document = Encoder.encode_document

    def map_and_kill_worker_once(fit_block, blocks, **map_options):
        def log_and_fit_block(block):
            with task_log.open("a") as file:
                print(block.parent, file=file)
            attempt_count = task_log.read_text().split().count(str(block.parent))
            if block.parent == KILLED_PARENT and attempt_count == 1:
                ancestors = psutil.Process().parents()
                next(process for process in ancestors if process.name() == "raylet").kill()
                os._exit(1)
            return fit_block(block)

        return parallel_map(log_and_fit_block, blocks, **map_options)

    def record_and_encode(encoder, windows):
        locally_encoded.append(windows)
        return encode_document(encoder, windows)

    with monkeypatch.context() as patch:
        patch.setenv("HDLFLOW_CACHE", str(tmp_path))
        patch.setattr("hdlflow.models.svm.trainer.parallel_map", map_and_kill_worker_once)
        patch.setattr("hdlflow.features.encoder.BATCH_SIZE", 30)
        patch.setattr(Encoder, "encode_document", record_and_encode)
        result = hdlflow.train_svm(**options, ray=ray_address)

    assert len(locally_encoded) <= MAX_LOCALLY_ENCODED_DOCUMENTS
    assert get_params_and_predictions(result) == expected
    attempt_counts = Counter(map(int, task_log.read_text().split()))
    assert attempt_counts == dict.fromkeys(toy.TAXONOMY.child_edges, 1) | {KILLED_PARENT: 2}


def test_connect_cluster_reports_unreachable_address():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(hdlflow.InputError, match="Cannot connect to the Ray cluster at 127"):
            hdlflow.train_svm(ray=f"127.0.0.1:{unused_socket.getsockname()[1]}")
