import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import masked, metric, normal, run_python

import shapebuckets as sb
from shapebuckets._engine.compiling import background
from shapebuckets._engine.compiling.executable import Source


@pytest.fixture
def gate(monkeypatch):
    """Holds background compiles back until it is set."""
    event, build = threading.Event(), Source.compile

    def held(*args):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        return build(*args)

    monkeypatch.setattr(Source, "compile", held)
    yield event
    event.set()
    background.wait()


def test_a_miss_is_served_by_a_larger_bucket_while_its_own_compiles(gate):
    f = masked(lambda x: x - x.mean(), on_miss="borrow", name="borrower")
    f(normal(100))
    for n in (9, 12):
        np.testing.assert_allclose(f(normal(n)), normal(n) - normal(n).mean(), atol=1e-6)
    assert (f.stats().compiles, metric("borrows_total", function="borrower")) == (1, 2)
    gate.set()
    background.wait()
    f(normal(12))
    assert (f.stats().compiles, f.stats().buckets[0].bucket, f.stats().hits) == (2, "n=16", 1)


def test_a_bucket_that_took_another_branch_is_not_borrowed():
    f = masked(lambda x: x.sum() if x.shape[0] > 50 else -x.sum(), on_miss="borrow")
    assert [float(f(np.ones(n))) for n in (100, 10)] == [100, -10]


def test_a_bucket_that_only_just_holds_its_output_is_not_borrowed_for_a_longer_one(gate):
    def joined(x, y):
        return jnp.concatenate([x, y])

    f = masked(joined, {"x": "n", "y": "m"}, on_miss="borrow", returns="padded")
    f(sb.Padded(np.zeros(9), "n"), np.ones(9))
    result = f(np.zeros(30), np.ones(7))
    assert np.asarray(result).tolist() == [0] * 30 + [1] * 7


def test_an_effect_is_not_repeated_in_the_background(capsys):
    f = masked(lambda x: jax.debug.print("{}", x.sum()), on_miss="borrow")
    f(np.ones(100)), f(np.ones(5))
    background.wait()
    jax.effects_barrier()
    assert (capsys.readouterr().out.split(), f.stats().compiles) == (["100.0", "5.0"], 2)


def test_the_background_compile_has_the_callers_contexts():
    f = masked(lambda x: x.mean(), on_miss="borrow")
    with jax.enable_x64(True):
        f(np.ones(100)), f(np.ones(5))
    background.wait()
    with jax.enable_x64(True):
        assert float(f(np.full(5, 1 + 1e-12))) == pytest.approx(1 + 1e-12, abs=1e-15)
    assert (f.stats().compiles, f.stats().hits) == (2, 1)


def test_a_failed_compile_is_logged_counted_and_not_retried(monkeypatch, caplog):
    f = masked(lambda x: x.sum(), on_miss="borrow", name="unlucky")
    f(np.ones(100))
    monkeypatch.setattr(Source, "compile", lambda *_: 1 / 0)
    for _ in range(3):
        assert f(np.ones(5)) == 5
        background.wait()
    assert metric("background_failures_total", function="unlucky") == 1
    assert [record.getMessage() for record in caplog.records] == [
        "'unlucky': compiling n=8 in the background failed"
    ]


def test_the_process_exits_cleanly_with_a_compile_in_flight():
    done = run_python("""
        import jax.numpy as jnp, numpy as np, shapebuckets as sb

        @sb.bucketed({"x": "n"}, on_miss="borrow")
        def deep(x):
            for _ in range(30):
                x = jnp.sort(x) - x.mean()
            return x

        print([deep(np.ones(n)).size for n in (500, 200, 100, 50)])
    """)
    assert (done.stdout, done.stderr) == ("[500, 200, 100, 50]\n", "")
