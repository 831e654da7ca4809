"""Each fix in the report, followed to the letter: the answers stay, and the loss ends.

A case returns the program as it was, and as it is once the fix has been made. Each is a function of
a size. `dashboard/test_advice_helps.py` follows the commonest fixes, as the page shows them.
"""

import contextlib
import itertools
import math
import time
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from scipy.signal import windows

import shapebuckets as sb
from shapebuckets._engine.routing import chooser, family, shortcut
from shapebuckets._errors import Fallback
from shapebuckets._observe import ledger, retracing

EARLY, LATE = range(33, 41), range(41, 47)  # all in one bucket
CASES = []
PLAIN, MODE = contextlib.nullcontext, sb.install


@pytest.fixture(autouse=True)
def _empty_ledger(monkeypatch):
    monkeypatch.setattr(ledger, "_entries", {})
    ledger._functions.clear()


def advised(*phrases, under=MODE, then=None, ends="count", never="sb.bucketed()"):
    """`then` is the context of the fixed program. `ends` is the count that must stop growing."""
    details = phrases, under, then or under, ends, never
    return lambda case: CASES.append(pytest.param(case, *details, id=case.__name__))


def traced(why, *phrases, **options):
    fix = why.fix if isinstance(why, Fallback) else why
    return advised(fix, *phrases, ends="traces", **options)


def row(n):
    return np.linspace(1, 2, n, dtype="f4")


def square(n):
    return np.diag(row(n))


def on(make, *functions):
    return [lambda n, f=f: f(make(n)) for f in functions]


def in_a_library(source):
    names = {"jax": jax, "warnings": warnings}
    exec(compile(source, "/site-packages/solver.py", "exec"), names)
    return names["f"]


def jitted(*functions, make=row):
    return on(make, *map(jax.jit, functions))


# Compiles


def restored(make, first):
    """A step whose state is restored before every other call, from `first` at the others."""
    step = jax.jit(lambda state, x: state["w"] * x.sum() + state["step"])
    saved = jax.device_put({"w": np.float32(2), "step": np.int32(0)}, jax.devices()[0])
    return lambda n: (step(first, make(n)), step(saved, make(n)))


def test_a_restored_checkpoint_is_told_to_commit_and_to_type_its_counter(compiles):
    first = {"w": jnp.float32(2), "step": 0}
    restored(row, first)(3)
    found = next(each for each in sb.compile_report() if each.kind == "jit")
    assert "committed in only some calls" in found.changed
    assert "`jax.device_put(state, jax.devices()[0])`" in found.fix
    assert """`jnp.asarray(state['step'], "int32")`""" in found.fix

    first = jax.device_put(first | {"step": jnp.asarray(0, "int32")}, jax.devices()[0])
    compiles.clear()
    restored(row, first)(3)
    assert len(compiles) == 1


@advised("call `jax.clear_caches()` less often", under=PLAIN, never="lax.scan")
def caches_that_are_cleared():
    (total,) = jitted(lambda x: x.sum())
    return lambda _: jax.clear_caches() or total(3), lambda _: total(3)


@advised("do not call its `clear_cache()`", under=PLAIN)
def one_cache_that_is_cleared():
    total = jax.jit(lambda x: x.sum())
    return lambda _: total.clear_cache() or total(row(3)), lambda _: total(row(3))


@advised("in one order every time", never="lax.scan")
def terms_in_another_order():
    orders = [*itertools.permutations([(jnp.sin, 2), (jnp.cos, 3), (jnp.exp, 4), (jnp.log, 5)])]
    total = jax.jit(
        lambda fs, xs: sum(f(x).sum() for f, x in zip(fs, xs, strict=True)), static_argnums=0
    )

    def call(terms):
        return total(tuple(f for f, _ in terms), [row(k) for _, k in terms])

    return lambda n: call(orders[n % 24]), lambda n: call(
        sorted(orders[n % 24], key=lambda t: t[1])
    )


@advised("join the arrays with NumPy", under=PLAIN)
def a_list_that_is_stacked():
    return on(lambda n: [jax.device_put(row(2))] * n, jnp.stack, np.stack)


def in_chunks(x):
    return jnp.concatenate([jnp.cumsum(x[i : i + 2]) for i in range(0, len(x), 2)])


