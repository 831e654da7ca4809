"""Each fix that the page advises, followed to the letter: the answers stay, and the compiles end.

A case returns the program as it was, and as it is once the advice has been followed. Each is a
function of a number that changes from call to call.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets._observe import ledger
from shapebuckets._observe.dashboard.finder import finder

EARLY, LATE = range(17, 22), range(22, 27)  # all in one bucket
CASES = []


def advised(*phrases):
    return lambda case: CASES.extend([pytest.param(case, phrases, id=case.__name__)])


def row(n):
    return np.arange(n, dtype="f4")


def total(x):
    return x.sum()


def scaled(x, k):
    return x.sum() * k


def on(function, arguments):
    return lambda n: function(*arguments(n))


@advised("replace the `jit` of total", "`sb.bucketed()`")
def a_length():
    return [on(f, lambda n: [row(n)]) for f in (jax.jit(total), sb.bucketed()(total))]


@advised("run the program with `python -m shapebuckets`")
def a_length_under_the_mode():
    before = on(jax.jit(lambda x: x.mean()), lambda n: [row(n)])
    again = on(jax.jit(lambda x: x.mean()), lambda n: [row(n)])
    return before, sb.install, again


@advised("move this line into a function under `sb.bucketed()`")
def an_eager_line():
    def line(x):
        return jnp.sinh(x / 30).max()

    return [on(f, lambda n: [row(n)]) for f in (line, sb.bucketed()(line))]


@advised("use `jax.device_put`")
def an_array_from_the_host():
    return [on(f, lambda n: [row(n).astype("i2")]) for f in (jnp.asarray, jax.device_put)]


@advised("call total", "inside a function under `sb.bucketed()`")
def a_pmap():
    mapped = jax.pmap(total)
    functions = mapped, sb.bucketed()(lambda x: mapped(x))
    return [on(f, lambda n: [np.stack([row(n)] * 2)]) for f in functions]


@advised('`sb.bucketed(size_argnames="k")`')
def a_static_size():
    def count(k):
        return jnp.arange(k).sum()

    return jax.jit(count, static_argnames="k"), sb.bucketed(size_argnames="k")(count)


@advised("make k an ordinary argument")
def a_static_float():
    functions = jax.jit(scaled, static_argnames="k"), jax.jit(scaled)
    return [on(f, lambda n: [row(3), n / 2]) for f in functions]


@advised("define and jit <lambda>", "once")
def a_new_function():
    return lambda n: jax.jit(lambda x: scaled(x, n))(row(3)), on(
        jax.jit(scaled), lambda n: [row(3), n]
    )


@advised("give its class `__eq__` and `__hash__`")
def a_new_static_object():
    class Options:
        pass

    @dataclasses.dataclass(frozen=True)
    class Comparable:
        pass

    f = jax.jit(lambda x, options: x.sum(), static_argnames="options")
    return lambda _: f(row(3), Options()), lambda _: f(row(3), Comparable())


@advised("define the body once")
def a_new_loop_body():
    def loop(n):
        return jax.lax.fori_loop(0, 3, lambda _, x: x + n, row(2))

    return loop, jax.jit(loop)


@advised("stack the arrays of xs into one")
def a_list():
    stacked = sb.bucketed()(lambda xs: xs.sum(0))
    before = on(jax.jit(lambda xs: sum(xs)), lambda n: [[row(2)] * n])
    return before, lambda n: stacked(np.stack([row(2)] * n))


@advised("convert x to one dtype")
def a_dtype():
    f, dtypes = jax.jit(lambda x: x.max()), ["i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"]
    return lambda n: f(row(3).astype(dtypes[n % 8])), lambda _: f(row(3))


@advised("decorate it once")
def a_new_decorator():
    once = sb.bucketed({"x": "n"})(total)
    return lambda n: sb.bucketed({"x": "n"})(total)(row(n)), lambda n: once(row(n))


@advised("name the axis of x that varies in `dims`")
def an_axis_that_is_not_named():
    functions = (sb.bucketed({"x": dims})(total) for dims in ("n, _", "n, m"))
    return [on(f, lambda n: [np.ones((3, n))]) for f in functions]


@advised("move it to `size_argnames`")
def a_static_size_of_a_bucketed_function():
    options = {"static_argnames": "k"}, {"size_argnames": "k"}
    functions = (sb.bucketed({"x": "n"}, **each)(scaled) for each in options)
    return [on(f, lambda n: [row(3), n]) for f in functions]


@advised("range(n)", "`lax.fori_loop`")
def a_python_loop():
    def unrolled(x):
        return sum(x[i] for i in range(len(x)))

    def rolled(x):
        return jax.lax.fori_loop(0, x.shape[0], lambda i, so_far: so_far + x[i], 0.0)

    return [on(sb.bucketed({"x": "n"})(f), lambda n: [row(n)]) for f in (unrolled, rolled)]


@advised("write `x.shape[0]` for `len(x)`")
def an_eager_fallback():
    functions = (
        lambda x: jnp.cumsum(x).sum() / len(x[x > 3]),
        lambda x: jnp.cumsum(x).sum() / x[x > 3].shape[0],
    )
    return [on(sb.bucketed({"x": "n"})(f), lambda n: [row(n)]) for f in functions]


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
@pytest.mark.parametrize(("case", "phrases"), CASES)
def test_following_it_ends_the_compiles(case, phrases, compiles, monkeypatch, request):
    monkeypatch.setattr(ledger, "_entries", {})
    before, *set_up, after = case()
    expected = [before(n) for n in (*EARLY, *LATE)]
    advice = " ".join(row["fix"] for row in finder(600)["rows"] if row["needs"] == "edit").lower()
    assert [phrase for phrase in phrases if phrase.lower() not in advice] == [], advice

    jax.clear_caches()
    ledger._entries.clear()
    request.addfinalizer(sb.uninstall)
    for step in set_up:
        step()
    results = [*map(after, EARLY)]
    compiles.clear()
    results += map(after, LATE)
    assert compiles == []
    assert [row for row in finder(600)["rows"] if row["needs"] == "edit"] == []
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)
