"""Python that looks at a size gets the answer that it would under `jit`."""

import functools
import math
import numbers
import operator
import re
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from helpers import assert_same, masked, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import shapebuckets as sb
from shapebuckets._sizes.bounds import bounds
from shapebuckets._sizes.expr import Apply, Var, evaluate

SIZES = (12, 16, 9, 10, 15, 3, 5, 1, 7, 20)


def of_size(function):
    return lambda x: function(x.shape[0])


def branching(condition):
    return lambda x: x.sum() if condition(x) else -x.max()


def parity(x):
    return x * 2 if x.shape[0] % 2 else x


GUARDED = {
    "equal": branching(lambda x: x.shape[0] == 16),
    "even": branching(lambda x: x.shape[0] % 2 == 0),
    "truth": branching(lambda x: x.shape[0] % 2),
    "in tuple": branching(lambda x: x.shape[0] in (3, 5)),
    "shape": branching(lambda x: x.shape == (7,)),
    "order": branching(lambda x: 4 < x.size <= 10),
    "float order": branching(lambda x: 0.3 * x.shape[0] >= 3),
    "isinstance": branching(lambda x: isinstance(x.shape[0], int)),
    "abstract isinstance": branching(lambda x: isinstance(x.shape[0] / 2, numbers.Integral)),
    "isscalar": branching(lambda x: np.isscalar(x.shape[0])),
    "numpy comparison": branching(lambda x: np.equal(x.shape[0], 10)),
    "numpy truth values": of_size(
        lambda n: (~(n > np.int64(5)), ~(np.int32(9) == n), (n < np.int8(9)) + (n < np.uint8(12)))
    ),
    "numpy integers": of_size(
        lambda n: (
            n + np.int16(1),
            np.int8(3) * n,
            np.maximum(n, 4),
            n // np.uint8(2),
            np.add(n, 1),
        )
    ),
    "numpy integers are strong": lambda x: x.astype(jnp.int8) * (x.size + np.int32(100)),
    "numpy integers wrap": of_size(
        lambda n: (np.multiply(np.int8(30), n), np.subtract(np.uint8(9), n))
    ),
    "equal structs": branching(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) == jax.ShapeDtypeStruct((10,), x.dtype)
    ),
    "against an array": of_size(lambda n: (n - 1 == jnp.arange(n), n > jnp.arange(n) * 2)),
    "rfftfreq": of_size(jnp.fft.rfftfreq),
    "inner jit": lambda x: jax.jit(parity)(x) + INNER(x),
    "checkpoint": lambda x: jax.checkpoint(parity)(x),
    "cond": lambda x: lax.cond(x[0] > 0, parity, parity, x),
    "doubling loop": of_size(lambda n: next(2**k for k in range(9) if 2**k >= n)),
    "builtins": of_size(
        lambda n: (min(n, 8), max(2, n), abs(n - 10), divmod(n, 4), sorted([n, 6]))
    ),
    "powers": of_size(lambda n: (n**2, n**-0.5, 2**n, (n - 11) ** 3, n >> 1, n.bit_length())),
    "numpy functions": of_size(lambda n: (np.sqrt(n), np.log(n), jnp.bfloat16(1) / np.sqrt(n))),
    "rounding": lambda x: (
        x[: math.floor(0.8 * x.size)],
        x[math.ceil(x.size / 3) :],
        round(x.size / 4),
    ),
    "weak results": of_size(lambda n: (jnp.full(n, 1.0), jnp.full(n, n), n, 1 / n)),
}
INNER = jax.jit(parity)


@pytest.mark.parametrize("name", GUARDED)
def test_guards_keep_it_bucketed(name):
    f = masked(GUARDED[name])
    for n in SIZES:
        assert_same(f(normal(n)), jax.jit(GUARDED[name])(normal(n)))
    assert f.stats().fallbacks == 0