def over_chunks(x):
    n = x.shape[0]
    return jax.vmap(jnp.cumsum)(jnp.pad(x, (0, -n % 2)).reshape(-1, 2)).ravel()[:n]


@advised("jnp.cumsum(x[i : i + 2])", "`jax.vmap`", "pad the axis to a whole number", never="**")
def a_loop_over_chunks():
    return jitted(in_chunks, over_chunks)


@advised("`jax.vmap`", "then run the program with `python -m", under=PLAIN, then=MODE)
def a_loop_over_chunks_in_plain_jax():
    return jitted(lambda x: in_chunks(x), lambda x: over_chunks(x))


@advised("write `x ** float(n)`", never="lax.scan")
def a_size_as_an_exponent():
    return jitted(lambda x: x ** x.shape[0], lambda x: x ** float(x.shape[0]))


@advised("do that part with NumPy", never="lax.scan")
def a_stride_that_follows_the_size():
    return on(
        lambda n: (row(99), n),
        lambda a: lax.slice(a[0], [0], [99], [a[1]]),
        lambda a: a[0][:: a[1]],
    )


@advised("`np.linalg.eigh`")
def eigenvalues():
    return on(square, jnp.linalg.eigvalsh, np.linalg.eigvalsh)


@advised("`np.linalg.eigh`", under=PLAIN, never="shapebuckets`")
def eigenvalues_in_plain_jax():
    return on(lambda n: square(n - 20), jnp.linalg.eigvalsh, np.linalg.eigvalsh)


@advised("`jax.pure_callback`", "then run the program", under=PLAIN, then=MODE)
def eigenvalues_inside_a_jit():
    def on_the_host(a):
        return jax.pure_callback(np.linalg.eigvalsh, jax.ShapeDtypeStruct(a.shape[:1], a.dtype), a)

    return jitted(lambda a: jnp.linalg.eigvalsh(a), on_the_host, make=square)


@advised("skip the call when one is empty")
def an_empty_array():
    total = jax.jit(lambda x: x.sum())
    return on(lambda n: np.ones((0, n)), total, lambda x: total(x) if x.size else 0)


@advised("pass that array as an argument")
def a_committed_array_in_a_closure():
    scale = jax.device_put(row(2), jax.devices()[0])
    passed = jax.jit(lambda x, scale: x.sum() * scale)
    return on(row, jax.jit(lambda x: x.sum() * scale), lambda x: passed(x, scale))


@advised("give the `jit` only a sharding")
def a_layout():
    sharding = jax.device_put(0, jax.devices()[0]).sharding
    places = Format(Layout((0,)), sharding), sharding
    return on(row, *(jax.jit(lambda x: 2 * x, out_shardings=each) for each in places))


@advised("pass an array and return the new one")
def a_ref():
    def in_place(ref):
        ref[...] += 1
        return ref[...]

    before = jax.jit(in_place)
    return on(
        lambda n: jax.device_put(row(n)), lambda x: before(jax.new_ref(x)), jax.jit(lambda x: x + 1)
    )


@advised("turn that setting off")
def debugging():
    before, after = jitted(lambda x: x.sum(), lambda x: x.sum())
    return jax.debug_nans(True)(before), after


@advised("extend `buckets`", under=lambda: sb.install([8]), then=lambda: sb.install([8, 64]))
def a_short_ladder():
    return jitted(lambda x: x.sum(), lambda x: x.sum())


@advised("run the program with `python -m shapebuckets`", under=PLAIN, then=MODE, never="keep what")
def eager_padding_of_many_widths():
    return [lambda n, k=k: jnp.pad(row(4), (n, k - n))[:50] for k in (60, 61)]


def alternating(first, *others):
    """A jitted function's calls that take several kinds of argument, and calls that take one."""
    before, after = (jax.jit(lambda x: sum(map(jnp.sum, jax.tree.leaves(x)))) for _ in range(2))
    kinds = [first, *others]
    return lambda n: before(kinds[n % len(kinds)]), lambda _: after(first)


@advised("the same number of axes in every call", under=PLAIN)
def a_rank():
    return alternating(row(4), row(4)[None], row(4)[None, None])


@advised("`jax.device_put` x with one sharding", under=PLAIN)
def a_device():
    return alternating(*(jax.device_put(row(4), each) for each in jax.devices()[:3]))


