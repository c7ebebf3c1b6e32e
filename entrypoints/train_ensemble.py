"""Entry point for `mlflow run . -e train_ensemble`."""

from hdlflow.cli import main

main.commands["train-ensemble"](prog_name="train_ensemble")
