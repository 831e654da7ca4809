"""`sb.install()`: programs that know nothing of buckets."""

import contextlib
import gc
import inspect
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, integers, masked, metric, normal, run_python
from jax import lax
from jax._src import pjit

import shapebuckets as sb
from shapebuckets._engine.tuning.tiers import Standing

EARLY, LATE = (40, 43, 50, 57), (36, 45, 64)


@pytest.fixture
def installed():
    jax.clear_caches()  # or a shape that an earlier test compiled would never reach the mode
    with sb.install():
        yield


@pytest.fixture
def in_powers_of_two():
    with sb.install(sb.PowersOfTwo()):
        yield


def flat(step, compiles):
    """Check that the late sizes compile nothing, and that all give plain JAX's results."""
    got = [jax.block_until_ready(step(n)) for n in EARLY]
    compiles.clear()
    got += [jax.block_until_ready(step(n)) for n in LATE]
    assert compiles == []
    with sb.paused():
        assert_same(got[-2:], [*map(step, LATE[-2:])], 1e-4)


layer = jax.jit(lambda w, x: jnp.tanh(x @ w))
windowed = jax.jit(lambda x, width: x[:width].max() / width, static_argnums=1)


def solved(data, rate):
    return lax.fori_loop(0, 5, lambda _, w: w - rate * (w - data.mean()), 0.0)


