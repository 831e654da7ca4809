"""Finds the signature of a program that JAX has traced, where no spec says what varies.

Programs that differ only in their numbers and constants are a *family*:

    x[1:].sum() / 39   at 40     the first two of a family compile exactly, as in plain JAX
    x[1:].sum() / 42   at 43
    x[1:].sum() / 49   at 50     a template is fitted to the three; what differs becomes a size
    x[1:].sum() / 56   at 57     it agrees with the template, and so has the same signature

This does for the process-wide mode what `signatures.py` does for a decorated function.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cachetools
import jax

from ... import _jax
from ..._errors import Fallback
from ..._jax import resident
from ..._masking.closures import without_closures
from ..._masking.table import add_guards, prepare
from ..._program.jaxprs import OwnConstants
from ..._program.templates.skeleton import Parts
from ..._program.templates.template import Template
from ..._program.trace import ArrayType, Subject, Trace
from ..methods import Instance, Variant
from ..methods.symbolic import masked
from ..methods.template import Templates, serves
from .signature import Signature
from .signatures import Executables

_METHOD = Templates()
# Most programs see one shape, or two with a short last batch. Padding must not slow those.
_EXACT_CALLS = 2
_MOST_TEMPLATES = 16
_MOST_LENGTHS = 32
_FEWEST_BUCKETS_TO_JUDGE = 32
_LEAST_COMPILE_SECONDS = 0.01
_MOST_FAMILIES = 4096
# A family takes one more place in the cache for each this many bytes of constants. So all families
# together keep at most 256 MiB.
_BYTES_PER_FAMILY = 2**16

_copies: dict[int, jax.Array] = {}

TOO_VARIED = Fallback(
    "too many lengths",
    "its lengths vary in so many ways that nearly every call would need a bucket of its own; "
    "pad the inputs to a few shapes, or give the function `sb.bucketed` with its dimensions",
)


class Options(NamedTuple):
    """All that an executable depends on, besides the program. A family's calls share these."""

    settings: Hashable
    placements: tuple[Any, ...]
    layouts: tuple[tuple[int, Any], ...]
    donated: tuple[int, ...]
    out_shardings: tuple[Any, ...]
    compiler_options: tuple[tuple[str, Any], ...]
    zeros: tuple[int, ...]
    """The arguments that are known to be 0; see `_masking/uncertainty.py`."""


@dataclass(frozen=True)
class TracedCall:
    """A call whose function JAX has traced."""

    parts: Parts
    options: Options
    has_run_before: Callable[[], bool]
    """Whether the function has run in another family, as happens when JAX unrolls a scan."""


class Member(NamedTuple):
    """A call's signature, sizes and instance under one of its family's templates."""

    signature: Signature
    sizes: Mapping[str, int]
    variant: Variant

    def bound(self, parts: Parts) -> Instance:
        """Only once the call has a bucket, since this copies the arrays that it closes over."""
        constants = [*map(_own, self.variant.template.arguments(parts))]
        return Instance(
            self.variant, constants=constants, out_tree=parts.out_tree, callbacks=parts.handles
        )


def parts_of(jaxpr: _jax.Jaxpr) -> Parts:
    own = OwnConstants().jaxpr(prepare(_jax.to_base_primitives(jaxpr)))
    return Parts(Trace(own, jax.tree.structure([0] * len(own.out_avals))), {}, without_closures)


class Families:
    """All the families. The least recently used is dropped first, along with its executables."""

    def __init__(self, store: Executables) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._all: cachetools.LRUCache[Hashable, Family]
        self._all = cachetools.LRUCache(_MOST_FAMILIES, _weight)

    def identify(self, call: TracedCall) -> tuple["Family", list[Member] | Fallback]:
        key = _Key((call.parts.skeleton, call.options))
        with self._lock:
            known = self._all.get(key)
        family = known or Family(call.options, self._store, int(call.has_run_before()))
        members = family.members(call.parts)
        if not known and _weight(family) <= _MOST_FAMILIES:
            with self._lock:
                self._all.setdefault(key, family)
        return family, members

    def clear(self) -> None:
        self._all.clear()


