"""Functions that need a size as a real int."""

import dataclasses
import gc
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, metric, normal, run_python
from jax import lax

import shapebuckets as sb
from shapebuckets._engine.compiling import background
from shapebuckets._engine.routing import router
from shapebuckets._sizes.formulas import Formulas


def mean(x):
    return x.sum() / len(x)


def held_out(x):
    cut = int(0.8 * len(x))
    return x[:cut].mean(), x[cut:] - jnp.arange(len(x) - cut)


def accumulated(x):
    total = jax.new_ref(jnp.zeros(()))
    lax.fori_loop(0, 3, lambda _, __: total.__setitem__(..., total[...] + 1), None)
    total[...] += mean(x)
    return total[...]


KEYS = [*map(jax.random.key, range(17))]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Counted:
    values: jax.Array
    count: int = dataclasses.field(metadata={"static": True})


NEED_AN_INT = {
    "len": mean,
    "int": held_out,
    "math": lambda x: x / math.sqrt(x.shape[0]) + math.log(x.shape[0]),
    "window": lambda x: x * np.hanning(x.shape[0]),
    "causal table": lambda x: np.tril(np.ones((len(x), len(x)))) @ x,
    "pairs": lambda x: jnp.subtract(*(x[i] for i in np.triu_indices(len(x), 1))),
    "table in a loop": lambda x: lax.fori_loop(0, 2, lambda _, v: v * np.arange(len(v)), x),
    "dtypes": lambda x: (x.astype(jnp.bfloat16) * len(x), jnp.int8(len(x)), len(x) > 12, len(x)),
    "set": lambda x: x * {10: 2.0, 16: 3.0}.get(x.shape[0], 1.0),
    "interp": lambda x: jnp.interp(jnp.array([-0.5, 0.1]), jnp.sort(x), x),
    "searchsorted": lambda x: jnp.searchsorted(jnp.sort(x), x),
    "unique": lambda x: jnp.unique(jnp.round(x), size=len(x), fill_value=9, return_counts=True),
    "choice": lambda x: jax.random.choice(jax.random.key(1), x, (len(x) // 2,), replace=False),
    "wrap": lambda x: jnp.pad(x, 2, mode="wrap"),
    "scan length": lambda x: lax.scan(lambda c, _: (c + 1, c), x[0], length=len(x), unroll=True),
    "custom derivative": lambda x: jax.grad(lambda v: mean(jax.nn.relu(v)) ** 2)(x),
    "solve": lambda x: jnp.linalg.solve(np.eye(len(x)) * len(x) + jnp.outer(x, x), x),
    "checkpoint": lambda x: jax.grad(jax.checkpoint(mean, policy=lambda *_, **__: False))(x),
    "reduce": lambda x: lax.reduce(x / len(x), 0.0, lambda a, b: jnp.hypot(a, b), (0,)),
    "reference": accumulated,
    "key": lambda x: x + jax.random.normal(KEYS[len(x)], x.shape),
    "metadata": lambda x: Counted(x * 2, x.shape[0]),
}
GUESSED_AT_ONCE = {"len", "math", "window", "causal table", "scan length", "solve", "metadata"}


@pytest.mark.parametrize("name", NEED_AN_INT)
def test_a_guess_and_two_more_compiles_serve_every_size_of_a_bucket(name):
    function = NEED_AN_INT[name]
    f = masked(function)
    results = {n: f(normal(n)) for n in (11, *range(9, 17))}
    assert f.explain(normal(12)).method == "template"
    assert f.stats().compiles <= (1 if name in GUESSED_AT_ONCE else 3)
    for n in (9, 10, 16):
        assert_same(results[n], jax.jit(function)(normal(n)))


def test_a_new_size_costs_one_trace_and_a_known_size_none(compiles):
    f = masked(mean, name="template")
    f(normal(20))
    before = f.stats().traces
    for n in (17, 25, 32, 25, 17, 20):
        f(normal(n)), f(jax.device_put(normal(n)))
    assert f.stats().traces - before == 3
    assert metric("traces_total", function="template") == f.stats().traces
    assert (len(compiles), f.stats().methods["template"], f.stats().fallbacks) == (1, 13, 0)


def test_later_buckets_compile_once_and_the_padding_never_shows():
    f = masked(held_out)
    for n in range(5, 129):
        f(normal(n))
    assert f.stats().compiles <= 5 + 2
    sb.check(f, [(normal(n),) for n in (1, 2, 7, 40)])


@pytest.mark.parametrize(
    "at_14",
    [
        lambda x: -x,
        lambda x: x + 2,
        lambda x: x[:-1] + 1,
        lambda x: x + np.float32(-0.0),
        lambda x: (x + 1).astype(int),
        lambda x: (x + 1, x),
    ],
)
def test_a_size_that_python_treats_differently_is_never_extrapolated(at_14):
    def function(x):
        return at_14(x) if len(x) == 14 else x + 1

    f = masked(function)
    for n in (9, 14, 15, 14):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))


