"""What programs cost, and the rungs that `Adaptive` learns. Nothing here decides an answer."""
