import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax import P, lax
from meshes import KINDS, assert_placed_alike, inside, like_jit, mesh_of, split

import shapebuckets as sb

BODIES = {
    "sums": lambda x: x * lax.psum(x.sum(0), "d") + lax.pmax(x, "d") - lax.pmin(x, "d"),
    "its own rows": lambda x: jnp.cumsum(x, 0)[::-1] * lax.axis_index("d"),
    "fewer rows": lambda x: x[1:] - x[:-1],
    "more rows": lambda x: jnp.concatenate([x, x[:1], x]),
    "halo": lambda x: jnp.concatenate([lax.ppermute(x[-1:], "d", [(0, 1), (1, 2), (2, 3)]), x]),
    "gather": lambda x: lax.all_gather(x, "d", tiled=True) + lax.all_gather(x, "d").sum(),
    "scatter": lambda x: lax.psum_scatter(jnp.tile(x, (4, 1)) * x.sum(), "d", tiled=True),
    "rows to columns": lambda x: lax.all_to_all(x, "d", 1, 0, tiled=True),
    "and back": lambda x: lax.all_to_all(jnp.tile(x, (4, 1)).cumsum(0), "d", 0, 1, tiled=True),
    "scan": lambda x: lax.scan(lambda c, row: (c + row, lax.psum(c, "d") + c), x[0], x)[1],
    "convolution": lambda x: lax.conv(x.T[None], normal(4, 4, 3), (2,), "SAME")[0].T,
    "a size as an int": lambda x: x / len(x),
}


def over(mesh, body, spec=P("d"), **options):  # noqa: B008
    return lambda x: jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, **options)(x)


@pytest.mark.parametrize("name", BODIES)
def test_each_device_sees_its_share_of_the_true_rows(name):
    mesh = mesh_of()
    warm = (32, 24) if name == "a size as an int" else (32,)  # a template is fitted twice
    make = lambda n: [split(mesh, normal(n, 4), "d")]  # noqa: E731
    like_jit(over(mesh, BODIES[name]), {"x": "n, _"}, make, (20,), warm)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [P(("a", "b")), P(("b", "a")), P("b", "a")], ids=str)
def test_a_mesh_of_two_axes(spec, kind):
    mesh = mesh_of(kind, a=2, b=2)
    with inside(mesh):
        function = over(mesh, lambda x: x.cumsum(0) - x.mean(1, keepdims=True), spec)
        like_jit(function, {"x": "n, n"}, lambda n: [split(mesh, normal(n, n), *spec)], (20,))


def test_rows_travel_past_several_devices_and_no_device_gathers_them():
    mesh = mesh_of()
    f = masked(over(mesh, lambda x: x - x.mean() + lax.axis_index("d")), buckets=[64])
    xs = [split(mesh, normal(n), "d") for n in (4, 8, 36, 64)]
    sb.check(f, [(x,) for x in xs])
    text = f.lower(xs[0]).compile().as_text()
    assert "collective-permute" in text
    assert "all-gather" not in text
    assert "all-reduce" not in text


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("dims", "shape"), [("n, _, _", (None, 5)), ("_, n, _", (8, None))])
def test_a_data_parallel_gradient(dims, shape, check_vma):
    mesh = mesh_of()

    def step(w, x):
        body = jax.value_and_grad(lambda w, x: lax.pmean(jax.nn.softmax(x @ w, 1).var(), "d"))
        specs = {"in_specs": (P(), P("d")), "out_specs": P(), "check_vma": check_vma}
        return jax.shard_map(body, mesh=mesh, **specs)(w, x)

    def make(n):
        return normal(3, 3), split(mesh, normal(*(each or n for each in shape), 3), "d")

    like_jit(step, {"x": dims}, make, (20,))


def test_pmap():
    mapped = jax.pmap(lambda x: x - lax.pmean(x.mean(), "i"), "i")
    like_jit(lambda x: mapped(x), {"x": "_, n"}, lambda n: [normal(4, n)], (17, 30))
    like_jit(lambda x: mapped(x.reshape(4, -1)), {"x": "n"}, lambda n: [normal(n)])


def test_only_some_axes_are_manual():
    mesh = mesh_of(a=2, b=2)
    function = over(mesh, lambda x: x - x.mean(0), P("a"), axis_names={"a"})
    like_jit(function, {"x": "n, _"}, lambda n: [split(mesh, normal(n, 4), "a", "b")], (20,))


def test_rungs_divide_among_three_devices_though_the_argument_is_on_none():
    function = over(mesh_of(d=3), lambda x: x - x.mean())
    f = like_jit(function, {"x": "n"}, lambda n: [normal(n)], (21, 27), (30,))
    assert [each.bucket for each in f.stats().buckets] == ["n=33"]


@pytest.mark.parametrize("body", [lambda x: x - x.mean(), lambda x: x / len(x)])
def test_a_size_that_the_mesh_does_not_divide_gets_the_error_of_jax(body):
    f = sb.bucketed({"x": "n"})(over(mesh_of(), body))
    f(normal(20)), f(normal(24))
    with pytest.raises(ValueError, match="not evenly divisible"):
        f(normal(22))


def test_a_condition_that_one_device_breaks_is_seen():
    mesh = mesh_of()
    function = over(mesh, lambda x: jnp.fft.fft(x).real)
    f, data = (
        like_jit(function, {"x": "n"}, lambda n: [split(mesh, normal(n), "d")], ()),
        normal(20),
    )
    data[17] = np.inf
    with pytest.raises(sb.UnsupportedError, match="not finite"):
        f(split(mesh, data, "d"))


def test_keys_are_split_like_any_array():
    mesh = mesh_of()
    function = over(mesh, lambda keys: jax.vmap(jax.random.split)(keys[::-1])[:, 0])
    keys = lambda n: [split(mesh, jax.random.split(jax.random.key(0), n), "d")]  # noqa: E731
    like_jit(function, {"x": "n"}, keys, (20,))


def test_map_runs_such_examples_one_at_a_time_and_keeps_their_placement():
    function = over(mesh_of(), lambda x: x - x.mean())
    xs = [normal(20), normal(24)]
    assert_placed_alike(masked(function).map(sb.each(xs)), [*map(jax.jit(function), xs)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_from_outside(kind):
    mesh = mesh_of(kind)

    def loss(w, x):
        return over(mesh, lambda part: part - part.mean(0))(jnp.tanh(x @ w)).var()

    ours, theirs = (jax.grad(each) for each in (masked(loss, {"x": "n, _"}), jax.jit(loss)))
    with inside(mesh):
        w, xs = split(mesh, normal(3, 3)), [split(mesh, normal(n, 3), "d") for n in (32, 20)]
        ours(w, xs[0])
        with sb.no_compiles():
            got = ours(w, xs[1])
        assert_same(got, theirs(w, xs[1]))