def test_an_axis_is_not_a_size():
    def function(x):
        return jnp.cumsum(jnp.outer(x, x + 1), axis=len(x) % 2) ** (2 + len(x) % 2)

    f = masked(function)
    for n in range(9, 15):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))
    assert f.stats().compiles == 2


def test_each_stride_has_a_template():
    f = masked(lambda x: x[:: len(x) // 12])
    for n in (20, 17, 24, 31, 23):
        assert f(np.arange(n)).tolist() == [*range(0, n, n // 12)]
    assert f.stats().compiles <= 3


def test_a_length_that_is_sometimes_broadcast():
    def function(x):
        return lax.add(x, x[: 1 if len(x) % 2 else len(x)])

    f = masked(function)
    for n in (10, 11, 12, 13):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))


def test_several_dimensions_and_a_given_size():
    def function(x, y, k):
        return jnp.outer(x, y).ravel()[: int(k / 2)] / len(x), jnp.append(x, y) * np.sqrt(len(y))

    f = masked(function, {"x": "n", "y": "m"}, size_argnames="k")
    for n, m, k in ((9, 9, 9), (16, 10, 12), (10, 16, 16), (13, 13, 11)):
        call = normal(n), normal(m), k
        assert_same(f(*call), jax.jit(function, static_argnums=2)(*call))
    assert f.stats().compiles <= 3


@pytest.mark.parametrize("on_miss", ["compile", "borrow"])
def test_one_dimension_of_two_may_be_empty(on_miss):
    def function(x, y):
        return lax.concatenate([x, y], 0)[::-1] / len(y), lax.cumsum(x)

    f = masked(function, {"x": "n", "y": "m"}, on_miss=on_miss)
    for n in (12, 0, 11):
        assert_same(f(normal(n), normal(12)), jax.jit(function)(normal(n), normal(12)))


def test_a_function_that_keeps_state_sees_only_the_sizes_that_were_passed():
    seen = []

    def function(x):
        seen.append(len(x))
        return x * max(seen)

    f = masked(function)
    assert [int(f(np.ones(n))[0]) for n in (10, 13, 11, 9, 10)] == [10, 13, 13, 13, 10]
    assert (seen, f.stats().compiles) == ([10, 13, 11, 9], 1)


def test_a_scratch_buffer_that_is_reused_between_traces():
    scratch = np.zeros(4096, np.float32)

    def function(x):
        scratch[:] = len(x)
        return x + jnp.asarray(scratch).mean()

    f = masked(function)
    assert [int(f(np.zeros(n))[0]) for n in (10, 12, 10, 15)] == [10, 12, 10, 15]


def test_a_closed_over_array_that_is_donated_and_replaced():
    state = {"scale": jnp.ones(3)}
    f = masked(lambda x: mean(x) * state["scale"])
    f(np.ones(9))
    state["scale"] = jax.jit(jnp.negative, donate_argnums=0)(state["scale"])
    assert f(np.ones(10)).tolist() == [-1, -1, -1]


def test_python_that_compiles_by_itself_is_counted_and_named_once(compiles):
    table = jnp.arange(977.0)

    def function(x):
        with jax.ensure_compile_time_eval():
            front = table[: len(x)]
        return x * front

    f = masked(function)
    f(normal(20))
    compiles.clear()
    with pytest.warns(sb.CacheWarning, match=r"front = table\[: len\(x\)\]") as caught:
        results = [f(np.ones(n, np.float32)) for n in (27, 28)]
    assert (len(caught), len(compiles), f.stats().compiles) == (1, 2, 3)
    assert results[1].tolist() == [*range(28)]


def test_a_function_that_rejects_most_sizes():
    def function(x):
        assert len(x) % 4 == 0, "four at a time"
        return x.reshape(4, -1).sum(1) / len(x)

    f = masked(function)
    for n in (20, 28, 24):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))
    with pytest.raises(AssertionError, match="four at a time"):
        f(normal(21))


def test_a_free_size_that_outgrows_its_capacity():
    def function(x):
        return jnp.arange(500 if len(x) == 14 else len(x) % 5 + 2) + x[0]

    f = masked(function)
    for n in (9, 14, 10):
        assert_same(f(normal(n)), jax.jit(function)(normal(n)))


