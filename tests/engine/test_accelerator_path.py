"""The pad and trim programs that an accelerator uses, run here on the CPU backend."""

import contextlib
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, metric, normal

import shapebuckets as sb
from shapebuckets._engine.transfers import moves, resizing
from shapebuckets._jax import host_arrays
from shapebuckets.hosting import Supervisor
from shapebuckets_service import Model
from shapebuckets_service.worker.hosting.hosted import HostedModel
from shapebuckets_service.worker.hosting.interface import Arguments
from shapebuckets_service.worker.settings import Settings


@pytest.fixture(autouse=True)
def _cpu_counts_as_an_accelerator(monkeypatch):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", frozenset())
    resizing._programs.clear()


@pytest.fixture
def reads(monkeypatch):
    """The shape of each device array that the library gives to NumPy.

    JAX's transfer guard cannot tell: on a CPU the read is a view, and no transfer.
    """
    shapes = []

    def watched(function):
        def read(array, *args, **kwargs):
            if isinstance(array, jax.Array):
                shapes.append(array.shape)
            return function(array, *args, **kwargs)

        return read

    numpy = types.SimpleNamespace(
        **vars(np) | {n: watched(vars(np)[n]) for n in ("array", "asarray")}
    )
    for name, module in sys.modules.copy().items():
        if name.startswith("shapebuckets.") and vars(module).get("np") is np:
            monkeypatch.setattr(module, "np", numpy)
    return shapes


def centred(x):
    return x - x.mean()


def counts(name):
    programs = metric("compiles_total", function=name, bucket=moves.LABEL)
    return metric("host_round_trips_total", function=name), programs or 0


@pytest.mark.parametrize("device", [None, -1])
def test_an_array_is_padded_and_trimmed_on_its_device(device, reads):
    f = masked(centred, name=f"resized on {device}")
    x = jax.device_put(normal(11), device and jax.devices()[device])
    results = [f(x) for _ in range(3)]
    assert (reads, counts(f"resized on {device}")) == ([], (0, 2))
    assert_same(results[-1], jax.jit(centred)(x))
    assert (results[-1].devices(), results[-1].committed) == (x.devices(), x.committed)


def test_functions_and_leaves_of_one_shape_share_those_programs():
    x = jax.device_put(normal(11))
    masked(centred)(x)
    f = masked(lambda x: [each * 2 for each in x], name="sharing")
    g = masked(centred, name="sharing a rung")
    f([x, x, x]), g(jax.device_put(normal(16)))
    assert counts("sharing") == counts("sharing a rung") == (0, 0)


def test_keys_and_weak_types_are_resized_too(reads):
    def function(keys, x):
        return jax.vmap(jax.random.split)(keys), x * 2

    args = jax.random.split(jax.random.key(0), 5), jnp.full(5, 2.0)
    result = masked(function, {"keys": "n", "x": "n"})(*args)
    assert reads == []
    assert_same(result, jax.jit(function)(*args))


@pytest.mark.parametrize("how", ["warmup", "no_compiles"])
def test_where_compiles_are_unwelcome_arrays_go_through_the_host_and_are_counted(how):
    f, x = masked(centred, name=how), jax.device_put(normal(11))
    f.warmup(normal(16), max_sizes={"n": 16}) if how == "warmup" else f(normal(16))
    trips, _ = counts(how)
    with sb.no_compiles() if how == "no_compiles" else contextlib.nullcontext():
        result = f(x)
    assert counts(how) == (trips + 2, 0)
    assert_same(result, jax.jit(centred)(x))


def test_padded_values_need_neither(reads):
    f, x = masked(centred, returns="padded", name="resident"), sb.Padded(normal(11), "n")
    result = f(f(x))
    assert (counts("resident"), reads) == ((0, 0), [])
    np.testing.assert_allclose(np.asarray(result), centred(normal(11)), atol=1e-6)


def test_a_batch_of_padded_values_stays_on_the_device(reads):
    def step(x, total):
        return jnp.append(x, total), total + x.sum()

    f = masked(step, {"x": "n"}, returns="padded", donate_argnames="x", name="resident batch")
    states = [(sb.Padded(normal(n), "n"), jax.device_put(np.float32(n))) for n in (9, 10, 11)]
    for order in ([0, 1, 2], [2, 0, 1], [1, 2]):
        states = f.map(*map(sb.each, zip(*(states[i] for i in order), strict=True)))
    assert (counts("resident batch"), reads) == ((0, 0), [])