@advised("pass the arrays of x, and build the rest inside", under=PLAIN)
def a_key_that_changes():
    (total,) = jitted(lambda x: sum(jax.tree.leaves(x)), make=lambda x: x)
    return lambda n: total({n: 1.0}), lambda _: total(1.0)


@advised("pass the part that changes as an ordinary argument", under=PLAIN)
def a_static_tuple():
    def scaled(x, k):
        return jnp.moveaxis(x, k[0], 0).sum() * (k[1] > 0)

    static, passed = jax.jit(scaled, static_argnums=1), jax.jit(lambda x, k: scaled(x, (0, k)))
    return lambda n: static(row(3), (0, n)), lambda n: passed(row(3), n)


@advised("set jax_default_matmul_precision once", under=PLAIN)
def a_setting():
    (total,) = jitted(lambda x: x @ x)
    precisions = "default", "high", "highest"
    return lambda n: jax.default_matmul_precision(precisions[n % 3])(total)(3), lambda _: total(3)


@advised("commit this line's arrays before its first run too", under=PLAIN)
def an_eager_line_after_a_restore():
    free, committed = jax.device_put(row(7)), jax.device_put(row(7), jax.devices()[0])
    return lambda n: jnp.arcsinh(committed if n % 2 else free), lambda _: jnp.arcsinh(committed)


@advised("reuse what solver builds for this line, or call it inside", under=PLAIN)
def a_function_that_a_library_builds():
    solve = in_a_library("def f(x): return jax.jit(lambda y: y.sum())(x)")
    return on(lambda _: row(3), solve, jax.jit(solve))


@advised("make options once and reuse it", under=PLAIN)
def an_object_that_a_library_is_given():
    solve = in_a_library("f = jax.jit(lambda y, options: y.sum(), static_argnums=1)")
    options = object()
    return lambda _: solve(row(3), object()), lambda _: solve(row(3), options)


@advised("pass `jnp.asarray(rate)`", under=PLAIN)
def a_float_that_equinox_takes_as_static():
    step = eqx.filter_jit(lambda x, rate: x * rate)
    return lambda n: step(row(3), n / 2), lambda n: step(row(3), jnp.asarray(n / 2))


@advised("keep what changed the same")
def a_dtype_that_a_library_is_given():
    solve, dtypes = in_a_library("f = jax.jit(lambda y: y.sum())"), ("f4", "i4", "f2")
    return lambda n: solve(np.ones(3, dtypes[n % 3])), lambda _: solve(np.ones(3, "f4"))


@advised("under `sb.bucketed()`, if it can be traced", under=PLAIN, never="lax.scan")
def a_length_that_a_library_is_given():
    solve = in_a_library("f = jax.jit(lambda y: y.sum())")
    return on(row, solve, sb.bucketed()(lambda x: solve(x)))


@advised("compute it with NumPy", under=PLAIN)
def a_value_that_is_computed_while_tracing():
    def weighted(library):
        def total(x):
            with jax.ensure_compile_time_eval():
                weights = library.arange(len(x), dtype="f4")
            return x @ weights

        return sb.bucketed({"x": "n"})(total)

    return on(row, weighted(jnp), weighted(np))


@advised("move the arrays to the device before the call")
def pinned_memory():
    pinned = jax.device_put(0, jax.devices()[0]).sharding.with_memory_kind("pinned_host")
    before, after = (
        jax.jit(lambda x: jax.device_put(x, jax.memory.Space.Device).sum()) for _ in "ab"
    )
    return lambda n: before(jax.device_put(row(n), pinned)), lambda n: after(row(n))


# Traces


@traced("avoid what makes solver warn or log there")
def a_warning_in_a_library():
    solve = in_a_library("def f(x, old): return (old and warnings.warn('old'), x.sum())[1]")
    return jitted(lambda x: solve(x, old=True), lambda x: solve(x, old=False))


@traced("write `x.shape[0]` for `len(x)`")
def a_length():
    return jitted(lambda x: x.sum() / len(x), lambda x: x.sum() / x.shape[0])


def with_the_window_passed():
    passed = jax.jit(lambda x, window: x * window)
    return lambda n: passed(row(n), np.hanning(n))


@traced("make it outside the function and pass it as an argument")
def an_array_that_numpy_makes():
    before = jax.jit(lambda x: x * np.hanning(len(x)))
    return lambda n: before(row(n)), with_the_window_passed()


