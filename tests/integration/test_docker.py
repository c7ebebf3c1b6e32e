"""Static checks of the Compose file and the Dockerfiles. They need no Docker engine."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.measure import MALLOC_VARIABLES
from hdlflow.features.encoder import Encoder
from hdlflow.tracking.registry import REQUIREMENTS
from tests.support.services import DOCKER_DIRECTORY

IMAGES = ["mlflow", "serve", "train"]


@pytest.fixture
def compose_directory(require_programs, tmp_path):
    """A copy of docker/ without a .env file."""
    require_programs("docker-compose")
    ignore = shutil.ignore_patterns(".env")
    return shutil.copytree(DOCKER_DIRECTORY, tmp_path / "docker", ignore=ignore)


@pytest.fixture
def compose_services(compose_directory):
    """The resolved service definitions, after make_env.py has generated the secrets."""
    subprocess.run([sys.executable, compose_directory / "make_env.py"], check=True)
    return json.loads(run_compose_config(compose_directory).stdout)["services"].values()


def run_compose_config(directory):
    command = ["docker-compose", "--profile", "*", "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_compose_requires_secrets(compose_directory):
    assert "Set it in docker/.env" in run_compose_config(compose_directory).stderr


def test_compose_publishes_ports_on_loopback_only(compose_services):
    ports = [port for service in compose_services for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_compose_uses_only_generated_secrets(compose_directory, compose_services):
    generated = {line.split("=")[1] for line in (compose_directory / ".env").read_text().split()}
    used = {
        value
        for service in compose_services
        for name, value in service["environment"].items()
        if re.search("PASSWORD|KEY", name)
    }
    assert used == generated


@pytest.mark.parametrize("image", IMAGES)
def test_dockerfile_runs_as_non_root_user(image):
    dockerfile = (DOCKER_DIRECTORY / f"{image}.Dockerfile").read_text()
    assert re.search(r"^USER [1-9]\d*$", dockerfile, re.MULTILINE)


@pytest.mark.parametrize("image", IMAGES)
def test_dockerfile_passes_hadolint(require_programs, image):
    require_programs("hadolint")
    subprocess.run(["hadolint", DOCKER_DIRECTORY / f"{image}.Dockerfile"], check=True)


def test_serving_image_installs_exactly_the_model_requirements():
    requirements = (DOCKER_DIRECTORY / "serve-requirements.txt").read_text()
    names = re.findall(r"^[\w-]+", requirements, re.MULTILINE)
    expected = {*REQUIREMENTS, *Encoder.requirements}
    assert {name.removesuffix("-skinny") for name in names} == expected


def test_serving_image_sets_the_malloc_variables_of_the_soak_test():
    dockerfile = (DOCKER_DIRECTORY / "serve.Dockerfile").read_text()
    assert dict(re.findall(r"(MALLOC_\w+)=(\d+)", dockerfile)) == MALLOC_VARIABLES
