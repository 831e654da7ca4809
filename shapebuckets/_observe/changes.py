"""What differs between one compile of a function and the next.

A compile is boiled down to facts, such as that axis 0 of `x` is 12. They are plain text and
numbers, so remembering them keeps nothing of the user's alive.
"""

import dataclasses
import enum
import functools
import itertools
import re
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from .. import _jax
from .._jax.caches import OnClear
from .._jax.compiling import Compiling, defined_at, settings
from .._jax.source import BELOW, Place, owner_of
from .tally import Count
from .wording import cut

_MOST_RECENT = 4
_MOST_FACTS = 4096  # for a model with many arrays, only the last compile is kept
_MOST_CHANGES = 16
MOST_VALUES = 256
_LONGEST_TEXT = 40
_DEEPEST = 4
_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_PLAIN = bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, slice, range


class Aspect(enum.Enum):
    """What can change about an argument, in the order in which the user should fix it."""

    CLEARED = enum.auto()
    FUNCTION = enum.auto()
    OBJECT = enum.auto()
    STATIC_INT = enum.auto()
    STATIC_FLOAT = enum.auto()
    STATIC = enum.auto()
    COUNT = enum.auto()
    TREE = enum.auto()
    RANK = enum.auto()
    DTYPE = enum.auto()
    COMMITTED = enum.auto()
    WEAK_TYPE = enum.auto()
    PLACEMENT = enum.auto()
    SETTING = enum.auto()
    LENGTH = enum.auto()


ABSORBED = frozenset(
    [
        *(Aspect.FUNCTION, Aspect.OBJECT, Aspect.TREE),
        *(Aspect.STATIC_INT, Aspect.STATIC_FLOAT, Aspect.LENGTH),
    ]
)
"""The changes that do not recompile under the process-wide mode, with no edit to the program."""


class Topic(NamedTuple):
    subject: str
    aspect: Aspect
    axis: int = 0

    @property
    def argument(self) -> str:
        """Such as `state`, for the subject `state['step']`."""
        return re.split(r"[.\[]", self.subject)[0] or self.subject


@dataclass(frozen=True, slots=True)
class Hashed:
    """A value whose text may leave out what tells it from another."""

    text: str = field(compare=False)
    digest: int
    orderless: int | None = field(default=None, compare=False)
    """For a container: a digest that its items have in any order."""

    def __str__(self) -> str:
        return self.text


class Identity:
    """Equal only for the same object. An `id` will not do: a new closure often reuses an old id."""

    def __init__(self, target: object) -> None:
        self._target = weakref.ref(target)
        self._id = id(target)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        target = self._target()
        return isinstance(other, Identity) and target is not None and target is other._target()


Value: TypeAlias = int | str | Hashed | Identity
Facts: TypeAlias = Sequence[Mapping[Topic, Value]]
"""Facts in tiers. Only the first tier that differs is reported, as it often explains the rest."""
Differences: TypeAlias = dict[Topic, tuple[Value, Value]]
"""The old value and the new."""


def clears() -> int:
    """How often `jax.clear_caches()` has been called."""
    return _clears.value


def _count_a_clear() -> None:
    _clears.value += 1


_CLEARS = Topic("jax.clear_caches()", Aspect.CLEARED)
_clears, _on_clear = Count(), OnClear(_count_a_clear)


def facts_of(compiling: Compiling, is_eager: bool) -> Facts:
    static = dict(itertools.starmap(_static, compiling.static.items()))
    placements = _placements(compiling.placements)
    results = {"the result": compiling.outputs[0]} if compiling.outputs else {}
    in_force, cleared = _settings(settings()), {_CLEARS: clears()}
    if is_eager:
        # The user wrote neither JAX's function nor its static arguments, so shapes say more.
        inputs = {f"input {i}": aval for i, aval in enumerate(compiling.inputs.values(), 1)}
        parameters = {name: x for name, x in compiling.parameters.items() if not _jaxprs(x)}
        static |= dict(itertools.starmap(_static, parameters.items()))
        given = _types(inputs) | {Topic("the inputs", Aspect.COUNT): len(inputs)}
        rest = _commitments(compiling.placements), cleared, _bodies(compiling), placements
        return [given, _types(results), static, in_force, *rest]
    arrays = _types(compiling.arrays)
    call = arrays | static | dict(_trees(compiling.trees)) | _commitments(compiling.placements)
    if compiling.function is not None:
        call = {Topic(compiling.name, Aspect.FUNCTION): Identity(compiling.function)} | call
    program = arrays if compiling.inputs == compiling.arrays else _types(compiling.inputs)
    return [call, program, in_force, placements, cleared]


def facts_of_signature(
    arrays: Mapping[str, Any],
    static: Mapping[str, Any],
    trees: Mapping[str, Any],
    placements: Mapping[str, Any],
    in_force: Mapping[str, Any],
) -> Facts:
    """The facts of a bucketed function's call. The length of a varying axis is left out."""
    call = _types(arrays) | dict(itertools.starmap(_static, static.items())) | dict(_trees(trees))
    return [call | _commitments(placements), _settings(in_force), _placements(placements)]