@traced("make it outside the function and pass it as an argument")
def an_array_that_numpy_makes_from_a_shape():
    before = jax.jit(lambda x: x * np.hanning(x.shape[0]))
    return lambda n: before(row(n)), with_the_window_passed()


@traced("call SciPy outside the function, and pass the result")
def a_window_that_scipy_makes():
    before = jax.jit(lambda x: x * windows.get_window("hann", x.shape[0], fftbins=False))
    return lambda n: before(row(n)), with_the_window_passed()


@traced("`x.shape[0]` for `len(x)`", "then write `n ** 0.5`")
def the_root_of_a_length():
    return jitted(
        lambda x: x / math.sqrt(len(x)),
        lambda x: x / x.shape[0] ** 0.5,
    )


@traced("`x.shape[0]` for `len(x)`", "then write `math.floor(0.8 * n)`")
def a_share_of_a_length():
    return jitted(
        lambda x: x[: int(0.5 * len(x))].sum(),
        lambda x: x[: math.floor(0.5 * x.shape[0])].sum(),
    )


@traced("`x.shape[0]` for `len(x)`", "then scan over `jnp.arange(n)`")
def a_scan_of_a_length():
    return jitted(
        lambda x: lax.scan(lambda c, _: (c + 1, c), 0, length=len(x))[0],
        lambda x: lax.scan(lambda c, _: (c + 1, c), 0, jnp.arange(x.shape[0]))[0],
    )


@traced(retracing.OUTPUT)
def a_print():
    return jitted(lambda x: print("tracing") or x.sum(), lambda x: x.sum())


@traced(retracing.INPUT)
def a_clock():
    passed = jax.jit(lambda x, now: x.sum() * (now > 0))
    return on(row, jax.jit(lambda x: x.sum() * (time.time() > 0)), lambda x: passed(x, time.time()))


@traced(retracing.WRITES)
def a_list_that_grows():
    seen = []
    return jitted(lambda x: seen.append(1) or x.sum(), lambda x: x.sum())


@traced(retracing.MUCH_STATE)
def a_large_table():
    table, passed = np.ones(2**23 + 1, "f4"), jax.jit(lambda x, table: x.sum() * table[0])
    on_device = jax.device_put(table)
    return on(row, jax.jit(lambda x: x.sum() * table[0]), lambda x: passed(x, on_device))


@traced(retracing.TYPE_TEST)
def a_test_of_type():
    return jitted(
        lambda x: x.sum() * (type(x.shape[0]) is int),
        lambda x: x.sum() * isinstance(x.shape[0], int),
    )


@traced(retracing.CALLBACK)
def a_callback():
    return jitted(lambda x: jax.debug.callback(lambda _: None, x) or x.sum(), lambda x: x.sum())


@traced(retracing.SEVERAL_DEVICES, never="lax.scan")
def several_devices():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    functions = jax.jit(lambda x: x.sum()), sb.bucketed()(lambda x: x.sum())
    return on(lambda n: jax.device_put(np.stack([row(n)] * 2), sharding), *functions)


@traced(retracing.TRANSFORMED)
def an_eager_gradient():
    before, after = (jax.grad(jax.jit(lambda x: jnp.sin(x).sum())) for _ in range(2))
    return on(row, before, jax.jit(after))


@traced(retracing.NEW_FUNCTION)
def a_new_function():
    return on(row, lambda x: jax.jit(lambda x: x.sum())(x), jax.jit(lambda x: x.sum()))


@traced(retracing.EAGER_BODY)
def an_eager_loop():
    def doubled(x):
        return lax.fori_loop(0, 3, lambda _, y: 2 * y, x)

    return on(row, doubled, jax.jit(doubled))


@traced(retracing.PIECES)
def many_pieces():
    return on(lambda n: [jax.device_put(row(3))] * n, jnp.stack, np.stack)


@traced(retracing.CLEARED)
def traces_that_are_cleared():
    (total,) = jitted(lambda x: x.sum())
    return lambda n: jax.clear_caches() or total(n), total


@traced("write `x.shape[0]` for `len(x)`", under=PLAIN)
def a_length_in_a_bucketed_function():
    functions = (lambda x: x.sum() / len(x), lambda x: x.sum() / x.shape[0])
    return on(row, *map(sb.bucketed({"x": "n"}), functions))


def total_of(field):
    return sum(getattr(each, field) for each in sb.compile_report())


