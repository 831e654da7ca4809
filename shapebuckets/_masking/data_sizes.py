"""Gives each data size its value on the device, and reports the values to the host.

A data size is a size that depends on array values, such as the length of `x[x > 0]`.
"""

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._program.data import scopes
from .._program.trace import Trace
from .._sizes.expr import Var, terms
from .._sizes.region import Guard, all_hold
from . import conditions
from .size import Sizes, Unmaskable

_NEVER_MADE = np.array([np.iinfo(np.int32).max, np.iinfo(np.int32).min], np.int32)
_MOST_RULED_OUT = 1024


class Limit(NamedTuple):
    capacity: int
    ceiling: int | None
    """The most that the data size can be in this bucket."""
    assumed: tuple[int, int]
    """The range that the program assumes. If the size is outside it, the results are discarded."""

    @property
    def can_overflow(self) -> bool:
        return self.ceiling is None or self.capacity < self.ceiling


def assumed_range(trace: Trace, name: str, capacity: int) -> tuple[int, int]:
    """The range of a data size that the trace's assumptions allow.

    Rules use these bounds. For example, `svd` can tell from them that a matrix is tall.
    """
    own = [guard for guard in trace.assumptions if guard.expr.variables == {name}]
    values = range(min(capacity, _MOST_RULED_OUT) + 1)
    least = next((value for value in values if all_hold(own, {name: value})), None)
    if least is None:
        return 0, capacity
    is_pinned = any(each.relation is operator.eq and is_monotonic(each, [name]) for each in own)
    return least, least if is_pinned else capacity


def learnable(trace: Trace) -> dict[str, bool]:
    """The sizes whose capacity may follow the data, and whether each has a ceiling.

    A size with a ceiling stays padded to the ceiling where checking its value would be costly: in a
    loop or a branch, or in a program with effects.
    """
    if not trace.data_sizes:
        return {}
    kept = trace.data_sizes.keys() if trace.has_effects else scopes.local(trace.jaxpr)
    return {
        name: ceiling is not None
        for name, ceiling in trace.data_sizes.items()
        if ceiling is None or (ceiling != 0 and name not in kept)
    }


def reports_from_a_loop(trace: Trace) -> bool:
    assumed = {name for guard in trace.assumptions for name in guard.expr.variables}
    sizes = trace.data_sizes and scopes.local(trace.jaxpr) & {*assumed, *learnable(trace)}
    return bool(sizes or conditions.in_loops(trace.jaxpr))


class Definitions:
    """The values of the data sizes during one evaluation."""

    def __init__(
        self,
        sizes: Sizes,
        limits: Mapping[str, Limit],
        in_loops: Sequence[str] = (),
        reported: Sequence[str] = (),
        assumptions: Sequence[Guard] = (),
    ) -> None:
        self._reported = reported
        self._assumptions = assumptions
        self._sizes = sizes
        self._limits = limits
        # A traced value cannot escape from a loop's body, so these sizes are written to references.
        self._extremes = {name: jax.new_ref(jnp.asarray(_NEVER_MADE)) for name in in_loops}
        self._own_breaches: dict[str, Any] = {}
        """Inside `shard_map`: for each condition, a reference to this device's count."""

    def define(self, name: str, value: jax.Array, is_recomputed: bool) -> None:
        if name in self._sizes.values and not is_recomputed:
            raise Unmaskable("a traced helper that makes a data size is evaluated twice")
        # Outside this range the results are thrown away, but every index must stay in range.
        self._sizes.values[name] = jnp.clip(value, *self._limits[name].assumed)
        self._record(name, value)

    def note(self, condition: str, holds: jax.Array) -> None:
        """Record whether a rule's condition holds, as a size that is 1 once it has ever failed."""
        if (own := self._own_breaches.get(condition)) is not None:
            own[...] += (~holds).astype(np.int32)
            return
        before = self._sizes.values.get(f"true {condition}", 0)
        self._record(condition, jnp.maximum(before, (~holds).astype(np.int32)))

    @contextlib.contextmanager
    def on_each_device(
        self, names: Sequence[str], axes: tuple[str, ...]
    ) -> Iterator[dict[str, jax.Array]]:
        """Wraps a `shard_map`'s body. The dict then gets each condition's total of failures."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        outer, totals = self._own_breaches, dict[str, jax.Array]()
        self._own_breaches = {
            name: jax.new_ref(lax.pcast(jnp.int32(0), manual, to="varying")) for name in names
        }
        try:
            yield totals
            totals |= {name: lax.psum(own[...], axes) for name, own in self._own_breaches.items()}
        finally:
            self._own_breaches = outer

    def _record(self, name: str, value: jax.Array) -> None:
        self._sizes.values[f"true {name}"] = value
        if name in self._extremes:
            low, high = self._extremes[name][...]
            self._extremes[name][...] = jnp.stack(
                [jnp.minimum(low, value), jnp.maximum(high, value)]
            )

    def report(self) -> jax.Array:
        """The least and the greatest value that each size has had."""
        return jnp.stack([*map(self._range, self._reported)])

    def are_as_guessed(self) -> jax.Array:
        """Whether the data sizes so far fit their capacities and assumptions.

        This is a traced copy of the check that the host makes on `report()`.
        """
        values = self._sizes.values
        later = {n for n in self._limits if n not in self._extremes and f"true {n}" not in values}
        passes: list[Any] = [
            self._range(name)[1] <= self._limits[name].capacity
            for name in self._reported
            if self._limits[name].can_overflow and name not in later
        ]
        for guard in (each for each in self._assumptions if later.isdisjoint(each.expr.variables)):
            made = sorted(guard.expr.variables & self._limits.keys())
            if is_monotonic(guard, made):
                low, high = self._range(made[0])
                at_ends = [
                    guard.relation(self._sizes.at(guard.expr, {made[0]: end}), 0)
                    for end in (low, high)
                ]
                passes.append((low > high) | (at_ends[0] & at_ends[1]))
            else:
                ranges = {name: self._range(name) for name in made}
                highs = {name: high for name, (_, high) in ranges.items()}
                lengths = jnp.stack([high - low for low, high in ranges.values()])
                holds = guard.relation(self._sizes.at(guard.expr, highs), 0) & ~lengths.any()
                passes.append(holds | jnp.stack([a > b for a, b in ranges.values()]).any())
        return jnp.stack([True, *passes]).all()

    def _range(self, name: str) -> jax.Array:
        if name in self._extremes:
            return jnp.asarray(self._extremes[name][...])
        if f"true {name}" not in self._sizes.values:
            raise Unmaskable("Python branches on a data size that only a loop or a branch makes")
        return jnp.stack([self._sizes.values[f"true {name}"]] * 2)


def is_monotonic(guard: Guard, data_sizes: Sequence[str]) -> bool:
    """Whether a guard that holds at two values of its one data size holds between them too."""
    is_linear = all(len(m) < 2 and all(type(a) is Var for a in m) for m in terms(guard.expr))
    return len(data_sizes) == 1 and is_linear and guard.relation is not operator.ne
