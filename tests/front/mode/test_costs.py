"""The mode's choice of buckets: few compiles, and never much more time or memory than plain JAX."""

import time
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, integers, normal
from jax import lax
from jax.interpreters import mlir

import shapebuckets as sb
from shapebuckets._engine.traced import Programs
from shapebuckets._jax import host_arrays
from shapebuckets._program.workload import Workload
from shapebuckets._sizes import formulas
from shapebuckets._sizes.formulas import Fit, Formulas


@pytest.fixture(autouse=True)
def routes(monkeypatch):
    """Under the mode: the route of each call that a bucket serves."""
    found, serve = [], Programs.serve

    def noted(self, planned, leaves):
        found.append(planned.warm.plan.route)
        return serve(self, planned, leaves)

    monkeypatch.setattr(Programs, "serve", noted)
    jax.clear_caches()
    with sb.install():
        yield found


def growth(route):
    return max(rung / route.sizes[name] for name, rung in route.rungs)


def test_a_cheap_program_takes_a_few_buckets_for_all_its_sizes(compiles):
    spread = jax.jit(lambda x: x.max() - x.min())
    sizes = np.random.default_rng(0).permutation(np.geomspace(10, 30_000, 40).astype(int))
    assert [float(spread(np.arange(n, dtype="f4"))) for n in sizes] == [*(sizes - 1)]
    assert len(compiles) <= 2 + 3


def test_two_lengths_that_vary_apart_take_a_few_buckets(compiles):
    lookup = jax.jit(lambda table, ids: table[ids].sum(0))
    for rows, count in np.random.default_rng(0).integers(5, 2000, (40, 2)):
        table, ids = np.ones((rows, 4), "f4"), integers(0, rows, count)
        assert lookup(table, ids).tolist() == [count] * 4
    assert len(compiles) <= 2 + 3


def test_a_costly_program_gets_fine_rungs_and_then_none(routes):
    nearest = jax.jit(lambda x: jnp.sort(jnp.abs(x[:, None] - x), axis=1)[:, 1].sum())
    for n in (20, 21, 22, 520):
        nearest(normal(n))
    assert 1 < growth(routes.pop()) < 1.6
    routes.clear()
    nearest(normal(1500))
    assert routes == []


def test_an_intermediate_array_counts_as_memory(routes):
    def largest(x):
        return jnp.cumsum(x[:, None, None] * x[:, None] * x, axis=0).max()

    assert Workload(jax.make_jaxpr(largest)(normal(100))).memory.at(None) >= 4 * 100**3
    f = jax.jit(largest)
    for n in (9, 10, 11, 130):
        f(normal(n))
    assert dict(routes[-1].rungs)["n0"] < 256  # where it would take 64 MiB for 8


def test_a_loop_of_unknown_length_is_padded_little(routes):
    def relaxed(x):
        return lax.while_loop(lambda y: y.max() > 1, lambda y: jnp.sin(y) + y / 2 - 1, x)

    f = jax.jit(relaxed)
    for n in (4100, 4200, 4300):
        f(normal(n))
    assert 1 < growth(routes[-1]) < 1.3


def test_a_loop_of_unknown_length_on_a_tiny_array_gets_no_wide_bucket(routes):
    swing = jax.jit(lambda x, steps: lax.fori_loop(0, steps, lambda _, y: jnp.sin(y) + 0.1, x))
    for n in (3, 4, 5):
        swing(normal(n), 2)
    assert dict(routes[-1].rungs)["n0"] <= 8


def test_a_long_fft_is_left_to_jax(routes):
    spectrum = jax.jit(lambda x: jnp.abs(jnp.fft.rfft(x)).max())
    for n in (100, 101, 102, 300_000):
        spectrum(normal(n))
    assert [route.sizes["n0"] for route in routes] == [102]


def test_a_pools_window_counts_as_work():
    def work(width):
        pooled = jax.make_jaxpr(lambda x: lax.reduce_window(x, 0.0, lax.add, [width], [1], "SAME"))
        return Workload(pooled(normal(100))).elements.at(None)

    assert work(31) > 5 * work(3)


