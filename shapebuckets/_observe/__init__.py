"""Counts what happens, and reports it."""
