"""Calibration, and the rules that turn a score matrix into hierarchically consistent labels."""
