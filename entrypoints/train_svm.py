"""Entry point for `mlflow run . -e train_svm`."""

from hdlflow.cli import main

main.commands["train-svm"](prog_name="train_svm")
