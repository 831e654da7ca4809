"""A signature is everything about a call except its sizes and array values."""

import dataclasses
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.experimental.layout import Format

from ... import _jax
from ..._errors import Fallback
from ..._jax.devices import current_mesh
from ..._jax.meshes import devices_of, shard_count
from ..._observe.tally import Rungs
from ..._program import idioms
from ..._program.data.datasize import Guesses
from ..._program.symbolic.general import most_general_trace
from ..._program.trace import ArrayType, Refusal, Subject, Trace
from ..._sizes.expr import Expr, Term, Var, evaluate, variables
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket, all_hold
from ..._sizes.spec import Axes
from ..arguments.leaves import is_host_memory
from ..methods import Binding, Instance, Method, Request, Variant
from .capacities import Capacities
from .freshness import Freshness

Found: TypeAlias = Variant | Instance | Refusal | None

# Past these, Python is taking a path of its own for nearly every size.
_MOST_VARIANTS_IN_A_BUCKET = 12
_MOST_VARIANTS = 256

_serials = itertools.count()


class Signature:
    """The calls that differ only in their sizes, and what the `Router` has learned of them."""

    def __init__(
        self,
        subject: Subject,
        placements: Sequence[Any],
        donated: Sequence[int],
        paths: Sequence[str] = (),
        description: Mapping[str, Hashable] | None = None,
        layouts: Mapping[int, Any] | None = None,
        compiler_options: Mapping[str, Any] | None = None,
        out_shardings: Callable[[Any], Sequence[Any]] | None = None,
        is_of_a_family: bool = False,
    ) -> None:
        self.compiler_options, self.out_shardings = compiler_options, out_shardings
        self.is_of_a_family = is_of_a_family
        """Whether it belongs to the process-wide mode, where JAX traces calls; see `family.py`."""
        self.has_a_ladder = False
        """For the report: whether the process-wide mode was given a ladder to obey."""
        self.serial = next(_serials)
        self.freshness = Freshness(subject.function)
        self.subject = dataclasses.replace(subject, function=self.freshness.followed())
        self.inputs = subject.inputs
        self.placements = placements
        self.has_host_leaves = any(map(is_host_memory, placements))
        self.formats = [*placements]
        """The placements, each with its leaf's layout if a program must be compiled for that."""
        for i, layout in (layouts or {}).items():
            if not self.inputs[i].varies:  # padding gives a leaf the default layout
                self.formats[i] = Format(layout, placements[i])
        mesh = current_mesh()
        self.devices = devices_of(placements) | frozenset(mesh.devices.flat if mesh else ())
        """The devices of the arguments and the current mesh. The program may use others too."""
        self.donated = donated
        self.paths = paths
        """How the user would write each leaf."""
        self.description = description or {}
        self.axes: Mapping[int, Axes] = {
            i: tuple(None if isinstance(size, int) else size.text for size in each.shape)
            for i, each in enumerate(self.inputs)
            if each.varies
        }
        self.platform = _platform(placements)
        self.contexts = _jax.captured_contexts()
        """JAX's settings are per thread, and another thread may compile for this signature."""
        self.shards = _shards(self.inputs, placements)
        """For each dimension that an argument splits over a mesh, the number of its parts."""
        self._multiples = dict(self.shards)
        self._elements_per_cell: Counter[tuple[Term, ...]] = Counter()
        """By tuple of varying axes: the elements in the arguments if those axes had length 1."""
        for shape in (self.inputs[i].shape for i in self.axes):
            fixed = math.prod(size for size in shape if isinstance(size, int))
            self._elements_per_cell[tuple(n for n in shape if isinstance(n, Expr))] += fixed

        self.lock = threading.Lock()
        """Held while tracing, so that threads which miss together trace once."""
        self._traced: defaultdict[Method, list[Variant | Refusal]] = defaultdict(list)
        """The newest comes first: where guards overlap, it has seen Python's latest state."""
        self._checked: set[tuple[Variant, Hashable]] = set()
        self.instances: dict[Hashable, Instance] = {}
        self._traces_in: Counter[tuple[Method, Rungs]] = Counter()
        self.served: defaultdict[Rungs, set[Variant]] = defaultdict(set)
        """The variants that calls in each bucket have taken."""
        self.unmaskable: dict[tuple[Variant, Bucket], Fallback] = {}
        self.plans: dict[Hashable, Any] = {}
        """The first `Plan` in each bucket; see `plan_for`."""
        self.too_large: set[Rungs] = set()
        """The buckets that have run out of memory."""
        self.capacities = Capacities()
        self._usual_data_sizes: dict[str, int] = {}
        self.unbatchable: set[Variant] = set()
        self.separate: dict[tuple[int, ...], tuple[frozenset[int], bool]] = {}
        """`Batch.separate` and `Batch.separate_results`, by `Batch.mapped`."""
        self.needs_data = False
        """Whether a size depends on data, so that `jit` cannot run the function."""
        self.latest_sizes: Mapping[str, int] | None = None
        """The sizes of the last call that was routed. None if no call has been made yet."""

    def recall(
        self, method: Method, sizes: Mapping[str, int], data_sizes: Mapping[str, int]
    ) -> Found:
        """What an earlier trace found that holds for these sizes too."""
        known = {**sizes, **data_sizes}
        if instance := self.instances.get((method, *known.items())):
            return instance
        first = self.freshness.first_variant(sizes)
        if first and first.method is method and not (method.traces_each_size or first.assumptions):
            return first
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

    def unchecked(self, found: Found, ladders: Ladders, sizes: Mapping[str, int]) -> set[Any]:
        """What a variant has yet to be checked at: the call's bucket, its `Patterns`, or both."""
        if not (isinstance(found, Variant) and found.patterns):
            return set()
        # A rung that `Adaptive` adds splits a bucket that has been checked.
        bucket = frozenset((name, ladders[name].rung(size)) for name, size in sizes.items())
        return {(found, bucket), (found, found.patterns.at(sizes))} - self._checked

    def is_stale(self, found: Found, sizes: Mapping[str, int]) -> bool:
        return isinstance(found, Variant | Instance) and self.freshness.is_stale(found, sizes)

    def note_checked(self, found: Found, ladders: Ladders, sizes: Mapping[str, int]) -> None:
        self._checked |= self.unchecked(found, ladders, sizes)

    def drop_refitted(self) -> bool:
        """Forget templates that were since refitted or refused. Return whether there were any."""
        stale: list[Variant] = []
        with self.lock:
            for method, traced in self._traced.items():
                for i, each in enumerate(traced):
                    if isinstance(each, Variant) and each.template:
                        stale += [each] * any(_supersedes(newer, each) for newer in traced[:i])
                self._traced[method] = [each for each in traced if each not in stale]
            self.instances = {k: v for k, v in self.instances.items() if v.variant not in stale}
        return bool(stale)

    def guesses(self, data_sizes: Mapping[str, int]) -> Guesses:
        return Guesses(data_sizes, self._usual_data_sizes)

    def request(
        self,
        ladders: Ladders,
        sizes: Mapping[str, int],
        guesses: Guesses,
        refusals: Sequence[Refusal],
    ) -> Request:
        ranges = {name: ladders.span(name, size) for name, size in sizes.items()}
        subject = dataclasses.replace(self.subject, guesses=guesses)
        return Request(subject, sizes, ranges, self.served[self.rungs(ladders, sizes)], refusals)

    def refusal_if_crowded(self, method: Method, rungs: Rungs) -> Refusal | None:
        traced = self._traced[method]
        if (
            self._traces_in[method, rungs] < _MOST_VARIANTS_IN_A_BUCKET
            and len(traced) < _MOST_VARIANTS
        ):
            return None
        source = next((guard.source for guard in traced[0].guards[-1:]), "")
        return Refusal(idioms.fallback("branches", source), ())

    def record(
        self,
        method: Method,
        sizes: Mapping[str, int],
        data_sizes: Mapping[str, int],
        rungs: Rungs,
        found: Found,
    ) -> None:
        """Keep what a method found, for `recall`."""
        if isinstance(found, Instance):
            self.instances[method, *sizes.items(), *data_sizes.items()] = found
            found = found.variant
        if isinstance(found, Variant):
            self.round_rungs_for(found)
        is_for_this_data = data_sizes and isinstance(found, Refusal)
        if found and found not in self._traced[method] and not is_for_this_data:
            self._traces_in[method, rungs] += 1
            # A trace for data sizes that broke an assumption is tried last, until `prefer` moves it
            # to the front.
            before = self._traced[method]
            self._traced[method] = [*before, found] if data_sizes else [found, *before]

    def prefer(
        self,
        variant: Variant,
        binding: Binding,
        sizes: Mapping[str, int],
        data_sizes: Mapping[str, int],
    ) -> None:
        """Try first, from now on, what was traced for these data sizes."""
        with self.lock:
            self._usual_data_sizes = {**self._usual_data_sizes, **data_sizes}
            others = [each for each in self._traced[variant.method] if each is not variant]
            self._traced[variant.method] = [variant, *others]
            if isinstance(binding, Instance):
                self.instances[variant.method, *sizes.items()] = binding

    def elements(self, lengths: Mapping[str, int]) -> int:
        """The number of elements in the arguments that vary."""
        total = 0
        for grid, count in self._elements_per_cell.items():
            for length in grid:
                count *= evaluate(length, lengths)
            total += count
        return total

    def round_rungs_for(self, variant: Variant) -> None:
        """From now on, rungs also divide among the devices that this program splits them over."""
        for name, count in variant.spread.shards.items():
            self._multiples[name] = math.lcm(self._multiples.get(name, 1), count)

    def divisible(self, name: str, rung: int) -> int:
        """A rung, rounded up to divide among the devices that share its axis."""
        return rung + -rung % self._multiples.get(name, 1)

    def rungs(self, ladders: Ladders, sizes: Mapping[str, int]) -> Rungs:
        return tuple([(n, self.divisible(n, ladders.rung(n, size))) for n, size in sizes.items()])

    def varying_axes(
        self, sizes: Mapping[str, int], outputs: Sequence[Any]
    ) -> list[tuple[int, ...]]:
        """Which axes of `outputs` vary, for a trace that had constants for its sizes."""
        traced = most_general_trace(self.subject, sizes, self.needs_data)
        if isinstance(traced, Trace) and len(traced.outputs) == len(outputs):
            return [each.varying_axes for each in traced.outputs]
        return self.axes_like_arguments(sizes, outputs)

    def axes_like_arguments(
        self, sizes: Mapping[str, int], outputs: Sequence[Any]
    ) -> list[tuple[int, ...]]:
        return [self._like_an_argument(each, sizes).varying_axes for each in outputs]

    def _like_an_argument(self, output: Any, sizes: Mapping[str, int]) -> ArrayType:
        """Guess which axes of an output vary.

        If an argument has the same dtype and fixed axes, use its varying axes. Otherwise an axis
        varies if its length is within 1 of a size.
        """
        near = {size + step: Var(name) for step in (-1, 1, 0) for name, size in sizes.items()}
        for each in (self.inputs[i] for i in self.axes):
            pairs = [*zip(each.shape, output.shape, strict=False)]
            is_alike = len(each.shape) == len(output.shape) > 1 and each.dtype == output.dtype
            if is_alike and all(a == b or isinstance(a, Expr) for a, b in pairs):
                return each
        return ArrayType(tuple(near.get(n, n) for n in output.shape), output.dtype, False)


def _supersedes(newer: Variant | Refusal, older: Variant) -> bool:
    if isinstance(newer, Refusal):
        return all(all_hold(newer.guards, sizes) for sizes in older.template.sizes)
    return bool(newer.template.skeleton == older.template.skeleton)


def _platform(placements: Sequence[Any]) -> str:
    """Where the function runs: beside its committed arguments, or else on the default device."""
    devices = (device for each in placements if each for device in each.device_set)
    device = next(devices, jax.default_device.value or jax.default_backend())
    return device if isinstance(device, str) else str(device.platform)


def _shards(inputs: Sequence[ArrayType], placements: Sequence[Any]) -> dict[str, int]:
    shards: dict[str, int] = {}
    for each, sharding in zip(inputs, placements, strict=True):
        for axis, length in enumerate(each.shape if sharding else ()):
            for name in variables(length):
                shards[name] = math.lcm(shards.get(name, 1), shard_count(sharding, axis))
    return shards
