import jax
import jax.numpy as jnp
import pytest
from helpers import normal
from jax import P, lax
from jax.experimental.layout import Format, Layout
from meshes import KINDS, assert_placed_alike, inside, mesh_of, on, split

import shapebuckets as sb


def stops_compiling(make_program, make_arguments):
    """`make_program` gives a new function, so that plain JAX's executables are not the mode's."""
    program, calls = make_program(), [make_arguments(n) for n in (36, 40, 64, 44, 52, 60)]
    with sb.install():
        got = [program(*args) for args in calls[:4]]
        with sb.no_compiles():
            got += [program(*args) for args in calls[4:]]
    plain = make_program()
    assert_placed_alike(got[2:], [plain(*args) for args in calls[2:]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_of_sharded_arguments(kind):
    with inside(mesh := mesh_of(kind)):
        stops_compiling(
            lambda: jax.jit(jax.grad(lambda w, x: jnp.tanh(x @ w).var(), (0, 1))),
            lambda n: (split(mesh, normal(3, 3)), split(mesh, normal(n, 3), "d")),
        )


@pytest.mark.parametrize("kind", KINDS)
def test_eager_operations(kind):
    with inside(mesh := mesh_of(kind)):
        stops_compiling(
            lambda: lambda x: jnp.tanh(x) - x.mean(0), lambda n: [split(mesh, normal(n, 7), "d")]
        )


def test_the_shardings_of_a_jit():
    mesh = mesh_of()
    options = {"in_shardings": on(mesh, "d"), "out_shardings": on(mesh, None, "d")}
    stops_compiling(lambda: jax.jit(lambda x: x - x.mean(0), **options), lambda n: [normal(n, 4)])


def test_shard_map_over_the_varying_axis():
    mesh, specs = mesh_of(), {"in_specs": P("d"), "out_specs": P("d")}
    stops_compiling(
        lambda: jax.jit(jax.shard_map(lambda x: x / lax.psum(x.var(), "d"), mesh=mesh, **specs)),
        lambda n: [split(mesh, normal(n), "d")],
    )


def test_pmap():
    stops_compiling(
        lambda: jax.pmap(lambda x: x - lax.pmean(x.mean(), "i"), "i"),
        lambda n: [normal(4, n + 1)[:, 1:]],
    )


def test_weights_with_a_layout_of_their_own():
    w = jnp.asarray(normal(3, 4))
    w = jax.device_put(w, Format(Layout((1, 0)), w.sharding))
    stops_compiling(lambda: jax.jit(lambda w, x: x @ w), lambda n: (w, normal(n, 3)))


def test_the_errors_are_those_of_jax():
    mesh = mesh_of()
    f = jax.jit(lambda x: x * 2, in_shardings=on(mesh, "d"))
    with sb.install():
        for n in (36, 40, 44):
            f(normal(n))
        with pytest.raises(ValueError, match="divi"):
            f(normal(45))
        with pytest.raises(ValueError, match="does not match the sharding on the respective arg"):
            f(split(mesh, normal(48)))
