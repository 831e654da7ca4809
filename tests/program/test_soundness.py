"""What a bucketed function must never do to the program around it."""

import fractions
import gc
import os
import queue
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, run_python
from jax import lax

import shapebuckets as sb

pytestmark = pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")


def ramp(n):
    return np.arange(1, n + 1, dtype=np.float32)


@pytest.mark.parametrize("body", [jnp.mean, lambda x: x.sum() / len(x), lambda x: x[x > 0].sum()])
def test_what_another_thread_stores_during_a_trace_stays(body):
    inbox, log = queue.Queue(), {}

    def deliver():
        inbox.put(len(log))
        log[len(log)] = "sent"

    def function(x):
        (courier := threading.Thread(target=deliver)).start()
        courier.join()
        return body(x)

    f = sb.bucketed({"x": "n"})(function)
    f(ramp(20)), f(ramp(21)), f(ramp(40))
    assert [*inbox.queue] == [*log] == [*range(f.stats().traces)]


@pytest.mark.parametrize("returns", ["jax", "padded"])
@pytest.mark.parametrize("body", [jnp.cumsum, lambda x: x / len(x), lambda x: x * sum(x)])
def test_python_runs_only_at_the_sizes_that_were_passed(body, returns):
    seen = []
    f = sb.bucketed({"x": "n"}, returns=returns)(lambda x: seen.append(x.size + 0) or body(x))
    for n in (0, 20, 23):
        assert type(f(ramp(n))) is (sb.Padded if returns == "padded" else type(jnp.ones(1)))
    assert {*seen} == {0, 20, 23}


def either(test):
    return lambda x, y: x.sum() * (2 if test(x, y) else 3) + y.sum()


@pytest.mark.parametrize(
    "function",
    [
        either(lambda x, y: type(x.size).__name__ == "int"),
        either(lambda x, y: jax.typeof(x) == jax.typeof(y)),
        either(lambda x, y: jax.typeof(x[1:]) == jax.typeof(y)),
        either(lambda x, y: jax.typeof(x) == jax.typeof(jnp.ones(13))),
        either(lambda x, y: x.shape[0] is y.shape[0]),
        lambda x, y: x[(k := 1 + (type(x.size) is int)) : k + 2],
        lambda x, y: (jnp.sin if type(x.size) is int else jnp.cos)(x),
        lambda x, y: lax.fori_loop(0, x.size, lambda _, c: c + (type(x.size) is int), 0),
        lambda x, y: jax.grad(lambda x: x[(type(x.size) is int) :: 2].sum())(x),
    ],
)
def test_a_test_that_asks_the_symbol_nothing(function):
    f = masked(function, {"x": "n", "y": "m"})
    for n, m in ((10, 14), (11, 11), (12, 11), (13, 9), (15, 10)):
        assert_same(f(ramp(n), ramp(m)), jax.jit(function)(ramp(n), ramp(m)))


def test_only_the_sizes_that_differ_leave_the_symbolic_trace():
    f = masked(either(lambda x, y: jax.typeof(x) == jax.typeof(y)), {"x": "n", "y": "m"})
    methods = [f.explain(ramp(n), ramp(m)).method for n, m in ((9, 10), (11, 11), (12, 13))]
    assert methods == ["symbolic", "template", "symbolic"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[1:], x[::-2], x[-1], jnp.roll(x, x.size // 2), x.at[:2].set(0)),
        jax.grad(lambda x: x[1:] @ x[:-1] + x[::-2].mean() + x[-1]),
        lambda x: lax.fori_loop(1, x.size, lambda i, c: c + x[i] / x.size, 0.0),
        lambda x: jnp.arange(2, x.size, 3) * jnp.linspace(0, 1, x.size)[0],
    ],
)
def test_jaxs_other_spellings_for_a_symbol_are_no_difference(function):
    f = masked(function)
    assert {f.explain(ramp(n)).method for n in (3, 8, 9, 100, 70_000)} == {"symbolic"}


def test_a_trace_is_checked_once_in_each_bucket():
    f = masked(jnp.mean, {"a": "n"})
    counts = [f(ramp(n)) and f.stats().traces for n in (9, 10, 16, 17, 18, 11)]
    assert counts == [2, 2, 2, 3, 3, 3]


def test_a_random_draw_made_while_tracing():
    def drawing(generator):
        return lambda x: x * generator.random(len(x), np.float32)

    ours, theirs = (wrap(drawing(np.random.default_rng(1))) for wrap in (masked, jax.jit))
    for n in (20, 21, 20, 25):
        assert_same(ours(ramp(n)), theirs(ramp(n)))


