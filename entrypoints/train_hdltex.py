"""Entry point for `mlflow run . -e train_hdltex`."""

from hdlflow.cli import main

main.commands["train-hdltex"](prog_name="train_hdltex")
