"""A signature is all of a call but its sizes."""

import dataclasses
import functools
import itertools
import math
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax

from .. import _jax
from .._arguments import leaves as leaf_facts
from .._arguments.call import Call
from .._arguments.layout import Layout
from .._errors import Fallback
from .._jax.source import standing_for
from .._methods import Instance, Method, Request, Subject, Variant
from .._observe.tally import Rungs
from .._padded import Padded
from .._sizes.expr import Expr, Var, evaluate
from .._sizes.ladders import Ladders
from .._sizes.region import Bucket, Guard, all_hold
from .._sizes.spec import Axes
from .._tracing import idioms
from .._tracing.datasize import Guesses
from .._tracing.trace import ArrayType, FlatFunction, Refusal
from .executable import Outline
from .guessing import Capacities

Found: TypeAlias = Variant | Instance | Refusal | None

# Past these, Python is taking a path of its own for nearly every size.
_MOST_VARIANTS_IN_A_BUCKET = 12
_MOST_VARIANTS = 256

_serials = itertools.count()


def describe(call: Call, layout: Layout, axes: Mapping[int, Axes]) -> dict[str, Hashable]:
    """What each argument adds to a call's signature, by the name that a warning would give it."""
    description: dict[str, Hashable] = {"JAX's settings": _jax.trace_context()}
    description |= zip([*call.form.slots.static, "the instance"], call.static, strict=False)
    description |= zip(call.form.slots.dynamic, call.tree.children(), strict=True)
    for i, (path, leaf) in enumerate(zip(layout.paths, call.leaves, strict=True)):
        aval = leaf_facts.aval(leaf, path)
        shape = leaf_facts.named_shape(aval.shape, axes.get(i))
        facts = shape, aval.dtype, aval.weak_type, leaf_facts.placement(leaf)
        description[path] = description.get(path), facts
    return description