@pytest.mark.filterwarnings("ignore:old", "ignore::shapebuckets.CacheWarning")
@pytest.mark.parametrize(("case", "phrases", "under", "then", "ends", "never"), CASES)
def test_following_a_fix_ends_the_loss(case, phrases, under, then, ends, never):
    before, after = case()
    with under():
        expected = {n: before(n) for n in EARLY}
    report = [each for each in sb.compile_report() if each.needs_action]
    fixes = " ".join(each.fix for each in report)
    assert [phrase for phrase in phrases if phrase not in fixes] == [], sb.compile_report()
    assert never not in fixes
    assert ends != "traces" or all(each.traced for each in report)

    with then():
        results = {n: after(n) for n in EARLY}
        settled = total_of(ends)
        for n in LATE:
            after(n)
    assert total_of(ends) == settled, sb.compile_report()
    for n in EARLY:
        np.testing.assert_allclose(results[n], expected[n], rtol=1e-4)


def test_what_a_length_hides_is_named_once_it_is_gone():
    def first(x):
        n = len(x)
        return x * np.hanning(n) / math.sqrt(n)

    def second(x):
        n = x.shape[0]
        return x * np.hanning(n) / math.sqrt(n)

    def third(x, window):
        return x * window / math.sqrt(x.shape[0])

    def last(x, window):
        return x * window / x.shape[0] ** 0.5

    def follow(function, *makers):
        f = jax.jit(function)
        with sb.install():
            return only_fix(lambda: [f(*(make(n) for make in makers)) for n in (*EARLY, *LATE)])

    fix, before = follow(first, row)
    assert "`x.shape[0]` for `len(x)`" in fix
    assert "the next run will name it" in fix
    assert "make it outside the function" in follow(second, row)[0]
    assert "write `n ** 0.5`" in follow(third, row, np.hanning)[0]
    assert follow(last, row, np.hanning)[1].traces < before.traces / 3


@pytest.mark.parametrize("is_decorated", [False, True])
def test_finer_buckets_fit_in_memory(is_decorated):
    def cube(x):
        return jnp.sort(x[:, None, None] * x[:, None] * x, axis=0).max()

    def under(buckets):
        f = sb.bucketed({"x": "n"}, buckets=buckets)(cube) if is_decorated else jax.jit(cube)
        with PLAIN() if is_decorated else sb.install(buckets):
            return only_fix(lambda: [np.testing.assert_equal(float(f(row(n))), 8) for n in EARLY])

    with warnings.catch_warnings(action="ignore"):
        fix, coarse = under([2**17])  # no process can address 2**53 bytes
    assert "out of memory" in fix
    assert "`sb.PowersOfTwo(min=1, steps=4)`" in fix
    jax.clear_caches()
    fix, fine = under(sb.PowersOfTwo(min=1, steps=4))
    assert "out of memory" not in fix
    assert fine.count <= 3 < len(EARLY) <= coarse.count


# Padding and transfers


def attention(x):
    return jax.nn.softmax(x @ x.T) @ x


def only_fix(run):
    """The costliest row's fix, and the whole report."""
    ledger._entries.clear()
    run()
    return sb.compile_report()[0].fix, sb.compile_report()


def test_finer_buckets_lose_less_to_padding():
    def under(buckets):
        f = sb.bucketed({"x": "n, _"}, buckets=buckets)(attention)
        return *only_fix(lambda: [f(np.ones((100, 64), "f4")) for _ in range(20)]), f.stats()

    fix, wide, wide_stats = under(sb.Multiples(1024))
    assert "`buckets=sb.PowersOfTwo(min=1, steps=4)`" in fix
    fix, fine, fine_stats = under(sb.PowersOfTwo(min=1, steps=4))
    assert fine.padding_seconds < wide.padding_seconds / 50
    assert (fix, fine_stats.waste < 0.2, wide_stats.waste > 0.9) == ("", True, True)


def test_the_mode_loses_less_to_padding_with_no_ladder():
    def under(buckets):
        f = jax.jit(lambda x: attention(x))
        with sb.install(buckets):
            return only_fix(lambda: [f(np.ones((n, 64), "f4")) for n in range(100, 120)])

    fix, wide = under([1024])
    assert "give the mode finer `buckets`, or none" in fix
    fix, chosen = under(None)
    assert chosen.padding_seconds < wide.padding_seconds / 10
    assert fix.startswith("none is needed")


