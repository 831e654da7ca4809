"""Calls under an outer `grad`, `vmap` or `jit`. Start at `transformed.py`."""
