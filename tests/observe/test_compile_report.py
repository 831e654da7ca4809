"""`sb.compile_report()`: each row must send its reader to the right line, with the right fix."""

import contextlib
import dataclasses
import gc
import inspect
import runpy
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import pjit

import shapebuckets as sb
from shapebuckets._errors import Fallback
from shapebuckets._jax import compiling
from shapebuckets._observe import changes, events, ledger
from shapebuckets._observe import compiles as watcher
from shapebuckets._observe.losses import Losses
from shapebuckets._observe.tally import Occupancy, Tally, tallies

SIZES = 3, 11, 7


@pytest.fixture(autouse=True)
def _empty_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "_entries", {})
    monkeypatch.setattr(ledger, "dropped", Losses())
    ledger._functions.clear()


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def only_row():
    (row,) = sb.compile_report()
    return row


def test_a_jitted_function_at_many_lengths():
    @jax.jit
    def step(weights, batch):
        return (batch["x"] @ weights).sum()

    for n in (*SIZES, *SIZES):
        line = next_line()
        step(ones(2), {"x": ones(n, 2)})
    row = only_row()
    assert (row.function, row.file, row.line, row.kind) == ("step", __file__, line, "jit")
    assert (row.count, row.code) == (3, 'step(ones(2), {"x": ones(n, 2)})')
    assert row.changed == "batch['x']: axis 0 took 3 lengths, from 3 to 11"
    assert f"step (line {step.__wrapped__.__code__.co_firstlineno}) with `sb.bucketed()`" in row.fix
    table = str(sb.compile_report())
    assert f"test_compile_report.py:{line}: jit step" in table
    assert row.changed in table
    assert row.fix in table


@dataclasses.dataclass(frozen=True)
class Settings:
    depth: int


class Opaque:
    def __repr__(self):
        raise AssertionError("the report must not run this")


@pytest.mark.parametrize(
    ("calls", "changed", "fix"),
    [
        ([(1.0, 3), (1.0, 9)], "k: the static value took 2 values, from 3 to 9", 'argnames="k"'),
        ([(1.0, 0.5), (1.0, 0.25)], "k: the static value took 2 values: 0.5, 0.25", "ordinary"),
        ([(1.0, Settings(1)), (1.0, Settings(2))], "Settings(depth=1), Settings(depth=2)", "same"),
        ([(1.0, Opaque()) for _ in range(3)], "k: a new static object at each call", "__hash__"),
        ([(ones(2), 0), (ones(2, dtype="i4"), 0)], "x: the dtype took 2 values: float32", "dtype"),
        ([(1.0, 0), (np.float32(1), 0)], "x: weakly typed", 'jnp.asarray(x, "float32")'),
        ([(ones(2), 0), (ones(3, 2), 0)], "x: the number of axes took 2 values", "number of axes"),
        ([([1.0], 0), ([1.0] * 4, 0)], "x: the number of arrays took 2 values, from 1 to 4", "map"),
        ([({"a": 1.0}, 0), ({"b": 1.0}, 0)], "x: the static part changed", "pass the arrays"),
    ],
)
def test_what_changed_in_the_arguments(calls, changed, fix):
    f = jax.jit(lambda x, k: x, static_argnames="k")
    for x, k in calls:
        f(x, k)
    row = only_row()
    assert changed in row.changed
    assert ";" not in row.changed
    assert fix in row.fix


def test_a_placement_a_setting_and_a_cleared_cache():
    f = jax.jit(lambda x: x @ x)
    f(ones(2))
    committed = next_line()
    f(jax.device_put(ones(2), jax.devices()[0]))
    placed = next_line()
    f(jax.device_put(ones(2), jax.devices()[1]))
    with jax.default_matmul_precision("highest"):
        precise = next_line()
        f(ones(2))
    for _ in range(2):
        f.clear_cache()
        cleared = next_line()
        f(ones(2))
    said = {row.line: row.changed for row in sb.compile_report()}
    assert said[placed].startswith("x: the placement took 2 values: cpu:0 (device), cpu:1")
    assert said[committed].startswith("x: committed in only some calls")
    assert said[precise].startswith("jax_default_matmul_precision: the setting took 2 values")
    assert said[cleared] == "nothing in the arguments"


def test_a_new_function_at_each_call():
    for n in SIZES:
        jax.jit(lambda x, n=n: x + n)(1.0)
    assert only_row().changed == "<lambda>: a new function object at each call"


