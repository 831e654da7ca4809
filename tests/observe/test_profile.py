"""The report as a profile: where the time went, on which line, and how that is shown."""

import dataclasses
import gc
import html.parser
import inspect
import random
import runpy
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import shapebuckets as sb
from shapebuckets._engine import pieces
from shapebuckets._engine.transfers.moves import Transfers
from shapebuckets._engine.tuning.meter import HostMeter
from shapebuckets._engine.tuning.prices import copy_seconds
from shapebuckets._observe import ledger, sampling
from shapebuckets._observe.losses import Losses


@pytest.fixture(autouse=True)
def _empty_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "_entries", {})
    monkeypatch.setattr(ledger, "dropped", Losses())
    ledger._functions.clear()


def ones(*shape):
    return np.ones(shape, "f4")


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def by_line():
    return {row.line: row for row in sb.compile_report()}


@pytest.mark.parametrize("is_decorated", [False, True])
def test_a_line_that_only_traces_has_its_time_and_its_reason(is_decorated):
    def slow(x):
        mean = x.sum() / len(x)
        return mean, time.sleep(0.01)

    f = sb.bucketed({"x": "n"})(slow) if is_decorated else jax.jit(slow)
    with sb.install():
        [f(ones(n)) for n in range(33, 38)]
        line = next_line()
        [f(ones(n)) for n in range(40, 50)]
    row = by_line()[line]
    assert (row.count, row.traces, row.compile_seconds) == (0, 10, 0)
    assert row.seconds >= row.trace_seconds >= 0.1
    assert f"because of len(x) at {__file__}:{slow.__code__.co_firstlineno + 1} " in row.traced
    assert "(10 traces)" in str(sb.compile_report())


def test_the_parts_of_a_row_add_up_and_no_time_is_counted_twice():
    f, start = jax.jit(lambda x: x.sum() / len(x)), time.perf_counter()
    with sb.install():
        [f(ones(n)) for n in range(33, 40)]
    elapsed, (row,) = time.perf_counter() - start, sb.compile_report()
    timed = row.compile_seconds + row.load_seconds + row.trace_seconds
    assert row.seconds == pytest.approx(timed + row.padding_seconds + row.transfer_seconds)
    assert 0 < timed < elapsed
    assert (row.traces, sb.compile_report().seconds) == (7, row.seconds)


def test_samples_share_the_padding_between_the_lines_that_call_in_turn(monkeypatch):
    def run():
        ledger._entries.clear()
        f = sb.bucketed({"x": "n"}, buckets=[2**16])(lambda x: jnp.sin(x).sum())
        for _ in range(600):
            line = next_line()
            f(ones(9))
            f(ones(9)), f(ones(9))
        return [by_line()[each].padding_seconds for each in (line, line + 1)]

    monkeypatch.setattr(sampling, "_jitter", random.Random(0))
    sampled = run()
    monkeypatch.setattr(sampling, "_LONGEST_GAP", 1e-9)
    every = run()
    assert every[1] == pytest.approx(2 * every[0])
    assert sum(sampled) == pytest.approx(sum(every))
    assert sampled == pytest.approx(every, rel=0.5)


def test_few_cheap_calls_are_sampled(monkeypatch):
    f, samples, charge = sb.bucketed({"x": "n"})(lambda x: x.sum()), [], ledger.charge_a_sample
    f(ones(5))
    monkeypatch.setattr(ledger, "charge_a_sample", lambda *args: samples.append(charge(*args)))
    [f(ones(5)) for _ in range(3000)]
    assert 1 <= len(samples) <= 3000 / 100


def test_samples_grow_rare_but_do_not_stop():
    sampler, calls = sampling.Sampler(), [0]
    while calls[-1] < 100_000:  # of a millisecond each
        calls.append(calls[-1] + sampler.calls_left)
        sampler.calls_left = 0
        sampler.restart(Losses(), 1e-3)
    assert sum(each < 100 for each in calls) > 6
    assert len(calls) < 250
    assert max(np.diff(calls)) <= 1500


@pytest.mark.parametrize("ending", ["is read", "is collected", "loses its row"])
def test_the_calls_after_the_last_sample_are_counted(ending, monkeypatch):
    f = sb.bucketed({"x": "n"})(lambda x: x.sum())
    f(ones(5))
    each = sb.compile_report().transfer_seconds
    [f(ones(5)) for _ in range(99)]
    if ending == "is collected":
        del f
        gc.collect()
    elif ending == "loses its row":
        monkeypatch.setattr(ledger, "_MOST_ENTRIES", 2)
        for _ in range(2):
            jax.jit(lambda: 0)()
        jax.jit(lambda: 1)()
        assert {row.kind for row in sb.compile_report()} == {"jit"}
    assert each > 0
    for _ in range(2):
        assert sb.compile_report().transfer_seconds == pytest.approx(100 * each)


def test_a_few_copies_on_the_host_are_all_counted(monkeypatch):
    def joining(counts):
        [jnp.concatenate([piece] * n) for n in counts]
        return sb.compile_report().transfer_seconds

    monkeypatch.setattr(pieces, "_meter", HostMeter())  # or it would charge an earlier test's line
    piece = jax.device_put(ones(3))
    with sb.install():
        totals = [joining(range(3, 9)), joining([9]), joining([10])]
    assert 0 < totals[0] < totals[1] < totals[2]


