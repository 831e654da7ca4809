import jax
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import shapebuckets as sb

pytestmark = pytest.mark.skipif(jax.device_count() < 3, reason="needs three devices")


def spread(array, *spec, kind=AxisType.Auto):
    mesh = jax.make_mesh((3,), ("d",), (kind,), devices=jax.devices()[:3])
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


def project(w, x):
    return (x @ w).mean(0), x - x.mean(0)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_fixed_argument_keeps_its_sharding(kind, compiles):
    f, w = masked(project, {"x": "n, _"}), spread(normal(4, 6), None, "d", kind=kind)
    results = [f(w, normal(n, 4)) for n in (9, 13)]
    assert len(compiles) == 1
    expected = jax.jit(project)(w, normal(13, 4))
    assert_same(results[1], expected)
    for got, wanted in zip(results[1], expected, strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_varying_axis_is_sharded_with_its_rungs_rounded_to_fit(kind, compiles):
    f, w = masked(project, {"x": "n, _"}), normal(4, 6)
    xs = [spread(normal(n, 4), "d", kind=kind) for n in (9, 15)]
    results = [f(w, x) for x in xs]
    assert (len(compiles), f.stats().buckets[0].bucket) == (1, "n=18")
    expected = jax.jit(project)(w, xs[1])
    assert_same(results[1], expected)
    assert results[1][1].sharding.is_equivalent_to(expected[1].sharding, 2)


def test_a_size_that_does_not_divide_is_sharded_by_a_constraint():
    sharding = spread(normal(3), "d").sharding

    def mean(x):
        return jax.lax.with_sharding_constraint(x, sharding).mean()

    f = masked(mean, buckets=sb.Multiples(6))
    for n in (7, 11):
        np.testing.assert_allclose(f(normal(n)), normal(n).mean(), atol=1e-6)


def test_warm_up_and_map_keep_shardings(compiles):
    f, w = masked(project, {"x": "n, _"}, returns="numpy"), spread(normal(4, 6), None, "d")
    count = f.warmup(w, sb.each([spread(normal(3, 4), "d")]), max_sizes={"n": 16})
    xs = [normal(n, 4) for n in (3, 6, 15)]
    results = f.map(w, sb.each([spread(x, "d") for x in xs]))
    assert len(compiles) == count
    assert_same(results, [project(normal(4, 6), x) for x in xs])


def test_a_result_that_does_not_divide_among_the_devices_is_replicated():
    x = spread(normal(15), "d")
    result = masked(lambda x: x[x.shape[0] // 7 :], buckets=[18])(x)
    np.testing.assert_array_equal(result, normal(15)[2:])
    assert result.devices() == x.devices()


def test_inside_an_explicit_mesh():
    f, x = masked(lambda x: (x * 2, x.mean())), spread(normal(6), "d", kind=AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        assert_same(f(x), jax.jit(f.__wrapped__)(x))


def test_shard_map_gives_each_device_its_share_of_the_true_rows():
    mesh = spread(normal(3), "d").sharding.mesh

    def centred(x):
        specs = {"in_specs": PartitionSpec("d"), "out_specs": PartitionSpec("d")}
        body = lambda part: part - part.mean() + jax.lax.psum(part[0], "d")  # noqa: E731
        return jax.shard_map(body, mesh=mesh, **specs)(x)

    sb.check(masked(centred), [(spread(normal(n), "d"),) for n in (9, 15)])


def test_shardings_as_options():
    split, whole = (spread(normal(3), *spec).sharding for spec in (["d"], []))
    result = masked(lambda x: x * 2, in_shardings=whole, out_shardings=split)(normal(12))
    assert result.sharding.is_equivalent_to(split, 1)
    np.testing.assert_array_equal(result, normal(12) * 2)
