"""Turns routes into executables, and caches them. Start at `compiler.py`."""