def test_a_program_that_changes_with_the_size_falls_back_and_names_the_line():
    def function(x):
        return x ** len(x)

    f = sb.bucketed({"x": "n"})(function)
    with pytest.warns(sb.FallbackWarning, match=r"changing program at .*x \*\* len\(x\)"):
        assert [f(np.full(n, -1.0))[0] for n in range(9, 14)] == [-1, 1, -1, 1, -1]


@pytest.mark.parametrize("name", ["int", "window", "dtypes", "key", "metadata"])
def test_map_batches_examples_of_different_sizes(name):
    f, xs = masked(NEED_AN_INT[name]), [normal(n) for n in (9, 16, 12, 9, 13)]
    assert_same(f.map(sb.each(xs)), [jax.jit(NEED_AN_INT[name])(x) for x in xs])
    assert f.stats().compiles <= (1 if name in GUESSED_AT_ONCE else 3)


def test_after_warm_up_nothing_compiles_though_python_branches_on_one_size(compiles):
    def function(x):
        assert len(x) > 2
        return held_out(-x if len(x) == 27 else x)

    f = masked(function, on_miss="raise")
    f.warmup(sb.each([normal(5)]), max_sizes={"n": 32}, max_batch=2)
    compiles.clear()
    results = {n: f(normal(n)) for n in range(3, 33)}
    f.map(sb.each([normal(18), normal(30)]), max_batch=2)
    assert compiles == []
    assert_same(results[27], jax.jit(function)(normal(27)))
    with pytest.raises(sb.CompileForbiddenError):
        f(normal(33))


def test_forbidding_compiles_allows_the_trace_of_a_new_size():
    f = masked(mean, on_miss="raise", buckets=[2000])
    f.warmup(normal(5), max_sizes={"n": 2000})
    before = f.stats().traces
    with jax.no_tracing(True):
        assert f(np.ones(1234, np.float32)) == pytest.approx(1)
    assert (before < 30, f.stats().traces - before) == (True, 1)


def test_it_borrows_a_larger_bucket():
    f = masked(mean, on_miss="borrow", name="borrowing template")
    f(normal(100))
    assert_same(f(normal(20)), jax.jit(mean)(normal(20)))
    background.wait()
    f(normal(21))
    assert (metric("borrows_total", function="borrowing template"), f.stats().hits) == (1, 1)


def test_a_padded_value_grows_through_it():
    f = masked(lambda x: jnp.append(x, len(x)), returns="padded", donate_argnames="x")
    x = sb.Padded(np.arange(5), "n")
    for _ in range(25):
        x = f(x)
    assert (np.asarray(x).tolist(), x.capacity) == (list(range(30)), (32,))
    assert f.stats().compiles == 3


def test_a_restart_loads_it_from_disk(tmp_path):
    program = """
        import sys, numpy as np, shapebuckets as sb, prometheus_client
        sb.enable_disk_cache(sys.argv[1])
        f = sb.bucketed({"x": "n"}, name="f")(lambda x: x[1:].sum() / len(x))
        result = f(np.ones(int(sys.argv[2])))
        value = prometheus_client.REGISTRY.get_sample_value
        print(f"{result:.2f}", value("shapebuckets_disk_hits_total", {"function": "f"}))
    """
    said = [run_python(program, tmp_path, n).stdout.split() for n in (20, 27)]
    assert said == [["0.95", "0"], ["0.96", "1"]]


def test_what_is_kept_for_each_size_is_bounded(monkeypatch):
    monkeypatch.setattr(router, "_MOST_KEPT_BYTES", 200_000)
    f = masked(NEED_AN_INT["causal table"])
    f(normal(65))
    (signature,) = f._engine.router.signatures
    first = weakref.ref(next(iter(signature.instances.values())).constants[0])
    for n in range(66, 90):
        f(normal(n))
    gc.collect()
    assert (first(), len(signature.instances) < 4, f.stats().compiles) == (None, True, 1)
    np.testing.assert_allclose(f(normal(65)), normal(65).cumsum(), atol=1e-4)


def test_formulas_are_found_or_else_the_number_is_free():
    ns, ms = (9, 10, 11, 16), (5, 8, 6, 7)
    formulas = Formulas({"n": ns, "m": ms})

    def found(function):
        return str(formulas.of(tuple(map(function, ns, ms))))

    assert found(lambda n, m: 7) == "7"
    assert found(lambda n, m: 2 * n + 1) == "2*n + 1"
    assert found(lambda n, m: 3 * n * m) == "3*m*n"
    assert found(lambda n, m: n + m - 1) == "m + n - 1"
    assert found(lambda n, m: int(0.8 * n)) == "$0"
    assert found(lambda n, m: n - int(0.8 * n)) == "-$0 + n"
