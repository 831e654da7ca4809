"""`sb.each`, and the calls that arguments marked with it stand for."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ... import _jax
from ..transfers.padded import Padded
from .call import Call, Form
from .leaves import fingerprints, loose_fingerprint


@dataclasses.dataclass(frozen=True)
class Each:
    examples: Sequence[Any]


def each(examples: Iterable[Any]) -> Any:
    """Marks an argument of `f.map` that has one value for each example."""
    if type(examples) not in (list, tuple) and (
        isinstance(examples, str | Mapping) or not isinstance(examples, Iterable)
    ):
        raise TypeError(f"sb.each takes a list of examples, not a {type(examples).__name__}")
    return Each(list(examples))


def has_each(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return any(type(value) is Each for value in (*args, *kwargs.values()))


class FlatMapCall(NamedTuple):
    """A `map`'s arguments taken apart at once, with each `sb.each` as a list."""

    key: tuple[Hashable, ...]
    """Identifies the kinds of argument. It ignores the true shape of a `Padded`."""
    leaves: list[Any]
    tree: Any
    mapped: Sequence[int]
    examples: int

    def places(self) -> list[Any]:
        """For each leaf of one example's call, its index in `leaves`, or a slice over examples."""
        places: list[Any] = []
        end = 0
        for i, argument in enumerate(self.tree.children()):
            start, end = end, end + argument.num_leaves
            if i in self.mapped:
                step = argument.num_leaves // self.examples
                places += [slice(first, end, step) for first in range(start, start + step)]
            else:
                places += range(start, end)
        return places


class Examples:
    """The calls that the arguments of one `f.map` stand for."""

    def __init__(self, form: Form, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._form = form
        self._values = [*args, *kwargs.values()]
        self._keywords = list(kwargs)
        self._count = len(args)
        self._varying = {i: v.examples for i, v in enumerate(self._values) if type(v) is Each}
        counts = {form.names[i]: len(examples) for i, examples in self._varying.items()}
        if not counts:
            raise TypeError("f.map needs at least one argument marked with sb.each(examples)")
        if len(set(counts.values())) > 1:
            raise ValueError(
                f"sb.each arguments must be equally long, but their lengths are {counts}"
            )
        self.count = max(counts.values())
        self.names = frozenset(counts)
        self._mapped = [i for i, name in enumerate(form.roles.dynamic) if name in counts]
        in_order = [form.names.index(form.roles.dynamic[i]) for i in self._mapped]
        self._columns = [self._varying[i] for i in in_order]
        has_static = (form.has_receiver and 0 in self._mapped) or len(self._mapped) < len(counts)
        self._has_extras = has_static or bool(form.roles.sizes)

    def arguments(self, index: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = self._values.copy()
        for i, examples in self._varying.items():
            values[i] = examples[index]
        keywords = dict(zip(self._keywords, values[self._count :], strict=True))
        return tuple(values[: self._count]), keywords

    def whole(self) -> FlatMapCall | None:
        """All the arguments, taken apart at once.

        None if there are size arguments or an `sb.each` is static. Also None if no leaf is a
        `Padded`, since the same key would then seldom come again.
        """
        if self._has_extras:
            return None
        values = [x.examples if type(x) is Each else x for x in self._values]
        dynamic, static, _ = self._form.split(tuple(values), {})
        leaves, tree = _jax.flatten(dynamic)
        if Padded not in map(type, leaves):
            return None
        kinds = _jax.fingerprints(leaves, loose_fingerprint)
        key = (self._form, tree, static, self.names, *kinds)
        return FlatMapCall(key, leaves, tree, self._mapped, self.count)

    def call(self, index: int) -> Call:
        return self._form.take_apart(*self.arguments(index))

    def leaves(self, index: int) -> tuple[list[Any], tuple[int, ...]]:
        """All the leaves of an example's call, and the positions of the leaves from `sb.each`."""
        call = self.call(index)
        return call.leaves, self.own_positions(call)

    def shared_key(self) -> Hashable:
        """Equal for maps whose examples share the same kinds of argument."""
        dynamic, static, _ = self._form.split(*self.arguments(0))
        leaves, tree = _jax.flatten([x for i, x in enumerate(dynamic) if i not in self._mapped])
        return self._form, static, self.names, tree, *fingerprints(leaves)

    def own_parts(self) -> Iterator[tuple[Hashable, list[Any]]]:
        """For each example, a key and the leaves of its `sb.each` arguments.

        The key ignores the true shape of a `Padded`.
        """
        rows = zip(*self._columns, strict=True) if self._columns else [()] * self.count
        for index, row in enumerate(rows):
            extras = None
            if self._has_extras:  # a plain instance is static, and so is not among the leaves
                dynamic, *parts = self._form.split(*self.arguments(index))
                row, extras = tuple(dynamic[i] for i in self._mapped), tuple(parts)
            leaves, tree = _jax.flatten(row)
            yield (tree, extras, *_jax.fingerprints(leaves, loose_fingerprint)), leaves

    def own_positions(self, call: Call) -> tuple[int, ...]:
        """The positions of a call's leaves that come from `sb.each` arguments."""
        parts = zip(call.form.roles.dynamic, call.tree.children(), strict=True)
        owners = [name for name, tree in parts for _ in range(tree.num_leaves)]
        return tuple(i for i, name in enumerate(owners) if name in self.names)
