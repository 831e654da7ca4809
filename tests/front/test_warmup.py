import contextlib
import gc
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_rows, masked, normal
from jax import lax

import shapebuckets as sb
from shapebuckets import _jax
from shapebuckets._engine.engine import Engine


def awkward(x):
    """Its Python branches, and it rejects size 1."""
    assert x.shape[0] > 1
    return (x[1:] if x.shape[0] % 2 else x).mean() + (x[2] if x.shape[0] == 20 else 0)


def test_after_warm_up_calls_in_range_compile_nothing(compiles):
    f, seen = masked(awkward, on_miss="raise"), []
    count = f.warmup(normal(5), max_sizes={"n": 30}, progress=lambda *done: seen.append(done))
    assert len(compiles) == count == f.stats().compiles
    assert seen == [(done, count) for done in range(1, count + 1)]
    assert f.stats().calls == 0
    for n in range(2, 31):
        np.testing.assert_allclose(f(normal(n)), awkward(normal(n)), atol=1e-6)
    assert (len(compiles), f.stats().hit_rate) == (count, 1)
    for other in (normal(33), normal(5).astype(np.int32)):
        with pytest.raises(sb.CompileForbiddenError, match="warmup"):
            f(other)


def test_several_dimensions_and_sizes(compiles):
    f = masked(lambda x, k: x.sum() + jnp.arange(k), size_argnames="k", on_miss="raise")
    assert f.warmup(normal(2), 3, max_sizes={"n": 16, "k": 9}) == 4
    for n, k in ((1, 1), (16, 9), (9, 2), (3, 9)):
        assert f(normal(n), k).shape == (k,)
    assert len(compiles) == 4


def test_batches_are_warmed_with_each(compiles):
    f = masked(lambda x: x.mean(), returns="numpy")
    assert f.warmup(sb.each([normal(3)]), max_sizes={"n": 16}, max_batch=4) == 6
    for count in range(1, 12):
        assert f.map(sb.each([np.ones(n + 1) for n in range(count)]), max_batch=4) == [1] * count
    assert len(compiles) == 6


def test_a_growing_cache_is_warmed_and_the_example_is_not_donated(compiles):
    f = masked(
        lambda x: jnp.append(x, x.size), returns="padded", donate_argnames="x", on_miss="raise"
    )
    x = sb.Padded(np.zeros(1, np.int32), "n")
    count = f.warmup(x, max_sizes={"n": 32})
    for _ in range(32):
        x = f(x)
    assert (np.asarray(x).tolist(), len(compiles)) == (list(range(33)), count)


def test_a_grid_larger_than_the_cache_is_refused_with_its_count(compiles):
    f = masked(lambda x: x, {"x": "n, m"}, cache=sb.Cache(maxsize=8))
    with pytest.raises(ValueError, match="needs 16 executables, but the cache holds 8"):
        f.warmup(normal(2, 2), max_sizes={"n": 64, "m": 64})
    with pytest.raises(ValueError, match=r"dimensions of this call are \['n', 'm'\]"):
        f.warmup(normal(2, 2), max_sizes={"n": 8})
    assert compiles == []


def test_a_function_that_falls_back_says_so():
    with pytest.raises(sb.UnsupportedError, match="iteration"):
        masked(count_rows).warmup(normal(3), max_sizes={"n": 16})


def test_an_array_warms_the_padded_values_that_grow_from_it():
    f, x = masked(lambda x: jnp.append(x, 1), returns="padded", on_miss="raise"), normal(2)
    f.warmup(x, max_sizes={"n": 16})
    for _ in range(15):
        x = f(x)
    assert x.shape == (17,)


@pytest.mark.parametrize("fails", [False, True])
def test_a_bucket_is_warmed_once_while_later_ones_are_traced(monkeypatch, fails):
    has_run, runs, run = threading.Event(), [], Engine.run_uncounted

    def noted(engine, route, *rest):
        runs.append(dict(route.rungs)["n"])
        has_run.set()
        if fails and runs == [8]:
            raise MemoryError
        run(engine, route, *rest)

    def function(x):
        if type(x.shape[0]) is int and x.shape[0] == 9:
            assert has_run.wait(60)
        return x.sum()

    monkeypatch.setattr(Engine, "run_uncounted", noted)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    f = sb.bucketed({"x": "n"}, on_unsupported="raise")(function)
    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        assert f.warmup(np.ones(3), max_sizes={"n": 32}) == 3
        assert sorted(runs) == [8, 16, 32]


def test_looking_for_jaxs_primitives_survives_an_import_in_another_thread(monkeypatch):
    """A collection is where another thread can cut into `list(sys.modules.items())`."""
    names, thresholds = (f"imported_meanwhile_{i}" for i in range(50)), gc.get_threshold()

    def import_one(*_):
        if name := next(names, None):
            monkeypatch.setitem(sys.modules, name, gc)

    _jax._primitives_in_modules.cache_clear()
    gc.collect()
    gc.set_threshold(200)
    gc.callbacks.append(import_one)
    try:
        assert _jax.is_own(lax.add_p)
    finally:
        gc.callbacks.remove(import_one)
        gc.set_threshold(*thresholds)
