"""Sizes as symbols, so that one trace serves many of them."""
