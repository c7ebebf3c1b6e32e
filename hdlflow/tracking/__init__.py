"""Runs, the model registry and the served model. No other package imports MLflow."""
