"""Programs that are fitted to traces with real ints. Start with `skeleton.py`."""
