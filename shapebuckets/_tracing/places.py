"""The kinds of place that hold Python state. Each remembers its entries, and can put one back."""

import contextlib
import operator
import types
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

ABSENT: Any = object()
"""What an entry held before it was added, or after it was removed."""


@dataclass(frozen=True, eq=False)
class Change:
    """One entry that was rebound, added or removed."""

    place: "Place"
    key: Any
    before: Any
    after: Any

    @property
    def address(self) -> Hashable:
        """Equal for two changes to one entry, even from different snapshots."""
        return id(self.place.holder), id(self.key) if self.place.has_keys else None


class Place:
    """Something with entries, which are compared by identity."""

    has_keys = True
    """False where entries have no lasting name, as in a list."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self._keys, self._values = self._read()

    def contents(self) -> Iterable[Any]:
        return (*self._keys, *self._values)

    def changes(self) -> Iterator[Change]:
        keys, values = self._read()
        if _identical(keys, self._keys) and _identical(values, self._values):
            return
        old = dict(
            zip(map(id, self._keys), zip(self._keys, self._values, strict=True), strict=True)
        )
        for key, after in zip(keys, values, strict=True):
            _, before = old.pop(id(key), (key, ABSENT))
            if before is not after:
                yield Change(self, key, before, after)
        for key, before in old.values():
            yield Change(self, key, before, ABSENT)

    def undo(self, change: Change) -> None:
        """An entry that has changed once more is someone else's, and stays."""
        if self._get(change.key) is change.after:
            self._set(change.key, change.before)

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        raise NotImplementedError

    def _get(self, key: Any) -> Any:
        entries = zip(*self._read(), strict=True)
        return next((value for each, value in entries if each is key), ABSENT)

    def _set(self, key: Any, value: Any) -> None:
        raise NotImplementedError


class Items(Place):
    """A dict, which may be an instance's attributes."""

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        items = [*dict.items(self.holder)]  # in one step, since another thread may be writing
        return [key for key, _ in items], [value for _, value in items]

    def _get(self, key: Any) -> Any:
        return dict.get(self.holder, key, ABSENT)

    def _set(self, key: Any, value: Any) -> None:
        base: Any = OrderedDict if issubclass(type(self.holder), OrderedDict) else dict
        if value is ABSENT:
            base.__delitem__(self.holder, key)
        else:
            base.__setitem__(self.holder, key, value)


class Globals(Items):
    """Some names in a module, which need not be defined yet."""

    def __init__(self, namespace: dict[str, Any], names: Sequence[str]) -> None:
        self._names = names
        super().__init__(namespace)

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self._names, [self.holder.get(name, ABSENT) for name in self._names]


class Attributes(Place):
    """A class's own attributes."""

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        attributes = vars(self.holder).copy()
        return [*attributes], [*attributes.values()]

    def _set(self, key: str, value: Any) -> None:
        if value is ABSENT:
            type.__delattr__(self.holder, key)
        else:
            type.__setattr__(self.holder, key, value)


class Slots(Place):
    """An instance's `__slots__`. The keys are their descriptors."""

    def __init__(self, instance: object, slots: Sequence[Any]) -> None:
        self._slots = slots
        super().__init__(instance)

    def contents(self) -> Iterable[Any]:
        return self._values

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self._slots, [*map(self._get, self._slots)]

    def _get(self, key: Any) -> Any:
        try:
            return key.__get__(self.holder)
        except AttributeError:
            return ABSENT

    def _set(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            key.__delete__(self.holder)
        else:
            key.__set__(self.holder, value)


def slots_of(kind: type) -> list[Any]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


class Cell(Place):
    """A variable in a closure."""

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        try:
            return [None], [self.holder.cell_contents]
        except ValueError:
            return [None], [ABSENT]

    def _set(self, key: None, value: Any) -> None:
        if value is ABSENT:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value


class Members(Place):
    """A set. Each member is its own key."""

    has_keys = False

    def __init__(self, holder: Any, base: Any) -> None:
        self._base = base
        super().__init__(holder)

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        members = [*self._base.__iter__(self.holder)]
        return members, members

    def _set(self, key: Any, value: Any) -> None:
        (set.discard if value is ABSENT else set.add)(self.holder, key)


class Elements(Members):
    """A list or a deque. The keys are positions: the old one of a removal, else the new one."""

    def changes(self) -> Iterator[Change]:
        old, (new, _) = self._values, self._read()
        if _identical(old, new):
            return
        removed, added = _missing(old, new), _missing(new, old)
        if not _identical(_without(old, removed), _without(new, added)):  # the rest changed order
            removed, added = range(len(old)), range(len(new))
        # Undone last to first: the additions go from the back, then the removals return in order.
        yield from (Change(self, i, old[i], ABSENT) for i in reversed(removed))
        yield from (Change(self, i, ABSENT, new[i]) for i in added)

    def undo(self, change: Change) -> None:
        if change.after is ABSENT:
            with contextlib.suppress(IndexError):  # a bounded deque that has filled up again
                self._base.insert(self.holder, change.key, change.before)
        elif found := [i for i, each in enumerate(self._read()[0]) if each is change.after]:
            self._base.__delitem__(self.holder, min(found, key=lambda i: abs(i - change.key)))


class Values(Place):
    """A small NumPy array. It has no objects to tell apart, so it is one entry: its bytes."""

    has_keys = False

    def contents(self) -> Iterable[Any]:
        return self._values[0].flat if self.holder.dtype == object else ()

    def changes(self) -> Iterator[Change]:
        if self.holder.tobytes() != self._values[0].tobytes():
            yield Change(self, None, self._values[0], self.holder.copy())

    def undo(self, change: Change) -> None:
        if self.holder.tobytes() == change.after.tobytes():
            self.holder[...] = change.before

    def _read(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return [None], [self.holder.copy()]


def _identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _missing(items: Sequence[Any], others: Sequence[Any]) -> Sequence[int]:
    """The positions of the items that `others` lacks, counting repeats."""
    left, positions = Counter(map(id, others)), []
    for position, item in enumerate(items):
        left[id(item)] -= 1
        if left[id(item)] < 0:
            positions.append(position)
    return positions


def _without(items: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    dropped = set(positions)
    return [item for position, item in enumerate(items) if position not in dropped]
