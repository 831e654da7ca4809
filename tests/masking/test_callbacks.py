"""Python that runs on the host sees true shapes, as often as under `jit`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax import lax
from jax.experimental import checkify, io_callback

import shapebuckets as sb


def ranks_on_host(x):
    def rank(values):
        return np.argsort(values)[1:].astype(np.int32), np.float32(len(values))

    types = jax.ShapeDtypeStruct((x.shape[0] - 1,), np.int32), jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(rank, types, x + 1)


def size_in_the_closure(x):
    n = x.shape[0]
    return x + jax.pure_callback(lambda: np.float32(n), jax.ShapeDtypeStruct((), np.float32))


def by_row(x):
    def double(v):
        return jax.pure_callback(lambda a: np.asarray(a) * 2, v, v, vmap_method="sequential")

    return jax.vmap(double)(x)


@pytest.mark.parametrize(
    ("function", "method"),
    [(ranks_on_host, "symbolic"), (by_row, "template"), (size_in_the_closure, "template")],
)
def test_pure_callbacks(function, method):
    f = masked(function)
    for n in (12, 9, 16, 12):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))
    assert f.explain(normal(12)).method == method
    assert f.stats().compiles == 1
    sb.check(f, [(normal(11),)])


@pytest.mark.parametrize("scale", [lambda x: x.shape[0], len])
def test_effects_run_once_for_each_call_and_in_order(scale):
    def run(wrap):
        log = []

        def function(x):
            x = x * scale(x)
            jax.debug.callback(lambda v: log.append(("debug", v.tolist())), x, ordered=True)
            lax.map(lambda v: jax.debug.callback(lambda s: log.append(int(s)), v, ordered=True), x)
            return x

        def with_io(x):
            x = function(x)
            return io_callback(lambda v: log.append(isinstance(v, jax.Array)) or v, x, x[::-1])

        f = wrap(with_io)
        results = [(f(np.arange(n)), jax.effects_barrier())[0] for n in (5, 7, 6, 5)]
        return results, sorted(map(str, log))

    (got, ours), (expected, jits) = run(masked), run(jax.jit)
    assert_same(got, expected)
    assert ours == jits


def test_map_runs_a_callback_once_for_each_example():
    seen = []

    def function(x):
        return jax.pure_callback(lambda v: seen.append(len(v)) or v, x, x, vmap_method="sequential")

    jax.block_until_ready(masked(function).map(sb.each([normal(n) for n in (3, 5, 4)])))
    assert seen == [3, 5, 4]


def test_a_size_in_the_text_of_a_print(capsys):
    f = masked(lambda x: jax.debug.print(f"{x.shape[0]} values: {{}}", x))
    for n in (5, 6):
        f(np.arange(n))
    assert capsys.readouterr().out == "5 values: [0 1 2 3 4]\n6 values: [0 1 2 3 4 5]\n"
    assert f.stats().compiles == 1


def test_equinoxs_error_looks_only_at_the_data():
    f = masked(lambda x: jnp.log(eqx.error_if(x, x <= 0, "not positive")))
    for n in (9, 12):
        assert_same(f(np.ones(n, np.float32)), jnp.zeros(n))
    with pytest.raises(Exception, match="not positive"):
        jax.block_until_ready(f(np.arange(11.0)))
    assert f.stats().compiles == 1


def test_checkify_looks_only_at_the_data():
    def function(x, i):
        checkify.check((x > 0).all(), "least is {}", x.min())
        return (x / x)[i]

    checked = checkify.checkify(function, checkify.all_checks)
    f = masked(lambda x, i: checked(x, i))
    for x, i in ((np.ones(9), 8), (np.ones(11), 11), (-np.ones(12), 0)):
        (error, value), (expected_error, expected) = f(x, i), jax.jit(checked)(x, i)
        assert (error.get(), value) == (expected_error.get(), expected)
    assert f.stats().compiles <= 2
