"""The algebra of sizes: specs, expressions, guards and ladders. Nothing here imports JAX."""