def test_a_new_body_for_an_eager_loop():
    for n in SIZES:

        def body(carry, _, n=n):
            return carry + n, None

        jax.lax.scan(body, ones(2), length=2)
    row = only_row()
    assert row.changed == "body of scan: a new function object at each call"
    assert row.fix.startswith("jit the function around this line")


def test_two_dtypes_in_turn_do_not_hide_the_lengths():
    f = jax.jit(lambda x: x)
    for n, dtype in zip(range(1, 7), ["f4", "i4"] * 3, strict=True):
        f(ones(n, dtype=dtype))
    assert only_row().changed.startswith("x: axis 0 took 6 lengths, from 1 to 6; x: the dtype")


def test_the_batch_is_found_among_many_weights():
    f, weights = jax.jit(lambda weights, x, moments: x), [ones(1, 1)] * 500
    for n in (1, 2):
        f(weights, ones(n), weights)
    assert only_row().changed == "x: axis 0 took 2 lengths, from 1 to 2"


def test_the_eager_operations_of_a_line_are_one_row(compiles):
    def normalize(x):
        return jnp.tanh(jnp.asarray(x)).sum(0) / jnp.ones(13)

    for n in SIZES:
        normalize(ones(n, 13))
    row = only_row()
    assert (row.function, row.kind, row.count) == ("normalize", "eager", len(compiles))
    assert row.line == normalize.__code__.co_firstlineno + 1
    assert "axis 0 took 3 lengths, from 3 to 11" in row.changed
    assert "tanh" in row.operations
    assert "stage" not in str(sb.compile_report())


def test_transformed_and_ahead_of_time_compiles_name_the_function():
    @jax.jit
    def loss(x):
        return jnp.sin(x).sum()

    for n in SIZES:
        jax.grad(loss)(ones(n))
        jax.vmap(loss)(ones(n, 2))
        loss.lower(ones(n, 5)).compile()
    rows = sorted((row for row in sb.compile_report() if row.kind == "jit"), key=lambda r: r.line)
    assert [(row.function, row.count) for row in rows] == [("loss", 6), ("loss", 3), ("loss", 3)]
    assert {row.changed for row in rows} == {"x: axis 0 took 3 lengths, from 3 to 11"}


def test_a_compile_deep_in_a_library_names_the_users_line(tmp_path):
    file = tmp_path / "site-packages" / "trainer.py"
    file.parent.mkdir()
    file.write_text("import jax\n@jax.jit\ndef update(x): return x\ndef fit(x): return update(x)")
    fit = runpy.run_path(str(file))["fit"]

    def train(n):
        return fit(ones(n))

    for n in SIZES:
        train(n)
    row = only_row()
    assert (row.function, row.file) == ("train", __file__)
    assert row.line == train.__code__.co_firstlineno + 1
    assert (row.library, row.operations) == ("trainer", ("update",))
    assert row.fix.startswith("run the program with `python -m shapebuckets`")


def test_filter_jit_is_the_users_function():
    @eqx.filter_jit
    def step(x):
        return x

    for n in SIZES:
        step(ones(n))
    row = only_row()
    assert (row.function, row.library) == ("step", "")
    assert row.changed == "x: axis 0 took 3 lengths, from 3 to 11"
    assert "`sb.filter_bucketed()`" in row.fix


def test_filter_jit_has_the_users_names_for_its_arguments():
    step = eqx.filter_jit(lambda model, batch, *, rate: 0)
    for n in SIZES:
        step([ones(2), jnp.tanh], {"a": 1, "b": ones(n)}, rate=n / 2)
    assert only_row().changed.startswith(
        "rate: the static value took 3 values: 1.5, 5.5 and 1 more"
    )
    assert only_row().changed.endswith("; batch[leaf 1]: axis 0 took 3 lengths, from 3 to 11")


def test_a_bucketed_function_even_on_the_threads_of_warmup():
    f = sb.bucketed({"x": "n"}, name="total")(lambda x: x.sum())
    line = next_line()
    f.warmup(ones(3), max_sizes={"n": 16})
    row = only_row()
    assert (row.function, row.kind, row.file, row.line) == ("total", "bucketed", __file__, line)
    assert row.count == f.stats().compiles == 2
    assert row.changed.startswith("2 buckets: n=")


def test_a_fallback_says_why():
    f = sb.bucketed({"x": "n"})(lambda x: sum(1 for _ in x))
    with pytest.warns(sb.FallbackWarning):
        [f(ones(n)) for n in SIZES]
    row = only_row()
    assert row.changed == "3 exact shapes"
    assert "because of iteration at" in row.fix


