"""Finds the signature of a program that JAX has traced, where no spec says what varies.

Programs that differ only in their numbers and constants are a *family*:

    x[1:].sum() / 39   at 40     the first two of a family compile exactly, as in plain JAX
    x[1:].sum() / 42   at 43
    x[1:].sum() / 49   at 50     a template is fitted to the three; what differs becomes a size
    x[1:].sum() / 56   at 57     it agrees with the template, and so has the same signature

This does for the process-wide mode what `signatures.py` does for a decorated function.
"""

import dataclasses
import functools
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
from ..._masking.program import Program
from ..._masking.table import add_guards, has_foreign_primitives, prepare
from ..._program.jaxprs import OwnConstants, Rewriter
from ..._program.templates.skeleton import Parts
from ..._program.templates.template import Template
from ..._program.trace import ArrayType, Subject, Trace
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket
from ..methods import NOTHING_BOUND, Binding, Instance, Method, Variant
from ..methods.symbolic import masked
from ..methods.template import Templates, serves
from ..tuning.tiers import Credit, Preparation, Traffic
from .chooser import TOO_VARIED, Chooser
from .signature import Signature
from .signatures import Executables

_METHOD = Templates()
# Most programs see one shape, or two with a short last batch. Padding must not slow those.
EXACT_CALLS = 2
# A large program stays exact for longer, until there is `Credit` for its first bucket.
_MOST_EXACT_CALLS = 5
# Learning a program and masking it adds this many times its exact compile.
_LEARNING = 1.5
_MOST_TEMPLATES = 16
MOST_LENGTHS = 32
_MOST_FAMILIES = 4096
# A family takes one more place in the cache for each this many bytes of constants. So all families
# together keep at most 256 MiB.
_BYTES_PER_FAMILY = 2**16

_copies: dict[int, jax.Array] = {}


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
    compile_seconds: Callable[[], float]
    """What JAX would take to compile it, by the cost model."""
    learn: Callable[["Family", Options, bool], "Member | None"] | None = None
    """Tries the symbolic method, given whether a template will do for now; see `shortcut.py`."""


class Branch(NamedTuple):
    """One of a family's variants, with its own signature and its own buckets."""

    signature: Signature
    variant: Variant
    chooser: Chooser
    family: "Family"
    out_tree: Any
    """That of the function's results. The variant's own are flat."""


class Member(NamedTuple):
    """A call's sizes in one of its family's branches."""

    branch: Branch
    sizes: Mapping[str, int]

    def bound(self, parts: Parts) -> Binding:
        """Only once the call has a bucket, since this copies the arrays that it closes over."""
        if (variant := self.branch.variant).template is None:
            return NOTHING_BOUND
        constants = [*map(_own, variant.template.arguments(parts))]
        return Instance(
            variant, constants=constants, out_tree=parts.out_tree, callbacks=parts.handles
        )


def parts_of(jaxpr: _jax.Jaxpr) -> Parts:
    flat = jax.tree.structure([0] * len(jaxpr.out_avals))
    return Parts(real_trace(jaxpr, flat), {}, without_closures)


def real_trace(jaxpr: _jax.Jaxpr, out_tree: Any) -> Trace:
    return Trace(OwnConstants().jaxpr(prepare(_jax.to_base_primitives(jaxpr))), out_tree)


class Families:
    """All the families. The least recently used is dropped first, along with its executables."""

    def __init__(
        self, store: Executables, ladders: Ladders | None, preparation: Preparation | None
    ) -> None:
        self._store, self._ladders, self._credit = store, ladders, Credit()
        self._preparation = preparation
        self._lock = threading.Lock()
        self._all: cachetools.LRUCache[Hashable, Family]
        self._all = cachetools.LRUCache(_MOST_FAMILIES, _weight)

    def identify(self, call: TracedCall) -> tuple["Family", list[Member] | Fallback]:
        key = _Key((call.parts.skeleton, call.options))
        with self._lock:
            known = self._all.get(key)
        family = known or Family(
            self._store, self._ladders, self._traffic(self._credit), int(call.has_run_before())
        )
        members = family.members(call)
        if not (known or family.is_final) and _weight(family) <= _MOST_FAMILIES:
            with self._lock:
                self._all.setdefault(key, family)
        return family, members

    def of_pieces(self, equation: _jax.Equation) -> "Family":
        """The family of a cut or a join, whatever the number of its pieces; see `pieces.py`."""
        with self._lock:
            if (family := self._all.get(equation.primitive)) is None:
                family = Family(self._store, None, self._traffic(Credit()), 0)
                self._all[equation.primitive] = family
            return family

    def clear(self) -> None:
        with self._lock:
            self._all.clear()

    def forget_exact_calls(self) -> None:
        """Let the families that have no buckets be new again."""
        with self._lock:
            for family in self._all.values():
                family.forget_exact_calls()

    def drop_foreign(self) -> None:
        """Forget the programs that use another library's primitive, whose rules we cannot watch."""
        with self._lock:
            for key in [key for key, family in self._all.items() if family.is_foreign]:
                del self._all[key]

    def _traffic(self, credit: Credit) -> Traffic:
        return Traffic(credit, self._preparation)


