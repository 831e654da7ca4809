"""Every dtype through each rule that fills the padding with a value of that dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shapebuckets as sb

# `jnp.float32`, `jnp.int4` and the rest are all of one class. XLA aborts at 6-bit floats.
_TYPES = [each for each in vars(jnp).values() if type(each) is type(jnp.float32)]
DTYPES = sorted({each.dtype for each in _TYPES if "float6" not in each.dtype.name}, key=str)


def pooled(x, start, operation):
    return lax.reduce_window(x, np.array(start, x.dtype), operation, (3,), (1,), "SAME")


def extreme(x, end):
    is_float = jnp.issubdtype(x.dtype, np.floating)
    return getattr((jnp.finfo if is_float else jnp.iinfo)(x.dtype), end)


OPERATIONS = {
    "sort": lax.sort,
    "argsort": lambda x: lax.sort_key_val(x, lax.iota(np.int32, x.shape[0]))[1],
    "top_k": lambda x: lax.top_k(x, 9),
    "max": lambda x: lax.reduce_max(x, [0]),
    "min": lambda x: lax.reduce_min(x, [0]),
    "argmax": lambda x: lax.argmax(x, 0, np.int32),
    "argmin": lambda x: lax.argmin(x, 0, np.int32),
    "sum": lambda x: lax.reduce_sum(x, [0]),
    "prod": lambda x: lax.reduce_prod(x, [0]),
    "and": lambda x: lax.reduce_and(x, [0]),
    "or": lambda x: lax.reduce_or(x, [0]),
    "xor": lambda x: lax.reduce_xor(x, [0]),
    "cummax": lambda x: lax.cummax(x, reverse=True),
    "cummin": lambda x: lax.cummin(x, reverse=True),
    "cumsum": lambda x: lax.cumsum(x, reverse=True),
    "cumprod": lambda x: lax.cumprod(x, reverse=True),
    "dot": lambda x: lax.dot(x, x),
    "widened sum": lambda x: x.astype(np.complex64).sum(),
    "max pool": lambda x: pooled(x, extreme(x, "min"), lax.max),
    "min pool": lambda x: pooled(x, extreme(x, "max"), lax.min),
    "convolution": lambda x: lax.conv(x[None, None], x[None, None, :2], (1,), "SAME"),
    "join": lambda x: lax.concatenate([x, x[::-1]], 0),
    "pad": lambda x: lax.pad(x, x[0], [(1, 2, 0)]),
}


def vectors(dtype):
    """The extremes of the type, and values whose sums and products are exact in any order."""
    if jnp.issubdtype(dtype, np.floating):
        low, high = float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    elif jnp.issubdtype(dtype, np.integer):
        low, high = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        low, high = 0, 1
    rows = [[low] * 11, [high] * 11, [1] + [0] * 10, [1] * 10 + [low]]
    if jnp.issubdtype(dtype, np.inexact) and np.isnan(np.array(np.nan).astype(dtype)):
        rows.append([1] * 5 + [np.nan] + [1] * 5)
    return [np.array(row, object if dtype.kind in "iu" else None).astype(dtype) for row in rows]


def runs(operation, x):
    try:
        jax.block_until_ready(jax.jit(operation)(x))
    except (TypeError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        return False
    return True


def everything(names, x):
    # After `select`, nothing is known of the padding, so each rule must fill it.
    unknown = lax.select(lax.iota(np.int32, x.shape[0]) >= 0, x, x)
    return {name: [OPERATIONS[name](x), OPERATIONS[name](unknown)] for name in names}


def assert_equal_to_jit(f, names, xs):
    for x in xs:
        got, expected = f(names, x), jax.jit(everything, static_argnums=0)(names, x)
        for name in names:
            for a, b in zip(
                jax.tree.leaves(got[name]), jax.tree.leaves(expected[name]), strict=True
            ):
                np.testing.assert_array_equal(
                    *(np.asarray(y).astype(complex) for y in (a, b)), name
                )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padding_is_neutral_in_every_dtype(dtype):
    with jax.enable_x64(dtype.itemsize >= 8):
        xs = vectors(dtype)
        aborts = {"convolution", "pad"} if "complex32" in dtype.name else set()  # in XLA itself
        names = {name for name in OPERATIONS.keys() - aborts if runs(OPERATIONS[name], xs[0])}
        if "int2" in dtype.name or dtype.name[-4:] == "int1":  # XLA's own sort scrambles these
            names -= {"sort", "argsort"}
        f = sb.bucketed({"x": "n"}, static_argnums=0)(everything)
        needs_zero = (
            names & {"sum", "cumsum", "dot", "convolution"} if "e8m0" in dtype.name else set()
        )
        assert_equal_to_jit(f, tuple(sorted(names - needs_zero)), xs)
        if needs_zero:
            with pytest.warns(sb.FallbackWarning, match="has no zero"):
                assert_equal_to_jit(f, tuple(sorted(needs_zero)), xs)


def test_zeros_do_not_survive_a_type_that_has_none():
    def through(x):
        return x.astype(jnp.float8_e8m0fnu).astype(np.float32).sum()

    assert sb.bucketed({"x": "n"})(through)(np.full(11, 2, np.float32)) == 22
