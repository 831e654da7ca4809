"""Compiles, keeps and runs executables. Start at `compiler.py`, and then read `plan.py`."""
