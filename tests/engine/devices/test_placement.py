import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import prepared
from helpers import assert_same, masked, normal
from jax import P, lax
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType
from meshes import KINDS, assert_placed_alike, inside, like_jit, mesh_of, on, split

import shapebuckets as sb
from shapebuckets._jax import host_arrays


def affine(w, x):
    return {"rows": x @ w, "mean": x.mean(0)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("put", [np.asarray, jax.device_put], ids=["numpy", "uncommitted"])
def test_shardings_of_arguments_and_results(kind, put):
    mesh = mesh_of(kind)
    out = {"rows": on(mesh, None, "d"), "mean": on(mesh, "d")}
    options = {"in_shardings": (None, on(mesh, "d")), "out_shardings": out}
    make = lambda n: (normal(4, 4), put(normal(n, 4)))  # noqa: E731
    like_jit(affine, {"x": "n, _"}, make, (20,), (32, 24), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_partition_specs_use_the_mesh_in_force(kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        options = {"in_shardings": P("d"), "out_shardings": P()}
        like_jit(lambda x: x * 2, {"x": "n"}, lambda n: [split(mesh, normal(n), "d")], **options)
    with pytest.raises(RuntimeError, match="needs a mesh"):
        masked(lambda x: x * 2, **options)(normal(8))


def test_static_arguments_and_an_instance_have_no_entry_in_in_shardings():
    sharding = on(mesh_of(), "d")

    class Model:
        @sb.bucketed({"x": "n"}, static_argnames="power", in_shardings=[sharding])
        def apply(self, power, x):
            return x**power

    result = Model().apply(2, normal(12))
    assert result.sharding.is_equivalent_to(sharding, 1)
    np.testing.assert_allclose(result, normal(12) ** 2, 1e-6)


@pytest.mark.parametrize("function", [lambda x: x[3:], lambda x: x[3:] / len(x)])
def test_a_result_is_split_though_no_argument_is(function):
    options = {"out_shardings": on(mesh_of(d=3), "d")}
    f = like_jit(function, {"x": "n"}, lambda n: [normal(n)], (21,), (30, 18, 27), **options)
    with pytest.raises(ValueError, match="divi"):
        f(normal(22))


def test_a_result_goes_to_one_device_or_to_host_memory():
    third = jax.device_put(0, jax.devices()[2]).sharding
    for sharding in (third, on(mesh_of(), "d").with_memory_kind("pinned_host")):
        like_jit(lambda x: x + 1, {"x": "n"}, lambda n: [normal(n)], out_shardings=sharding)


@pytest.mark.parametrize("scale", [lambda x: 2, len], ids=["symbolic", "template"])
def test_an_inner_jit_places_its_own_arguments_and_results(scale):
    mesh = mesh_of()
    inner = jax.jit(
        lambda x: x.T * scale(x), in_shardings=on(mesh, "d"), out_shardings=on(mesh, "d")
    )
    like_jit(lambda x: inner(x), {"x": "n, _"}, lambda n: [normal(n, 4)], (20,), (32, 24))


def test_bad_shardings_are_named():
    mesh = mesh_of()
    f = masked(lambda x: x, in_shardings=on(mesh, "d"))
    with pytest.raises(ValueError, match=r"gives x the sharding .* does not match its own"):
        f(split(mesh, normal(8)))
    with pytest.raises(ValueError, match="takes no keywords; pass 'x' by position"):
        f(x=normal(8))
    with pytest.raises(ValueError, match="divi"):
        f(normal(7))
    with pytest.raises(ValueError, match="out_shardings must be a tree prefix of the result"):
        masked(lambda x: x, out_shardings=(None, on(mesh)))(normal(8))
    with pytest.raises(TypeError, match=r"in_shardings may hold .* not 'd'"):
        masked(lambda x: x, in_shardings="d")


@pytest.mark.parametrize("kind", KINDS)
def test_a_branch_on_a_sharding_goes_as_under_jit(kind):
    def function(x):
        sharding = jax.typeof(x).sharding
        return x * (2 if sharding.spec[0] else 3) + sharding.mesh.size

    f, mesh = masked(function), mesh_of(kind)
    for x in (split(mesh, normal(12), "d"), split(mesh, normal(12)), normal(12)):
        assert_same(f(x), jax.jit(function)(x))


@pytest.mark.parametrize(("dims", "spec"), [("n, _, _", P("d")), ("_, n, _", P("d"))])
def test_a_gradient_on_an_explicit_mesh(dims, spec):
    def loss(w, x):
        y = jax.nn.softmax(jnp.einsum("bqd,bkd->bqk", x @ w, x)) @ x
        return lax.scan(lambda c, row: (jnp.tanh(c + row), c), y[:, 0], y.swapaxes(0, 1))[1].var()

    def make(n):
        x = normal(n, 5, 3) if dims[0] == "n" else normal(4, n, 3)
        return split(mesh, normal(3, 3)), split(mesh, x, *spec)

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        like_jit(jax.grad(loss, (0, 1)), {"x": dims}, make, (20,))


def test_resharding_on_an_explicit_mesh():
    def function(x):
        whole = jax.sharding.reshard(x, P())
        ramp = lax.broadcasted_iota(x.dtype, x.shape, 0, out_sharding=P("d"))
        return jax.sharding.reshard(jnp.sort(whole)[::-1], P("d")) + ramp

    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        like_jit(function, {"x": "n"}, lambda n: [split(mesh, normal(n), "d")])


def test_a_reduction_with_a_body_of_its_own():
    function, dims, (_, args, _) = prepared("custom reduction")
    specs = {"xs": [each and f"_, {each}" for each in dims.values()]}
    mapped = lambda xs: jax.vmap(function)(*xs)  # noqa: E731
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, d=2)):
        xs = [split(mesh, np.stack([x, x]), "d") for x in args]
        for each in (mapped, lambda xs: jax.shard_map(mapped, out_specs=P("d"))(xs)):
            assert_same(masked(each, specs)(xs), jax.jit(each)(xs), 2e-4)


def test_no_host_array_is_larger_than_a_shard(monkeypatch):
    mesh = mesh_of()
    f, x = masked(lambda x: x * 2), split(mesh, normal(20), "d")
    f(split(mesh, normal(32), "d"))
    shapes, zeros = [], np.zeros
    with monkeypatch.context() as patch:
        patch.setattr(np, "zeros", lambda shape, *a: shapes.append(shape) or zeros(shape, *a))
        result = f(x)
    assert shapes == [(8,)] * 4 + [(5,)] * 4
    assert x._npy_value is None  # JAX keeps what it has gathered
    np.testing.assert_array_equal(result, normal(20) * 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("host_platforms", [["cpu"], []], ids=["cpu", "accelerator"])
def test_a_padded_stays_sharded(kind, host_platforms, monkeypatch):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", host_platforms)
    mesh = mesh_of(kind, d=3)
    f, x = masked(lambda x: x - x.mean(), returns="padded"), split(mesh, normal(9), "d")
    with inside(mesh):
        result = f(f(sb.Padded(x, "n")))
        assert result.capacity == (18,)
        assert_placed_alike(result.unpad(), jax.jit(f.__wrapped__)(x))


def column_major(array):
    array = jax.device_put(array, jax.devices()[0])
    return jax.device_put(array, Format(Layout((1, 0)), array.sharding))


@pytest.mark.parametrize("host_platforms", [["cpu"], []], ids=["cpu", "accelerator"])
def test_layouts_may_change_from_call_to_call(host_platforms, monkeypatch):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", host_platforms)
    f = masked(affine, {"x": "n, _"}, donate_argnames="x")
    puts = [lambda x: jax.device_put(x, jax.devices()[0]), column_major]
    for n in (5, 8):
        for first, second in [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]:
            got = f(puts[first](normal(3, 4)), puts[second](normal(n, 3)))
            assert_same(got, jax.jit(affine)(normal(3, 4), normal(n, 3)))
    assert sum(each.compiles for each in f.stats().buckets if each.bucket == "n=8") == 2


def test_a_result_of_fixed_shape_gets_the_layout_that_is_asked_for():
    wanted = column_major(normal(3, 3)).format
    f = masked(lambda x: x.T @ x, {"x": "n, _"}, out_shardings=wanted)
    assert f(normal(5, 3)).format == wanted
