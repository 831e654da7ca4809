"""Arithmetic on sizes, and on a template's constants, has the bits that `jit` gives it."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masked, normal
from jax import lax

import shapebuckets as sb

# The tests compile with few optimisations, but fused multiply-adds come with the usual ones.
AS_USERS_COMPILE = {"xla_backend_optimization_level": 3}
BUCKET = range(9, 17)


def random_constant(rng, size, depth):
    if depth and rng.random() < 0.3:
        left, right = (random_constant(rng, size, depth - 1) for _ in "ab")
        return f"(jnp.float32({left}) {rng.choice('+*/')} {right})"
    forms = ["{}", "{}", "({} + 1)", "({} * 0.37)", "(1 / {})", "(1e4 * {})", "0.1", "3.0", "7.3"]
    return rng.choice([*forms, "jnp.sqrt({})", "jnp.log({} + 0.5)"]).format(size)


def random_arithmetic(rng, size, depth):
    if not depth:
        return rng.choice(["x", "x", "y", "scalar"])
    inner, constant = random_arithmetic(rng, size, depth - 1), random_constant(rng, size, 2)
    operation, form = rng.choice("+-**//"), rng.random()
    if form < 0.65:
        return f"({inner} {operation} {constant})"
    if form < 0.8:
        return f"({constant} {rng.choice('+-*')} {inner})"
    return f"({inner} {operation} {random_arithmetic(rng, size, max(depth - 2, 0))})"


def assert_same_bits(function, make, sizes=BUCKET, dims=None, names=None):
    ours = masked(function, dims, compiler_options=AS_USERS_COMPILE)
    plain = jax.jit(function, compiler_options=AS_USERS_COMPILE)
    for n in sizes:
        got, expected = (jax.tree.leaves(f(*make(n))) for f in (ours, plain))
        for i, (a, b) in enumerate(zip(got, expected, strict=True)):
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes(), (n, names[i] if names else i)


@pytest.mark.parametrize("size", ["x.shape[0]", "len(x)"], ids=["symbolic", "template"])
@pytest.mark.parametrize("seed", range(3))
def test_random_arithmetic_has_the_bits_of_jit_at_every_size(seed, size):
    rng = random.Random(seed)
    sources = [random_arithmetic(rng, size, rng.randint(1, 4)) for _ in range(12)]
    # Each has arguments of its own, or XLA would share their parts.
    parts = [eval(f"lambda x, y, scalar: {source}", {"jnp": jnp}) for source in sources]

    def function(xs, ys, scalars):
        return [part(*arguments) for part, *arguments in zip(parts, xs, ys, scalars, strict=True)]

    def make(n):
        return [*normal(12, n)], [*normal(12, n, seed=1)], [*normal(12, seed=n)]

    # From JAX 0.12, `jit` itself rounds `a * b + c` in another way at a ninth and last element.
    sizes = BUCKET if jax.__version_info__ < (0, 12) else BUCKET[1:]
    assert_same_bits(function, make, sizes, dims={"xs": "n", "ys": "n"}, names=sources)


IDIOMS = {
    "constant that cancels": lambda x: (x + 1e6 * len(x)) - 1e6 * len(x),
    "evenly spaced picks": lambda x: x[jnp.linspace(0, x.size - 1, x.size).astype(int)],
    "evenly spaced integers": lambda x: jnp.linspace(0, 100, x.size, dtype=int),
    "a few picks": lambda x: (jnp.linspace(0, 1, 8) * x.size).astype(int),
    "ramp": lambda x: 1 - jnp.arange(x.size) / x.size,
    "table": lambda x: x / np.hanning(len(x) + 2)[1:-1] * 3,
    "logarithm of a table": lambda x: x + jnp.log(np.hanning(len(x) + 2)[1:-1]),
    "power": lambda x: abs(x) ** float(len(x) - 10),
    "inside a helper": lambda x: jax.jit(lambda a, b: a / b)(x[0] * 3, x.size),
    "inside a loop": lambda x: lax.fori_loop(0, 3, lambda _, c: c / x.size + 1, x[0]),
    "across a reshape": lambda x: (x * 3.3)[:, None] / x.size,
    "bfloat16": lambda x: x.astype(jnp.bfloat16) / x.size,
    "float16": lambda x: x.astype(np.float16) / x.size,
    "negative zero": lambda x: -0.0 * abs(x) + (len(x) - 10.0),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_has_the_bits_of_jit(name):
    assert_same_bits(IDIOMS[name], lambda n: [normal(n)])


def test_a_large_table_that_is_passed_to_the_program():
    table = normal(5000)
    assert_same_bits(lambda x: x[0] / table, lambda n: [normal(n)], sizes=[9])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.histogram(x, bins=x.size - 1)[0],
        lambda x: jnp.linspace(1, x.size, 7).astype(int),
    ],
)
def test_integers_that_a_fused_multiply_add_could_change_are_computed_exactly(function):
    f, xs = sb.bucketed({"x": "n"})(function), [np.arange(1.0, n) for n in (9, 12, 15)]
    with pytest.warns(sb.FallbackWarning, match="an integer depends on rounding"):
        got = [f(x).tolist() for x in xs]
    assert got == [jax.jit(function)(x).tolist() for x in xs]


def test_the_mode_buckets_evenly_spaced_floats_only_where_it_knows_their_bits(compiles):
    jax.clear_caches()
    counts = range(17, 33)
    with sb.install():
        from_zero = [jnp.linspace(0, 7.7, n) for n in counts]
        assert len(compiles) == 3
        others = [jnp.linspace(1.3, 7.7, n) for n in counts]
    jax.clear_caches()
    for n, a, b in zip(counts, from_zero, others, strict=True):
        np.testing.assert_array_equal(a, jnp.linspace(0, 7.7, n))
        np.testing.assert_array_equal(b, jnp.linspace(1.3, 7.7, n))
