"""A `Trace`, and one run of a function's Python to make it."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from .. import _jax
from .._errors import Fallback, SizeError
from .._jax.caches import bound_traces, forget_input_types
from .._jax.interrupts import reraise_if_from_a_signal
from .._jax.source import raised_at, raised_by_control_flow, standing_for, user_line
from .._sizes.expr import Ceiling, Expr, Term, Var, evaluate
from .._sizes.region import Guard
from . import idioms
from .data import scopes
from .data.datasize import DataSizes, Guesses, MisplacedSize
from .data.natural import HOOKS
from .jaxprs import OwnConstants, nested
from .scans.staging import SCANS
from .symbolic.session import Session
from .symbolic.symbols import term_of, wrap
from .symbolic.values import guard_values
from .workload import Workload


@dataclass(frozen=True)
class ArrayType:
    """An array's type. Each axis is a constant or an expression over the sizes."""

    shape: tuple[Term, ...]
    dtype: Any
    weak_type: bool
    is_ref: bool = False
    sharding: Any = None
    """For an argument on a mesh, what `jax.typeof` shows of its placement."""

    @classmethod
    def of(cls, aval: _jax.Aval) -> "ArrayType":
        return cls(tuple(map(term_of, aval.shape)), aval.dtype, aval.weak_type)

    @property
    def varies(self) -> bool:
        return not all(isinstance(size, int) for size in self.shape)

    @property
    def varying_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.shape) if isinstance(size, Expr))

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([n if type(n) is int else evaluate(n, sizes) for n in self.shape])

    def bytes_at(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.shape_at(sizes)) * int(self.dtype.itemsize)

    def struct_at(self, sizes: Mapping[str, int], sharding: Any = None) -> jax.ShapeDtypeStruct:
        sharding = sharding or self.sharding
        options = {"weak_type": self.weak_type, "is_ref": self.is_ref, "sharding": sharding}
        return jax.ShapeDtypeStruct(self.shape_at(sizes), self.dtype, **options)


FlatFunction = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""Takes the argument leaves and the sizes by name, and returns a pytree."""


@dataclass(frozen=True)
class Subject:
    """What is traced: a function of array leaves, and their types with the sizes left open."""

    function: FlatFunction
    inputs: Sequence[ArrayType]
    arguments: Sequence[str]
    """The name of the argument that holds each leaf."""
    prepare: Callable[[_jax.Jaxpr], _jax.Jaxpr]
    """Makes a jaxpr ready for masking, while comparing its sizes still adds guards."""
    guesses: Guesses = field(default_factory=Guesses)
    stages_scans: bool = True
    """If so, the trace does not share JAX's caches, and each inner `jit` runs its Python again."""


@dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr whose shapes may be symbolic, and what is needed to run it at other sizes."""

    jaxpr: _jax.Jaxpr
    out_tree: Any
    guards: tuple[Guard, ...] = ()
    """The trace is true for the sizes that pass these."""
    data_sizes: Mapping[str, Ceiling] = field(default_factory=dict)
    """The sizes that depend on data, with their ceilings if they have any."""
    assumptions: tuple[Guard, ...] = ()
    """Guards on data sizes, which can only be checked after a run."""
    scalars: Mapping[Expr, Any] = field(default_factory=dict)
    """The numbers computed from sizes that the program may need, with their dtypes."""
    has_fixed_sizes: bool = False
    """Whether some dimension was traced as a constant, being zero or tiny."""
    arguments: tuple[ArrayType, ...] = ()
    """For a template: the placeholders in the jaxpr for the constants that differ by size."""
    guesses: Guesses | None = None
    """What Python was told of its data sizes, if `jit` refuses the function."""
    keeps_a_data_size: bool = False
    is_partial: bool = False
    """Whether it stops early, and serves only to find the values of its data sizes."""
    may_be_one_eager_step: bool = False
    """Whether it may be one eager operation, so that we cannot see what becomes of its results."""
    zero_inputs: tuple[int, ...] = ()
    """The arguments that are 0 in every call."""
    concrete_outputs: Sequence[_jax.Aval] = ()
    """For a trace with symbols, the results' types under `jit`, which may name another mesh."""
    outputs: tuple[ArrayType, ...] = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["outputs"] = tuple(map(ArrayType.of, self.jaxpr.out_avals))

    def fallback_for_data_sizes(self) -> Fallback | None:
        """A fallback if the data sizes force the function to run eagerly, or else None."""
        may_run_again = self.assumptions or None in self.data_sizes.values()
        if may_run_again and scopes.sizes_follow_an_effect(self.jaxpr):
            return idioms.fallback("size from a callback", "")
        return idioms.fallback("kept data size", "") if self.keeps_a_data_size else None

    def guesses_at(self, sizes: Mapping[str, int]) -> Guesses | None:
        """The trace's guesses, adjusted so that its assumptions hold at other sizes.

        For example, the trace may have assumed that a data size equals `n`, when `n` was 30. At `n
        = 40` the guess must become 40.
        """
        if self.guesses is None:
            return None
        values = {name: self.guesses.of(name) for name in self.data_sizes}
        moved: dict[str, int] = {}
        for guard in self.assumptions:
            known, names = {**sizes, **values, **moved}, guard.expr.variables & values.keys()
            if guard.expr.variables <= known.keys() and not guard.holds(known):
                name = max(names, key=[*values].index)
                gap = int(evaluate(guard.expr, known))
                nearby = (known[name] + step for step in (-gap, gap, 1))
                fitting = (n for n in nearby if n >= 0 and guard.holds(known | {name: n}))
                moved[name] = next(fitting, known[name])
        found = {name: moved.get(name, value) for name, value in self.guesses.found.items()}
        return Guesses(found, {**self.guesses.usual, **moved})

    @functools.cached_property
    def constants(self) -> dict[int, Any]:
        """What it closes over, at any depth, by `id`."""
        return {id(c): c for each in nested(self.jaxpr) for c in _jax.open_jaxpr(each)[1]}

    @functools.cached_property
    def workload(self) -> Workload:
        return Workload(self.jaxpr)

    @functools.cached_property
    def has_effects(self) -> bool:
        return scopes.has_effects(self.jaxpr)


