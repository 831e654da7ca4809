"""The Python idioms that need one concrete size, each with its rewrite."""

import re

from .._errors import Fallback

REWRITES = {
    "len(x)": "write `x.shape[0]` for `len(x)`",
    "range(n)": "write `jnp.arange(n)`, or loop with `lax.scan` or `lax.fori_loop`",
    "iteration": "loop over a varying axis with `lax.scan` or `jax.vmap`",
    "scan(length=n)": "scan over `jnp.arange(n)` instead of giving a `length`",
    "int(n)": "keep the size as it is; write `math.floor(0.8 * n)` for `int(0.8 * n)`",
    "float(n)": "write `n ** 0.5`, `np.sqrt(n)` or `jnp.sqrt(n)` for `math.sqrt(n)`, "
    "and `1.0 * n` for `float(n)`",
    "hash(n)": "compare the size with `==` instead of looking it up in a set or dict",
    "str(n)": "do not print or format a varying size",
    "NumPy array": "combine the size with a `jnp` array instead of a NumPy array",
    "NumPy integer": "write `math.prod(x.shape)` for `np.prod(x.shape)`, and add Python ints to a "
    "size, not NumPy ones",
    "caught error": "the function catches an error that JAX may raise only for a varying size; "
    "test shapes with `if` instead of `try`",
    "concrete size": "this needs one concrete size; rewrite it, or mask by hand with "
    "`sb.pad_to_bucket`",
    "branches": "Python takes a different path for almost every size; "
    "use `jnp.where`, `lax.cond` or `lax.fori_loop`",
    "data-dependent size": "Python branched on a size that depends on the data; "
    "use `jnp.where` or `lax.cond`",
    "size-dependent type": "the result's tree, shapes or types differ from those under `jit`; "
    "keep sizes out of static fields, and do not test `type(n)`",
}

# `len`, `range` and the rest all arrive as `__index__`, so the code tells them apart.
_SPELLED = {"len(x)": r"\blen\(", "range(n)": r"\brange\("}
IN_JAX_FUNCTION = {
    "_iter": "iteration",
    "_unstack_weak_type_rule": "iteration",
    "_infer_scan_length": "scan(length=n)",
}


def fallback(idiom: str, source: str) -> Fallback:
    return Fallback(idiom, REWRITES[idiom], source)


def spelled_in(source: str) -> str:
    found = (idiom for idiom, code in _SPELLED.items() if re.search(code, source))
    return next(found, "concrete size")