def _commitments(shardings: Mapping[str, Any]) -> dict[Topic, Value]:
    """These are in the first tier: a restored checkpoint changes them along with weak types."""
    return {
        Topic(name, Aspect.COMMITTED): "uncommitted" if each is None else "committed"
        for name, each in shardings.items()
    }


def _placements(shardings: Mapping[str, Any]) -> dict[Topic, Value]:
    placed = ((name, each) for name, each in shardings.items() if each is not None)
    return {Topic(name, Aspect.PLACEMENT): _placement(each) for name, each in placed}


def _placement(sharding: Any) -> Hashed:
    """For a sharding or a layout. A sharding's own text begins with what most have in common."""
    if len(getattr(sharding, "device_set", ())) == 1 and not hasattr(sharding, "spec"):
        text = f"{next(iter(sharding.device_set))} ({sharding.memory_kind})"
    elif isinstance(sharding, jax.NamedSharding):
        text = f"{sharding.spec} on {dict(sharding.mesh.shape)}"
    else:
        text = str(sharding)
    return Hashed(cut(text, _LONGEST_TEXT), hash(str(sharding)))


def _settings(in_force: Mapping[str, Any]) -> dict[Topic, Value]:
    return _shared(*((Topic(name, Aspect.SETTING), _value(x)) for name, x in in_force.items()))


@functools.lru_cache(maxsize=8)
def _shared(*facts: tuple[Topic, Value]) -> dict[Topic, Value]:
    """There are dozens of settings, and nearly every compile has the same."""
    return dict(facts)


_dtype_name = functools.lru_cache(maxsize=64)(str)  # NumPy is slow to spell one
_weakness = functools.lru_cache(maxsize=64)(Hashed)  # the fix for a weak type names its dtype


def _types(avals: Mapping[str, _jax.Aval]) -> dict[Topic, Value]:
    facts: dict[Topic, Value] = {}
    for name, aval in avals.items():
        shape = getattr(aval, "shape", ())
        facts[Topic(name, Aspect.RANK)] = len(shape)
        facts[Topic(name, Aspect.DTYPE)] = dtype = _dtype_name(getattr(aval, "dtype", ""))
        facts[Topic(name, Aspect.WEAK_TYPE)] = _weakness(dtype, getattr(aval, "weak_type", False))
        facts |= {Topic(name, Aspect.LENGTH, i): n for i, n in enumerate(shape) if type(n) is int}
    return facts


def _static(name: str, value: Any) -> tuple[Topic, Value]:
    if type(value) is int:
        return Topic(name, Aspect.STATIC_INT), value
    if isinstance(value, float):
        return Topic(name, Aspect.STATIC_FLOAT), _value(value)
    is_object = _is_compared_by_identity(value) and not isinstance(value, (*_PLAIN, type))
    return Topic(name, Aspect.OBJECT if is_object else Aspect.STATIC), _value(value)


def _trees(trees: Mapping[str, Any]) -> Iterator[tuple[Topic, Value]]:
    for name, tree in trees.items():
        yield Topic(name, Aspect.COUNT), tree.num_leaves
        # The count is part of the topic, so that a longer list is one change and not two.
        yield Topic(name, Aspect.TREE, tree.num_leaves), _digest(tree)


def _digest(tree: Any) -> Hashed:
    # The text tells apart objects with no hash, and the hash those whose text is only their class.
    data, children = tree.node_data(), [*map(_digest, tree.children())]
    digest = hash((_spelled(data), _value(data).digest, *children))
    own = (data[0], _orderless(_value(data[1]))) if data else None
    return Hashed("", digest, hash((own, *sorted(map(_orderless, children)))))


def _orderless(value: Value) -> int:
    return value.orderless or value.digest if isinstance(value, Hashed) else hash(value)


def _jaxprs(parameter: Any) -> list[_jax.Jaxpr]:
    return [*filter(_jax.is_jaxpr, parameter if type(parameter) is tuple else [parameter])]


def _bodies(compiling: Compiling) -> dict[Topic, Value]:
    """The functions that were given to a `scan`, a `cond` or the like."""
    facts: dict[Topic, Value] = {}
    for jaxpr in itertools.chain(*map(_jaxprs, compiling.parameters.values())):
        body: Place = defined_at(_jax.open_jaxpr(jaxpr)[0])
        name = body.function if body.file and owner_of(body.file) != BELOW else "its body"
        facts[Topic(name, Aspect.FUNCTION)] = Identity(jaxpr)
    return facts


def _value(value: Any) -> Hashed:
    # The text tells -1 from -2, which hash alike. But equal values may hold different addresses.
    text, items = _ADDRESS.sub("", _spelled(value)), value if type(value) in (tuple, list) else ()
    try:
        digest, orderless = hash((text, value)), hash((*sorted(map(hash, items)),))
    except TypeError:  # unhashable
        digest, orderless = hash(text), hash((*sorted(map(_spelled, items)),))
    return Hashed(cut(text, _LONGEST_TEXT), digest, orderless if items else None)


