"""Execution support: threads, Ray, ONNX sessions, checkpoints and console output."""
