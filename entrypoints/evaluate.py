"""Entry point for `mlflow run . -e evaluate`."""

from hdlflow.cli import main

main.commands["evaluate"](prog_name="evaluate")