class Signature:
    """The calls that differ only in their sizes, and what the `Compiler` has learned of them."""

    def __init__(
        self,
        function: FlatFunction,
        call: Call,
        layout: Layout,
        axes: Mapping[int, Axes],
        donated: Collection[str],
        description: Mapping[str, Hashable],
    ) -> None:
        self.serial = next(_serials)
        self.layout = layout
        self.axes = axes
        self.description = description
        avals = map(leaf_facts.aval, call.leaves, layout.paths)
        self.inputs = [_with_names(aval, axes.get(i, ())) for i, aval in enumerate(avals)]
        self.in_host_memory = {i for i, x in enumerate(call.leaves) if leaf_facts.in_host_memory(x)}
        if self.in_host_memory:
            function = _with_host_leaves(function, self.in_host_memory)
        self.subject = Subject(function, self.inputs, layout.arguments)
        self.placements = [*map(leaf_facts.placement, call.leaves)]
        self.platform = _platform(self.placements)
        self.donated = [i for i, argument in enumerate(layout.arguments) if argument in donated]
        self.contexts = _jax.captured_contexts()
        """JAX's settings are per thread, and another thread may compile for this signature."""
        self._shards = _shards(axes, self.placements)
        self._elements_per_cell: Counter[tuple[str, ...]] = Counter()
        """For each grid of varying axes, the elements that the arguments hold at one cell."""
        for i, names in axes.items():
            fixed = (size for size in self.inputs[i].shape if isinstance(size, int))
            self._elements_per_cell[tuple(filter(None, names))] += math.prod(fixed)

        self.lock = threading.Lock()
        """Held while tracing, so that threads which miss together trace once."""
        self._traced: defaultdict[Method, list[Variant | Refusal]] = defaultdict(list)
        self.instances: dict[Hashable, Instance] = {}
        self._traces_in: Counter[tuple[Method, Rungs]] = Counter()
        self.unmaskable: dict[tuple[Variant, Bucket], Fallback] = {}
        self.capacities = Capacities()
        self._usual_data_sizes: dict[str, int] = {}
        self.outlines: dict[tuple[Variant, Bucket | None], Outline] = {}
        self.unbatchable: set[Variant] = set()
        self.separate: dict[tuple[int, ...], frozenset[int]] = {}
        """For the leaves that a batch maps over, those that it does not stack."""
        self.needs_data = False
        """Whether a size depends on data, so that `jit` cannot run the function."""

    def recall(
        self, method: Method, sizes: Mapping[str, int], data_sizes: Mapping[str, int]
    ) -> Found:
        """What an earlier trace found that holds for these sizes too."""
        known = {**sizes, **data_sizes}
        if instance := self.instances.get((method, *known.items())):
            return instance
        for found in self._traced[method]:
            if isinstance(found, Refusal):
                if all_hold(found.guards, sizes):
                    return found
            elif not method.traces_each_size:
                assumed = (g for g in found.assumptions if g.expr.variables <= known.keys())
                if all_hold(found.guards, sizes) and all_hold(assumed, known):
                    return found
        return None

    def variants(self, method: Method) -> list[Variant]:
        return [each for each in self._traced[method] if isinstance(each, Variant)]

    def request(
        self,
        ladders: Ladders,
        sizes: Mapping[str, int],
        data_sizes: Mapping[str, int],
        refusals: Sequence[Refusal],
    ) -> Request:
        guesses = Guesses(data_sizes, self._usual_data_sizes)
        ranges = {name: ladders.span(name, size) for name, size in sizes.items()}
        served = self.capacities.of[self.rungs(ladders, sizes)]
        subject = dataclasses.replace(self.subject, guesses=guesses)
        return Request(subject, sizes, ranges, served, refusals)

    def refusal_if_crowded(self, method: Method, rungs: Rungs) -> Refusal | None:
        traced = self._traced[method]
        if (
            self._traces_in[method, rungs] < _MOST_VARIANTS_IN_A_BUCKET
            and len(traced) < _MOST_VARIANTS
        ):
            return None
        source = next((guard.source for guard in traced[-1].guards[-1:]), "")
        return Refusal(idioms.fallback("branches", source), ())

    def record(self, method: Method, request: Request, rungs: Rungs, found: Found) -> None:
        """Keep what a method found, for `recall`."""
        data_sizes = request.subject.guesses.found
        if isinstance(found, Instance):
            self.instances[method, *request.sizes.items(), *data_sizes.items()] = found
            found = found.variant
        is_for_this_data = data_sizes and isinstance(found, Refusal)
        if found and found not in self._traced[method] and not is_for_this_data:
            self._traces_in[method, rungs] += 1
            # A refusal with no guards overrules the earlier traces: their state is gone.
            is_total = isinstance(found, Refusal) and not found.guards
            self._traced[method] = [found] if is_total else [*self._traced[method], found]

    def prefer(
        self, found: Variant | Instance, sizes: Mapping[str, int], data_sizes: Mapping[str, int]
    ) -> None:
        """Try first, from now on, what was traced for these data sizes."""
        variant = found.variant if isinstance(found, Instance) else found
        with self.lock:
            self._usual_data_sizes = {**self._usual_data_sizes, **data_sizes}
            others = [each for each in self._traced[variant.method] if each is not variant]
            self._traced[variant.method] = [variant, *others]
            if isinstance(found, Instance):
                self.instances[variant.method, *sizes.items()] = found

    def elements(self, lengths: Mapping[str, int]) -> int:
        """The number of elements in the arguments that vary."""
        total = 0
        for names, count in self._elements_per_cell.items():
            for name in names:
                count *= lengths[name]
            total += count
        return total

    def divisible(self, name: str, rung: int) -> int:
        """A rung, rounded up to divide among the devices that share its axis."""
        return rung + -rung % self._shards.get(name, 1)

    def rungs(self, ladders: Ladders, sizes: Mapping[str, int]) -> Rungs:
        return tuple([(n, self.divisible(n, ladders.rung(n, size))) for n, size in sizes.items()])

    def growing_bucket(
        self, ladders: Ladders, variant: Variant, sizes: Mapping[str, int], leaves: Sequence[Any]
    ) -> Bucket:
        """Give a dimension that grows the rung of its output, so that both fit one buffer."""
        rungs, guards = dict(self.rungs(ladders, sizes)), []
        for name, grown in variant.growth.items():
            carriers = (i for i, names in self.axes.items() if name in names)
            # Of the two parts of `n + m`, only the one that stays on the device should grow.
            stays = all(size.variables == {name} for size in grown) or any(
                i in self.donated or type(leaves[i]) is Padded for i in carriers
            )
            needed = max(evaluate(size, sizes) for size in grown)
            if stays and needed > sizes[name] > 0 and ladders.holds(name, needed):
                rungs[name] = self.divisible(name, ladders.rung(name, needed))
                guards += [_at_most(size, rungs[name]) for size in grown]
        return Bucket(tuple(rungs.items()), tuple(guards))

    def leaves_to_separate(
        self, mapped: Sequence[int], leaves: Sequence[Any], on_device: bool
    ) -> frozenset[int]:
        """A `Padded` is never stacked. Nor, if results stay on the device, is what may be one."""
        if not on_device:
            return frozenset(i for i in mapped if type(leaves[i]) is Padded)
        results = {*self.axes, *self.donated}
        return frozenset(
            i for i in mapped if i in results or isinstance(leaves[i], Padded | jax.Array)
        )

    def varying_axes(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]] | None:
        """Which output axes vary, found by comparing the shapes at two sizes."""
        larger = {name: 2 * size or 8 for name, size in sizes.items()}
        here, there = map(self.subject.probe, (sizes, larger))
        if not (here and there) or [*map(_rank, here.outputs)] != [*map(_rank, there.outputs)]:
            return None
        return [
            tuple(i for i, a in enumerate(x.shape) if a != y.shape[i] or isinstance(a, Expr))
            for x, y in zip(here.outputs, there.outputs, strict=True)
        ]