class Family:
    """Programs with one skeleton. Each length that differs is a dimension, or a formula of them."""

    def __init__(self, options: Options, store: Executables, calls: int) -> None:
        self.compile_seconds = _LEAST_COMPILE_SECONDS
        """The longest that JAX has taken to compile one of its programs."""
        self.quickest_compile_seconds = 0.0
        self.nbytes = 0
        """The bytes of the NumPy constants that its template keeps."""
        self.buckets: set[Hashable] = set()
        """The keys of the executables that its calls have been routed to."""
        self._options, self._store, self._calls = options, store, calls
        self._lock = threading.Lock()
        self._template: Template | None = None
        self._signatures: dict[Variant, Signature] = {}

    def members(self, parts: Parts) -> list[Member] | Fallback:
        """A member for each template that fits a call, newest first. Empty for a new family."""
        with self._lock:
            self._calls += 1
            if self._calls <= _EXACT_CALLS:
                self._fit(parts)
                return []
            if len(self.buckets) > max(self._calls / 2, _FEWEST_BUCKETS_TO_JUDGE):
                return TOO_VARIED
            variants = [each for each in reversed(self._signatures) if serves(each, {}, parts)]
            variants = variants or self._new_variant(parts)
            return [self._member(variant, parts) for variant in variants] or TOO_VARIED

    def note_exact_compile(self, seconds: float) -> None:
        self.compile_seconds = max(self.compile_seconds, seconds)
        self.quickest_compile_seconds = min(self.quickest_compile_seconds or seconds, seconds)

    def _fit(self, parts: Parts) -> Template:
        # A device array that a function closes over is an argument, so that we keep none alive.
        passed = [i for i in parts.passable if isinstance(parts.constants[i], jax.Array)]
        self._template = Template({}, parts, self._template, passed=passed)
        self.nbytes = self._template.nbytes
        return self._template

    def _new_variant(self, parts: Parts) -> list[Variant]:
        assert self._template
        if len(self._signatures) >= _MOST_TEMPLATES or self._template.width(parts) > _MOST_LENGTHS:
            return []
        template, options = self._fit(parts), self._options
        if not template.agrees_with({}, parts):  # a length with no formula is negative
            return []
        traced = template.symbolic_trace({}, parts, add_guards)
        traced = dataclasses.replace(traced, may_be_one_eager_step=True, zero_inputs=options.zeros)
        variant = dataclasses.replace(masked(_METHOD, traced, set()), template=template)
        inputs: Sequence[ArrayType] = [*map(ArrayType.of, traced.jaxpr.in_avals)]
        signature = Signature(
            Subject(already_traced, inputs, (), prepare),
            options.placements,
            options.donated,
            layouts=dict(options.layouts),
            compiler_options=dict(options.compiler_options),
            out_shardings=(lambda _: options.out_shardings) if any(options.out_shardings) else None,
            is_of_a_family=True,
        )
        signature.round_rungs_for(variant)
        self._signatures[variant] = signature
        weakref.finalize(signature, self._store._forget, signature.serial).atexit = False
        return [variant]

    def _member(self, variant: Variant, parts: Parts) -> Member:
        return Member(self._signatures[variant], variant.template.free_sizes(parts), variant)


def already_traced(*_arguments: Any) -> None:
    """A placeholder for a family's function, which the engine never needs to run."""


class _Key:
    """A key that keeps its hash. A skeleton is slow to hash, and the cache asks several times."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


def _weight(family: Family) -> int:
    return 1 + family.nbytes // _BYTES_PER_FAMILY


def _own(constant: Any) -> Any:
    """Our own copy of a device array that a function closes over.

    JAX builds such an array into its executable, so the user's code is free to delete it
    afterwards. One copy serves every shape, and is freed with the original.
    """
    if not isinstance(constant, jax.Array):
        return constant
    if id(constant) not in _copies:
        _copies[id(constant)] = resident.copy(constant)
        weakref.finalize(constant, _copies.pop, id(constant), None).atexit = False
    return resident.alive(_copies[id(constant)])
