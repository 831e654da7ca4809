"""How `f.map` sizes and overlaps the batches of a function with large matrix products."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb
from shapebuckets._engine.plan import Plan
from shapebuckets._jax import host_arrays

WEIGHTS = jax.device_put(normal(1024, 1024) / 32)


def layer(weights, x):
    return jnp.tanh(x @ weights).mean(0)


@pytest.fixture
def runs(monkeypatch):
    """The rung, the slots and the thread of each run."""
    seen, run = [], Plan.run

    def noted(plan, *args):
        slots = plan.route.batch.slots if plan.route.batch else 1
        seen.append((dict(plan.route.rungs)["n"], slots, threading.current_thread()))
        return run(plan, *args)

    monkeypatch.setattr(Plan, "run", noted)
    return seen


def examples(*lengths):
    return [normal(n, 1024, seed=i) for i, n in enumerate(lengths)]


def test_long_examples_get_fewer_slots_and_costly_slots_are_not_left_spare(runs):
    f, xs = masked(layer, {"x": "n, _"}), examples(*[5] * 21, *[100] * 11, 500, 501)
    assert_same(f.map(WEIGHTS, sb.each(xs)), [jax.jit(layer)(WEIGHTS, x) for x in xs], 1e-4)
    shapes = [(rung, slots) for rung, slots, _ in runs]
    assert shapes == [(8, 16), (8, 8), (128, 4), (128, 4), (128, 2), (128, 1), (512, 1), (512, 1)]
    assert {thread for *_, thread in runs} == {threading.current_thread()}


def test_an_accelerator_takes_whole_batches(runs, monkeypatch):
    monkeypatch.setattr(host_arrays, "HOST_PLATFORMS", frozenset())
    masked(layer, {"x": "n, _"}).map(WEIGHTS, sb.each(examples(*[100] * 11)))
    assert [slots for _, slots, _ in runs] == [16]


@pytest.mark.parametrize("max_batch", [6, 64])
def test_warm_up_covers_every_count_and_no_larger_batch(max_batch, compiles):
    f, options = masked(layer, {"x": "n, _"}, buckets=[64, 512]), {"max_batch": max_batch}
    assert f.warmup(WEIGHTS, sb.each(examples(1)), max_sizes={"n": 512}, **options) == 5
    compiles.clear()
    for count in range(1, 18):
        f.map(WEIGHTS, sb.each(examples(*[40] * count, 300, 301)), **options)
    assert not compiles


def test_warm_batches_overlap_under_the_callers_settings(runs, compiles):
    f, xs = masked(layer, {"x": "n, _"}), examples(*[100] * 8, 500, 501)
    with jax.default_matmul_precision("float32"), jax.debug_nans(True):
        expected = f.map(WEIGHTS, sb.each(xs))
        compiles.clear(), runs.clear()
        assert_same(f.map(WEIGHTS, sb.each(xs)), expected)
        assert {thread for *_, thread in runs} - {threading.current_thread()}
        assert not compiles
        with pytest.raises(FloatingPointError):
            f.map(WEIGHTS, sb.each([*xs[:-1], xs[-1] * np.nan]))
