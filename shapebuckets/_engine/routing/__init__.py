"""Decides which variant and which bucket serve a call. Start at `router.py`."""