PROGRAMS = {
    "eager": lambda n: ((x := jnp.asarray(normal(n, 3))) - x.mean(0))[1:].T,
    "filter": lambda n: (x := jnp.arange(n))[x > 2].sum(),
    "weak types": lambda n: (jnp.full(n, 2.0) * n, jnp.full(n, 1)),
    "grad": lambda n: jax.grad(lambda w: layer(w, normal(n, 3)).mean())(normal(3, 2)),
    "vmap": lambda n: jax.vmap(layer, (None, 0))(normal(3, 2), normal(n, 3)),
    "static argument": lambda n: windowed(normal(70), n),
    "new closure": lambda n: solved(jnp.asarray(normal(5, seed=n)), 1 / n),
    "random": lambda n: (
        keys := jax.random.split(jax.random.key(n), n),
        jax.vmap(jax.random.bits)(keys),
    ),
    "pads that cut and spread": lambda n: [
        lax.pad(normal(n), 0.0, [widths]) for widths in [(-1, 0, 0), (0, -1, 0), (1, 0, 1)]
    ],
    "numpy table": lambda n: jax.jit(lambda x: x * np.hanning(len(x)))(normal(n)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_stops_compiling(name, installed, compiles):
    flat(PROGRAMS[name], compiles)


def test_python_and_effects_run_as_often_as_in_plain_jax(installed, compiles):
    traced, called = [], []

    @jax.jit
    def step(x):
        traced.append((type(len(x)), len(x)))
        jax.debug.callback(lambda v: called.append(v.shape), x, ordered=True)
        return x.sum()

    for n in (sizes := [*EARLY, *LATE, 45, 40]):
        step(normal(n))
    jax.effects_barrier()
    assert traced == [(int, n) for n in (*EARLY, *LATE)]
    assert (called, len(compiles)) == ([(n,) for n in sizes], 3)


def test_a_donated_array_goes_only_where_jax_would_take_it(in_powers_of_two):
    step = jax.jit(lambda state, x, unused: state + x.sum(), donate_argnums=(0, 1, 2))
    for n in (*EARLY, *LATE):
        state, x, unused = arguments = jax.device_put([normal(n), integers(0, 1, 3), normal(n)])
        with (
            pytest.warns(UserWarning, match="donated")
            if n in EARLY[:2]
            else contextlib.nullcontext()
        ):
            assert_same(step(state, x, unused), jnp.asarray(normal(n)))
        # Padding copies the state, unless it fills its bucket, and then XLA takes only the copy.
        is_taken = n in (*EARLY[:2], 64)
        assert [each.is_deleted() for each in arguments] == [is_taken, False, False]


def test_results_are_placed_as_jax_places_them(installed):
    device = jax.devices()[1]
    for n in EARLY:
        result = jnp.cumsum(jax.device_put(normal(n), device))
        assert (result.devices(), result.committed) == ({device}, True)
        assert not jnp.cumsum(normal(n)).committed
        with jax.default_device(device):
            assert jnp.cumsum(normal(n)).devices() == {device}
        with pytest.raises(ValueError, match="incompatible devices"):
            jnp.add(result, jax.device_put(normal(n), jax.devices()[0]))


def test_errors_are_jaxs_own(installed):
    opaque_p = jex.Primitive("opaque")
    opaque_p.def_abstract_eval(lambda x: x)
    root = jax.jit(lambda x: jnp.sqrt(x))
    for n in EARLY:
        with pytest.raises(NotImplementedError, match="opaque"):
            jax.jit(lambda x: opaque_p.bind(x))(normal(n))
        assert np.isnan(root(-np.ones(n))).all()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sqrt"):
        root(-np.ones(EARLY[-1]))


def test_what_cannot_be_masked_runs_exactly_and_is_reported(installed):
    @jax.jit
    def spectrum(x):
        return jnp.linalg.eigvalsh(jnp.diag(x))

    for n in (9, 10, 11, 12):
        assert_same(spectrum(np.arange(n, dtype=np.float32)), np.arange(n, dtype=np.float32))
    assert any("spectrum" in str(row) and "eigh" in str(row) for row in sb.compile_report())


def test_a_hot_shape_returns_to_jaxs_fast_path(installed, compiles, monkeypatch):
    total = jax.jit(lambda x: x.sum())
    for n in EARLY:
        total(normal(n))
    monkeypatch.setattr(Standing, "is_hot", property(lambda self: self.calls >= 3))
    compiles.clear()
    with sb.no_compiles():
        assert {float(total(np.ones(45, np.float32))) for _ in range(5)} == {45}
    assert (total(np.ones(45, np.float32)).item(), compiles) == (45, ["jit(<lambda>)"])
    with jax.no_tracing(True):  # it raises at any call that leaves the fast path
        assert total(np.ones(45, np.float32)).item() == 45


@pytest.mark.parametrize(
    ("make", "spoil"), [(np.ones, lambda table: table.fill(0)), (jnp.ones, lambda x: x.delete())]
)
def test_a_shape_keeps_the_constants_of_its_first_call(make, spoil, installed, monkeypatch):
    table = make(3, np.float32)
    scaled = jax.jit(lambda x: x.sum() * table)
    for n in EARLY:
        scaled(np.ones(n)).block_until_ready()
    spoil(table)
    monkeypatch.setattr(Standing, "is_hot", True)
    assert [scaled(np.ones(57)).tolist() for _ in range(2)] == [[57] * 3] * 2


def test_a_call_that_is_left_to_jax_gets_no_copy_of_what_it_closes_over():
    table = jnp.ones(1234)
    scaled = jax.jit(lambda x: x.sum() * table.sum())
    with sb.install([8, 16]):
        for n in EARLY:
            scaled(np.ones(n)).block_until_ready()
        alike = (each for each in jax.live_arrays() if each.shape == table.shape)
        assert {each.unsafe_buffer_pointer() for each in alike} == {table.unsafe_buffer_pointer()}


def test_an_adaptive_ladder_starts_no_thread(monkeypatch):
    started, total = [], jax.jit(lambda x: x.sum())
    monkeypatch.setattr(threading.Thread, "start", started.append)
    with sb.install(sb.Adaptive()):
        assert [total(np.ones(n)) for n in EARLY * 9] == [*EARLY * 9]
    assert started == []


def test_one_shape_compiles_as_in_plain_jax(installed, compiles):
    step = jax.jit(lambda x: x * 2)
    step(normal(5))
    with jax.no_tracing(True):
        step(normal(5))
    assert compiles == ["jit(<lambda>)"]


def test_large_arrays_and_lengths_past_the_ladder_are_left_to_jax(compiles):
    double = jax.jit(lambda x: x * 2)
    with sb.install(buckets=[64, 8192]):
        for lengths in ((3, 5), (4, 6), (5, 7), (9000, 7), (65, 65)):
            assert (np.asarray(double(np.ones(lengths))) == 2).all()
    assert [name.count("[") for name in compiles] == [0, 0, 1, 0, 0]


def test_threads_and_bucketed_functions_side_by_side(installed):
    inner = masked(lambda x: x - x.mean())

    def step(n):
        with sb.paused() if n % 5 == 0 else contextlib.nullcontext():
            return float(jnp.abs(inner(jnp.arange(n))).sum())

    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(step, sizes := range(33, 65))]
    assert got == [abs(np.arange(n) - (n - 1) / 2).sum() for n in sizes]
    assert inner.stats().compiles == 1


def test_pausing_is_for_one_thread(installed, compiles):
    total = jax.jit(lambda x: x.sum())
    for n in EARLY:
        total(normal(n))
    compiles.clear()
    with sb.paused():
        (other := threading.Thread(target=total, args=[normal(36)])).start()
        other.join()
        assert compiles == []
        total(normal(37))
    assert compiles == ["jit(<lambda>)"]


def test_uninstalling_leaves_jax_as_it_was_and_frees_everything(compiles):
    original, cache = pjit._pjit_call_impl_python, sb.Cache()
    weights = jnp.ones(3)
    total = jax.jit(lambda x, weights=weights: x.sum() * weights)
    sb.install(cache=cache)
    with sb.install():
        pass
    for n in EARLY:
        total(normal(n))
    assert inspect.signature(pjit._pjit_call_impl_python) == inspect.signature(original)
    assert len(cache) == 1
    sb.uninstall(), gc.collect(), compiles.clear()
    total(normal(57))
    with jax.no_tracing(True):
        total(normal(57))
    assert (pjit._pjit_call_impl_python, len(cache), len(compiles)) == (original, 0, 1)


def test_it_keeps_no_array_that_the_program_has_dropped(installed):
    def step(n):
        weights = jax.device_put(normal(100, seed=n))
        jax.jit(lambda x: x.sum() * weights)(normal(n))
        return weakref.ref(weights)

    references = [*map(step, EARLY)]
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_calls_are_counted_by_function(in_powers_of_two):
    @jax.jit
    def counted_by_name(x):
        return x.sum()

    for n in (*EARLY, *LATE):
        counted_by_name(normal(n))
    assert metric("traces_total", function="counted_by_name") == 0
    assert metric("hits_total", function="counted_by_name", bucket="n0=64") == 4


def test_checking_finds_a_rule_that_is_wrong():
    count_p = jex.Primitive("count")
    count_p.def_abstract_eval(lambda x: x.update(shape=()))
    jax.interpreters.mlir.register_lowering(
        count_p, jax.interpreters.mlir.lower_fun(lambda x: (x + 1).sum(), multiple_results=False)
    )
    sb.register_rule(count_p)(lambda step, x: step.bind(x.array))
    count = jax.jit(lambda x: count_p.bind(x))
    with sb.install(check=True):
        assert [float(jnp.sum(np.ones(n))) for n in EARLY] == [*EARLY]
        count(normal(9)), count(normal(10))
        with pytest.raises(AssertionError, match=r"in the bucket n0=\d+ differs"):
            count(normal(11))


def test_a_jax_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(pjit, "_pjit_call_impl_python", lambda *args, jaxpr, novelty: None)
    with pytest.raises(ImportError, match=r"needs .*_pjit_call_impl_python.* works with JAX"):
        sb.install()


@pytest.mark.parametrize(
    "function", [lambda x: (kept := x[x > 0]).sum() / len(kept), lambda x: x[: int((x > 0).sum())]]
)
def test_the_eager_fallback_stops_compiling_with_nothing_installed(function, compiles):
    original, f = pjit._pjit_call_impl_python, sb.bucketed({"x": "n"})(function)
    xs = [np.float32(np.arange(n) < n // 2) for n in (*EARLY, *LATE)]
    with pytest.warns(sb.FallbackWarning):
        got = [*map(f, xs[:4])]
    compiles.clear()
    traces = f.stats().traces
    got += map(f, xs[4:])
    assert (compiles, f.stats().traces - traces, pjit._pjit_call_impl_python) == ([], 3, original)
    assert_same(got, [function(jnp.asarray(x)) for x in xs])


def test_the_command_and_the_disk_cache(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import jax, numpy as np\n"
        "events = []\n"
        "jax.monitoring.register_event_listener(lambda event, **_: events.append(event))\n"
        "mean = jax.jit(lambda x: x.sum() / len(x))\n"
        "assert [round(float(mean(np.ones(n))), 3) for n in range(40, 60)] == [1] * 20\n"
        "print(events.count('/jax/compilation_cache/cache_misses'))\n"
    )
    command = [sys.executable, "-m", "shapebuckets", "--cache-dir", tmp_path / "cache", program]
    assert [subprocess.check_output(command, text=True) for _ in "ab"] == ["3\n", "0\n"]


def test_the_extension_in_ipython():
    said = run_python("""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in (
            "%load_ext shapebuckets",
            "import jax.numpy as jnp, shapebuckets as sb",
            "for n in (40, 41, 42): jnp.arange(n).sum()",
            "with sb.no_compiles(): print(jnp.arange(50).sum())",
            "%unload_ext shapebuckets",
        ):
            shell.run_cell(cell, silent=True).raise_error()
        after = shell.run_cell("with sb.no_compiles(): jnp.arange(51)", silent=True)
        print(type(after.error_in_exec).__name__)
    """).stdout.split()
    assert (said[0], said[-1]) == ("1225", "CompileForbiddenError")