class Family:
    """Programs with one skeleton. Each length that differs is a dimension, or a formula of them."""

    def __init__(
        self, store: Executables, ladders: Ladders | None, traffic: Traffic, calls: int
    ) -> None:
        self.traffic = traffic
        self.quickest_compile_seconds = 0.0
        """How long JAX took to compile one of its programs. It is for the report alone."""
        self.nbytes = 0
        """The bytes of the NumPy constants that its template keeps."""
        self.is_foreign = False
        self._store, self._ladders, self._calls = store, ladders, calls
        self._lock = threading.Lock()
        self._is_bucketed = False
        self._template: Template | None = None
        self._branches: list[Branch] = []

    @property
    def is_final(self) -> bool:
        """Whether a server is ready. A call that no branch serves must then change nothing."""
        return bool(self.traffic.preparation and self.traffic.preparation.is_over)

    def forget_exact_calls(self) -> None:
        self._calls = self._calls if self._is_bucketed else 0

    def is_new(self) -> bool:
        """Count a call, and say whether it is one of the first few, which JAX compiles exactly."""
        self._calls += 1
        return self._calls <= EXACT_CALLS

    def members(self, call: TracedCall) -> list[Member] | Fallback:
        """A member for each template that fits a call, newest first. Empty for a new family."""
        parts = call.parts
        with self._lock:
            if self.is_final and not self._is_bucketed:
                return []
            if not (self._is_bucketed or self._starts_bucketing(call)):
                self._fit(parts)
                return []
            branches = [each for each in self._branches[::-1] if serves(each.variant, {}, parts)]
        # Not under the lock, since this runs the function's Python.
        may_wait = bool(branches) and not self.traffic.preparation
        if call.learn and (member := call.learn(self, call.options, may_wait)):
            return [member]
        if self.is_final and not branches:
            return []
        with self._lock:
            branches = branches or self._new_template(call)
        return [Member(x, x.variant.template.free_sizes(parts)) for x in branches] or TOO_VARIED

    def note_exact_compile(self, seconds: float) -> None:
        self.quickest_compile_seconds = min(self.quickest_compile_seconds or seconds, seconds)

    def _starts_bucketing(self, call: TracedCall) -> bool:
        credit, seconds = self.traffic.credit, call.compile_seconds()
        if not self.is_new():
            is_wanted = bool(self._ladders or self.traffic.preparation)
            must = is_wanted or self._calls > _MOST_EXACT_CALLS
            self._is_bucketed = credit.take(_LEARNING * seconds, must)
        if not self._is_bucketed:
            credit.note_exact_compile(seconds)
        return self._is_bucketed

    def _fit(self, parts: Parts) -> Template:
        # A device array that a function closes over is an argument, so that we keep none alive.
        passed = [i for i in parts.passable if isinstance(parts.constants[i], jax.Array)]
        self._template = Template({}, parts, self._template, passed=passed)
        self.nbytes = self._template.nbytes
        return self._template

    def _new_template(self, call: TracedCall) -> list[Branch]:
        assert self._template
        parts = call.parts
        if len(self._branches) >= _MOST_TEMPLATES or self._template.width(parts) > MOST_LENGTHS:
            return []
        template = self._fit(parts)
        if not template.agrees_with({}, parts):  # a length with no formula is negative
            return []
        traced = template.symbolic_trace({}, parts, add_guards)
        self._branches.append(
            self.branch(_METHOD, traced, call.options, template.samples, template)
        )
        return self._branches[-1:]

    def branch(
        self,
        method: Method,
        traced: Trace,
        options: Options,
        samples: Sequence[Mapping[str, int]],
        template: Template | None = None,
    ) -> Branch:
        """A branch for a symbolic trace. `samples` has the sizes of the calls so far."""
        out_tree = traced.out_tree
        traced = dataclasses.replace(
            traced,
            out_tree=jax.tree.structure([0] * len(traced.outputs)),
            may_be_one_eager_step=True,
            zero_inputs=options.zeros,
        )
        program = _with_own_arrays(method, traced)
        variant = dataclasses.replace(masked(method, traced, set(), program), template=template)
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
        signature.has_a_ladder = self._ladders is not None
        signature.round_rungs_for(variant)
        weakref.finalize(signature, self._store._forget, signature.serial).atexit = False
        self.is_foreign |= has_foreign_primitives(traced.jaxpr)
        chooser = Chooser(signature, variant, self._ladders, self.traffic)
        for sizes in samples:
            chooser.note_sizes(sizes)
        return Branch(signature, variant, chooser, self, out_tree)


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


def _with_own_arrays(method: Method, traced: Trace) -> Callable[[Bucket], Program]:
    """A variant's `program`. The closed-over device arrays are copied when it is first called."""

    @functools.cache
    def variant() -> Variant:
        jaxpr = _OwnDeviceArrays().jaxpr(traced.jaxpr)
        return masked(method, dataclasses.replace(traced, jaxpr=jaxpr), set())

    return lambda bucket: variant().program(bucket)


class _OwnDeviceArrays(Rewriter):
    def constant(self, value: Any) -> Any:
        return _own(value)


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
