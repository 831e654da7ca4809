"""Why the process-wide mode traces a function at each size, and what to do about it.

A function that needs a size as a real int has its reason in `_program/idioms.py`.
"""

from .._errors import Fallback

OUTPUT = Fallback(
    "it prints, logs or warns",
    "move the print, the log call or the warning out of the jitted function",
)
INPUT = Fallback(
    "it reads a clock or a file, or a profiler or a debugger hides what it does",
    "do the reading outside the jitted function, and pass the result as an argument",
)
WRITES = Fallback(
    "it changes a global, an attribute or a container, or draws from a random generator",
    "change state and draw numbers outside the jitted function, and pass the results as arguments",
)
MUCH_STATE = Fallback(
    "it can reach too much data to check for changes, such as over 32 MiB of NumPy arrays",
    "pass the large arrays as arguments",
)
TYPE_TEST = Fallback(
    "it tells ints from other sizes", "write `isinstance(n, int)` for `type(n) is int`"
)
CALLBACK = Fallback(
    "it has a callback or a `jax.debug.print`",
    "return the value, and use it outside the jitted function",
)
SEVERAL_DEVICES = Fallback(
    "it runs on several devices, or asks for a sharding",
    "replace its `jit` with `sb.bucketed()`",
)
TRANSFORMED = Fallback(
    "it is called under a `grad`, `jvp` or `vmap` that is not jitted",
    "put a `jit` outside the transformation, as in `jax.jit(jax.grad(f))`, and keep the result",
)
NEW_FUNCTION = Fallback(
    "the function, or one of its static values, is new at each call",
    "make the jitted function and its static objects once, and pass what changes as an array",
)
EAGER_BODY = Fallback(
    "it is a loop or a branch outside any `jit`", "jit the function around this line"
)
PIECES = Fallback(
    "each number of pieces is a program of its own",
    "cut or join NumPy arrays instead, as with `np.split` and `np.stack`",
)
CLEARED = Fallback(
    "`jax.clear_caches()` drops its traces", "call `jax.clear_caches()` less often, or not at all"
)
FOREIGN = Fallback(
    "it uses another library's primitive",
    "only a trace runs that library's rules",
    needs_action=False,
)
NO_GENERAL_PROGRAM = Fallback(
    "no one program was found to hold for all its sizes",
    "each trace shows which compiled program serves the size",
    needs_action=False,
)

OF_THE_CALLER = (NEW_FUNCTION, TRANSFORMED, EAGER_BODY, PIECES, CLEARED)
"""The reasons that the user can remove, even if the function is JAX's or a library's."""
