"""Traces a function once for many sizes, and records which sizes the trace is true for."""
