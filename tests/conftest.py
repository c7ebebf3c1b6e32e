"""Process-wide test settings and shared fixtures."""

import gc
import os
import shutil
from contextlib import chdir
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import settings

from hdlflow.runtime.console import configure_framework_logging
from tests.support import toy

for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
    del os.environ[name]
os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # A very long timeout from the environment overflows the hub client's socket timeout.
    "HF_HUB_ETAG_TIMEOUT": "300",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
    # Each core runs a test worker, and idle threads of these pools busy-wait.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}
gc.set_threshold(50_000)
configure_framework_logging()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Tests of these packages start no run, so they need not import MLflow.
PACKAGES_WITHOUT_TRACKING = {
    "io",
    "runtime",
    "taxonomy",
    "corpus",
    "features",
    "metrics",
    "thresholding",
    "models",
}


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_and_working_directory(tmp_path_factory):
    """Keep tests from reading the user's cache or creating a store in the checkout."""
    os.environ["HDLFLOW_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    with chdir(tmp_path_factory.mktemp("work")):
        yield


@pytest.fixture(scope="module", autouse=True)
def _disable_plots(request):
    """Skip plots, half the time of a toy training, unless the test module sets `WITH_PLOTS`."""
    uses_tracking = request.path.parent.name not in PACKAGES_WITHOUT_TRACKING
    with pytest.MonkeyPatch.context() as patch:
        if uses_tracking and not getattr(request.module, "WITH_PLOTS", False):
            patch.setattr("hdlflow.tracking.runs.Run.log_plots", lambda *_: None)
            patch.setattr("hdlflow.tracking.runs.Run.log_figure", lambda *_: None)
        yield


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a temporary file, and returns its path."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="module")
def fast_ensemble():
    """Limit the ensemble to two folds and short training, which suffice for the toy corpus."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdlflow.models.ensemble.trainer.MAX_STACKING_DOCUMENTS", 70)
        patch.setattr("hdlflow.models.ensemble.trainer.MIN_STACKER_STEPS", 250)
        patch.setattr("hdlflow.models.shared_encoder.trainer.MAX_EPOCHS", 30)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """An empty cache directory for one test."""
    monkeypatch.setenv("HDLFLOW_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def toy_corpus(tmp_path_factory):
    """The toy corpus as files. `options` holds the keywords that every training command needs."""
    directory = tmp_path_factory.mktemp("corpus") / "toy"
    toy.write_encoder(directory / "encoder")
    toy.generate_documents().to_parquet(directory / "documents.parquet")
    edges = pd.DataFrame(toy.ROWS, columns=["id", "parent", "name"])
    edges.to_csv(directory / "tree.csv", index=False)
    (directory / "glove.txt").write_text(toy.generate_glove_text())
    options = {
        "data": directory / "documents.parquet",
        "taxonomy": directory / "tree.csv",
        "language": "any",
    }
    return SimpleNamespace(
        **options,
        options=options,
        encoder=str(directory / "encoder"),
        glove=str(directory / "glove.txt"),
    )


@pytest.fixture(scope="session")
def jel_model_directory(tmp_path_factory):
    """The directory of an SVM that is trained on the JEL sample."""
    import hdlflow

    directory = tmp_path_factory.mktemp("model")
    hdlflow.train_svm(trials=1, c=1, name="quick", promote=False).classifier.save(directory)
    return directory


@pytest.fixture(scope="session")
def require_programs():
    """A function that skips the test if a program is missing. In CI it fails the test instead."""

    def check_installed(*programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            stop_test = pytest.fail if os.environ.get("HDLFLOW_TEST_SERVICES") else pytest.skip
            stop_test(f"Not installed: {', '.join(missing)}")

    return check_installed


@pytest.fixture
def mlflow_client():
    """A client of the SQLite store in the working directory."""
    from mlflow import MlflowClient

    uri = f"sqlite:///{os.path.abspath('mlflow.db')}"
    return MlflowClient(uri, uri)
