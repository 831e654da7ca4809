"""`f.map`: many examples in one run."""