@functools.lru_cache(maxsize=256)
def _at_most(size: Expr, rung: int) -> Guard:
    return Guard(cast(Expr, rung - size), operator.ge)


def _with_host_leaves(function: FlatFunction, positions: Collection[int]) -> FlatFunction:
    """A leaf's memory space is part of its type, and decides the spaces of the results."""

    def call(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
        host = jax.memory.Space.Host
        moved = [jax.device_put(x, host) if i in positions else x for i, x in enumerate(leaves)]
        return function(moved, sizes)

    return standing_for(function, call)


def _platform(placements: Sequence[Any]) -> str:
    """Where the function runs: beside its committed arguments, or else on the default device."""
    devices = (device for each in placements if each for device in each.device_set)
    device = next(devices, jax.default_device.value or jax.default_backend())
    return device if isinstance(device, str) else str(device.platform)


def _rank(array: ArrayType) -> int:
    return len(array.shape)


def _with_names(aval: Any, axes: Axes) -> ArrayType:
    names = axes or (None,) * aval.ndim
    shape = tuple(Var(name) if name else size for name, size in zip(names, aval.shape, strict=True))
    return ArrayType(shape, aval.dtype, aval.weak_type)


def _shards(axes: Mapping[int, Axes], placements: Sequence[Any]) -> dict[str, int]:
    """For each dimension that is split over a mesh, the number that must divide its rungs."""
    shards: dict[str, int] = {}
    for i, names in axes.items():
        if isinstance(sharding := placements[i], jax.sharding.NamedSharding):
            for name, mesh_axes in zip(names, sharding.spec, strict=False):
                count = math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(mesh_axes))
                if name:
                    shards[name] = math.lcm(shards.get(name, 1), count)
    return shards