def _spelled(value: Any, depth: int = _DEEPEST) -> str:
    """Like `repr`, but it runs no `__repr__` of the user's, which could fail, or compile."""
    kind = type(value)
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if isinstance(value, _PLAIN) and kind.__module__.partition(".")[0] in ("builtins", "numpy"):
        return repr(value)
    if depth and isinstance(value, tuple | list):
        return f"({', '.join(_spelled(each, depth - 1) for each in value)})"
    if depth and (isinstance(value, dict) or dataclasses.is_dataclass(kind)):
        items = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
        fields = (f"{k}={_spelled(x, depth - 1)}" for k, x in items if type(k) is str)
        return f"{kind.__name__}({', '.join(fields)})"
    address = f" at {id(value):#x}" if _is_compared_by_identity(value) else ""
    is_a_function = kind is types.FunctionType
    name = value.__name__ if is_a_function else getattr(value, "__dict__", {}).get("__name__")
    return f"{name}{address}" if type(name) is str else f"<{kind.__name__}{address}>"


def _is_compared_by_identity(value: object) -> bool:
    hash_method: object = type(value).__hash__
    return hash_method is object.__hash__


def differences(old: Facts, new: Facts) -> Differences:
    """What changed between two calls. Every warning, error and report that says so asks here."""
    return _differences(old, new)[1]


def _differences(old: Facts, new: Facts) -> tuple[int, Differences]:
    """How many tiers are equal, and what differs in the next."""
    for tier, (before, now) in enumerate(zip(old, new, strict=True)):
        if changed := {t: (before[t], x) for t, x in now.items() if t in before and before[t] != x}:
            # Axis 0 of a matrix is not axis 0 of a vector.
            ranks = {topic.subject for topic in changed if topic.aspect is Aspect.RANK}
            return tier, {
                topic: pair
                for topic, pair in changed.items()
                if not (topic.aspect is Aspect.LENGTH and topic.subject in ranks)
            }
    return len(new), {}


@dataclass
class Series:
    """The values that one fact has had."""

    values: dict[Value, None] = field(default_factory=dict)
    """In the order in which they came. Past `MOST_VALUES`, only a new extreme is kept."""
    changes: int = 0

    def add(self, value: Value) -> None:
        if len(self.values) < MOST_VALUES:
            self.values[value] = None
        elif isinstance(value, int):
            numbers = [each for each in self.values if isinstance(each, int)]
            if numbers and not min(numbers) <= value <= max(numbers):
                del self.values[sorted(numbers)[len(numbers) // 2]]
                self.values[value] = None


@dataclass
class History:
    """What has changed over the compiles of one program."""

    recent: Sequence[Facts] = ()
    """The latest comes first."""
    compiles: int = 0
    series: dict[Topic, Series] = field(default_factory=dict)
    _orders: dict[int, int] = field(default_factory=dict)
    """For each set of values that a call has had, a digest of their first order."""
    _reordered: int = 0

    @property
    def most_changes(self) -> int:
        return max((each.changes for each in self.series.values()), default=0)

    @property
    def is_mostly_reordered(self) -> bool:
        """Whether most compiles were for the values of an earlier one, in another order."""
        return 2 * self._reordered > self.compiles

    def add(self, facts: Facts) -> Differences:
        """Record a compile, and return what is new about it."""
        news = self.news(facts)
        for topic, (old, new) in news.items():
            if topic in self.series or len(self.series) < _MOST_CHANGES:
                series = self.series.setdefault(topic, Series())
                series.changes += 1
                if topic.aspect is not Aspect.FUNCTION:
                    series.add(old)
                    series.add(new)
        room = min(_MOST_RECENT, _MOST_FACTS // max(sum(map(len, facts)), 1))
        self.recent = [facts, *self.recent][: max(room, 1)]
        self.compiles += 1
        self._note_order(facts[0])
        return news

    def _note_order(self, call: Mapping[Topic, Value]) -> None:
        values = sorted(hash((topic[1:], _orderless(value))) for topic, value in call.items())
        unordered, ordered = hash((*values,)), hash((*call.items(),))
        self._reordered += self._orders.get(unordered, ordered) != ordered
        if len(self._orders) < MOST_VALUES:
            self._orders.setdefault(unordered, ordered)

    def news(self, facts: Facts) -> Differences:
        """How a compile differs from the recent one that is most like it.

        Comparing with the latest compile would mislead: one call may take floats and ints in turn,
        each time at a new length.
        """
        candidates = (_differences(each, facts) for each in self.recent)
        return min(candidates, key=lambda each: _distance(*each), default=(0, {}))[1]


def _distance(equal_tiers: int, differences: Differences) -> tuple[int, int]:
    return -equal_tiers, sum(topic.aspect is not Aspect.LENGTH for topic in differences)
