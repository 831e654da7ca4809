"""The Python idioms that need one concrete size, each with its rewrite."""

import re

from .._errors import Fallback

CHANGED_STATE = "changed state"
CHANGING_PROGRAM = "changing program"
UNROLLED = (
    "a Python loop adds operations as the size grows; loop with `lax.scan` or `jax.vmap`, and for "
    "chunks, pad the axis to a whole number of them and reshape it first"
)
EXPONENT = "an int exponent is built into the program; write `x ** float(n)` for `x ** n`"
# A template serves these, at the price of a trace for each new size.
NEED_A_TEMPLATE = {
    "len(x)": "write `x.shape[0]` for `len(x)` throughout the function",
    "scan(length=n)": "scan over `jnp.arange(n)` instead of giving a `length`",
    "int(n)": "keep the size as it is; write `math.floor(0.8 * n)` for `int(0.8 * n)`",
    "float(n)": "write `n ** 0.5`, `np.sqrt(n)` or `jnp.sqrt(n)` for `math.sqrt(n)`, "
    "and `1.0 * n` for `float(n)`",
    "hash(n)": "compare the size with `==` instead of looking it up in a set or dict",
    "str(n)": "do not print or format a varying size",
    "NumPy array": "combine the size with a `jnp` array instead of a NumPy array, and write "
    "`math.prod(x.shape)` for `np.prod(x.shape)`",
    "NumPy integer": "to compute a shape or an index, combine a size with Python ints and not with "
    "NumPy ones",
    "kept size": "the function keeps a size in Python state, such as a table that grows; "
    "pass the state as an argument",
    "size in a callback": "give the callback the size as an argument, and not in its closure",
    "caught error": "the function catches an error that JAX may raise only for a varying size; "
    "test shapes with `if` instead of `try`",
    "concrete size": "this needs one concrete size; compute it outside the function and pass it "
    "as an argument, or mask by hand with `sb.pad_to_bucket`",
    "size in the result's tree": "keep sizes out of the result's static fields",
    "different program": "the function does something else than it did with a symbol for the size; "
    "write `isinstance(n, int)` for `type(n) is int`, compare shapes with `==`, and pass a random "
    "draw as an argument",
    CHANGED_STATE: "a global, attribute or closure that the function reads has changed since it "
    "was traced; pass what changes as an argument",
}
FALL_BACK = {
    "range(n)": "write `jnp.arange(n)`, or loop with `lax.scan` or `lax.fori_loop`",
    "iteration": "loop over a varying axis with `lax.scan` or `jax.vmap`",
    CHANGING_PROGRAM: "the operations differ from size to size, and not only their shapes and "
    "numbers; do that part with NumPy outside JAX, or pad the inputs to a few shapes, as "
    "`sb.pad_to_bucket` does",
    "branches": "Python takes a different path for almost every size; "
    "use `jnp.where`, `lax.cond` or `lax.fori_loop`",
    "data-dependent size": "Python takes too many paths for a size that depends on the data, or "
    "branches on one inside a loop; use `jnp.where` or `lax.cond`, and compare the size as an "
    "array, as in `jnp.asarray(n) > 2`",
    "size from a callback": "a size that depends on the data comes from a callback, which would "
    "run twice if the size overflowed; make the callback outside the function",
    "kept data size": "a size that depends on the data is kept in Python state, a callback or the "
    "result's metadata; return it as an array",
}
REWRITES = NEED_A_TEMPLATE | FALL_BACK

# `len`, `range` and the rest all call `__index__`, so only the user's source line tells them apart.
_SPELLED = {"range(n)": r"\brange\(", "len(x)": r"\blen\("}
# A trace stops at `len(x)`, and so never sees whether what gets the length needs a real int too.
_AFTER_LEN = {
    r"\bint\(": "write `math.floor(0.8 * n)` for `int(0.8 * n)`",
    r"\b(float|math\.sqrt)\(": REWRITES["float(n)"],
    r"\blength\s*=": REWRITES["scan(length=n)"],
}
_MAY_BE_MORE = ". If something else needs a real int too, the next run will name it"
_MADE_OUTSIDE = (
    "if NumPy makes an array of a varying length, make it outside the function and pass it as an "
    "argument"
)
_MAKES_AN_ARRAY = (
    r"\b(np|numpy)\.(arange|bartlett|blackman|empty|eye|fft\.r?fftfreq|full|geomspace|hamming|"
    r"hanning|identity|kaiser|linspace|logspace|ones|random\.\w+|tri|tri[lu]_indices|zeros)\(|"
    r"\bscipy\.[\w.]+\("
)


def fallback(idiom: str, source: str) -> Fallback:
    return Fallback(idiom, _rewrite(idiom, source), source)


def _rewrite(idiom: str, source: str) -> str:
    """For some lines, the idiom's usual rewrite would not be enough."""
    if idiom == CHANGING_PROGRAM and re.search(r"\*\*|\b(integer_)?pow(er)?\(", source):
        return EXPONENT
    usual, makes_an_array = REWRITES[idiom], re.search(_MAKES_AN_ARRAY, source)
    if idiom == "len(x)":
        first = [_MADE_OUTSIDE] if makes_an_array else []
        rest = (rewrite for code, rewrite in _AFTER_LEN.items() if re.search(code, source))
        return "; then ".join([*first, usual, *rest]) + _MAY_BE_MORE
    if idiom in ("NumPy array", "concrete size") and makes_an_array:
        return f"{_MADE_OUTSIDE}; if not, {usual}"
    return usual


def spelled_in(source: str) -> str:
    found = (idiom for idiom, code in _SPELLED.items() if re.search(code, source))
    return next(found, "concrete size")
