"""State that a function reads is seen to change wherever `jit` would see it."""

import contextvars
import cProfile
import dataclasses
import enum
import functools
import gc
import importlib
import itertools
import logging
import operator
import os
import sys
import threading
import time
import types
from collections import OrderedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, masked, normal
from jax.experimental import sparse

import shapebuckets as sb

SCALE = 1.0
SETTINGS = types.SimpleNamespace()


def a_global(_folder):
    return lambda: SCALE, lambda value: globals().update(SCALE=value)


def a_closure(_folder):
    scale = None

    def write(value):
        nonlocal scale
        scale = value

    return lambda: scale, write


def an_attribute(_folder, make=types.SimpleNamespace, read=lambda x: x.scale):
    holder = make()
    return lambda: read(holder), lambda value: setattr(holder, "scale", value)


def an_entry(_folder, read=lambda table: table["scale"]):
    table = {}
    return lambda: read(table), lambda value: table.update(scale=value)


def a_class_attribute(_folder):
    class Base:
        pass

    instance = type("Derived", (Base,), {})()
    return lambda: instance.scale, lambda value: setattr(Base, "scale", value)


def an_attribute_that_hides_its_classes(_folder):
    instance = type("Config", (), {"scale": 1.0})()
    return lambda: instance.scale, lambda value: value == 1 or setattr(instance, "scale", value)


def a_member_that_takes_the_place_of_another(_folder):
    derived = type("Derived", (type("Base", (), {"scale": 1.0}),), {"spare": None})

    def write(value):
        if value != 1:
            delattr(derived, "spare" if "spare" in vars(derived) else "scale")
            derived.scale = value

    return lambda: derived.scale, write


def a_table_that_is_edited(_folder, length=3):
    table = np.zeros(length, np.float32)
    return lambda: jnp.asarray(table).sum(), lambda value: table.__setitem__(-1, value)


def a_list_that_grows(_folder):
    history = []
    return lambda: history[-1], history.append


def an_order(_folder):
    table = OrderedDict(dict.fromkeys([1.0, 3.0, 5.0]))
    return lambda: next(reversed(table)), table.move_to_end


def a_choice_among_known_dicts(_folder):
    choices = {value: {"scale": value} for value in (1.0, 3.0, 5.0)}
    holder = [*choices.values(), None]

    def read():
        *_, chosen = holder
        return chosen["scale"]

    return read, lambda value: holder.__setitem__(3, choices[value])


def an_enum(_folder):
    level, holder = enum.Enum("Level", {"A": 1.0, "B": 3.0, "C": 5.0}), [None]
    return lambda: holder[0].value, lambda value: holder.__setitem__(0, level(value))


def a_librarys_global(folder):
    library = types.ModuleType("library")
    source = compile("def scale(): return SCALE", str(folder / "site-packages/library.py"), "exec")
    exec(source, vars(library))
    return library.scale, lambda value: setattr(library, "SCALE", value)


def a_module_that_is_imported_inside(_folder):
    def read():
        import helpers

        return helpers.scale

    return read, lambda value: setattr(sys.modules["helpers"], "scale", value)


def the_environment(_folder):
    return lambda: float(os.getenv("A_SCALE")), lambda v: os.environ.update(A_SCALE=str(v))


def a_file(folder):
    return lambda: float((folder / "a").read_text()), lambda v: (folder / "a").write_text(str(v))


def a_file_that_numpy_reads(folder):
    return lambda: np.load(folder / "a.npy"), lambda value: np.save(folder / "a.npy", value)


def a_clock(_folder):
    start = time.monotonic()
    scale = [1.0]
    return lambda: scale[0] * (time.monotonic() > start), lambda v: scale.__setitem__(0, v)


def a_context_variable(_folder):
    variable = contextvars.ContextVar("scale")
    return variable.get, variable.set


def a_cache_that_is_cleared(folder):
    read, write = a_file(folder)
    cached = functools.cache(read)
    return cached, lambda value: (write(value), cached.cache_clear())


def a_replaced_function(_folder):
    holder = types.SimpleNamespace()
    return lambda: holder.scale(), lambda value: setattr(holder, "scale", lambda: value)


def another_thread(folder):
    read, write = a_closure(folder)

    def in_a_thread():
        found = []
        (thread := threading.Thread(target=lambda: found.append(read()))).start()
        thread.join()
        return found[0]

    return in_a_thread, write


def a_nested_attribute(_folder, read):
    inner = types.SimpleNamespace()
    outer = types.SimpleNamespace(inner=inner, layers=[inner, types.SimpleNamespace(scale=0)])
    return lambda: read(outer), lambda value: setattr(inner, "scale", value)


