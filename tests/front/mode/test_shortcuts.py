"""Under the mode a new size costs no trace, unless the function could tell."""

import contextlib
import dataclasses
import functools
import gc
import logging
import pickle
import sys
import traceback
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, integers, normal
from jax import lax

import shapebuckets as sb
from shapebuckets._engine.tuning.tiers import Standing
from shapebuckets._jax.entering import Entry

EARLY, LATE = (40, 43, 50, 57), (36, 45, 52, 61)
_log = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    """Under the mode: each function that goes on to JAX's tracing."""
    found, trace = [], Entry.trace
    noted = lambda self: found.append(self.function) or trace(self)  # noqa: E731
    # Our own code is not watched, and this must not count as a side effect of the user's.
    noted = types.FunctionType(noted.__code__, vars(sb), closure=noted.__closure__)
    monkeypatch.setattr(Entry, "trace", noted)
    jax.clear_caches()
    with sb.install():
        yield found


def with_no_trace(step, traced):
    """Check that the late sizes are not traced, and give plain JAX's results."""
    for n in EARLY:
        step(n)
    traced.clear()
    got = [*map(step, LATE)]
    assert traced == []
    with sb.paused():
        assert_same(got, [*map(step, LATE)])


@dataclasses.dataclass(frozen=True)
class Settings:
    power: int


def pooled(x, ids, *, settings, width):
    return {"mean": (x[ids] ** settings.power).mean(0), "ramp": jnp.arange(width) / width}


pool = jax.jit(pooled, static_argnames=["settings", "width"])
shifted = jax.jit(lambda x: (x[1:] - x[:-1]) / x.shape[0])
PROGRAMS = {
    "eager": lambda n: jnp.std((x := jnp.asarray(normal(n, 3)))[1:].T @ x[:-1], axis=0),
    "a filter": lambda n: jnp.sort(jnp.asarray(normal(n))[np.arange(n) > 2]),
    "static shapes": lambda n: (jnp.ones((n, 2 * n)).reshape(-1), jnp.arange(n)),
    "keys": lambda n: jax.random.normal(key, (n, 2)),
    "a length in arithmetic": lambda n: shifted(normal(n)),
    "equal static objects": lambda n: pool(
        normal(n, 2), integers(0, n, 2 * n), width=n + 1, settings=Settings(2)
    ),
}
key = jax.random.key(0)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_new_size_is_not_traced(name, traced):
    with_no_trace(PROGRAMS[name], traced)


def test_a_flax_and_optax_step_is_not_traced(traced):
    import optax

    linen = pytest.importorskip("flax.linen", exc_type=(ImportError, AttributeError))
    model, optimizer = linen.Sequential([linen.Dense(8), linen.LayerNorm()]), optax.adam(0.1)
    weights = model.init(key, normal(1, 4))

    @jax.jit
    def step(weights, state, x):
        return optimizer.update(jax.grad(lambda w: model.apply(w, x)[1:, 0].mean())(weights), state)

    state = optimizer.init(weights)
    with_no_trace(lambda n: step(weights, state, normal(n, 4))[1], traced)


def test_an_equinox_module_is_not_traced(traced):
    import equinox as eqx

    model = eqx.nn.MLP(4, 2, 8, 1, key=key)
    predict = eqx.filter_jit(lambda model, x: jax.vmap(model)(x).mean(0))
    with_no_trace(lambda n: predict(model, normal(n, 4)), traced)


def test_a_struct_is_followed_like_any_other_object(traced):
    import msgspec

    class Config(msgspec.Struct):
        scale: int

    config = Config(2)
    f = jax.jit(lambda x: x.sum() * config.scale)
    with_no_trace(lambda n: f(normal(n)), traced)
    config.scale = 3
    assert f(np.ones(46, "f4")) == 138


def test_each_power_of_two_is_checked_by_a_real_trace():
    f = jax.jit(lambda x: x.sum() + 1000 * (type(n := x.shape[0]).__name__ == "int" and n > 64))
    sizes = [*EARLY, *LATE, 100, 101, 102, 62]
    assert [f(np.ones(n)) for n in sizes] == [n + 1000 * (n > 64) for n in sizes]


