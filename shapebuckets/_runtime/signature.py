"""One signature of a function: everything about a call but its sizes."""

import functools
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .. import _jax
from .._arguments.layout import Layout
from .._errors import Fallback
from .._masking.program import MaskedProgram, hoist_constants
from .._masking.table import add_guards
from .._sizes.expr import Expr, Var, variables
from .._sizes.region import Bucket, Guard, all_hold
from .._sizes.spec import Axes
from .._tracing import idioms
from .._tracing.trace import ArrayType, FlatFunction, Refusal, Trace, concrete_trace, trace
from .executable import Executable, Program

# Past these, Python is taking a path of its own for nearly every size.
_MOST_VARIANTS_IN_A_BUCKET = 12
_MOST_VARIANTS = 256

_serials = itertools.count()


@dataclass(eq=False)
class Variant:
    """One path through the function's Python, and the sizes that take it."""

    guards: tuple[Guard, ...] = ()
    fallback: Fallback | None = None
    unmaskable: dict[Bucket, Fallback] = field(default_factory=dict)
    serial: int = field(default_factory=_serials.__next__)

    growth: Mapping[str, Sequence[Expr]] = field(default_factory=dict)
    """For a dimension `n`, the output sizes that are `n` plus something."""
    can_batch: bool = False
    has_fixed_sizes: bool = False
    program: Callable[[Bucket], Program] | None = None


def _masked(traced: Trace) -> Variant:
    sizes = {size for out in traced.outputs for size in out.shape if isinstance(size, Expr)}
    growth = defaultdict(list)
    for size in sorted(sizes, key=str):
        for name in sorted(size.variables - traced.data_sizes.keys()):
            rest = size - Var(name)
            if rest != 0 and not variables(rest) & {name, *traced.data_sizes}:
                growth[name].append(size)
    return Variant(
        traced.guards,
        growth=dict(growth),
        can_batch=traced.can_batch,
        has_fixed_sizes=traced.has_fixed_sizes,
        program=functools.partial(MaskedProgram, traced, hoist_constants(traced)),
    )


class Signature:
    def __init__(
        self,
        function: FlatFunction,
        layout: Layout,
        axes: Mapping[int, Axes],
        avals: Sequence[Any],
        placements: Sequence[Any],
        donated: Sequence[int],
        description: Mapping[str, Hashable],
    ) -> None:
        self.serial = next(_serials)
        self.function = function
        self.layout = layout
        self.axes = axes
        self.inputs = [_symbolic(aval, axes.get(i, ())) for i, aval in enumerate(avals)]
        self.placements = placements
        self.is_placed = any(placements)
        self.donated = donated
        self.description = description
        """What each argument contributes to this signature."""
        self.executables: dict[Hashable, Executable] = {}
        """Those in the cache, for a look-up that needs no lock, and some that have left it."""
        self.jit_can_run = True
        """False once the function is seen to need us, as for a size that depends on data."""
        self.contexts = _jax.captured_contexts()
        """JAX's settings are per thread, and another thread may compile for this signature."""
        self.shards = _shards(axes, placements)
        self._variants: list[Variant] = []
        self._crowding: Counter[Hashable] = Counter()
        self._lock = threading.Lock()

    def runs_plain(self, sizes: Mapping[str, int]) -> bool:
        """With nothing to pad, there is nothing to mask."""
        return self.jit_can_run and not any(sizes.values())

    def known_variant(self, sizes: Mapping[str, int]) -> Variant | None:
        for variant in self._variants:
            if all_hold(variant.guards, sizes):
                return variant
        return None

    def variant(self, sizes: Mapping[str, int], rungs: Hashable) -> Variant:
        with self._lock:
            if known := self.known_variant(sizes):
                return known
            crowded = self._crowding[rungs] >= _MOST_VARIANTS_IN_A_BUCKET
            if crowded or len(self._variants) >= _MOST_VARIANTS:
                sources = [guard.source for guard in self._variants[-1].guards]
                return Variant(fallback=idioms.fallback("branches", sources[-1]))
            variant = self._new_variant(sizes)
            self._crowding[rungs] += 1
            self._variants = [*self._variants, variant]
            return variant

    def _new_variant(self, sizes: Mapping[str, int]) -> Variant:
        traced = trace(self.function, self.inputs, sizes, add_guards)
        if isinstance(traced, Refusal):
            return Variant(traced.guards, traced.fallback)
        return _masked(traced)

    def variants(self) -> Sequence[Variant]:
        return self._variants

    def elements(self, lengths: Mapping[str, int]) -> int:
        """In the arguments that vary."""
        return sum([math.prod(self.inputs[i].shape_at(lengths)) for i in self.axes])

    def structs(self, lengths: Mapping[str, int]) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(
                x.shape_at(lengths), x.dtype, weak_type=x.weak_type, sharding=place
            )
            for x, place in zip(self.inputs, self.placements, strict=True)
        ]

    def ready(self, key: Hashable) -> Executable | None:
        executable = self.executables.get(key)
        return executable if executable and executable.compiled else None

    def live(self) -> dict[Hashable, Executable]:
        return {key: each for key, each in self.executables.copy().items() if each.compiled}

    def keep(self, key: Hashable, executable: Executable) -> None:
        with self._lock:
            self.executables = {**self.live(), key: executable}

    def probe_varying_axes(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]] | None:
        """Which output axes vary, for a trace that cannot tell because a size was fixed in it."""
        larger = {name: 2 * size or 8 for name, size in sizes.items()}
        try:
            here, there = (concrete_trace(self.function, self.inputs, s) for s in (sizes, larger))
            return [
                tuple(
                    axis
                    for axis, (a, b) in enumerate(zip(x.shape, y.shape, strict=True))
                    if a != b or isinstance(a, Expr)
                )
                for x, y in zip(here.outputs, there.outputs, strict=True)
            ]
        except Exception:  # the function need not accept a size that nobody passed
            return None


def _symbolic(aval: Any, axes: Axes) -> ArrayType:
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
