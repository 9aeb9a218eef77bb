"""Turns the benchmark's results into tables and charts."""