@pytest.mark.parametrize("shape", [(), (3,), (20_000,)])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_array_that_is_filled_again_after_its_trace(shape, wrap):
    scratch = np.ones(shape, np.float32)
    f = masked(lambda x: wrap(lambda x: x.sum() * scratch)(x))
    f.explain(ramp(4))  # it is traced now, and compiled later
    scratch[...] = 7
    assert (f(ramp(4)) == 10).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, k: x.mean() * k,
        lambda x, k: x[k : k + 1].sum() * k,
        lambda x, k: jax.pure_callback(lambda v: v * k, x[0], x[0]),
    ],
)
def test_a_global_that_changes_is_seen_in_a_new_bucket_and_after_clearing(use):
    settings = {"k": 1}
    f = masked(lambda x: use(x, settings["k"]))
    assert f(np.ones(4, "f4")) == 1
    settings["k"] = 2
    assert [f(np.ones(n, "f4")) for n in (4, 40, 5)] == [1, 2, 2]
    settings["k"] = 3
    jax.clear_caches()
    assert f(np.ones(4, "f4")) == 3


def doubled(value):
    """It never ends if the value is not positive."""
    return lax.while_loop(lambda v: v < 100, lambda v: 2 * v, value)


def after_a_test_of_a_size(x):
    kept = x[x > 0]
    return doubled(kept.sum()) if kept.size else jnp.float32(0)


def in_a_branch(x):
    return lax.cond(x.max() > 0, doubled, jnp.negative, x.max())


def in_another_loop(x):
    return lax.while_loop(lambda v: v > 0, lambda v: 100 - doubled(v), x.max())


def to_a_size_that_overflows(x):
    total = jnp.cumsum(jnp.ones(k := abs(x).sum().astype(int)))
    return lax.while_loop(lambda i: total[i] < k, lambda i: i + 1, 0)


@pytest.mark.parametrize(
    "function", [after_a_test_of_a_size, in_a_branch, in_another_loop, to_a_size_that_overflows]
)
def test_a_loop_stops_where_its_results_will_be_thrown_away(function):
    xs = [ramp(5), -ramp(6), 3 * ramp(7)]
    expected = [function(jnp.asarray(x)) for x in xs]
    assert_same([*map(masked(function), xs)], expected)
    assert_same(masked(function).map(sb.each(xs)), expected)


def test_the_eager_fallback_traces_loops_as_eager_jax_does():
    def function(x):
        return lax.fori_loop(0, 3, lambda i, c: c + ~(i == 0) * x[i], 0.0) / len(x[x > 0])

    assert_same(sb.bucketed({"x": "n"})(function)(ramp(4)), function(jnp.asarray(ramp(4))))


@jax.custom_batching.custom_vmap
def negated_in_a_batch(x):
    return x


negated_in_a_batch.def_vmap(lambda _size, _batched, x: (-x, True))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.rng_bit_generator(jnp.full(4, x[0], np.uint32), (2,))[1],
        lambda x: negated_in_a_batch(x[0]),
    ],
)
def test_map_gives_what_a_loop_would_where_vmap_does_not(function):
    xs = [ramp(n) * n for n in (5, 6, 7, 8)]
    assert_same(masked(function).map(sb.each(xs)), [*map(jax.jit(function), xs)])


def test_a_ref_is_updated_by_calls_alone(compiles):
    def add_mean(total, x):
        total[...] += x.mean()

    f, total = masked(add_mean), jax.new_ref(jnp.zeros(()))
    f.warmup(total, ramp(3), max_sizes={"n": 16})
    sb.check(f, [(total, ramp(5))])
    compiles.clear()
    f(total, ramp(3)), f(total, ramp(11)), f.map(total, sb.each([ramp(5), ramp(7)]))
    assert compiles == []
    assert total[...] == 2 + 6 + 3 + 4