def swallows_len(x):
    try:
        return x.sum() / len(x)
    except TypeError:
        return x.sum()


class Labelled(eqx.Module):
    values: jax.Array
    count: int = eqx.field(static=True)


@functools.cache
def cached_scale(n):
    return 1 / n


NEEDING_A_TEMPLATE = [
    ("len(x)", "x.shape[0]", lambda x: x.sum() / len(x)),
    ("len(x)", "x.shape[0]", swallows_len),
    ("scan(length=n)", "jnp.arange", lambda x: lax.scan(lambda c, _: (c, c), 0, length=x.size)),
    ("int(n)", "math.floor", lambda x: x[: int(0.8 * x.shape[0])]),
    ("float(n)", "n ** 0.5", lambda x: x / math.sqrt(x.shape[0])),
    ("hash(n)", "==", branching(lambda x: x.shape[0] in {10, 15})),
    ("hash(n)", "==", lambda x: x * {(10,): 2.0}.get(x.shape, 3.0)),
    ("hash(n)", "==", lambda x: x * cached_scale(x.shape[0])),
    ("hash(n)", "==", lambda x: jax.jit(jnp.arange, static_argnums=0)(x.shape[0]) + x),
    ("str(n)", "format", lambda x: {f"rows={x.shape[0]}": x}),
    ("NumPy array", "jnp", lambda x: (np.array([0.1, 0.7]) * x.shape[0]).astype(int)),
    ("NumPy array", "math.prod", lambda x: x.astype(jnp.bfloat16) * np.prod(x.shape)),
    ("NumPy array", "jnp", branching(lambda x: np.array(x.shape).dtype == object)),
    ("NumPy integer", "Python ints", lambda x: x[: x.size - np.int64(1)]),
    ("NumPy integer", "Python ints", lambda x: jnp.ones(np.maximum(x.size, 11))),
    ("hash(n)", "==", lambda x: x * FrozenDict({10: 2.0}).get(x.size, 3.0)),
    ("hash(n)", "==", lambda x: x * len({jax.ShapeDtypeStruct((n,), int) for n in (x.size, 10)})),
    ("str(n)", "format", branching(lambda x: "10" in str(jax.typeof(x)))),
    ("different program", "isinstance", lambda x: x * (2 if type(x.size) is int else 3)),
    (
        "different program",
        "isinstance",
        lambda x: x * (2 if type(x.size) in (int, bool) else 3),
    ),
    ("size in the result's tree", "static fields", lambda x: Labelled(x, x.shape[0])),
    ("different program", "type(n)", lambda x: x if type(x.shape[0]) is int else x[0]),
    ("concrete size", "pad_to_bucket", lambda x: x[:, None].squeeze()),
]


@pytest.mark.parametrize(("reason", "way_out", "function"), NEEDING_A_TEMPLATE)
def test_what_needs_a_real_int_gets_a_template(reason, way_out, function):
    f = masked(function)
    for n in (12, 10):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))
    explained = f.explain(normal(12))
    assert (explained.method, explained.why_template.reason) == ("template", reason)
    source = explained.why_template.source
    assert source.startswith(__file__) or way_out in ("static fields", "type(n)")
    assert way_out in str(explained)


FALLING_BACK = [
    ("range(n)", "jnp.arange", lambda x: sum(x[i] for i in range(x.shape[0]))),
    ("iteration", "lax.scan", lambda x: sum(x)),
    ("eigh", "size of the matrix", lambda x: jnp.linalg.eigvalsh(jnp.diag(x))),
    ("random_bits", "threefry", lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape)),
]


