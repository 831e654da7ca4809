import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import numpy as np
import pytest
from helpers import count_rows, masked, metric, normal

import shapebuckets as sb
from shapebuckets._engine.compiling.executable import Source


@pytest.fixture(autouse=True, scope="module")
def _collect_what_earlier_files_left():
    """Some of it takes several passes, and would lower a count of executables in mid-test."""
    while gc.collect():
        pass


def mean(x):
    return x.mean()


def test_eight_threads_missing_on_one_bucket_compile_once(compiles):
    f, barrier = masked(mean), threading.Barrier(8)

    def call(n):
        barrier.wait()
        return float(f(np.full(n, n, np.float32)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(9, 17))) == pytest.approx(list(range(9, 17)))
    assert (len(compiles), f.stats().compiles, f.stats().calls) == (1, 1, 8)


def test_the_least_recently_used_bucket_is_evicted():
    cache = sb.Cache(maxsize=2)
    f = masked(mean, cache=cache)
    for n in (8, 16, 8, 32, 8):
        f(normal(n))
    assert (len(cache), f.stats().compiles, f.stats().evictions) == (2, 3, 1)
    assert not f.explain(normal(16)).is_compiled
    np.testing.assert_allclose(f(normal(16)), normal(16).mean(), atol=1e-6)
    cache.clear()
    assert len(cache) == 0
    np.testing.assert_allclose(f(normal(16)), normal(16).mean(), atol=1e-6)


def live_executables():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
@pytest.mark.parametrize("function", [mean, lambda x: x.sum() / len(x), count_rows])
def test_eviction_frees_the_executable(function):
    f = sb.bucketed({"x": "n"}, cache=sb.Cache(1, max_fallbacks=1))(function)
    f(normal(9))
    before = live_executables()
    for n in (17, 33, 65):
        f(normal(n))
    assert live_executables() == before


def test_fallbacks_are_bounded_and_push_no_bucket_out():
    cache = sb.Cache(maxsize=1, max_fallbacks=2)
    warm, exact = masked(mean, cache=cache), sb.bucketed({"x": "n"}, cache=cache)(count_rows)
    warm(normal(5))
    with pytest.warns(sb.FallbackWarning):
        assert [exact(normal(n)) for n in range(10, 15)] == list(range(10, 15))
    assert len(cache) == 3
    assert warm.explain(normal(5)).is_compiled


def test_a_collected_function_takes_its_entries_and_metrics_with_it():
    cache, before = sb.Cache(), live_executables()
    weights = jax.device_put(normal(5000))
    f = masked(lambda x, w=weights: jax.nn.relu(x).mean() + w.sum(), cache=cache, name="transient")
    f(normal(5))
    assert (len(cache), metric("executables", function="transient")) == (1, 1)
    references = weakref.ref(f), weakref.ref(weights)
    del f, weights
    gc.collect()
    assert (len(cache), live_executables()) == (0, before)
    assert metric("executables", function="transient") is None
    assert [reference() for reference in references] == [None, None]


@pytest.mark.filterwarnings("ignore::shapebuckets.CacheWarning")
def test_signatures_and_plans_are_bounded():
    f = masked(lambda x, k: x * k, static_argnames="k", cache=sb.Cache(2, max_fallbacks=1))
    for k in range(20):
        assert f(np.ones(1, np.int32), k) == k
    assert len([*f._engine.router.signatures]) <= 6
    g = sb.bucketed(size_argnames="n", buckets=[10_000])(lambda n: n)
    assert all(g(n) == n for n in range(1, 5000))
    assert len(g._engine._warm_calls) <= 4096


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
@pytest.mark.parametrize(
    ("function", "options", "arguments", "message"),
    [
        (lambda x, w: x.sum(), {}, lambda k: (normal(3), normal(k)), "w keeps changing"),
        (
            lambda x, w: x * w,
            {"static_argnames": "w"},
            lambda k: (normal(3), k),
            "w keeps changing",
        ),
        (count_rows, {}, lambda k: (normal(k),), "size of x keeps changing, and it cannot"),
        (mean, {"cache": sb.Cache(1)}, lambda k: (normal(8 + k % 2),), "size of x spans more"),
    ],
)
def test_thrashing_warns_once_and_names_the_argument(function, options, arguments, message):
    f = sb.bucketed({"x": "n"}, **options)(function)
    with pytest.warns(sb.CacheWarning, match=message) as caught:
        [f(*arguments(k)) for k in range(10, 30)]
    assert [w.category for w in caught].count(sb.CacheWarning) == 1


def test_filling_many_buckets_is_not_thrashing():
    f = masked(mean, buckets=sb.Multiples(1))
    for n in range(1, 20):
        f(normal(n))
    assert f.stats().compiles == 19


def test_an_interrupted_compile_is_not_raised_in_the_threads_that_wait_for_it(monkeypatch):
    f, compile_, started, go_on = masked(mean), Source.compile, threading.Event(), threading.Event()

    def interrupted_once(*args):
        if started.is_set():
            return compile_(*args)
        started.set()
        assert go_on.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(Source, "compile", interrupted_once)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(f, np.ones(5))
        assert started.wait(60)
        second = pool.submit(f, np.ones(6))
        assert not wait([second], timeout=0.1).done
        go_on.set()
        assert (type(first.exception()), second.result()) == (KeyboardInterrupt, 1)
