"""The commands: each reads its input, calls an estimator or a model, and logs to MLflow."""