def test_a_large_program_waits_for_more_sizes(routes):
    def deep(x):
        for _ in range(450):
            x = jnp.abs(x) - 1
        return x

    f = jax.jit(deep)
    for n in range(40, 46):
        f(normal(n))
    assert 0 < len(routes) < 4


def test_a_tighter_bucket_is_compiled_once_a_wide_one_has_lost_a_compile(routes):
    ranks = jax.jit(lambda x: jnp.argsort(x))
    for n in (30_000, 31_000, 32_000, *range(100, 200)):
        ranks(normal(n))
    rungs = [dict(route.rungs)["n0"] for route in routes[1:]]
    assert rungs[0] >= 32_000
    assert rungs[-1] <= 512


def test_inside_no_compiles_any_warm_bucket_serves():
    ranks = jax.jit(lambda x: jnp.argsort(x))
    for n in (30_000, 31_000, 32_000):
        ranks(normal(n))
    with sb.no_compiles():
        for n in range(100, 200):
            assert ranks(-np.arange(n, dtype="f4")).tolist() == [*range(n)][::-1]


def test_tables_that_share_an_operation_are_not_padded(routes, compiles):
    tables = [jax.device_put(normal(rows, 256)) for rows in (20_000, 9_000)]
    lookup = jax.jit(lambda table, ids: table[ids])
    for n in range(9, 20):
        compiles.clear()
        for table in tables:
            np.testing.assert_array_equal(lookup(table, np.arange(n)), np.asarray(table)[:n])
    assert compiles == []
    assert [route.padded_inputs()[0].shape for route in routes[-2:]] == [x.shape for x in tables]


def test_a_users_ladder_is_obeyed(routes):
    total = jax.jit(lambda x: x.sum())
    with sb.install([24, 100, 3000]):
        for n in (2000, 2001, 2002, 5, 30, *range(40, 90)):
            total(normal(n))
    assert [dict(route.rungs)["n0"] for route in routes] == [3000, 24, *[100] * 51]


def test_the_layers_of_a_model_soon_go_back_to_jax(routes):
    decay = jax.jit(lambda w: w * 0.999)
    layers = [normal(n, n + 7) for n in (10, 50, 20, 33)]
    for _ in range(200):
        layers = [*map(decay, layers)]
    with jax.no_tracing(True):  # it raises at any call that leaves JAX's fast path
        [*map(decay, layers)]
    assert 0 < len(routes) < 2 * 150


def test_a_shape_that_repeats_among_new_ones_keeps_its_bucket(compiles):
    decay = jax.jit(lambda w: w * 0.999)
    for n in range(33, 43):
        for _ in range(20 if n < 37 else 150):
            decay(normal(n))
    assert len(compiles) == 3


def test_no_choice_reads_a_clock(routes, monkeypatch):
    def run():
        loss = jax.jit(lambda x: jnp.tanh(x @ x.T).mean())
        with sb.install():
            routes.clear()
            bits = [float(loss(normal(n, 16))) for n in [130, 140, 150, 160, 300] * 60]
        return bits, [(dict(route.sizes), route.rungs) for route in routes]

    first, clock = run(), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: 1000 * clock())
    assert run() == first
    assert 0 < len(first[1]) < 3 * 60, "no shape was promoted, so the test shows nothing"


def test_buckets_outlive_jaxs_caches(compiles):
    norm = jax.jit(lambda x: jnp.sqrt((x * x).sum()))
    for n in range(40, 50):
        jax.clear_caches()
        np.testing.assert_allclose(norm(np.ones(n, "f4")), n**0.5, 1e-6)
    assert len(compiles) == 3


def test_clearing_the_caches_shows_a_changed_global():
    scale = 1
    total = jax.jit(lambda x: x.sum() * scale)
    for clear in jax.clear_caches, total.clear_cache:
        assert [total(np.ones(n)) for n in range(40, 46)] == [n * scale for n in range(40, 46)]
        scale += 1
        clear()
    assert total(np.ones(45)) == 45 * scale