def test_a_fallback_names_its_loop_or_else_its_function():
    def last_of_all(x):
        count, total = len(x), 0.0
        for i in range(count):
            total += x[i]
        return total

    f = sb.bucketed({"x": "n"})(last_of_all)
    with pytest.warns(sb.FallbackWarning, match=r"\(`total \+= x\[i\]`\)"):
        [f(ones(n)) for n in range(9, 14)]
    first = last_of_all.__code__.co_firstlineno
    assert f"changing program at {__file__}:{first + 3} " in only_row().fix
    placed = f._engine.definition.with_line(Fallback("a reason", "with no line"))
    assert placed.source == f"{__file__}:{first}"


@pytest.mark.parametrize("mode", [contextlib.nullcontext, sb.install])
def test_a_fallbacks_eager_operations_are_its_own(mode, compiles):
    @sb.bucketed({"x": "n"})
    def on_the_host(x):
        kept = jnp.tanh(x[x > 0])
        return np.asarray(kept).sum()

    def others():
        named = [each.totals() for each in tallies() if each.name.startswith("eager operations")]
        return events.unbucketed.total(), sum(sum(each.values()) for each in named)

    jax.clear_caches()
    gc.collect()  # an earlier test's mode must not take its counts away meanwhile
    before = others()
    with mode(), pytest.warns(sb.FallbackWarning):
        [on_the_host(ones(19 * n)) for n in (*SIZES, 5)]
    row, stats = only_row(), on_the_host.stats()
    assert (row.function, row.kind) == (on_the_host.__qualname__, "bucketed")
    assert row.code.startswith("[on_the_host(")
    assert row.count == stats.compiles == len(compiles)
    assert row.changed.endswith("compiles in its fallback")
    assert "np.asarray(kept)" in row.fix
    assert (stats.calls, stats.recompiles_elsewhere, others()) == (4, 0, before)


@pytest.mark.parametrize(
    ("calls", "changed", "fix"),
    [
        ([(ones(3, 2), k) for k in SIZES], "k: the static value took 3 values", "size_argnames"),
        ([(ones(3, m), 0) for m in SIZES], "x: axis 1 took 3 lengths, from 3 to 11", "in `dims`"),
        ([(ones(3, 2, dtype=t), 0) for t in ("f4", "i4")], "x: the dtype took 2", "one dtype"),
        ([(ones(n, 2), 0) for n in (3, 9)], "2 buckets: n=8; n=16", "none is needed"),
    ],
)
def test_what_changed_for_a_bucketed_function(calls, changed, fix):
    f = sb.bucketed({"x": "n, _"}, static_argnames="k")(lambda x, k: x.sum())
    for x, k in calls:
        f(x, k)
    assert only_row().changed.startswith(changed)
    assert fix in only_row().fix


def test_a_pmap_is_the_users_function():
    def double(x):
        return 2 * x

    mapped = jax.pmap(double)
    for n in SIZES:
        mapped(ones(2, n))
    row = only_row()
    assert (row.function, row.kind, row.operations) == ("double", "pmap", ("double",))
    assert row.changed == "input 1: axis 1 took 3 lengths, from 3 to 11"
    assert row.fix.startswith(f"call double (line {double.__code__.co_firstlineno}) inside")


def test_the_mode_owns_up_to_a_program_that_is_new_at_every_size():
    unrolled = jax.jit(lambda x: sum(x[i] for i in range(len(x))))
    with sb.install():
        [unrolled(ones(n)) for n in range(2, 8)]
    assert only_row().fix.startswith("each shape compiles, because of changing program at ")


def test_a_function_that_is_decorated_at_each_call():
    kept = [sb.bucketed({"x": "n"})(lambda x: x.sum()) for _ in SIZES]
    for f in kept:
        f(ones(3))
    assert only_row().fix == "decorate it once, and keep the result"


def test_two_functions_of_one_name_are_not_told_to_be_decorated_once():
    pair = sb.bucketed({"x": "n"})(lambda x: x.sum()), sb.bucketed({"x": "n"})(lambda x: x.max())
    for n in (3, 9):
        for f in pair:
            f(ones(n))
    assert only_row().fix.startswith("none is needed")


