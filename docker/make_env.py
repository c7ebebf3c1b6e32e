"""Write docker/.env with random secrets. An existing file is never overwritten."""

import secrets
import sys
from pathlib import Path

SECRET_VARIABLES = (
    "POSTGRES_PASSWORD",
    "S3_ACCESS_KEY",
    "S3_SECRET_KEY",
    "MLFLOW_ADMIN_PASSWORD",
    "MLFLOW_SECRET_KEY",
    "SERVING_PASSWORD",
)

env_path = Path(__file__).with_name(".env")
if env_path.exists():
    sys.exit(f"{env_path} already exists. It was not overwritten: its secrets may be in use.")
env_path.touch(mode=0o600)
env_path.write_text("".join(f"{name}={secrets.token_hex(16)}\n" for name in SECRET_VARIABLES))
print(f"Wrote {env_path}")
