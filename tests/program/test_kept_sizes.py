"""Python that keeps a size ends up holding a real int, and answers as it does under `jit`."""

import collections
import copy
import gc
import itertools
import json
import math
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal

import shapebuckets as sb
from shapebuckets._program.symbolic.leaks import holds_a_symbol
from shapebuckets._program.symbolic.session import Session

pytestmark = pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")


def growing_table(state, x):
    if x.size > state.longest:
        state.longest, state.table = x.size, np.cos(np.arange(x.size))
    return x @ state.table[: x.size] / state.longest


def doubling_table(state, x):
    while state.capacity < x.size:
        state.capacity *= 2
    return x @ jnp.linspace(0, 1, state.capacity)[: x.size]


def maximum_first(state, x):
    state.longest = max(state.longest, x.size)
    return x / state.longest


def maximum_second(state, x):
    state.longest = max(x.size, state.longest)
    return x / state.longest


def first_size(state, x):
    return x / state.named.setdefault("first", x.size)


def previous_size(state, x):
    previous, state.longest = state.longest, x.size
    return x * previous


def previous_type(state, x):
    previous, state.named["x"] = state.named.get("x", x), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return x * previous.shape[0]


def new_state():
    return types.SimpleNamespace(longest=0, capacity=8, count=0, named={}, seen=[])


def with_state(step):
    state = new_state()
    return lambda x: step(state, x), state


@pytest.mark.parametrize(
    "step",
    [
        *(growing_table, doubling_table, maximum_first, maximum_second, first_size),
        *(previous_size, previous_type),
    ],
)
def test_state_and_answers_are_those_of_jit(step):
    (ours, our_state), (theirs, their_state) = with_state(step), with_state(step)
    ours, theirs = sb.bucketed({"x": "n"})(ours), jax.jit(theirs)
    for n in (6, 12, 7, 5, 12, 20):
        assert_same(ours(normal(n)), theirs(normal(n)))
    assert not holds_a_symbol(our_state)
    np.testing.assert_equal(vars(our_state), vars(their_state))


def test_a_kept_symbol_becomes_its_int_and_nothing_else_is_written():
    shapes, recent = [], collections.deque(["old"])
    runs = total = 0

    def function(x):
        nonlocal runs, total
        runs, total = runs + 1, total + x.size
        shapes.append(x.shape), recent.append(x.size / 2)
        return x.sum()

    f = masked(function)
    f(normal(6)), f(normal(7))
    assert json.dumps([runs, total, shapes, [*recent]]) == json.dumps(
        [3, 19, [(6,), (6,), (7,)], ["old", 3.0, 3.0, 3.5]]
    )
    assert f.explain(normal(7)).why_template.reason == "kept size"


def counts_traces(state, x):
    state.count += 1
    state.seen.append("traced")
    return x.sum() if x.size > 4 else x.max()


def fills_a_cache(state, x):
    if "table" not in state.named:
        state.named["table"] = np.arange(32.0)
    return x @ jnp.asarray(state.named["table"])[: x.size]


@pytest.mark.parametrize("step", [counts_traces, fills_a_cache, first_size])
def test_harmless_state_stays_symbolic(step):
    ours, theirs = masked(with_state(step)[0]), jax.jit(with_state(step)[0])
    for n in (10, 12):
        assert_same(ours(normal(n)), theirs(normal(n)))
    assert ours.stats().compiles == 1


def test_a_data_size_is_not_kept_either():
    counts = []

    def positive(x):
        kept = sb.compress(x > 0, x)
        counts.append(kept.size)
        return kept.sum()

    assert sb.bucketed({"x": "n"})(positive)(np.array([1.0, -1.0, 2.0])) == 3
    assert [(type(count), count) for count in counts] == [(int, 0), (int, 2)]


def test_a_callback_that_closes_over_a_size_gets_each_calls():
    def scaled(x):
        n = x.size
        return jax.pure_callback(lambda total: total / np.float32(n), x[0], x.sum())

    f = sb.bucketed({"x": "n"})(scaled)
    for n in (10, 12):
        assert_same(f(normal(n)), jax.jit(scaled)(normal(n)))


def test_a_printed_size_is_each_calls(capsys):
    f = sb.bucketed({"x": "n"})(lambda x: jax.debug.print("{}", x.size) or x.sum())
    for n in (10, 12):
        f(normal(n))
        jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["10", "12"]


@pytest.fixture(scope="module")
def escaped():
    """A symbol for 10, smuggled out through a container that cannot be written to."""
    hidden = []
    masked(lambda x: hidden.append(itertools.repeat(x.size)) or x.sum())(normal(10))
    symbol = next(hidden[1])
    assert holds_a_symbol(symbol)
    return symbol


def test_an_escaped_symbol_is_its_number_to_python(escaped):
    uses = [
        lambda n: (n + 1, 3 - n, n / 4, -n, n**2, abs(n), divmod(n, 3), n.bit_length(), n.real),
        lambda n: (n == 10, n != 10, n < 11, bool(n), max(n, 3) + 0, {10: "a"}.get(n), hash(n)),
        lambda n: (int(n), float(n), math.sqrt(n), math.floor(n), len(range(n)), "ab" * n),
        lambda n: (str(n), repr(n), f"{n:03d}", isinstance(n, int)),
        lambda n: (copy.deepcopy(n), pickle.loads(pickle.dumps(n))),
        lambda n: (np.sqrt(n), np.arange(n).sum(), np.array([n]).dtype, np.int8(2) * n),
    ]
    for use in uses:
        assert [(type(each), each) for each in use(escaped)] == [(type(e), e) for e in use(10)]


def test_an_escaped_symbol_is_its_number_to_jax(escaped):
    def use(n):
        def function(x):
            return x[:n], x / n, jnp.arange(n), jnp.zeros((n, 2)), x[:10].reshape(n), jnp.sqrt(n)

        return function

    expected = jax.jit(use(10))(normal(12))
    for run in (jax.jit, masked, lambda function: lambda x: function(jnp.asarray(x))):
        assert_same(run(use(escaped))(normal(12)), expected)
    assert_same(jax.jit(jnp.negative)(escaped), jax.jit(jnp.negative)(10))
    assert_same(jax.jit(jnp.ones, static_argnums=0)(escaped), jnp.ones(10))


def test_a_dropped_function_leaves_no_session():
    def sessions():
        jax.clear_caches()
        gc.collect()
        return sum(type(each) is Session for each in gc.get_objects())

    before = sessions()
    for _ in range(3):
        masked(lambda x: x.sum()).explain(normal(5))
    assert sessions() <= before