def test_branches_on_the_size_each_get_a_program(traced):
    f = jax.jit(lambda x: x.sum() if x.shape[0] % 2 else -x.sum())
    for n in range(34, 42):
        f(np.ones(n))
    traced.clear()
    assert [f(np.ones(n)).item() for n in LATE] == [n if n % 2 else -n for n in LATE]
    assert traced == []


last_length = None


def counted_on(self):
    self.count += 1


def effects():
    """By name: a function of a length, and one that reads what all its calls have done."""
    log, box, count, rng = [], types.SimpleNamespace(), 0, np.random.default_rng(0)
    cached = functools.cache(lambda n: n)

    say = functools.partial(print, flush=True)
    flags = type("Flags", (), {"__module__": "optax", "update": counted_on})()
    flags.count = 0

    def counting(_n):
        nonlocal count
        count += 1

    def in_a_global(n):
        global last_length
        last_length = n

    return {
        "appends": (log.append, lambda: [*log]),
        "counts": (counting, lambda: count),
        "sets an attribute": (lambda n: setattr(box, "n", n), lambda: box.n),
        "sets a global": (in_a_global, lambda: last_length),
        "draws": (lambda _: rng.random(), lambda: rng.bit_generator.state["state"]),
        "caches": (cached, lambda: cached.cache_info().currsize),
        "prints": (lambda _: print("tracing"), None),
        "prints through a partial": (lambda _: say("tracing"), None),
        "counts in a library's object": (lambda _: flags.update(), lambda: flags.count),
        "writes": (lambda _: sys.stderr.write("tracing"), None),
        "logs": (lambda _: _log.warning("tracing"), None),
        "warns": (lambda _: warnings.warn("tracing", stacklevel=1), None),
        "makes JAX warn": (lambda _: jnp.zeros((), np.float64), None),
    }


@pytest.mark.parametrize("name", effects())
def test_a_function_with_a_side_effect_has_it_at_each_size(name, capsys, caplog):
    def history():
        act, read = effects()[name]
        f = jax.jit(lambda x: (act(x.shape[0]), x.sum())[1])
        for n in (*EARLY, *LATE):
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                f(normal(n))
            yield read and repr(read()), capsys.readouterr(), len(caplog.records), len(warned)
            caplog.clear()

    got = [*history()]
    with sb.paused():
        assert got == [*history()]


@pytest.mark.parametrize("has_fixed_shapes", [False, True])
def test_an_inner_jit_that_jax_has_cached_does_not_run_again(has_fixed_shapes):
    lengths = []
    inner = jax.jit(lambda x: lengths.append(x.shape) or 2 * x)
    outer = jax.jit(lambda x: inner(x.sum() if has_fixed_shapes else x))
    for n in (sizes := (*EARLY, *LATE)):
        if not has_fixed_shapes:
            inner(normal(n))
        outer(normal(n))
    assert lengths == ([()] if has_fixed_shapes else [(n,) for n in sizes])


def test_no_symbol_is_left_in_a_slot_or_a_class():
    class Stats:
        __slots__ = ("blocks",)

    stats = Stats()

    @jax.jit
    def total(x):
        stats.blocks = Stats.halves = (x.shape[0] + 63) // 64
        return x.sum()

    for n in EARLY:
        total(normal(n))
        assert (type(stats.blocks), type(Stats.halves)) == (int, int)


def test_a_test_of_a_lengths_type_keeps_the_real_traces():
    f = jax.jit(lambda x: x[:5] if type(x.shape[0]) is int and x.shape[0] < 38 else x)
    assert [len(f(normal(n))) for n in (*EARLY, 35)] == [*EARLY, 5]


def test_a_length_that_outgrows_a_narrow_type_gets_jaxs_error():
    f = jax.jit(lambda x: x + jnp.uint8(x.shape[0]))
    for n in (240, 243, 250, 251):
        f(np.ones(n, np.uint8))
    with pytest.raises(OverflowError):
        f(np.ones(256, np.uint8))


def test_a_static_object_that_is_only_equal_is_read_at_a_new_size():
    f = jax.jit(lambda x, settings: x * settings.power, static_argnums=1)
    for n in EARLY:
        f(np.arange(n), Settings(2))
    assert f(np.arange(45), Settings(2.0)).dtype == np.float32


