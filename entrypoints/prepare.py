"""Entry point for `mlflow run . -e prepare`."""

from hdlflow.cli import main

main.commands["prepare"](prog_name="prepare")
