"""Compiles, keeps and runs executables."""
