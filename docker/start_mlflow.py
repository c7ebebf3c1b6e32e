"""Start an MLflow server with authentication, backed by PostgreSQL and an S3 bucket.

Secrets are read from environment variables, so none appears in a command line, a file or a log.
"""

import os
import sys
import tempfile
from pathlib import Path

import boto3
from botocore.config import Config
from mlflow.server.auth.sqlalchemy_store import SqlAlchemyStore

# The driver reads PGHOST, PGPORT and PGPASSWORD.
DATABASE_URI = "postgresql+psycopg://mlflow@/mlflow"
ARTIFACT_BUCKET = "mlflow"
DATA_BUCKET = "data"
SERVING_USERNAME = "serving"
REQUIRED_VARIABLES = (
    "PGHOST",
    "AWS_ENDPOINT_URL",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "MLFLOW_AUTH_ADMIN_PASSWORD",
    "MLFLOW_FLASK_SERVER_SECRET_KEY",
    "SERVING_PASSWORD",
)
AUTH_CONFIG = f"""\
[mlflow]
default_permission = READ
database_uri = {DATABASE_URI}
admin_username = admin
# Without this cache, every request computes a slow password hash.
auth_cache_ttl_seconds = 60
"""


def create_buckets() -> None:
    """Create the missing buckets. The retries also wait for the S3 server to start."""
    client = boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": 10}))
    existing_buckets = {bucket["Name"] for bucket in client.list_buckets()["Buckets"]}
    for bucket in {ARTIFACT_BUCKET, DATA_BUCKET} - existing_buckets:
        client.create_bucket(Bucket=bucket)


def create_serving_user() -> None:
    """Create or update the model server's user, which has READ permission on others' resources."""
    store = SqlAlchemyStore()
    store.init_db(DATABASE_URI)
    save_user = store.update_user if store.has_user(SERVING_USERNAME) else store.create_user
    save_user(SERVING_USERNAME, os.environ["SERVING_PASSWORD"])


def main() -> None:
    """Create the buckets and the serving user, then replace this process with `mlflow server`."""
    if sys.argv[1:] or not all(map(os.environ.get, REQUIRED_VARIABLES)):
        sys.exit(f"{__doc__}It takes no arguments, and requires {', '.join(REQUIRED_VARIABLES)}.")
    create_buckets()
    create_serving_user()
    config_path = Path(tempfile.mkdtemp(), "auth.ini")
    config_path.write_text(AUTH_CONFIG)
    os.environ["MLFLOW_AUTH_CONFIG_PATH"] = str(config_path)
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    command = ["mlflow", "server", "--app-name", "basic-auth", "--backend-store-uri", DATABASE_URI]
    os.execvp("mlflow", [*command, "--artifacts-destination", f"s3://{ARTIFACT_BUCKET}"])


if __name__ == "__main__":
    main()
