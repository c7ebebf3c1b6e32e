"""Timing, memory measurement and server processes for the benchmarks and the integration tests."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import requests

SERVER_START_TIMEOUT_SECONDS = 180
# By default, each of glibc's per-thread arenas keeps the memory of the largest request that it
# has served. docker/serve.Dockerfile sets the same values.
MALLOC_VARIABLES = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "1048576"}


class Measurement(NamedTuple):
    """A measured value of hdlflow, and the baseline's value if there is one."""

    name: str
    value: float
    baseline: float | None = None


@dataclass(frozen=True)
class ResourceUsage:
    """A command's wall time, and the peak resident memory of its whole process tree."""

    seconds: float
    gigabytes: float


def call_with_timer[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function()` and its wall time in seconds."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of `function()` in seconds."""
    return call_with_timer(function)[1]


def build_environment(**variables: str) -> dict[str, str]:
    """Return a subprocess environment with this Python first on PATH and no MLflow telemetry."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return os.environ | {"PATH": path, "MLFLOW_DISABLE_TELEMETRY": "true"} | variables


def build_isolated_environment(directory: Path) -> dict[str, str]:
    """Return an environment with a cache in `directory` and the default local MLflow store."""
    environment = build_environment(HDLFLOW_CACHE=str(directory / "cache"))
    environment.pop("MLFLOW_TRACKING_URI", None)
    return environment


def measure_command(
    command: Sequence[str | Path], directory: Path, environment: Mapping[str, str]
) -> ResourceUsage:
    """Run `command` in `directory`, with its standard output redirected to standard error."""
    start = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(command, cwd=directory, env=environment, stdout=sys.stderr)
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(child.memory_info().rss for child in process_tree))
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return ResourceUsage(time.perf_counter() - start, peak_bytes / 1e9)


def kill_process_tree(process: psutil.Popen) -> None:
    """Kill `process` and its descendants, and wait for it to exit."""
    with suppress(psutil.NoSuchProcess):
        for target in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                target.kill()
    process.wait()


@contextmanager
def serve_model(uri: str, directory: Path, environment: Mapping[str, str]) -> Iterator[str]:
    """Run `mlflow models serve` for the model at `uri`, and yield its /invocations URL."""
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager=local", "--host=127.0.0.1"]
    with run_server(command, "/ping", directory, {**environment, **MALLOC_VARIABLES}) as base_url:
        yield f"{base_url}/invocations"


@contextmanager
def run_server(
    command: list[str], health_path: str, directory: Path, environment: Mapping[str, str]
) -> Iterator[str]:
    """Run `command` with a free `--port`, and yield its base URL once `health_path` responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    base_url = f"http://127.0.0.1:{port}"
    command = [*command, "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        server = psutil.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
        try:
            _wait_until_healthy(server, base_url + health_path, Path(log.name))
            yield base_url
        finally:
            kill_process_tree(server)


def _wait_until_healthy(server: psutil.Popen, health_url: str, log_path: Path) -> None:
    deadline = time.monotonic() + SERVER_START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.get(health_url, timeout=5).ok:
                return
        time.sleep(0.2)
    raise RuntimeError(f"The server did not respond at {health_url}:\n{log_path.read_text()}")
