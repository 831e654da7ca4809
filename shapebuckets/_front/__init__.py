"""The ways in: the decorators, the process-wide mode, `map`, outer transformations and warm-up.

Each turns what the user did into calls for the engine. Start with `bucketed.py` or `mode/`.
"""