def test_clearing_the_caches_frees_static_objects():
    class Model:
        predict = jax.jit(lambda self, x: x.sum(), static_argnums=0)

    reference = weakref.ref(model := Model())
    for n in EARLY:
        model.predict(normal(n))
    del model
    jax.clear_caches(), gc.collect()
    assert reference() is None


def rough_loss(w, x):
    hidden = jnp.tanh(x @ w)[1:]
    scale = jnp.sqrt(lax.stop_gradient(jnp.abs(hidden).sum() * 0))  # its derivative is infinite
    return jnp.where(jnp.isfinite(hidden), hidden, 0).mean() + scale + jnp.argmax(hidden) * 0.5


def test_an_eager_gradient_derives_no_program_at_a_new_size(traced):
    w = jnp.asarray(normal(3, 2))
    for n in (*EARLY, 34):
        jax.grad(lambda w, x: jnp.tanh(x @ w).mean())(w, normal(n, 3))
    traced.clear()
    got = [jax.grad(lambda w, x: jnp.tanh(x @ w).mean())(w, normal(n, 3)) for n in LATE]
    assert traced == []
    with sb.paused():
        assert_same(got[-1], jax.grad(lambda w, x: jnp.tanh(x @ w).mean())(w, normal(LATE[-1], 3)))


def test_a_pullback_needs_only_the_arguments_that_jax_keeps():
    for n in EARLY:
        x, floor = jax.device_put(np.ones(n, "f4")), np.zeros(n, "f4")
        y, pull = jax.vjp(lambda x, floor=floor: jnp.maximum(jnp.exp(x), floor), x)
        y.block_until_ready()
        x.delete()
        floor[:] = 5
        np.testing.assert_allclose(pull(np.ones(n, "f4"))[0], np.e, 1e-6)


def test_a_pullback_holds_its_residuals_as_leaves():
    for n in EARLY:
        one, two = (jax.vjp(jnp.sin, jnp.full(n, x, "f4"))[1] for x in (1, 2))
        mixed = jax.tree.unflatten(jax.tree.structure(one), jax.tree.leaves(two))
        np.testing.assert_allclose(mixed(np.ones(n, "f4"))[0], np.cos(2), 1e-6)


def test_the_backward_pass_has_the_settings_of_the_forward_one():
    def loss(w, x):
        with jax.numpy_rank_promotion("allow"):
            return jnp.multiply(x, w).sum()

    with jax.numpy_rank_promotion("raise"):
        for n in EARLY:
            assert jax.grad(loss)(np.ones(2), np.ones((n, 2))).tolist() == [n, n]


def test_a_jit_of_jaxs_own_function_keeps_its_options():
    sine = jax.jit(lax.sin, out_shardings=jax.device_put(0, jax.devices()[-1]).sharding)
    for n in EARLY:
        assert jax.vjp(sine, normal(n))[0].devices() == {jax.devices()[-1]}


def pulled_twice(f):
    def run(w, x):
        _, pull = jax.vjp(lambda w: f(w, x), w)
        return jax.jit(pull)(1.0), jax.linear_transpose(pull, 1.0)((w,))

    return run


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: jax.value_and_grad(f, (0, 1)),
        jax.jacrev,
        jax.hessian,
        lambda f: jax.grad(lambda w, x: jax.grad(f)(w, x).sum()),
        pulled_twice,
    ],
)
def test_eager_derivatives_are_plain_jaxs(transformed):
    f, calls = (
        transformed(rough_loss),
        [jax.device_put((normal(3, 2), normal(n, 3))) for n in EARLY],
    )
    got = [f(*call) for call in calls]
    with sb.paused():
        assert_same(got[-1], f(*calls[-1]))
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(got))


def test_a_flag_that_the_caller_resets_is_set_again():
    status = types.SimpleNamespace()

    @jax.jit
    def total(x):
        status.was_traced = True
        return x.sum()

    for n in EARLY:
        total(normal(n))
    status.was_traced = False
    total(normal(LATE[0]))
    assert status.was_traced