@dataclass(frozen=True)
class Refusal:
    """A method cannot serve the sizes that pass `guards`."""

    fallback: Fallback
    guards: tuple[Guard, ...]


class CaughtError(Exception):
    """The function caught an error that JAX may have raised only because a size is symbolic."""


def run_trace(
    subject: Subject,
    terms: Mapping[str, Term],
    session: Session,
    data: DataSizes,
    may_stop: bool = False,
) -> Trace:
    """Run the function's Python once, with `terms` for its sizes.

    With `may_stop`, an error that a wrong guess may have caused gives a partial trace instead.
    """
    sizes = {name: wrap(term, session) for name, term in terms.items()}
    structs = [each.struct_at(sizes) for each in subject.inputs]
    stopped_by: list[Exception] = []

    def run(*leaves: Any) -> Any:
        try:
            return subject.function(leaves, sizes)
        except Exception as error:  # the function's own, and so of any type
            reraise_if_from_a_signal(error)
            if not may_stop or session.refusal or isinstance(error, MisplacedSize | SizeError):
                raise
            stopped_by.append(error)
            return ()

    try:
        hooks = HOOKS.installed() if data.are_allowed else contextlib.nullcontext()
        scans = SCANS.in_this_thread() if subject.stages_scans else contextlib.nullcontext()
        with data.in_use(), hooks, scans:
            make_jaxpr = jax.make_jaxpr(standing_for(subject.function, run), return_shape=True)
            jaxpr, result = make_jaxpr(*structs)
        if is_partial := bool(stopped_by):
            _ask_for_values(session, data, jaxpr, stopped_by.pop())
        elif session.caught_a_jax_error():
            raise CaughtError
        jaxpr = OwnConstants().jaxpr(subject.prepare(_jax.to_base_primitives(jaxpr)))
        for each in nested(jaxpr):
            guard_values(each)
        if loop := session.ceilings and scopes.first_escape(jaxpr):
            raise _escaped(user_line(_jax.equation_frames(loop)))
    finally:
        session.close()
        if session.sizes:  # otherwise JAX's caches would keep this trace's symbols
            forget_input_types()
    bound_traces(len(jaxpr.eqns))
    return Trace(
        jaxpr,
        jax.tree.structure(result),
        session.guards_on_arguments,
        session.ceilings,
        session.assumptions,
        session.scalars,
        has_fixed_sizes=any(isinstance(term, int) for term in terms.values()),
        guesses=data.guesses if data.are_allowed else None,
        is_partial=is_partial,
    )


def _ask_for_values(session: Session, data: DataSizes, jaxpr: _jax.Jaxpr, error: Exception) -> None:
    """Make a trace that stopped early fail an assumption, so that running it finds its sizes."""
    defined = scopes.defined(jaxpr)
    if defined <= data.guesses.found.keys():  # no guess is left to blame
        if session.ceilings.keys() - defined and raised_by_control_flow(error):
            raise _escaped(raised_at(error)) from error
        raise error
    for lost in session.ceilings.keys() - defined:
        session.guards = {g: None for g in session.guards if lost not in g.expr.variables}
        del session.ceilings[lost]
    session.assume(sum(Var(name) * Var(name) for name in defined) + 1, operator.eq)


def _escaped(source: str) -> MisplacedSize:
    return MisplacedSize(
        f"a size that depends on the data leaves the body of a loop or a branch at {source}, but "
        "what a body returns must have one shape. Reduce it inside the body, keep the full shape "
        "and use `jnp.where`, or loop in Python around the bucketed function"
    )