def step_by_step(value, names=("inner", "scale")):
    for name in names:
        value = getattr(value, name)
    return value


def a_class_attribute_by_a_computed_name(_folder):
    instance = type("Config", (), {})()
    return lambda: step_by_step(instance, ["scale"]), lambda v: setattr(type(instance), "scale", v)


def a_global_by_a_computed_name(_folder, name="scale"):
    return lambda: getattr(SETTINGS, name), lambda value: setattr(SETTINGS, "scale", value)


def a_librarys_cache_that_is_cleared(folder):
    read, write = a_file(folder)
    cached = functools.update_wrapper(functools.lru_cache(read), eqx.filter)
    return cached, lambda value: (write(value), cached.cache_clear())


def an_object_in_a_librarys_cache(_folder):
    cached = functools.update_wrapper(functools.lru_cache(types.SimpleNamespace), eqx.filter)
    return lambda: cached().scale, lambda value: setattr(cached(), "scale", value)


def a_loggers_level(_folder):
    logger = logging.getLogger("a model")
    return logger.getEffectiveLevel, lambda value: logger.setLevel(int(value))


def a_module_by_its_name(folder):
    _, write = a_module_that_is_imported_inside(folder)
    return lambda: importlib.import_module("helpers").scale, write


def a_sparse_matrix(_folder):
    matrix = sparse.BCOO.fromdense(jnp.ones(1))
    return lambda: matrix.todense()[0], lambda value: setattr(matrix, "data", jnp.full(1, value))


def a_table_in_an_initializer(_folder):
    make = jax.nn.initializers.constant(table := np.zeros((), np.float32))
    return lambda: make(None, ()), table.fill


def a_function_that_is_patched_into_jax(_folder):
    return lambda: jax.nn.a_scale(), lambda value: setattr(jax.nn, "a_scale", lambda: value)


def a_static_call(folder):
    read, write = a_closure(folder)
    instance = type("Reader", (), {"__call__": staticmethod(read)})()
    return lambda: instance(), write


def a_record(_folder):
    row = np.zeros(1, [("scale", np.float32)])[0]
    return lambda: row["scale"], lambda value: row.__setitem__("scale", value)


def an_array_of_objects(_folder):
    table = np.array([None, None])
    return lambda: table[1], table.fill


def an_arrays_shape(_folder):
    table = np.zeros(1)
    return lambda: table.shape[0], lambda value: table.resize(int(value), refcheck=False)


def an_objects_class(_folder):
    classes = {value: type("Config", (), {"scale": value}) for value in (1.0, 3.0, 5.0)}
    instance = classes[1.0]()
    return lambda: instance.scale, lambda value: setattr(instance, "__class__", classes[value])


class Unhashable(type):
    __hash__ = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Node:
    scale: float = 0.0


class Slotted:
    __slots__ = ("scale",)


class WithProperty:
    @property
    def twice(self):
        return 2 * self.scale


