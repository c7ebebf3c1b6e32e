"""Usage: python add_member.py NAME

Create an MLflow user with EDIT permission on every experiment and registered model, and print
the generated password. Set MLFLOW_TRACKING_URI, and set MLFLOW_TRACKING_USERNAME and
MLFLOW_TRACKING_PASSWORD to the admin's credentials.
"""

import os
import secrets
import sys

from mlflow.exceptions import MlflowException
from mlflow.server.auth.client import AuthServiceClient

WORKSPACE = "default"
ROLE_NAME = "team"


def add_member(username: str) -> str:
    """Create the user and, if it is missing, the team role. Return the user's password."""
    client = AuthServiceClient(os.environ["MLFLOW_TRACKING_URI"])
    role = next((role for role in client.list_roles(WORKSPACE) if role.name == ROLE_NAME), None)
    if role is None:
        role = client.create_role(workspace=WORKSPACE, name=ROLE_NAME)
        for resource_type in ("experiment", "registered_model"):
            client.add_role_permission(role.id, resource_type, "*", "EDIT")
    password = secrets.token_hex(16)
    client.create_user(username, password)
    client.assign_role(username, role.id)
    return password


if __name__ == "__main__":
    if len(sys.argv) != 2 or "MLFLOW_TRACKING_URI" not in os.environ:
        sys.exit(__doc__)
    try:
        print(add_member(sys.argv[1]))
    except MlflowException as error:
        sys.exit(error.message)