def test_a_librarys_count_of_traces_is_plain_jaxs():
    import equinox as eqx

    counted = eqx.debug.assert_max_traces(lambda x: x.sum(), max_traces=None)
    f = jax.jit(lambda x: counted(x))
    for count, n in enumerate((*EARLY, *LATE), 1):
        f(normal(n))
        assert eqx.debug.get_num_traces(counted) == count


@pytest.mark.parametrize("is_hot", [False, True])
def test_a_change_of_state_shows_at_new_sizes_and_not_at_old_ones(is_hot, monkeypatch):
    config, table = types.SimpleNamespace(scale=1), np.zeros(1, "f4")
    f = jax.jit(lambda x: x.sum() * config.scale + table[0])
    assert [f(np.ones(n)) for n in (*EARLY, *LATE)] == [*EARLY, *LATE]
    config.scale, table[0] = 2, 1
    monkeypatch.setattr(Standing, "is_hot", is_hot)
    assert [f(np.ones(n)) for n in (45, 46, 52, 47)] == [45, 93, 52, 95]


def test_a_change_that_makes_no_difference_costs_one_trace(traced, compiles):
    config = types.SimpleNamespace(epoch=1)
    f = jax.jit(lambda x: x.sum() if config.epoch else 0)
    for n in EARLY:
        f(normal(n))
    config.epoch = 2
    traced.clear(), compiles.clear()
    assert [f(np.ones(n, "f4")).item() for n in LATE] == [*LATE]
    assert (len(traced), compiles) == (1, [])


def test_an_error_at_a_new_size_is_jaxs_own_with_the_users_line():
    @jax.jit
    def top(x):
        return lax.top_k(x, 35)[0]

    for n in (*EARLY, *LATE):
        top(normal(n))
    errors = []
    for context in contextlib.nullcontext, sb.paused:
        with context(), pytest.raises(ValueError, match="top_k") as caught:
            top(normal(34))
        errors.append(str(caught.value))
        frames = traceback.extract_tb(caught.tb)
        assert (frames[-1].name, {each.filename for each in frames}) == ("top", {__file__})
    assert errors[0] == errors[1]


def test_shapes_that_stop_matching_get_jaxs_error():
    for n in (*EARLY, *LATE):
        jnp.add(normal(n), normal(n))
    with pytest.raises(TypeError, match="incompatible shapes"):
        jnp.add(normal(45), normal(46))


def test_a_donated_state_is_reused_with_no_trace(traced):
    step = jax.jit(lambda state, x: state + x.sum(), donate_argnums=0)
    state = jax.device_put(np.zeros(3, "f4"))
    for n in (*EARLY, *LATE):
        traced.clear()
        old, state = state, step(state, np.ones(n, "f4"))
        assert old.is_deleted()
    assert (traced, state.tolist()) == ([], [sum(EARLY + LATE)] * 3)


def test_checking_covers_a_call_that_is_not_traced():
    f = jax.jit(lambda x: x.sum() + (type(n := x.shape[0]).__name__ == "int" and n == 45))
    with sb.install(check=True):
        for n in EARLY:
            f(np.ones(n))
        with pytest.raises(AssertionError, match="differs"):
            f(np.ones(45))


def test_a_model_that_owns_its_jitted_method_is_freed(traced):
    class Model:
        def __init__(self):
            self.weights, self.predict = jnp.ones(3), jax.jit(self.forward)

        def forward(self, x):
            return x.sum() * self.weights

    model = Model()
    with_no_trace(lambda n, f=model.predict: f(normal(n)), traced)
    reference = weakref.ref(model)
    del model
    traced.clear(), jax.clear_caches(), gc.collect(), gc.collect()
    assert reference() is None


def test_a_function_with_a_shortcut_can_be_pickled(traced):
    f = jax.jit(lambda x: x.sum())
    with_no_trace(lambda n: f(normal(n)), traced)
    copy = pickle.loads(cloudpickle.dumps(f))
    with_no_trace(lambda n: copy(normal(n)), traced)


def test_threads_share_a_shortcut():
    centred = jax.jit(lambda x: jnp.abs(x - x.mean()).sum())
    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(lambda n: float(centred(np.arange(n))), sizes := range(20, 200))]
    np.testing.assert_allclose(got, [abs(np.arange(n) - (n - 1) / 2).sum() for n in sizes], 1e-5)