def test_results_that_keep_their_padding_are_not_copied():
    def under(returns):
        f = sb.bucketed({"x": "n"}, returns=returns)(lambda x: x + 1)

        def run():
            x = np.zeros(2**20 - 9, "f4")
            for _ in range(80):
                x = f(x)
            assert np.asarray(x)[0] == 80

        return only_fix(run)

    fix, copied = under("jax")
    assert '`returns="padded"`' in fix
    assert under("padded")[1].transfer_seconds < copied.transfer_seconds / 10


def test_an_argument_that_is_padded_once_is_not_copied_again():
    def passing(x):
        f = sb.bucketed({"x": "n"})(lambda x: x.sum())
        return only_fix(lambda: [f(x) for _ in range(120)])

    x = np.zeros(2**20 - 9, "f4")
    fix, copied = passing(x)
    assert "wrap it in `sb.Padded`" in fix
    assert "returns" not in fix
    assert passing(sb.Padded(x, "n"))[1].transfer_seconds < copied.transfer_seconds / 10


def test_one_jitted_call_is_cheaper_to_hand_over_than_many_eager_ones():
    def line(x):
        return jnp.tanh(jnp.abs(x * x + x) - x)

    def under(f):
        with sb.install():
            return only_fix(lambda: [f(jax.device_put(row(n))) for n in range(100, 600)])

    fix, eager = under(line)
    assert "jit the function around this line" in fix
    assert under(jax.jit(line))[1].transfer_seconds < eager.transfer_seconds / 3


def test_arrays_that_are_too_large_to_pad_need_nothing(monkeypatch):
    monkeypatch.setattr(chooser, "_LONGEST_RUN", 0)
    (total,) = jitted(lambda x: x.sum())
    with sb.install():
        fix, report = only_fix(lambda: [total(n) for n in range(9, 14)])
    assert fix.startswith("none is needed: padding would cost more")
    assert not report[0].needs_action


def test_a_line_that_the_mode_buckets_is_not_told_to_use_the_decorator():
    with sb.install():
        for n, dtype in zip(range(20, 28), itertools.cycle(["f4", "i4"])):
            jnp.negative(np.ones(n, dtype))
    assert sb.compile_report()[0].fix.startswith("none is needed: the mode buckets this line")


def test_traces_that_only_a_library_could_save_need_nothing():
    solve = in_a_library("f = jax.jit(lambda y: y.sum() / len(y))")
    with sb.install():
        fix, report = only_fix(lambda: [solve(row(n)) for n in EARLY])
    assert fix == "none is needed: only a change in solver would save the traces"
    assert "inside the library solver" in report[0].traced


def test_lengths_that_vary_in_too_many_ways_are_padded_to_a_few_shapes(monkeypatch, compiles):
    for module in family, shortcut:
        monkeypatch.setattr(module, "MOST_LENGTHS", 1)
    (total,) = jitted(lambda xs: xs[0].sum() + xs[1].sum(), make=lambda xs: xs)
    pairs = [(row(n), row(n * n % 23 + 9)) for n in EARLY]
    with sb.install():
        assert "pad the inputs to a few shapes" in only_fix(lambda: [*map(total, pairs)])[0]
        compiles.clear()
        [total([np.pad(x, (0, 64 - len(x))) for x in pair]) for pair in pairs]
    assert len(compiles) == 1


def test_what_a_forbidden_compile_advises_lets_the_block_pass():
    bucketed, plain = sb.bucketed({"x": "n"})(lambda x: x.sum()), jax.jit(lambda x: x.sum())
    for f, fix, follow in (
        (bucketed, "call its `warmup`", lambda: bucketed.warmup(row(3), max_sizes={"n": 9})),
        (plain, "run it once before the block", lambda: plain(row(9))),
    ):
        with pytest.raises(sb.CompileForbiddenError, match=fix), sb.no_compiles():
            f(row(9))
        follow()
        with sb.no_compiles():
            f(row(9))


def test_one_empty_array_is_not_given_as_the_cause_of_a_lines_compiles():
    (total,) = jitted(lambda x: x.sum())
    with sb.install():
        fix, _ = only_fix(lambda: [total(n) for n in (9, 10, 0, 11, 12)])
    assert fix.startswith("none is needed: the mode buckets this line")