@pytest.mark.parametrize(
    ("n", "put", "trips"), [(5, np.array, 1), (5, jax.device_put, 2), (8, jax.device_put, 0)]
)
def test_making_and_unpadding_a_padded_compiles_or_else_counts_its_trips(
    n, put, trips, reads, compiles
):
    before, x = counts("sb.Padded")[0] or 0, put(normal(n))
    with sb.no_compiles():
        results = [sb.Padded(x, "n").unpad()]
    results.append(sb.Padded(x, "n").unpad())
    assert (counts("sb.Padded")[0] or 0) - before == len(reads) == len(compiles) == trips
    np.testing.assert_array_equal(results, [normal(n)] * 2)


@pytest.mark.parametrize("returns", ["jax", "padded"])
def test_a_padded_that_changes_capacity_stays_on_the_device(returns, reads):
    name = f"outgrown to {returns}"
    f = masked(lambda x: x.sum(), buckets=[32], returns=returns, name=name)
    xs = [sb.Padded(normal(8), "n") for _ in range(2)]
    f.map(sb.each(xs))
    assert counts(name)[0] == len(reads) == (returns == "jax")


@pytest.mark.parametrize(
    ("put", "returns", "trips", "programs"),
    [(np.array, "numpy", 0, 0), (np.array, "jax", 1, 0), (jax.device_put, "jax", 0, 6)],
)
def test_a_batch_leaves_the_device_only_if_it_came_from_the_host(put, returns, trips, programs):
    f = masked(centred, returns=returns, donate_argnames="x", name=f"{trips} trips to {returns}")
    results = f.map(sb.each([put(normal(n)) for n in (3, 5, 6)]))
    assert counts(f"{trips} trips to {returns}") == (trips, programs)
    for result, n in zip(results, (3, 5, 6), strict=True):
        np.testing.assert_allclose(result, centred(normal(n)), atol=1e-6)


def on_device(x):
    return jax.device_put(x, jax.memory.Space.Device)


def offloaded(x):
    return jax.device_put(centred(on_device(x)), jax.memory.Space.Host)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + x, lambda x: x.sum(), on_device, offloaded, lambda x: x[: len(x) - 1]],
)
@pytest.mark.parametrize("meshed", [False, True])
def test_results_have_the_memory_kind_that_jit_gives_them(function, meshed):
    sharding = jax.device_put(0).sharding
    if meshed:
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "a"), jax.P())
    xs = [jax.device_put(normal(n), sharding.with_memory_kind("pinned_host")) for n in (5, 8)]
    f = masked(function)
    for x, *results in zip(xs, map(f, xs), f.map(sb.each(xs)), strict=True):
        expected = jax.jit(function)(x)
        for got in results:
            np.testing.assert_allclose(got, expected, atol=1e-6)
            assert got.sharding.memory_kind == expected.sharding.memory_kind
            assert jax.typeof(got).memory_space == jax.typeof(expected).memory_space


def test_a_host_that_wants_numpy_gets_results_with_no_trip_back():
    f, xs = masked(centred, name="served"), [normal(11), normal(12)]
    f(xs[0])
    trips = counts("served")
    with Supervisor(lambda *_: None, 4, wants_numpy=True).watching():
        results = [f(xs[0]), *f.map(sb.each(xs))]
    assert counts("served") == trips
    for result, x in zip(results, [xs[0], *xs], strict=True):
        assert type(result) is np.ndarray
        np.testing.assert_allclose(result, centred(x), atol=1e-6)
    assert isinstance(f(xs[0]), jax.Array)


def test_the_worker_moves_a_result_once():
    f = masked(centred, name="hosted")
    model = HostedModel(Model("m", f, {"x": normal(3)}, max_sizes={"n": 8}), Settings(max_batch=2))
    model.warm_up(lambda _: None, lambda *_: None)
    trips, results = counts("hosted"), []
    for count in (1, 2):
        model.run([Arguments({"x": normal(5)})] * count, results.extend)
    assert counts("hosted") == trips
    assert [result.outputs["output"].shape for result in results] == [(5,)] * 3
