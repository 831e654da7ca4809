"""The process-wide mode: the template method, for programs that nobody decorated.

Each `jit` call and each eager operation that JAX would compile comes here with its concrete jaxpr.
Calls whose jaxprs differ only in their numbers and constants are a *family*:

    x[1:].sum() / 39   at 40     the first two of a family compile exactly, as in plain JAX
    x[1:].sum() / 42   at 43
    x[1:].sum() / 49   at 50     a template is fitted to the three, and masked for the bucket 64
    x[1:].sum() / 56   at 57     it agrees with the template, so nothing compiles

The user's Python never sees a symbol, and runs exactly as often as in plain JAX. A shape that keeps
coming back is *promoted*: it gets JAX's own executable, and never comes here again.

Read `install.py`, then `mode.py`.
"""