def test_clearing_the_caches_shows_a_changed_lowering(monkeypatch):
    ones = jax.jit(lambda x: lax.cbrt(x))
    assert [ones(np.full(n, 8, "f4"))[0] for n in range(40, 46)] == [2] * 6
    rules = jax._src.interpreters.mlir._lowerings
    monkeypatch.setitem(rules, lax.cbrt_p, rules[lax.cbrt_p])
    mlir.register_lowering(lax.cbrt_p, lambda _context, x, **_: [x])
    jax.clear_caches()
    assert [ones(np.full(n, 8, "f4"))[0] for n in range(40, 46)] == [8] * 6


def test_a_gradient_with_an_integer_argument_stops_compiling(compiles):
    gradient = jax.jit(jax.grad(lambda x, ids: (x[ids] ** 2).sum(), (0, 1), allow_int=True))
    for n in range(40, 50):
        of_x, of_ids = gradient(np.ones(n, "f4"), np.arange(n))
        assert (of_x.tolist(), of_ids.shape, of_ids.dtype) == ([2] * n, (n,), jax.dtypes.float0)
    assert len(compiles) == 3


PIECES = {
    "rows": lambda n: [*jax.device_put(normal(n, 3))],
    "numbers": lambda n: [*jax.device_put(integers(0, 9, n))],
    "columns": lambda n: jnp.unstack(normal(2, n, dtype=jnp.bfloat16), axis=1),
    "ragged": lambda n: jnp.split(normal(3, n * n), np.arange(n) ** 2, axis=1),
    "joined": lambda n: lax.concatenate([normal(k, 2) for k in range(1, n)], 0),
    "stacked": lambda n: lax.stack([np.float32(k) for k in range(n)], 0),
    "weak": lambda n: [*jnp.full(n, 2.0)],
    "committed": lambda n: [*jax.device_put(normal(n), jax.devices()[1])],
}


@pytest.mark.parametrize("name", PIECES)
def test_any_number_of_pieces_needs_no_compile(name, compiles):
    for n in (6, 7, 8):
        PIECES[name](n)
    compiles.clear()
    got = [PIECES[name](n) for n in (9, 13)]
    assert compiles == []
    with sb.paused():
        expected = [PIECES[name](n) for n in (9, 13)]
    assert_same(got, expected, 0)
    kinds = [
        [(x.weak_type, x.committed, x.devices()) for x in jax.tree.leaves(each)]
        for each in (got, expected)
    ]
    assert kinds[0] == kinds[1]


def test_pieces_do_not_change_with_the_numpy_array_that_they_came_from():
    for n in (5, 6, 7):
        pieces = lax.split(source := np.ones(n * 2**15, "f4"), [2**15] * n)
        jax.block_until_ready(pieces)
    source[:] = 0
    assert [float(each.min()) for each in map(np.asarray, pieces)] == [1] * 7


def test_an_accelerators_array_goes_through_the_host_until_it_has_earned_a_program(
    compiles, monkeypatch
):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", frozenset())
    step = jax.jit(lambda x, keep: (x * keep[:, None], keep.cumsum()))
    for n in range(40, 60):
        scaled, counts = step(*jax.device_put([np.ones((n, 3), "f4"), np.ones(n, "i4")]))
        assert (np.asarray(scaled).sum(), counts.tolist()[-1]) == (3 * n, n)
    assert len(compiles) == 3
    compiles.clear()
    for k in range(700):  # a new closure each time, so that only the moves can gain from a compile
        jax.jit(lambda x, k=k: x.sum() + k)(
            jax.device_put(np.ones(77, "f4") if k > 9 else normal(k + 9))
        )
    assert Counter(compiles)["jit(pad_or_trim)"] == 1


def test_fitting_formulas_takes_steps_in_proportion_to_the_lengths(monkeypatch):
    def steps(count):
        rows, before = integers(1, 10**6, 3, count).tolist(), calls["all"]
        assert len(Fit(rows, Formulas({})).free_sizes(rows[0])) == count
        return calls["all"] - before

    calls, varies = Counter(), formulas._varies
    monkeypatch.setattr(formulas, "_varies", lambda each: calls.update(["all"]) or varies(each))
    assert steps(800) < 12 * steps(80)
