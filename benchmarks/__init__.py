"""`make bench`. Each module's `run()` yields its comparisons."""
