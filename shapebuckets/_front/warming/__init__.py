"""`f.warmup`: finds every executable that a range of sizes needs, and compiles them."""
