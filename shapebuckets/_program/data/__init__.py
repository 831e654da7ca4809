"""Sizes that depend on the values in an array."""