@pytest.mark.parametrize(("reason", "way_out", "function"), FALLING_BACK)
def test_the_rest_falls_back_with_one_warning(reason, way_out, function):
    f = sb.bucketed({"x": "n"})(function)
    with pytest.warns(sb.FallbackWarning) as caught:
        results = [f(normal(n)) for n in (12, 10, 12)]
    assert_same(results, [jax.jit(function)(normal(n)) for n in (12, 10, 12)])
    (warning,) = caught
    assert warning.filename == __file__
    assert reason in str(warning.message)
    assert way_out in str(warning.message)
    assert (f.stats().fallbacks, f.stats().compiles) == (3, 2)

    fallback = f.explain(normal(11)).fallback
    assert fallback.reason == reason
    assert fallback.source.startswith(__file__)
    with pytest.raises(sb.UnsupportedError, match="cannot be bucketed"):
        masked(function)(normal(12))


def test_a_path_for_every_size_stops_being_a_hidden_compile():
    def count(x):
        return next(k for k in range(100) if k == x.shape[0])

    f = masked(count, buckets=[64])
    assert [f(normal(n)) for n in range(20, 40)] == list(range(20, 40))
    assert f.stats().compiles == 13
    assert re.search("branches at .*k == x.shape", str(f.explain(normal(39)).why_template))


def test_a_tiny_size_that_will_not_trace_runs_quietly():
    def spread(x):
        return x.sum() / len(x) if x.shape[0] < 3 else x.std()

    f = masked(spread)
    for n in (1, 2, 5):
        assert_same(f(normal(n)), jax.jit(spread)(normal(n)))


def test_arithmetic_on_sizes_is_pythons():
    f = sb.bucketed(size_argnames="n", buckets=[1000, 2**16], on_unsupported="raise")
    share = f(lambda n: (jnp.arange(n) < 0.6 * n).sum())
    for n in range(1, 1001):
        assert share(n) == (np.arange(n, dtype=np.float32) < np.float32(0.6 * n)).sum()
    large = f(lambda n: (1.0 / (n * n), n**3 % 7, n * n // 1000))
    assert [x.item() for x in large(50_000)] == [np.float32(4e-10), 50_000**3 % 7, 2_500_000]
    assert (share.stats().compiles, large.stats().compiles) == (1, 1)


def test_a_size_too_large_for_int32_overflows_as_under_jit():
    f = sb.bucketed(size_argnames="n", buckets=[2**16])(lambda n: jnp.add(n * n, 1))
    assert f(1000) == 1_000_001
    with pytest.raises(OverflowError):
        f(50_000)


def test_truncating_a_float_size_uses_full_precision():
    def truncated(n):
        return jnp.asarray(0.29 * n, int)

    f = sb.bucketed(size_argnames="n")(truncated)
    with warnings.catch_warnings(action="ignore", category=sb.FallbackWarning):
        assert [f(n) for n in (99, 100, 101)] == [28, 28, 29]


def test_explain_lists_guards_and_compiles_nothing(compiles):
    text = str(masked(parity).explain(normal(11)))
    assert 'x: "n"' in text
    assert "n=16" in text
    assert "31%" in text
    assert f"mod(n, 2) != 0 at {__file__}" in text
    assert not compiles


def _apply(function, a, b):
    if function in (min, max) and not (isinstance(a, int) and isinstance(b, int)):
        return Apply(function, a, b)
    return function(a, b)


TREES = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-6, 6),
    lambda tree: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul, min, max]), tree, tree)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            tree,
            st.sampled_from([-3, -1, 1, 2, 3, 4, 6, "n", "m"]),
        )
    ),
    max_leaves=7,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(TREES)
def test_simplifying_and_bounding_an_expression_keep_its_value(tree):
    def build(tree, values):
        if isinstance(tree, tuple):
            return _apply(tree[0], build(tree[1], values), build(tree[2], values))
        return values.get(tree, tree)

    expr = build(tree, {"n": Var("n"), "m": Var("m")})
    low, high = bounds(expr, {"n": (1, 9), "m": (2, 5)})
    for sizes in ({"n": n, "m": m} for n in range(1, 10) for m in range(2, 6)):
        assert low <= evaluate(expr, sizes) == build(tree, sizes) <= high
