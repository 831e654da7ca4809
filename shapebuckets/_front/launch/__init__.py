"""What `python -m shapebuckets` needs before JAX is imported. It uses only the standard library."""