def test_warm_up_threads_take_turns_to_read_a_ref(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    f, scale = masked(lambda scale, x: x * scale[...]), jax.new_ref(jnp.float32(2))
    for _ in range(40):  # once all is compiled, the threads reach the ref together
        f.warmup(scale, ramp(3), max_sizes={"n": 64})
    assert_same(f(scale, ramp(3)), jnp.asarray(ramp(3) * 2))


@pytest.mark.parametrize(
    "add_up",
    [
        jnp.sum,
        lambda x: x.mean() * float(len(x)),
        lambda x: x[x > 0].sum(),
        lambda x: sum(x[i] for i in range(len(x))),
    ],
)
def test_warm_up_leaves_alone_a_ref_that_the_function_closes_over(add_up):
    total = jax.new_ref(jnp.zeros(()))

    @sb.bucketed({"x": "n"})
    def add(x):
        total[...] += add_up(x)

    add.warmup(ramp(4), max_sizes={"n": 16})
    assert total[...] == 0
    add(ramp(4))
    assert total[...] == ramp(4).sum()


@pytest.mark.parametrize("body", [lambda x: x - x.mean(), lambda x: x[x > 2], lambda x: x / len(x)])
def test_only_the_users_own_transfers_meet_a_guard(body):
    f, xs = masked(body), [jnp.asarray(ramp(n)) for n in (5, 6)]
    pull = masked(lambda x: body(x).sum())
    one = jnp.float32(1)
    with jax.transfer_guard("disallow"):
        got = f(xs[0]), f.map(sb.each(xs)), jax.vjp(pull, xs[0])[1](one)[0].shape
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            f(ramp(5))
    assert_same(got[:2], (body(xs[0]), [*map(body, xs)]))
    assert got[2] == (5,)


@pytest.mark.parametrize("options", [{}, {"donate_argnames": "x"}])
def test_debug_nans_leads_to_the_line(options):
    def faulty(x):
        return jnp.sqrt(-x)

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as raised:
        masked(faulty, **options)(jnp.asarray(ramp(8)))
    assert "return jnp.sqrt(-x)" in "".join(traceback.format_exception(raised.value))


def test_debug_nans_passes_over_padding_and_wrong_guesses():
    def unit_rows(x):
        return (x / jnp.linalg.norm(x, axis=1, keepdims=True)).sum()

    def mean_if_any(x):
        kept = x[x > 0]
        return kept.sum() / kept.size if kept.size else jnp.float32(0)

    with jax.debug_nans(True):
        got = jax.grad(masked(unit_rows, {"x": "n, _"}))(normal(5, 2))
        assert masked(mean_if_any)(-ramp(5)) == 0
    assert_same(got, jax.grad(unit_rows)(normal(5, 2)))


def test_a_gradient_when_a_smaller_size_has_fewer_results():
    def levels(x):
        return [x[::step].mean() for step in (1, 2, 4) if x.size >= 4 * step]

    f = masked(levels)
    for n in (16, 5, 9):
        assert_same(*(jax.grad(lambda x, g=g: sum(g(x)))(ramp(n)) for g in (f, levels)))


@pytest.mark.parametrize("other", [jnp.argsort, lax.stop_gradient, lambda x: doubled(x.sum())])
def test_a_result_with_no_gradient_compiles_nothing_more(other, compiles):
    f = masked(lambda w, x: (other(w * x), (w * x).sum()))
    step = jax.grad(lambda w, x: f(w, x)[1])
    step(2.0, ramp(9))
    compiles.clear()
    assert [float(step(2.0, ramp(n))) for n in (10, 11)] == [55, 66]
    assert compiles == []


@pytest.mark.parametrize("returns", ["jax", "numpy"])
def test_a_small_result_does_not_keep_its_bucket_alive(returns):
    def owner(result):
        array = np.asarray(result)
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array

    def live():
        gc.collect()
        return sum(each.nbytes for each in jax.live_arrays())

    f, x = masked(lambda x: x[x > 3990], returns=returns), ramp(4000)
    f(x), f.map(sb.each([x, x]))
    before = live()
    kept = [f(x), *f.map(sb.each([x, x]))]
    assert [each.size for each in kept] == [10] * 3
    assert max(owner(each).nbytes for each in kept) + live() - before < 1000


def test_threads_that_outlive_the_main_one_can_warm_up_and_map():
    said = run_python("""
        import threading, numpy as np, shapebuckets as sb

        def late():
            threading.main_thread().join()
            f = sb.bucketed({"x": "n, _"})(lambda x: (x @ np.ones((2048, 2048), "f4")).mean())
            f.warmup(np.ones((3, 2048)), max_sizes={"n": 128})
            print(*map(int, f.map(sb.each([np.ones((n, 2048)) for n in (60, 100, 3)]))))

        threading.Thread(target=late).start()
    """)
    assert said.stdout.split() == ["2048"] * 3


def test_an_executable_has_its_functions_name_and_its_bucket(compiles):
    def score(x):
        return x.sum()

    masked(score)(ramp(9)), masked(score, name="loss").map(sb.each([ramp(3), ramp(4)]))
    assert compiles == ["jit(score[n=16])", "jit(loss[n=8,slots=2])"]


def test_a_profile_has_each_operations_line_and_named_scope():
    def score(x):
        with jax.named_scope("mine"):
            return jnp.sin(x).sum()

    text = masked(score).lower(ramp(9)).as_text(debug_info=True)
    assert "mine/sin" in text
    assert f'test_soundness.py":{score.__code__.co_firstlineno + 2}:' in text


def test_a_forbidden_compile_names_a_tree_whose_static_part_has_its_own_hash():
    @jax.tree_util.register_static
    class Fraction(fractions.Fraction):
        pass

    f = masked(lambda x, share: x * float(share), on_miss="raise")
    f.warmup(ramp(3), Fraction(1, 2), max_sizes={"n": 8})
    with pytest.raises(sb.CompileForbiddenError, match="share: the static part changed"):
        f(ramp(3), Fraction(1, 3))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x, k: (x.astype(int), k), "x: the dtype is int32, and was float32"),
        (lambda x, k: (x, 3), "k: the static value is 3, and was 2"),
        (
            lambda x, k: (jax.device_put(x, jax.devices()[0]), k),
            "x: the placement .* was uncommitted",
        ),
        (lambda x, k: (ramp(17), k), "largest warm bucket is n=16"),
    ],
)
def test_a_forbidden_compile_names_what_differs(change, said):
    f = masked(lambda x, k: x * k, static_argnames="k", on_miss="raise")
    f.warmup(ramp(3), 2, max_sizes={"n": 16})
    with pytest.raises(sb.CompileForbiddenError, match=said):
        f(*change(ramp(5), 2))
    with (
        jax.enable_x64(True),
        pytest.raises(sb.CompileForbiddenError, match="x64: the setting is True"),
    ):
        f(ramp(5), 2)
