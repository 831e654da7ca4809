"""The bucketed calls that plain Python makes, and which of their arguments requests share."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import Each, Inspector


@dataclass(frozen=True)
class PendingCall:
    """A call of a bucketed function, or of its `map`, that has not been made yet."""

    function: sb.Bucketed[..., Any]
    values: Mapping[int | str, Any]
    """The arguments, by position or by keyword."""
    max_batch: int | None
    """None unless it is a `map`."""

    @classmethod
    def of(
        cls, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], max_batch: int | None
    ) -> Self:
        values: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return cls(function, values, max_batch)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple([value for at, value in self.values.items() if isinstance(at, int)])
        return args, {at: value for at, value in self.values.items() if isinstance(at, str)}

    @property
    def mapped(self) -> tuple[int | str, ...]:
        return tuple([at for at, value in self.values.items() if isinstance(value, Each)])

    def make(self) -> Any:
        args, kwargs = self.arguments
        if self.max_batch is None:
            return self.function(*args, **kwargs)
        return self.function.map(*args, **kwargs, max_batch=self.max_batch)


class SharingKey:
    """Equal for maps that one thread may make as one, in place of their callers.

    They pass the very same objects, such as weights, to every example. And their threads have the
    same JAX settings, since some of those, such as `debug_nans`, act only when a program runs.
    """

    def __init__(self, call: PendingCall) -> None:
        shared = [value for value in call.values.values() if not isinstance(value, Each)]
        # They are kept, since flattening may make them, and a freed object's id is used again.
        self._leaves = jax.tree.leaves(shared)
        self._identity = call.max_batch, *call.values, call.mapped, *map(id, self._leaves)
        self._hash = hash(self._identity)
        self._settings = jax.config.values

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, SharingKey)
            and self._identity == other._identity
            and self._settings == other._settings
        )


def make_together(examples: Sequence[tuple[PendingCall, int]]) -> list[Any]:
    """The result of each example, a call and an index in it. The calls have one `SharingKey`."""
    first = examples[0][0]
    columns = {at: [call.values[at].examples[i] for call, i in examples] for at in first.mapped}
    if len(examples) == 1:  # a plain call has less to do
        own = {at: value for at, (value,) in columns.items()}
        return [PendingCall(first.function, {**first.values, **own}, None).make()]
    marked = {at: Each(column) for at, column in columns.items()}
    return list(replace(first, values={**first.values, **marked}).make())


class Sharing:
    """Turns a plain call into a `map` of one example, so that it can join others in a batch.

    That means telling weights from a request's own data. The model's example is run twice, and an
    argument is shared if its arrays in the second run are the same objects as in the first.
    """

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._own: defaultdict[Hashable, set[int | str]] = defaultdict(set)

    def see_first_run(self, call: PendingCall) -> None:
        self._arrays.update({id(x): x for x in _arrays(call.arguments) if type(x) is not sb.Padded})

    def see_second_run(self, call: PendingCall) -> None:
        if call.max_batch is None:
            own = self._own[_form(call)]
            for at, value in call.values.items():
                arrays = _arrays(value)
                if not (arrays and all(id(array) in self._arrays for array in arrays)):
                    own.add(at)

    def weights(self, call: PendingCall) -> list[Any]:
        """The arrays in the arguments that are the same for every request."""
        own = {*call.mapped} or self._own.get(_form(call), {*call.values})
        return _arrays([value for at, value in call.values.items() if at not in own])

    def as_map(self, call: PendingCall, max_batch: int) -> PendingCall:
        """A call that the example did not make, or that has nothing of its own, stays as it is."""
        if call.max_batch is None and (own := self._own.get(_form(call))):
            values = {at: Each([x]) if at in own else x for at, x in call.values.items()}
            return PendingCall(call.function, values, max_batch)
        return call


def _arrays(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray | jax.Array | sb.Padded)]


def _form(call: PendingCall) -> Hashable:
    return Inspector(call.function).tally, *call.values
