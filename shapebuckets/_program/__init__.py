"""From Python to a program that holds for many sizes. Start with `trace.py`."""