@pytest.mark.parametrize("returns", ["jax", "numpy"])
@pytest.mark.parametrize("shape", [(900, 64), (1, 900, 64), (64, 900), (200, 64)])
def test_a_result_is_priced_as_a_copy_only_if_it_is_one(shape, returns):
    def transfer_seconds(**options):
        ledger._entries.clear()
        sb.bucketed({"x": dims}, buckets=[1024], **options)(lambda x: x + 1)(ones(*shape))
        return sb.compile_report().transfer_seconds

    dims = ", ".join("n" if length > 64 else "_" for length in shape)
    whole = jnp.ones([1024 if length > 64 else length for length in shape])
    move = Transfers(returns, None, bool).result_move(whole, shape, ())
    is_a_view = np.shares_memory(np.asarray(move(whole)), np.asarray(whole))
    trimming = transfer_seconds(returns=returns) - transfer_seconds(returns="padded")
    assert trimming == pytest.approx(copy_seconds(0 if is_a_view else ones(*shape).nbytes, False))


def test_a_call_that_fills_its_bucket_copies_nothing():
    sb.bucketed({"x": "n"})(lambda x: x + 1)(ones(1024))
    assert sb.compile_report().transfer_seconds == 0


def test_loads_from_disk_are_not_called_compiles(tmp_path):
    (tmp_path / "job.py").write_text("import jax\njax.jit(lambda x: x + 1)(1.0)")
    command = [sys.executable, "-m", "shapebuckets", "--report", "--cache-dir=cache", "job.py"]
    first, second = (
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        for _ in range(2)
    )
    assert first.startswith("shapebuckets: 1 compile took")
    assert second.startswith("shapebuckets: nothing compiled; 1 load from disk took")
    assert "job.py:2: jit <lambda> (1 from disk)" in second


def test_a_notebook_gets_a_table_in_which_users_text_stays_text():
    def f(x):
        return x

    f.__name__ = "<script>$a$&lt;"
    [jax.jit(f)(ones(n)) for n in (1, 2)]  # <img src=x>
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(DisplayFormatter().format(sb.compile_report())[0]["text/html"])
    assert ({*tags}, tags.count("tr")) == ({"div", "p", "table", "tr", "th", "td", "b", "br"}, 2)
    assert f"jit {f.__name__}" in "".join(texts)
    assert "# <img src=x>" in "".join(texts)


def test_the_operation_that_keeps_compiling_is_named_among_many_first_compiles(monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_PER_ENTRY", 4)
    once = jnp.sinh, jnp.cosh, jnp.arctan, jnp.expm1, jnp.log1p, jnp.cbrt
    calls = [(jnp.exp2, ones(0)), *((f, ones(23)) for f in once)]
    with sb.install():
        [f(x) for f, x in calls]
        assert sb.compile_report()[0].fix == ""
        assert "there is nothing to do" in str(sb.compile_report())
        calls += [(jnp.linalg.eigh, np.eye(n, dtype="f4")) for n in range(23, 27)]
        ledger._entries.clear()
        jax.clear_caches()
        [f(x) for f, x in calls]
    (row,) = sb.compile_report()
    assert (row.operations[0], len(row.operations)) == ("eigh", 8)
    assert row.changed == "input 1 of eigh: each of axes 0, 1 took 4 lengths, from 23 to 26"
    assert "because of eigh" in row.fix


def test_a_buckets_dimensions_are_tied_to_arguments_and_axes():
    f = jax.jit(lambda weights, batch: batch["x"].sum() + batch["y"].sum() * weights)
    with sb.install([32, 128]):
        for n, m in (100, 20), (90, 17), (83, 29):
            f(1.0, {"x": ones(n), "y": ones(2, m)})
        legend = "(n0 is axis 0 of batch['x'], n1 is axis 1 of batch['y'])"
        assert sb.compile_report()[0].changed.endswith(f"1 bucket: n0=128,n1=32 {legend}")


def test_what_changed_fits_a_line():
    f = jax.jit(lambda *_, **__: 0, static_argnames="options")
    for n in range(2, 7):
        arrays = {f"{'long name ' * 9}{k}": ones(n * k, k + n) for k in range(1, 9)}
        f(arrays, options=tuple(f"option {n} {k}" for k in range(30)))
    assert 40 < len(sb.compile_report()[0].changed) <= 200


def test_generated_code_is_not_a_line_of_the_users():
    @dataclasses.dataclass
    class State:
        total: jax.Array = dataclasses.field(default_factory=jax.jit(lambda: 0))

    line = next_line()
    State()
    assert [(row.file, row.line) for row in sb.compile_report()] == [(__file__, line)]


def test_what_the_worker_calls_is_placed_at_its_definition(tmp_path):
    def total(x):
        return x.sum()

    f = sb.bucketed({"x": "n"})(total)
    (file := tmp_path / "warming.py").write_text("f.warmup(x, max_sizes={'n': 16})\nf(x)")
    runpy.run_path(str(file), {"f": f, "x": ones(3)}, "shapebuckets_service.worker.warming")
    (row,) = sb.compile_report()
    assert (row.file, row.line, row.count) == (__file__, total.__code__.co_firstlineno, 2)
