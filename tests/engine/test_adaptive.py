import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masked

import shapebuckets as sb
from shapebuckets._engine import processes
from shapebuckets._engine.compiling import background
from shapebuckets._engine.compiling.executable import Source
from shapebuckets._engine.tuning import learner


@pytest.fixture
def call_seconds(monkeypatch):
    """Sets how long each call appears to take, as a share of a compile, which takes 1 second."""

    def set_to(seconds):
        ticks = iter(np.arange(10**6) * seconds)
        monkeypatch.setattr(learner, "time", types.SimpleNamespace(perf_counter=ticks.__next__))
        monkeypatch.setattr(learner.Learner, "_compile_seconds", lambda _self: 1.0)

    return set_to


def serve(f, sizes):
    for n in sizes:
        assert f(np.ones(n, np.float32)) == n
        background.wait()


def adaptive(budget):
    return masked(lambda x: x.sum(), buckets=sb.Adaptive(budget), returns="numpy")


def rungs(f, sizes):
    return [f.explain(np.ones(n, np.float32)).bucket["n"] for n in sizes]


def test_no_rung_is_added_until_the_waste_outweighs_a_compile(call_seconds):
    call_seconds(0.01)
    f = adaptive(24)
    serve(f, [70] * 200)
    assert rungs(f, [70]) == [128]
    serve(f, [70] * 200)
    assert rungs(f, [70, 71]) == [70, 128]
    assert (f.stats().misses, f.stats().compiles) == (1, 2)


def test_rungs_go_where_the_waste_is_and_keep_to_the_budget_without_flapping(call_seconds):
    call_seconds(0.1)
    f = adaptive(4)
    serve(f, [66, 66, 66, 120, 130, 130, 250] * 100)
    assert rungs(f, [66, 120, 130, 250]) == [66, 128, 130, 256]
    serve(f, [80] * 1000)
    assert (rungs(f, [66, 80, 130]), f.stats().compiles) == ([66, 128, 130], 4)


def test_spread_sizes_get_more_rungs_but_never_more_compiling_than_padding(call_seconds):
    call_seconds(0.05)
    f, sizes = adaptive(24), np.random.default_rng(0).integers(130, 1025, 2000)
    wasted = 0.0
    for some in sizes.reshape(-1, 100):
        wasted += 0.05 * (1 - some / rungs(f, some)).sum()
        serve(f, some)
    assert 12 <= f.stats().compiles <= 3 + wasted


def test_a_rung_that_would_save_next_to_nothing_is_not_added(call_seconds):
    call_seconds(1.0)
    f = adaptive(24)
    serve(f, [70] * 50 + [4095] * 50)
    assert f._engine.router.ladders.learned == (("n", 70),)


def test_a_new_power_of_two_takes_the_place_of_a_learned_rung(call_seconds):
    call_seconds(0.1)
    f = adaptive(2)
    serve(f, [70] * 100)
    serve(f, [128, 200])
    assert len(set(rungs(f, [70, 128, 200]))) == 2


def test_a_learned_rung_is_compiled_for_a_cache_that_grows(call_seconds):
    call_seconds(0.1)
    options = {"buckets": {"b": sb.Adaptive()}, "returns": "padded", "on_miss": "raise"}
    f, x = masked(lambda x: jnp.hstack([x, x[:, :1]]), {"x": "b, n"}, **options), np.ones((9, 2))
    f.warmup(x, max_sizes={"b": 16, "n": 2})
    for _ in range(100):
        f(x)
        background.wait()
    assert f(x).capacity == (9, 8)


def programs(monkeypatch):
    """The text of each program that is lowered from now on."""
    texts, lower = [], Source.lower
    monkeypatch.setattr(
        Source, "lower", lambda *args: (texts.append((x := lower(*args)).as_text()), x)[1]
    )
    return texts


def promoted(f):
    routes = f._engine.tuner._compiled(is_tight=True)
    return sorted(size for route in routes for size in route.sizes.values())


def test_a_hot_size_gets_a_program_with_no_mask_which_serves_no_other(call_seconds, monkeypatch):
    call_seconds(0.1)
    texts, runs = programs(monkeypatch), []

    def total(x):
        runs.append(1)
        return jnp.exp(x - 1).sum()

    f = masked(total, buckets=sb.Adaptive(), on_miss="borrow")
    serve(f, [70] * 80)
    assert (promoted(f), rungs(f, [70])) == ([], [70])
    before = len(runs)
    serve(f, [70] * 120)
    assert (promoted(f), len(runs)) == ([70], before)
    assert ["select" in text for text in texts] == [True, True, False]
    assert f._engine._warm_calls.popitem()[1].plan.route.bucket.is_tight
    to_70 = masked(lambda x: x, buckets=[70], returns="padded")
    padded = [to_70(np.ones(n, "f4")) for n in (70, 68)]
    with sb.no_compiles():
        serve(f, [69, 70, 71])
        assert [*map(f, [*padded, sb.Padded(np.ones(70, "f4"), "n")])] == [70, 68, 70]
    serve(f, [20])  # it borrows, from a bucket that masks
    assert f.map(sb.each([np.ones(n, "f4") for n in (70, 69)])) == [70, 69]


def test_hot_sizes_come_out_of_the_budget_and_make_way_for_a_new_bucket(call_seconds):
    call_seconds(0.2)
    f = adaptive(3)
    serve(f, [64, 128, 128] * 100)
    assert (promoted(f), f.stats().compiles) == ([128], 3)
    serve(f, [200] + [128] * 100)
    assert (promoted(f), f.stats().compiles) == ([], 4)


def test_nothing_is_promoted_under_no_compiles_or_beside_other_processes(call_seconds, monkeypatch):
    call_seconds(0.2)
    f = adaptive(24)
    serve(f, [64])
    with sb.no_compiles():
        serve(f, [64] * 100)
    with monkeypatch.context() as patch:
        patch.setattr(processes, "are_several", lambda: True)
        serve(f, [64] * 100)
    assert promoted(f) == []
    serve(f, [64] * 8)
    assert promoted(f) == [64]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(x)[1:-1] / x.shape[0],
        lambda x: jnp.cumsum(x[::-1]) * np.arange(x.shape[0]),  # a template
        lambda x: jnp.concatenate([x, x.mean(keepdims=True)]),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    ],
)
def test_a_promoted_size_gives_what_jit_does(call_seconds, function):
    call_seconds(2.0)
    f, x = masked(function, buckets=sb.Adaptive()), np.linspace(3, -1, 13, dtype="f4")
    for _ in range(40):
        result = f(x)
        background.wait()
    assert promoted(f) == [13]
    np.testing.assert_allclose(result, jax.jit(function)(x), rtol=1e-5, atol=1e-5)


def test_no_size_is_ever_padded_more_than_by_powers_of_two(call_seconds):
    call_seconds(0.5)
    f = adaptive(6)
    serve(f, [*range(130, 141)] * 5 + [5000] * 40)
    ladders = f._engine.router.ladders
    assert ladders.learned
    assert all(n <= ladders.rung("n", n) <= sb.PowersOfTwo().rung(n) for n in range(1, 9000))
