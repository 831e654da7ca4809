"""The process-wide mode: buckets for programs that nobody decorated.

Each `jit` call and each eager operation that JAX would compile comes here with its concrete jaxpr,
and goes on to the engine. The user's Python never sees a symbol, and runs exactly as often as in
plain JAX. A shape that keeps coming back is *promoted*: it gets JAX's own executable, and never
comes here again.

Read `install.py`, then `mode.py`.
"""
