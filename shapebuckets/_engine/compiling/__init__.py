"""Turns routes into executables, and keeps those. Start at `compiler.py`."""