PLACES = {
    each.__name__: each
    for each in (
        *(a_global, a_closure, an_attribute, an_entry, a_class_attribute, a_list_that_grows),
        *(an_attribute_that_hides_its_classes, a_table_that_is_edited, an_order, an_enum),
        *(a_choice_among_known_dicts, a_librarys_global, a_module_that_is_imported_inside),
        *(the_environment, a_file, a_file_that_numpy_reads, a_clock, a_context_variable),
        *(a_cache_that_is_cleared, a_replaced_function, another_thread, a_loggers_level),
        *(a_class_attribute_by_a_computed_name, a_global_by_a_computed_name, a_module_by_its_name),
        *(a_librarys_cache_that_is_cleared, an_object_in_a_librarys_cache, a_sparse_matrix),
        *(a_table_in_an_initializer, a_function_that_is_patched_into_jax, a_static_call, a_record),
        *(an_array_of_objects, an_arrays_shape, an_objects_class),
        a_member_that_takes_the_place_of_another,
    )
} | {
    "a large table": functools.partial(a_table_that_is_edited, length=10_000),
    "a slot": functools.partial(an_attribute, make=Slotted),
    "a thread's own": functools.partial(an_attribute, make=threading.local),
    "a property": functools.partial(an_attribute, make=WithProperty, read=lambda x: x.twice / 2),
    "a pytree": functools.partial(an_attribute, make=Node, read=lambda x: jax.tree.leaves(x)[0]),
    "a computed name": functools.partial(an_attribute, read=lambda x: getattr(x, "SCALE".lower())),
    "a named attribute": functools.partial(an_attribute, read=lambda x: getattr(x, "scale", 0)),
    "a dotted name": functools.partial(a_nested_attribute, read=step_by_step),
    "a dotted name, reduced": functools.partial(
        a_nested_attribute, read=lambda x: functools.reduce(getattr, ["inner", "scale"], x)
    ),
    "a name for each layer": functools.partial(
        a_nested_attribute, read=lambda x: sum([getattr(y, "SCALE".lower()) for y in x.layers])
    ),
    "attrgetter": functools.partial(a_nested_attribute, read=operator.attrgetter("inner.scale")),
    "a class with no hash": functools.partial(an_attribute, make=Unhashable("Config", (), {})),
    "vars": functools.partial(an_attribute, read=lambda x: max(vars(x).values())),
    "get": functools.partial(an_entry, read=lambda table: table.get("scale", 0)),
    "values": functools.partial(an_entry, read=lambda table: sum(table.values())),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen_at_the_next_new_size(place, tmp_path):
    read, write = PLACES[place](tmp_path)
    scaled = masked(lambda x: x.max() * read())
    calls = [(1.0, 33), (1.0, 34), (3.0, 35), (3.0, 36), (5.0, 33), (5.0, 35), (5.0, 37)]
    got = [(write(value), float(scaled(np.ones(n, np.float32))))[1] for value, n in calls]
    assert got == [1, 1, 3, 3, 1, 3, 5]


def test_a_length_that_is_stored_before_each_call_stops_compiling():
    class Model:
        @sb.bucketed({"x": "n"})
        def mean(self, x):
            return x.sum() / self.count

    model = Model()
    for model.count in range(33, 65):
        assert_same(model.mean(np.full(model.count, 6, np.float32)), jnp.float32(6))
    assert model.mean.stats().compiles == 2
    assert model.mean.explain(np.ones(40, np.float32)).why_template.reason == "changed state"


def test_a_limit_that_changes_is_seen_at_the_sizes_that_it_affects():
    limit = [100]
    clipped = masked(lambda x: x.max() * (2 if x.shape[0] > limit[0] else 1))
    clipped(np.ones(33))
    limit[0] = 50
    assert [int(clipped(np.ones(n))) for n in (34, 35, 36, 60, 37)] == [1, 1, 1, 2, 1]


def test_a_jitted_helper_whose_first_trace_was_cached():
    scale = [1.0]
    helper = jax.jit(lambda x: x.max() * scale[0])
    helper(np.ones(33, np.float32))
    f = masked(lambda x: helper(x))
    f(np.ones(33, np.float32))
    scale[0] = 3.0
    assert f(np.ones(34, np.float32)) == 3


WAYS = {
    "grad": lambda f, x: jax.grad(f)(x).sum(),
    "vmap": lambda f, x: jax.vmap(f)(x[None])[0],
    "map": lambda f, x: f.map(sb.each([x, x]))[0],
    "Padded": lambda f, x: f(sb.Padded(x, "n")),
    "map of Padded": lambda f, x: f.map(sb.each([sb.Padded(x, "n") for _ in "ab"]))[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_calling_sees_a_change(way):
    scale = [1.0]
    f, got = masked(lambda x: x.mean() * scale[0]), []
    for n in range(33, 39):
        scale[0] = 1.0 if n < 37 else 3.0
        got.append(float(WAYS[way](f, np.ones(n, np.float32))))
    np.testing.assert_allclose(got, [1, 1, 1, 1, 3, 3], rtol=1e-5)


@pytest.mark.filterwarnings("ignore::shapebuckets.FallbackWarning")
@pytest.mark.parametrize(
    ("decorator", "largest"),
    [
        (sb.bucketed, lambda x: x.max()),
        (sb.bucketed, lambda x: x.sum() / len(x)),
        (sb.bucketed, lambda x: functools.reduce(jnp.maximum, x)),
        (sb.pad_to_bucket, lambda x: x.max()),
    ],
    ids=["symbolic", "template", "exact", "manual"],
)
def test_a_change_after_a_warm_up_is_seen_by_each_method(decorator, largest):
    weights = [jnp.ones(2)]
    f = decorator({"x": "n"})(lambda x: largest(x) * weights[0])
    f.warmup(np.ones(3, np.float32), max_sizes={"n": 8})
    assert f(np.ones(7, np.float32)).tolist() == [1, 1]
    weights[0] = jnp.full(2, 3.0)
    assert [float(f(np.ones(n, np.float32))[0]) for n in range(1, 9)] == [3] * 6 + [1, 3]


def test_where_compiles_are_forbidden_a_change_raises_until_it_is_undone():
    scale = [1.0]
    f = masked(lambda x: x.max() * scale[0], on_miss="raise")
    f.warmup(np.ones(3), max_sizes={"n": 8})
    scale[0] = 3.0
    with pytest.raises(sb.CompileForbiddenError, match="changed state"):
        f(np.ones(5))
    scale[0] = 1.0
    assert f(np.ones(6)) == 1


def traces_at_new_sizes(call, stats, between=lambda: None):
    for n in (33, 34):
        call(normal(n, 4))
    before = stats().traces
    for n in range(35, 45):
        between()
        call(normal(n, 4))
    return stats().traces - before


def test_what_the_function_does_not_read_costs_no_trace():
    class Trainer:
        def __init__(self):
            self.steps, self.rate, self.losses = 0, 0.1, []
            self.stats = {"calls": 0, "scale": 2.0}
            self.data, self.generator = np.zeros((9, 4)), np.random.default_rng(0)
            self.runs, self.random, self.activation = itertools.count(), self.generator, "tanh"

        def between(self):
            self.steps += 1
            self.stats["calls"] += 1
            self.losses.append(self.generator.random())
            self.data += 1
            self.rate = float("0.1")  # another object with the same value
            globals()["mean"] = self.steps

        @sb.bucketed({"x": "n, _"})
        def step(self, x):
            x = getattr(jnp, self.activation)(x) + jax.random.normal(jax.random.key(0))
            return x.mean() * self.rate * self.stats["scale"] * self.data.shape[1] * np.pi

    trainer = Trainer()
    assert traces_at_new_sizes(trainer.step, trainer.step.stats, trainer.between) == 0


def test_what_the_function_writes_itself_costs_no_trace(caplog):
    runs = []

    @sb.bucketed({"x": "n, _"})
    def logged(x):
        runs.append(None)
        logging.getLogger("model").warning("tracing")
        return x + np.random.default_rng(0).normal(size=4) + jax.random.normal(jax.random.key(0))

    assert traces_at_new_sizes(logged, logged.stats) == 0


def test_a_change_that_leaves_the_program_alone_costs_two_traces_and_no_compile():
    settings = {"scale": 2.0}
    f = masked(lambda x: x.mean() * max(settings.values()), {"x": "n, _"})
    changes = iter([lambda: settings.update(other=1.0), *[lambda: None] * 9])
    assert traces_at_new_sizes(f, f.stats, lambda: next(changes)()) == 2
    assert f.stats().compiles == 1


def flax(*names):
    """Flax may not have caught up with the newest JAX."""
    return [pytest.importorskip(name, exc_type=ImportError) for name in names]


def test_models_of_flax_and_equinox_cost_no_trace():
    nn, nnx, ours = flax("flax.linen", "flax.nnx", "shapebuckets.nnx")
    linen = nn.Sequential([nn.Dense(3), nn.LayerNorm(), nn.Dropout(0.5, deterministic=True)])
    weights, dims = linen.init(jax.random.key(0), normal(2, 4)), {"x": "n, _"}
    mlp = eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    for f, model in (
        (masked(lambda weights, x: linen.apply(weights, x), dims), weights),
        (sb.filter_bucketed(dims)(lambda model, x: jax.vmap(model)(x)), mlp),
        (ours.bucketed(dims)(lambda model, x: model(x)), norm),
    ):
        assert traces_at_new_sizes(functools.partial(f, model), f.stats) == 0


def test_two_functions_that_use_flax_do_not_disturb_each_other():
    (nn,) = flax("flax.linen")
    dense = nn.Sequential([nn.Dense(3)])
    weights = dense.init(jax.random.key(0), normal(2, 4))
    f, g = (masked(lambda x: dense.apply(weights, x), {"x": "n, _"}) for _ in "fg")
    assert traces_at_new_sizes(lambda x: (f(x), g(x)), f.stats) == 0


def test_a_clock_that_times_garbage_collection_costs_no_trace():
    f = masked(lambda x: (gc.collect(0), x.mean())[1], {"x": "n, _"})
    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        assert traces_at_new_sizes(f, f.stats) == 0
    finally:
        gc.callbacks.pop()


def test_a_profiler_keeps_running_and_costs_no_trace():
    f = masked(lambda x: x.mean(), {"x": "n, _"})
    with cProfile.Profile() as profile:
        traces = traces_at_new_sizes(f, f.stats)
    counts = {getattr(each.code, "co_name", ""): each.callcount for each in profile.getstats()}
    assert (traces, counts["normal"]) == (0, 12)


def test_beside_an_unknown_profiler_every_new_size_is_traced():
    def profiler(*_):
        pass

    f = masked(lambda x: x.mean(), {"x": "n, _"})
    sys.setprofile(profiler)
    try:
        assert traces_at_new_sizes(f, f.stats) >= 10
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
