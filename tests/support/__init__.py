"""Helpers and case generators that several suites share. No test is collected here."""
