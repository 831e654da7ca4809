"""A snapshot sees what a function changes in the state that it can reach, and undoes it."""

import collections
import copy
import dataclasses
import functools
import logging
import threading
import types

import equinox as eqx
import jax
import numpy as np
import pytest

import shapebuckets as sb
from shapebuckets._arguments.call import Static
from shapebuckets._tracing.state import Snapshot

LONGEST = 0
settings = types.ModuleType("settings")
settings.longest = 0


class Box:
    shared = 0

    def grow(self):
        self.longest = 5

    def grow_all(self):
        type(self).shared += 1


class Slotted:
    __slots__ = ("longest",)


def grow(box):
    box.longest = 5


def grow_global():
    global LONGEST
    LONGEST += 1


def in_cell():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump, lambda: count


def on(box, make):
    return make(box), lambda: getattr(box, "longest", None)


def in_default():
    def remember(seen=[]):  # noqa: B006
        seen.append(1)

    return remember, lambda: len(remember.__defaults__[0])


def in_metadata(box):
    tree = jax.tree.structure([{"a": Tagged(1.0, box)}])
    return lambda: grow(tree.unflatten([1.0])[0]["a"].tag)


def in_static(box):
    static = Static(box)
    return lambda: grow(static.value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    value: float
    tag: object = dataclasses.field(metadata={"static": True})


def wrapped_by(transform):
    def make(box):
        inner = transform(lambda x: grow(box) or x)
        return lambda: inner(np.ones(2))

    return make


ROUTES = {
    "cell": in_cell,
    "default": in_default,
    "helper's global": lambda: (lambda: [grow_global() for _ in "a"], lambda: LONGEST),
    "module": lambda: (lambda: grow(settings) or settings.longest, lambda: settings.longest),
    "bound instance": lambda: on(Box(), lambda box: box.grow),
    "class": lambda: (Box().grow_all, lambda: Box.shared),
    "partial": lambda: on(Box(), lambda box: functools.partial(grow, box=box)),
    "slot": lambda: on(Slotted(), lambda box: lambda: grow(box)),
    "thread-local": lambda: on(threading.local(), lambda box: lambda: grow(box)),
    "static argument": lambda: on(Box(), in_static),
    "pytree metadata": lambda: on(Box(), in_metadata),
    "jit": lambda: on(Box(), wrapped_by(jax.jit)),
    "vmap": lambda: on(Box(), wrapped_by(jax.vmap)),
    "bucketed": lambda: on(Box(), wrapped_by(sb.bucketed({"x": "n"}))),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_is_seen_and_undone(route):
    function, read = ROUTES[route]()
    before, snapshot = read(), Snapshot(function)
    assert not snapshot.changes()
    function()
    assert read() != before
    changes = snapshot.changes()
    assert len(changes) == 1
    snapshot.restore(changes)
    assert read() == before
    assert not snapshot.changes()


@pytest.mark.parametrize(
    ("container", "change"),
    [
        ({"a": 1, "b": 2}, lambda d: (d.update(a=3, c=4), d.pop("b"))),
        (collections.OrderedDict(a=1), lambda d: d.update(b=2)),
        ([1, 2, 1], lambda items: items.extend([1, 3])),
        ([1, 2, 3], lambda items: items.__setitem__(slice(2), [7])),
        ([1, 2, 3], list.reverse),
        ([1, 2, 3], list.clear),
        ({1, 2}, lambda members: members.symmetric_difference_update({2, 3})),
        (collections.deque([1, 2], maxlen=2), lambda recent: recent.append(3)),
        (np.zeros(2), lambda array: array.fill(1)),
    ],
)
def test_containers_are_restored(container, change):
    before, snapshot = copy.copy(container), Snapshot(lambda: container)
    change(container)
    assert snapshot.changes()
    snapshot.restore(snapshot.changes())
    np.testing.assert_equal(container, before)


def test_what_others_changed_meanwhile_stays():
    table, log = {"kept": 0, "taken": 0}, ["old"]
    snapshot = Snapshot(lambda: (table, log))
    table.update(kept=1, taken=1)
    log.append("ours")
    changes = snapshot.changes()
    table.update(taken=2, new=2)
    log[:] = ["first", *log, "last"]
    snapshot.restore(changes)
    assert (table, log) == ({"kept": 0, "taken": 2, "new": 2}, ["first", "old", "last"])


def test_none_of_the_users_code_runs():
    class Touchy(dict):
        def refuse(self, *_):
            raise AssertionError

        __getattribute__ = __eq__ = __iter__ = __len__ = __bool__ = refuse

    touchy = Touchy(a=[Touchy()])
    assert not Snapshot(lambda: touchy).changes()


def test_real_models_and_loggers_change_nothing():
    layers = eqx.nn.MLP(2, 2, 4, 2, key=jax.random.key(0))
    log = logging.getLogger("model")

    def model(x):
        log.debug("tracing")
        return layers(x)

    snapshot = Snapshot(model)
    jax.eval_shape(model, np.ones(2, np.float32))
    assert snapshot.is_complete
    assert not snapshot.changes()


def test_too_much_state_is_cut_off_and_the_nearest_is_kept():
    near, far = {}, [[[] for _ in range(30_000)], [0] * 10**6]
    snapshot = Snapshot(lambda: (far, near))
    near["n"] = 1
    assert not snapshot.is_complete
    assert [change.key for change in snapshot.changes()] == ["n"]
