"""Checks Tercel on the zoo's models and times it beside its peers."""
