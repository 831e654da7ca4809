"""`f.map` over `Padded` values, which stay in buffers of their own."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal, route_of
from jax import lax

import shapebuckets as sb
from shapebuckets._engine import batches
from shapebuckets._front.batching.slots import batch_for

DIMS = {"cache": "_, n, _"}
WEIGHTS = normal(4, 4, seed=9)
# So large that reading them again costs more than any padding here.
HEAVY_WEIGHTS = np.tile(WEIGHTS, (4096, 1))


def step(weights, cache, x):
    new = (weights @ x)[:4].reshape(2, 1, 2)
    keys, values = (jnp.concatenate([part, new * (i + 1)], 1) for i, part in enumerate(cache))
    scores = jax.nn.softmax(jnp.einsum("hnd,hd->hn", keys, x.reshape(2, 2)))
    return (keys, values), jnp.tanh(jnp.einsum("hn,hnd->hd", scores, values).ravel())


def step_in_numpy(cache, x):
    new = (WEIGHTS @ x).reshape(2, 1, 2)
    keys, values = (np.concatenate([part, new * (i + 1)], 1) for i, part in enumerate(cache))
    scores = np.exp(np.einsum("hnd,hd->hn", keys, x.reshape(2, 2)))
    mixed = np.einsum("hn,hnd->hd", scores / scores.sum(1, keepdims=True), values)
    return (keys, values), np.tanh(mixed.ravel())


def decoder(**options):
    return masked(step, DIMS, **{"returns": "padded", "donate_argnames": "cache", **options})


def start(n):
    return (normal(2, n, 2, seed=n), normal(2, n, 2, seed=n + 1)), normal(4, seed=n)


def on_device(state):
    return tuple(sb.Padded(part, "_, n, _") for part in state[0]), state[1]


def advance(f, states, weights=WEIGHTS):
    return f.map(weights, *map(sb.each, zip(*states, strict=True)))


def assert_close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a), b, atol=1e-4, strict=True)


def addresses(state):
    return [part._buffer.unsafe_buffer_pointer() for part in state[0]]


@pytest.mark.parametrize("weights", [WEIGHTS, HEAVY_WEIGHTS], ids=["light", "heavy"])
def test_sequences_join_leave_and_outgrow_their_bucket_with_no_compile(weights, compiles):
    f, rng = decoder(on_miss="raise"), np.random.default_rng(0)
    cache, x = start(3)
    f.warmup(weights, sb.each([cache]), sb.each([x]), max_sizes={"n": 31}, max_batch=4)
    compiles.clear()
    running = []
    for _ in range(60):
        running = [pair for pair in running if pair[1][0][0].shape[1] < 31 and rng.random() > 0.05]
        if (len(running) < 4 and rng.random() < 0.5) or not running:
            state = start(int(rng.integers(1, 20)))
            running.append((on_device(state), state))
        got, expected = zip(*(running[i] for i in rng.permutation(len(running))), strict=True)
        got, expected = advance(f, got, weights), [step_in_numpy(*each) for each in expected]
        assert_close(got, expected)
        running = [*zip(got, expected, strict=True)]
    assert compiles == []


def test_caches_are_updated_in_place_whoever_else_is_in_the_batch():
    f = decoder()
    states = advance(f, [on_device(start(n)) for n in range(17, 22)])
    for chosen in ([4, 3, 2, 1, 0], [0, 2, 4], [1], [3, 1], [0, 1, 2, 3, 4]):
        before = [addresses(states[i]) for i in chosen]
        for i, state in zip(chosen, advance(f, [states[i] for i in chosen]), strict=True):
            states[i] = state
        assert [addresses(states[i]) for i in chosen] == before


def test_no_cache_is_stacked_or_scattered_and_the_weights_are_read_once():
    f, (cache, x) = decoder(), on_device(start(40))
    route = route_of(f, WEIGHTS, cache, x)
    leaves = jax.tree.leaves((WEIGHTS, cache, x))
    route.batch = batch_for(route.signature, 8, (1, 2, 3), leaves, "padded")
    source = f._engine.compiler.source(route)
    equations = jax.make_jaxpr(source.function())(*source.arguments()).eqns
    whole = [e.primitive.name for e in equations if e.outvars[0].aval.shape[-2:] == (64, 2)]
    assert whole == ["dynamic_update_slice"] * 16
    assert sum(any(v.aval.shape == (4, 4) for v in e.invars) for e in equations) == 1


@pytest.mark.parametrize(("weights", "capacity"), [(WEIGHTS, 8), (HEAVY_WEIGHTS, 32)])
def test_a_short_cache_joins_a_long_one_only_to_save_reading_the_weights(weights, capacity):
    states = advance(decoder(), [on_device(start(n)) for n in (3, 20)], weights)
    assert [cache[0].capacity[1] for cache, _ in states] == [capacity, 32]
    assert_close(states, [step_in_numpy(*start(n)) for n in (3, 20)])


@pytest.mark.parametrize(
    ("work", "joins"),
    [
        (lambda x, w: x @ w[0], True),
        (lambda x, w: x @ w.T, False),
        (lambda x, w: x @ x.T, False),
        (lambda x, w: lax.scan(lambda h, row: (h + row @ w.T, None), w[:, 0], x)[0], False),
    ],
)
def test_a_short_one_does_not_join_a_long_one_where_padding_costs_more_than_a_read(work, joins):
    def grow(x):
        return jnp.concatenate([x, x[:1]]), work(x, jnp.asarray(HEAVY_WEIGHTS)).sum()

    f = masked(grow, {"x": "n, _"}, returns="padded")
    results = f.map(sb.each([sb.Padded(normal(n, 4), "n, _") for n in (3, 20)]))
    assert results[0][0].capacity == (32 if joins else 8, 4)


def test_one_that_is_not_donated_never_changes():
    f, total = decoder(donate_argnames=None), masked(lambda cache: cache[0].sum(), DIMS)
    expected = [step_in_numpy(*start(n)) for n in (9, 10, 11)]
    a, b, c = advance(f, [on_device(start(n)) for n in (9, 10, 11)])
    assert_close(advance(f, [c, a, a]), [step_in_numpy(*expected[i]) for i in (2, 0, 0)])
    assert_close(f(WEIGHTS, *b), step_in_numpy(*expected[1]))
    assert_close(total.map(sb.each([b[0], a[0]])), [expected[i][0][0].sum() for i in (1, 0)])
    assert_close([a, b, c], expected)


def test_donating_one_leaves_its_batch_mates_and_may_fork_it():
    f, expected = decoder(), [step_in_numpy(*start(n)) for n in (9, 10, 11)]
    a, b, c = advance(f, [on_device(start(n)) for n in (9, 10, 11)])
    f(WEIGHTS, *a)
    forks = advance(f, [(b[0], normal(4, seed=i)) for i in range(3)])
    assert_close(forks, [step_in_numpy(expected[1][0], normal(4, seed=i)) for i in range(3)])
    assert_close(c, expected[2])
    for gone in (a, b):
        with pytest.raises(RuntimeError, match="was donated"):
            advance(f, [c, gone])
    assert_close(c, expected[2])


def test_dropping_one_frees_its_memory_at_once():
    f = decoder()
    states = advance(f, advance(f, [on_device(start(n)) for n in (9, 10, 11)]))
    buffers = [weakref.ref(cache[0]._buffer) for cache, _ in states]
    (spare,) = map(weakref.ref, states[0][0][0]._spares)
    gc.disable()
    try:
        del states[1]
        assert [ref() is None for ref in buffers] == [False, True, False]
        del states
        assert [ref() for ref in (*buffers, spare)] == [None] * 4
    finally:
        gc.enable()


def test_a_spare_slot_computes_a_real_example():
    def doublings(x):  # on zeros this would never end
        return lax.while_loop(lambda v: v.sum() < 100, lambda v: v * 2, x)

    f = masked(doublings, returns="padded", donate_argnames="x")
    xs = [np.ones(n, np.float32) for n in (2, 3, 5)]
    with jax.debug_nans(True):
        got = f.map(sb.each(sb.Padded(x, "n") for x in xs))
    assert_close(got, [np.asarray(jax.jit(doublings)(x)) for x in xs])


def unusual(x, key, scale):
    gradient = jax.grad(lambda i: x.sum(), allow_int=True)(x.astype(int))
    keys = jax.random.split(key)
    return keys[0], x[x.argmax()] * scale, scale * 2, x > 0, sb.compress(x > 0, x), gradient, 1.5, x


@pytest.mark.parametrize("donated", [(), ("x", "key", "scale")])
def test_every_kind_of_leaf_is_as_in_a_single_call(donated):
    lengths = (3, 5, 8)

    def columns():
        return [sb.Padded(normal(n), "n") for n in lengths], [jax.random.key(1)] * len(lengths)

    f = masked(unusual, {"x": "n"}, returns="padded", donate_argnames=donated)
    got = f.map(*map(sb.each, columns()), sb.each([2.0] * len(lengths)))
    expected = [f(x, jax.random.key(1), 2.0) for x in columns()[0]]
    assert jax.tree.map(type, got) == jax.tree.map(type, expected)
    assert_same(*(jax.tree.map(unpadded, each) for each in (got, expected)))


def unpadded(leaf):
    return leaf.unpad() if isinstance(leaf, sb.Padded) else leaf


@pytest.mark.parametrize("first", [np.asarray, lambda x: sb.Padded(x, "n")])
def test_one_warmup_covers_arrays_and_padded_values(first, compiles):
    f, xs = masked(lambda x: x - x.mean()), [normal(3), normal(5)]
    f.warmup(sb.each([first(xs[0])]), max_sizes={"n": 8}, max_batch=2)
    compiles.clear()
    for examples in (xs, [sb.Padded(x, "n") for x in xs], [xs[0], sb.Padded(xs[1], "n")]):
        assert_close(f.map(sb.each(examples)), [x - x.mean() for x in xs])
    assert compiles == []


USES = {
    "sliding window": lambda x: jnp.concatenate([x[1:], x[:1] * 2]),
    "indexed update": lambda x: x.at[x[:, 0].argmax()].set(7.0).at[-1].add(x[0]),
    "appended twice": lambda x: jnp.concatenate([x, x[:2], x]),
    "repeated heads": lambda x: jnp.repeat(x.T[:, None], 2, 1).astype(jnp.float16).max(0),
    "scan over layers": lambda x: lax.map(lambda layer: jnp.append(layer, layer.sum()), x.T),
    "branch": lambda x: lax.cond(x[0, 0] > 0, jax.nn.relu, jnp.negative, x),
    "shared matrix": lambda x: x + jnp.where(x > 0, x, 0) @ WEIGHTS,
    "template": lambda x: x[: int(0.8 * len(x))] * np.arange(len(x)).sum(),
    "ignored": lambda x: jnp.arange(3.0),
}


@pytest.mark.parametrize("use", USES)
def test_a_batch_of_them_returns_what_jit_does(use):
    f = masked(USES[use], {"x": "n, _"}, returns="padded", donate_argnames="x")
    xs = [normal(n, 4, seed=n) for n in (10, 11, 13)]
    got = f.map(sb.each(sb.Padded(x, "n, _") for x in xs))
    assert_close(got, [np.asarray(jax.jit(USES[use])(x)) for x in xs])


def test_steps_that_reuse_a_plan_follow_each_size_and_its_branch(monkeypatch):
    def grow(context, scale, state):
        rows, marks = state["rows"], state["marks"]
        bonus = 100.0 if context.shape[0] > 11 else 0.0
        total = scale * rows.mean() + marks.mean() + context.mean() + bonus
        return {"rows": jnp.append(rows, total / 100), "marks": marks / 2}, total

    dims = {"context": "c", "state": {"rows": "n", "marks": "m"}}
    f = masked(grow, dims, returns="padded", static_argnames="scale")
    plain = [{"rows": normal(n), "marks": normal(49 - n)} for n in (17, 19, 18)]
    states = [jax.tree.map(lambda x: sb.Padded(x, "n"), each) for each in plain]
    routes, routed = batches.routes, []
    monkeypatch.setattr(batches, "routes", lambda *args: routed.append(1) or routes(*args))
    for turn in range(10):
        context = normal(9 + turn // 2)
        results = f.map(sb.Padded(context, "c"), state=sb.each(states), scale=2)
        states, totals = zip(*results, strict=True)
        with jax.disable_jit():
            plain, expected = zip(*(grow(context, 2, each) for each in plain), strict=True)
        np.testing.assert_allclose(totals, expected, rtol=1e-4, atol=1e-5)
        assert jax.tree.map(np.shape, states) == jax.tree.map(np.shape, plain)
    assert len(routed) == 2  # the first step, and the first past the branch
    assert f.stats().calls == 30


def test_a_reused_plan_refuses_lengths_that_disagree():
    f = masked(lambda x, y: x + y, {"x": "n", "y": "n"}, returns="padded")
    xs = [sb.Padded(normal(n), "n") for n in (9, 10)]
    f.map(sb.each(xs), sb.each(xs))
    with pytest.raises(sb.SizeError, match="n is 9"):
        f.map(sb.each(xs), sb.each(xs[::-1]))


def test_a_padded_result_that_is_empty_is_not_taken_for_one_that_is_not():
    shrink = masked(lambda x: x[3:], {"x": "n"}, returns="padded")
    first = sb.bucketed({"x": "n"})(lambda x: x[0] if x.shape[0] else jnp.float32(-1))
    full, empty = shrink(np.arange(4.0)), shrink(np.arange(3.0))
    assert [first(full), first(empty)] == [3, -1]
    assert first.map(sb.each([full, full])) == [3, 3]
    assert first.map(sb.each([full, empty])) == [3, -1]
