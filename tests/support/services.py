"""The Compose file's services as local processes: PostgreSQL, SeaweedFS and the MLflow server."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import psutil
import requests
import yaml

from benchmarks.measure import build_environment, kill_process_tree

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"
REQUIRED_PROGRAMS = ("initdb", "postgres", "pg_dump", "weed")
START_TIMEOUT_SECONDS = 240
SECRET_NAMES = ("database", "s3_access_key", "s3_secret_key", "admin", "serving", "flask")
SEAWEEDFS_PORT_FLAGS = [
    f"-{component}.port{suffix}"
    for component in ("s3", "master", "volume", "filer")
    for suffix in ("", ".grpc")
]
# PostgreSQL does not run as root.
POSTGRES_PROCESS_OPTIONS = {"user": "nobody"} if os.getuid() == 0 else {}


def find_free_ports(count):
    """Return `count` distinct free loopback ports."""
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def is_responding(url):
    """Return whether a GET request to `url` gets a status below 500."""
    with suppress(requests.RequestException):
        return requests.get(url, timeout=5).status_code < 500
    return False


class LocalServices:
    """The services `database`, `s3` and `mlflow`, on loopback ports with dummy credentials."""

    def __init__(self):
        # The `nobody` user cannot access pytest's temporary directories.
        self.directory = Path(tempfile.mkdtemp(prefix="hdlflow-services-"))
        self.directory.chmod(0o777)
        self.processes = {}
        ports = find_free_ports(2 + len(SEAWEEDFS_PORT_FLAGS))
        self.database_port, self.mlflow_port, *self.s3_ports = ports
        self.secrets = {name: f"dummy{secrets.token_hex(8)}" for name in SECRET_NAMES}
        self.tracking_uri = f"http://127.0.0.1:{self.mlflow_port}"
        self.s3_url = f"http://127.0.0.1:{self.s3_ports[0]}"
        self.s3_variables = {
            "AWS_ACCESS_KEY_ID": self.secrets["s3_access_key"],
            "AWS_SECRET_ACCESS_KEY": self.secrets["s3_secret_key"],
            "AWS_ENDPOINT_URL": self.s3_url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.database_variables = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.database_port),
            "PGUSER": "mlflow",
            "PGPASSWORD": self.secrets["database"],
        }

    def get_login_variables(self, username="admin"):
        """Return the environment variables that authenticate `username` with MLflow."""
        return {
            "MLFLOW_TRACKING_URI": self.tracking_uri,
            "MLFLOW_TRACKING_USERNAME": username,
            "MLFLOW_TRACKING_PASSWORD": self.secrets[username],
        }

    def create_s3_client(self):
        """Return a boto3 client of the S3 server."""
        return boto3.client(
            "s3",
            endpoint_url=self.s3_url,
            aws_access_key_id=self.secrets["s3_access_key"],
            aws_secret_access_key=self.secrets["s3_secret_key"],
            region_name="us-east-1",
        )

    def start_database(self):
        """Initialize and start PostgreSQL, and create the `mlflow` database."""
        data_directory = self.directory / "database"
        password_path = self.directory / "password"
        password_path.write_text(self.secrets["database"])
        password_path.chmod(0o644)
        auth_options = ["-U", "mlflow", "--pwfile", password_path, "-A", "scram-sha-256"]
        subprocess.run(
            ["initdb", "-D", data_directory, "--no-sync", *auth_options],
            check=True,
            cwd=self.directory,
            env=build_environment(),
            **POSTGRES_PROCESS_OPTIONS,
        )
        # TCP only (-k ""), without fsync (-F).
        listen_options = ["-h", "127.0.0.1", "-p", str(self.database_port), "-k", ""]
        command = ["postgres", "-D", data_directory, "-F", *listen_options]
        self._start_process("database", command, build_environment(), **POSTGRES_PROCESS_OPTIONS)
        environment = build_environment(**self.database_variables)
        self._wait_until(
            "database", lambda: subprocess.run(["createdb"], env=environment).returncode == 0
        )

    def start_s3(self):
        """Start SeaweedFS with the Compose file's flags, bound to loopback."""
        compose = yaml.safe_load((DOCKER_DIRECTORY / "compose.yaml").read_text())
        compose_flags = compose["services"]["s3"]["command"]
        flags = [flag.replace("0.0.0.0", "127.0.0.1") for flag in compose_flags]
        for flag, port in zip(SEAWEEDFS_PORT_FLAGS, self.s3_ports, strict=True):
            flags.append(f"{flag}={port}")
        data_directory = self.directory / "objects"
        data_directory.mkdir(exist_ok=True)
        command = ["weed", *flags, f"-dir={data_directory}"]
        self._start_process("s3", command, build_environment(**self.s3_variables))
        self._wait_until("s3", lambda: is_responding(self.s3_url))

    def start_mlflow(self):
        """Start the MLflow server with the Docker image's start script."""
        environment = build_environment(
            **self.s3_variables,
            **self.database_variables,
            MLFLOW_HOST="127.0.0.1",
            MLFLOW_PORT=str(self.mlflow_port),
            MLFLOW_WORKERS="1",
            MLFLOW_AUTH_ADMIN_PASSWORD=self.secrets["admin"],
            MLFLOW_FLASK_SERVER_SECRET_KEY=self.secrets["flask"],
            SERVING_PASSWORD=self.secrets["serving"],
            AWS_MAX_ATTEMPTS="1",
        )
        command = [sys.executable, DOCKER_DIRECTORY / "start_mlflow.py"]
        self._start_process("mlflow", command, environment)
        self._wait_until("mlflow", lambda: is_responding(f"{self.tracking_uri}/health"))

    def kill_service(self, name):
        """Kill the processes of one service. Its data remains."""
        kill_process_tree(self.processes.pop(name))

    def read_log(self, name):
        """Return a service's standard output and standard error."""
        return (self.directory / f"{name}.log").read_text()

    def close(self):
        """Kill all services and delete their data."""
        for name in list(self.processes):
            self.kill_service(name)
        shutil.rmtree(self.directory, ignore_errors=True)

    def _start_process(self, name, command, environment, **options):
        with (self.directory / f"{name}.log").open("a") as log:
            self.processes[name] = psutil.Popen(
                command, env=environment, cwd=self.directory, stdout=log, stderr=log, **options
            )

    def _wait_until(self, name, is_ready):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not is_ready():
            assert self.processes[name].poll() is None, self.read_log(name)
            assert time.monotonic() < deadline, self.read_log(name)
            time.sleep(0.3)
