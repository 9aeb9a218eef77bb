"""Tercel's tests, by subject. docs/testing.md describes them."""