def test_the_process_wide_mode_can_explain_its_compiles(monkeypatch):
    tally, plain = Tally("mode", lambda: Occupancy(0, 0, 0, 0, 0)), pjit._pjit_call_impl_python
    f = jax.jit(lambda x: x + 1)
    for n in SIZES:
        with watcher.unmasked(Fallback("sort", "it has no rule")):
            f(ones(n))
    assert only_row().fix == "each shape compiles, because of sort: it has no rule"

    def in_a_bucket(*args, **params):
        with watcher.on_behalf((("n", 8),)), watcher.counted(tally, (("n", 8),), {0: ("n",)}):
            return plain(*args, **params)

    ledger._entries.clear()
    for n in (4, 5):
        with watcher.exact_by_choice():
            f(ones(n))
    assert only_row().fix.startswith("none is needed: the mode leaves the first few shapes")

    ledger._entries.clear()
    # It stands in for the mode, whose frames are the library's.
    in_a_bucket.__code__ = in_a_bucket.__code__.replace(co_filename=watcher.__file__)
    monkeypatch.setattr(pjit, "_pjit_call_impl_python", in_a_bucket)
    f(ones(6))
    row = only_row()
    assert (row.function, row.kind, row.code) == ("<lambda>", "jit", "f(ones(6))")
    assert row.fix.startswith("none is needed: the mode buckets this line")
    assert row.changed.endswith("1 bucket: n=8 (n is axis 0 of x)")


def test_a_jax_whose_variables_have_changed_still_gets_a_row(monkeypatch):
    # This code has none of the variables that are looked for.
    monkeypatch.setattr(compiling, "_CALL", pjit._pjit_call_impl_python.__code__)
    assert float(jax.jit(lambda x: x)(2.0)) == 2
    assert only_row().function == "<lambda>"


def test_rows_come_in_order_of_seconds_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_ENTRIES", 4)
    f = jax.jit(lambda x: x)
    for n in range(1, 8):
        exec(compile("f(x)", f"cell {n}", "exec"), {"f": f, "x": ones(n)})
    report = sb.compile_report()
    assert (len(report), report.count) == (4, 7)
    assert [row.seconds for row in report] == sorted((row.seconds for row in report), reverse=True)
    assert "  elsewhere (3 compiles)" in str(report)


def test_a_series_of_values_is_bounded_and_keeps_its_extremes():
    series = changes.Series()
    for n in (*range(10, 1000), 2):
        series.add(n)
    assert len(series.values) == changes.MOST_VALUES
    assert (min(series.values), max(series.values)) == (2, 999)


def test_nothing_of_the_users_is_kept_alive():
    def run():
        x, static, closed_over = jax.device_put(ones(5)), Opaque(), jax.device_put(ones(5))
        function = lambda x, _static: x + closed_over  # noqa: E731
        jax.jit(function, static_argnums=1)(x, static)
        bucketed = sb.bucketed({"x": "n"})(lambda x: x.sum())
        bucketed(x)
        return [weakref.ref(each) for each in (x, static, closed_over, function, bucketed)]

    references = run()
    jax.clear_caches()
    gc.collect()
    assert [each() for each in references] == [None] * 5
    assert sb.compile_report().count == 2


def test_an_argument_is_freed_with_no_help_from_the_garbage_collector():
    x = ones(5)
    reference = weakref.ref(x)
    gc.disable()
    try:
        jax.jit(lambda x: 1)(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_a_warm_call_does_not_reach_the_report(monkeypatch):
    functions = jax.jit(lambda x: x), sb.bucketed({"x": "n"})(lambda x: x.sum()), jnp.cos
    [f(ones(3)) for f in functions]
    monkeypatch.setattr(watcher, "ledger", None)
    monkeypatch.setattr(watcher, "forbidding", None)
    assert [f(ones(3)).ndim for f in functions] == [1, 0, 1]


def test_users_text_cannot_break_the_table():
    def f(x):
        return x

    f.__name__ = "red\x1b[31m{0}"
    for n in (1, 2):
        jax.jit(f)(ones(n))
    assert r"jit red\x1b[31m{0}" in str(sb.compile_report())
    assert "\x1b" not in str(sb.compile_report())


def test_stats_point_to_the_report_when_other_code_recompiles():
    f, other = sb.bucketed({"x": "n"})(lambda x: x * 2), jax.jit(lambda x: x.sum())
    other(f(ones(3)))
    assert "compile_report" not in str(f.stats())
    for n in (4, 5):
        other(f(ones(n)))
    assert f.stats().recompiles_elsewhere == 2
    assert "sb.compile_report()" in str(f.stats())
