"""Entry point for `mlflow run . -e study`."""

from hdlflow.cli import main

main.commands["study"](prog_name="study")
