"""Whole models, the examples and the benchmark."""
