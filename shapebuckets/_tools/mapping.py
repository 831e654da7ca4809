"""`f.map`: groups examples by bucket, and runs each group in batches."""

import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from .._arguments.leaves import fingerprints
from .._errors import CannotMask
from .._jax import jit_is_disabled, outside_any_trace, trace_context
from .._runtime.batching import Member, count_batch, run_batch
from .._runtime.engine import Engine
from .._runtime.executable import Batch, Executable
from .._runtime.plan import AssumptionFailed
from .._runtime.router import Route, remember
from .examples import Examples

MAX_BATCH = 64
_MOST_SHAPES = 4096
_MOST_TABLES = 16
_numbers = itertools.count()

_Item = tuple[int, Member, list[Any]]
"""An example's index, what it has in common with others of its shape, and its own leaves."""


def batch_count(examples: int, max_batch: int) -> int:
    return min(1 << (examples - 1).bit_length(), max_batch)


@dataclasses.dataclass
class _Table:
    """What is known of the examples that go with one set of shared arguments."""

    members: dict[Hashable, tuple[int, Member]] = dataclasses.field(default_factory=dict)
    groups: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    """A number for each executable, since it hashes much faster than the key."""


class Mapper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._dispatcher = engine.dispatcher
        self._tables: dict[Hashable, _Table] = {}

    def __call__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], max_batch: int
    ) -> list[Any]:
        engine, examples = self._engine, Examples(self._engine, args, kwargs)
        if examples.count > 1 and (shared := engine.parameters.donated - examples.names):
            raise ValueError(
                f"{min(shared)!r} is donated, so the examples cannot share it; "
                "mark it with sb.each, or do not donate it"
            )
        results: dict[int, Any] = {}
        if min(examples.count, max_batch) > 1 and outside_any_trace() and not jit_is_disabled():
            for group in self._grouped(examples):
                for start in range(0, len(group), max_batch):
                    results |= self._run(examples, group[start : start + max_batch], max_batch)
        return [
            results[index] if index in results else engine.call(*examples.arguments(index))
            for index in range(examples.count)
        ]

    def _grouped(self, examples: Examples) -> Iterable[list[_Item]]:
        table = self._table(examples)
        groups: defaultdict[int, list[_Item]] = defaultdict(list)
        for index, (key, leaves) in enumerate(examples.own_parts()):
            known = table.members.get(key)
            if known is None:
                call = self._engine.take_apart(*examples.arguments(index))
                found = self._dispatcher.router.identify(call)
                route = self._dispatcher.route(*found, call.leaves)
                group = table.groups.setdefault((route.signature.serial, route.key), next(_numbers))
                known = table.members[key] = group, Member(route, leaves)
            groups[known[0]].append((index, known[1], leaves))
        return groups.values()

    def _table(self, examples: Examples) -> _Table:
        first = self._engine.take_apart(*examples.arguments(0))
        own = set(examples.own_positions(first))
        parts = zip(first.form.slots.dynamic, first.tree.children(), strict=True)
        key = (
            (first.form, first.static, examples.names, trace_context()),
            *self._dispatcher.router.ladders.learned.items(),
            *(tree for name, tree in parts if name not in examples.names),
            *fingerprints(leaf for i, leaf in enumerate(first.leaves) if i not in own),
        )
        table = self._tables.get(key)
        if table is None or len(table.members) > _MOST_SHAPES:
            remember(self._tables, key, table := _Table(), _MOST_TABLES)
        return table

    def _run(self, examples: Examples, items: list[_Item], max_batch: int) -> dict[int, Any]:
        """Results by index; none if these examples must run one by one."""
        indices, members, own_leaves = zip(*items, strict=True)
        route, dispatcher = members[0].route, self._dispatcher
        if len(items) == 1 or not route.can_batch:
            return {}
        call = self._engine.take_apart(*examples.arguments(indices[0]))
        batch = Batch(batch_count(len(items), max_batch), tuple(examples.own_positions(call)))
        route = dataclasses.replace(route, batch=batch)
        was_ready = route.signature.ready(route.key)
        executable = was_ready or self._compile(route)
        if executable is None:
            return {}
        start = time.perf_counter()
        try:
            results = run_batch(dispatcher, executable, route, call.leaves, members, own_leaves)
        except AssumptionFailed:
            return {}
        if results is None:
            return {}
        count_batch(executable, route, members, hit=was_ready is not None)
        if dispatcher.learner.is_on:
            dispatcher.learner.observe(
                route, (time.perf_counter() - start) / len(items), len(items)
            )
        return dict(zip(indices, results, strict=True))

    def _compile(self, route: Route) -> Executable | None:
        if self._dispatcher.on_miss == "compile":
            return compile_batch(self._engine, route)
        if self._dispatcher.on_miss == "borrow":
            self._dispatcher.compile_behind(route)
        return None


def compile_batch(engine: Engine, route: Route) -> Executable | None:
    try:
        return engine.dispatcher.builder.fetch(route)
    except (CannotMask, NotImplementedError):  # the latter for a primitive that `vmap` cannot take
        assert route.variant is not None
        route.variant.can_batch = False
        return None
