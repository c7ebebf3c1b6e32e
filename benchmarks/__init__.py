"""Benchmarks on real corpora. The documentation lists their commands and results."""
