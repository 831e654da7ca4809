"""Real models, written as textbook JAX: no mask or padding appears in them."""
