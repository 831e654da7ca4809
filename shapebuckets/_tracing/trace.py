"""Traces a function with symbolic sizes, and checks the trace against a concrete one."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._errors import Fallback, SizeError
from .._jax.caches import forget_shapes
from .._jax.source import raised_at, raised_by_control_flow, standing_for, user_line
from .._sizes.expr import Ceiling, Expr, Term, Var, evaluate, variables
from .._sizes.region import Guard, all_hold
from . import escapes, idioms, scopes
from .datasize import JAX_REFUSALS, DataSizes, Guesses, MisplacedSize, NeedsData
from .jaxprs import nested
from .natural import HOOKS
from .places import Change
from .session import NeedsConcreteSize, Session, Specialization
from .state import Snapshot
from .symbols import is_symbol, term_of, wrap
from .values import guard_values

# A size up to this that will not trace gets an executable of its own, with no warning.
_TINY = 8


@dataclass(frozen=True)
class ArrayType:
    """An array's type. Each axis is a constant or an expression over the sizes."""

    shape: tuple[Term, ...]
    dtype: Any
    weak_type: bool

    @classmethod
    def of(cls, aval: _jax.Aval) -> "ArrayType":
        return cls(tuple(map(term_of, aval.shape)), aval.dtype, aval.weak_type)

    @property
    def varies(self) -> bool:
        return not all(isinstance(size, int) for size in self.shape)

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([n if type(n) is int else evaluate(n, sizes) for n in self.shape])


FlatFunction = Callable[[Sequence[Any], Mapping[str, Any]], Any]
"""Takes the argument leaves and the sizes by name, and returns a pytree."""
Prepare = Callable[[_jax.Jaxpr], _jax.Jaxpr]
"""Makes a jaxpr ready for masking, while comparing its sizes still adds guards."""


@dataclass(frozen=True, eq=False)
class Trace:
    """A jaxpr whose shapes may be symbolic, and what is needed to run it at other sizes."""

    jaxpr: _jax.Jaxpr
    out_tree: Any
    outputs: tuple[ArrayType, ...]
    guards: tuple[Guard, ...]
    """The trace is true for the sizes that pass these."""
    data_sizes: Mapping[str, Ceiling]
    """The sizes that depend on data, with their ceilings if they have any."""
    assumptions: tuple[Guard, ...]
    """Guards on data sizes, which can only be checked after a run."""
    scalars: Mapping[Expr, Any]
    """The numbers computed from sizes that the program may need, with their dtypes."""
    has_fixed_sizes: bool
    """Whether some dimension was traced as a constant, being zero or tiny."""
    changes: tuple[Change, ...] = ()
    """What this run of the Python changed in the state that it can reach."""
    arguments: tuple[ArrayType, ...] = ()
    """In a template, these stand among the jaxpr's constants for those that differ by size."""
    needs_data: bool = False
    """Whether `jit` refuses it. It may still have no data size, as when a mask is empty."""
    keeps_a_data_size: bool = False
    is_partial: bool = False
    """Whether it stops early, and serves only to find the values of its data sizes."""

    def fallback_for_data_sizes(self) -> Fallback | None:
        """Why only running it operation by operation gives Python its data sizes."""
        may_run_again = self.assumptions or None in self.data_sizes.values()
        if may_run_again and scopes.sizes_follow_an_effect(self.jaxpr):
            return idioms.fallback("size from a callback", "")
        return idioms.fallback("kept data size", "") if self.keeps_a_data_size else None

    @property
    def has_effects(self) -> bool:
        return scopes.has_effects(self.jaxpr)

    @property
    def can_batch(self) -> bool:
        """Whether `vmap` changes nothing: it repeats effects, and only threefry draws the same."""
        variables = (v for each in nested(self.jaxpr) for e in each.eqns for v in e.invars)
        dtypes = {getattr(variable.aval, "dtype", np.dtype(bool)) for variable in variables}
        keys = (dtype for dtype in dtypes if not isinstance(dtype, np.dtype))
        return not self.has_effects and all(map(_jax.is_threefry, keys))


@dataclass(frozen=True)
class Refusal:
    """The sizes that pass `guards` cannot be traced symbolically.

    With no guards that is every size, even those of an earlier trace: the state that it read has
    changed since.
    """

    fallback: Fallback
    guards: tuple[Guard, ...]


class _CaughtError(Exception):
    """The function caught an error that JAX may have raised only because a size is symbolic."""


def trace(
    function: FlatFunction,
    inputs: Sequence[ArrayType],
    sizes: Mapping[str, int],
    prepare: Prepare,
    concrete: Trace | Exception,
    guesses: Guesses,
) -> Trace | Refusal:
    """Trace for `sizes`, and for as many other sizes as take the same path.

    `concrete` is the `concrete_trace` at these sizes. It comes first, so that Python that keeps a
    size gets an int. If it raised, pass the error: the refusal's guards then say which sizes take
    the same path.
    """
    # Empty arrays take paths of their own through JAX, so zero is never symbolic.
    fixed = {name for name, size in sizes.items() if not size}
    result = _trace_most_general(function, inputs, sizes, fixed, prepare, concrete, guesses)
    if isinstance(result, Refusal) and (tiny := _only_tiny(result.guards)):
        return _trace_most_general(
            function, inputs, sizes, fixed | tiny, prepare, concrete, guesses
        )
    return result


def _only_tiny(guards: Sequence[Guard]) -> set[str]:
    """The dimensions that pass these guards only when they are tiny."""
    alone = [guard for guard in guards if len(guard.expr.variables) == 1]
    return {
        name
        for guard in alone
        for name in guard.expr.variables
        if not any(
            all_hold((g for g in alone if name in g.expr.variables), {name: size})
            for size in range(_TINY + 1, _TINY**4)
        )
    }


def _trace_most_general(
    function: FlatFunction,
    inputs: Sequence[ArrayType],
    sizes: Mapping[str, int],
    fixed: set[str],
    prepare: Prepare,
    concrete: Trace | Exception,
    guesses: Guesses,
) -> Trace | Refusal:
    """Try each level of specialization in turn, until one traces or a retry cannot help."""
    terms = {name: size if name in fixed else Var(name) for name, size in sizes.items()}
    concrete_changes = concrete.changes if isinstance(concrete, Trace) else ()
    needs_data = (
        concrete.needs_data if isinstance(concrete, Trace) else isinstance(concrete, NeedsData)
    )
    for level in Specialization:
        session, snapshot = Session(sizes, level, fixed), Snapshot(function)
        outcome: Trace | Fallback
        try:
            # The session keeps stack frames, whose tracers would be reported as leaks. A real leak
            # shows in the concrete trace.
            with jax.check_tracer_leaks(False):
                outcome = _trace(
                    function,
                    inputs,
                    terms,
                    session,
                    DataSizes(session, guesses if needs_data else None),
                    prepare,
                )
            may_retry = False
        except Exception as error:  # the function's own, and so of any type
            outcome = _describe(error)
            may_retry = not (session.refusal or isinstance(error, NeedsConcreteSize))
        finally:
            changes = snapshot.changes()
            kept_a_symbol = escapes.take_back(changes, concrete_changes)
        if kept_a_symbol or (session.user_compared and _is_settled(concrete_changes, changes)):
            return Refusal(idioms.fallback("kept size", ""), ())
        if not may_retry:
            break
    guards = _split_guards(session)[0]
    if session.refusal:
        return Refusal(session.refusal, guards)
    if isinstance(outcome, Fallback):
        return Refusal(outcome, guards)
    if isinstance(concrete, Exception):
        return Refusal(_describe(concrete), guards)
    if fallback := _cross_check(outcome, concrete, sizes) or _exact_type_test(snapshot):
        return Refusal(fallback, guards)
    return replace(outcome, changes=changes)


def _is_settled(first: Sequence[Change], second: Sequence[Change]) -> bool:
    """Whether the first run changed an entry that the second left alone.

    A running maximum looks like that, since at the same size it has nothing more to do.
    """
    return bool({change.address for change in first} - {change.address for change in second})


def _exact_type_test(snapshot: Snapshot) -> Fallback | None:
    sources = filter(None, map(idioms.exact_type_test, snapshot.code))
    return next((idioms.fallback("type(n)", source) for source in sources), None)


def concrete_trace(
    function: FlatFunction,
    inputs: Sequence[ArrayType],
    sizes: Mapping[str, int],
    prepare: Prepare,
    guesses: Guesses,
) -> Trace:
    """The trace that `jit` would make or, if `jit` refuses a size, one that has data sizes."""
    snapshot = Snapshot(function)
    session = Session({}, Specialization.EQUALITY, ())
    plain = DataSizes(session, None)
    try:
        traced = _trace(function, inputs, sizes, session, plain, prepare)
    except JAX_REFUSALS as error:
        refusal: Exception = error
    else:
        if not plain.were_wanted:
            return replace(traced, changes=snapshot.changes())
        refusal = NeedsData("the function caught the error of a size that depends on data")

    for level in (Specialization.NONE, Specialization.EQUALITY):
        Snapshot.restore(snapshot.changes())
        session = Session({}, level, ())
        data = DataSizes(session, guesses)
        try:
            is_last = level == Specialization.EQUALITY
            traced = _trace(function, inputs, sizes, session, data, prepare, may_stop=is_last)
            break
        except Exception as error:  # the function's own, and so of any type
            Snapshot.restore(snapshot.changes())
            if not data.were_wanted:
                raise refusal from None
            if data.are_all_exact or isinstance(error, MisplacedSize | SizeError):
                raise
            if is_last or session.refusal:
                raise NeedsData(f"the function cannot be traced: {error}") from error
    kept = escapes.with_symbols(snapshot.changes())
    Snapshot.restore(snapshot.changes() if traced.is_partial else kept)
    escaped = kept or escapes.in_a_callback(traced.jaxpr) or escapes.holds_a_symbol(traced.out_tree)
    return replace(traced, changes=snapshot.changes(), keeps_a_data_size=bool(escaped))


def _trace(
    function: FlatFunction,
    inputs: Sequence[ArrayType],
    terms: Mapping[str, Term],
    session: Session,
    data: DataSizes,
    prepare: Prepare,
    may_stop: bool = False,
) -> Trace:
    """With `may_stop`, an error that a wrong guess may have caused ends the trace where it is."""
    sizes = {name: wrap(term, session) for name, term in terms.items()}
    structs = [
        jax.ShapeDtypeStruct(each.shape_at(sizes), each.dtype, weak_type=each.weak_type)
        for each in inputs
    ]
    stopped_by: list[Exception] = []

    def run(*leaves: Any) -> Any:
        try:
            return function(leaves, sizes)
        except Exception as error:  # the function's own, and so of any type
            if not may_stop or session.refusal or isinstance(error, MisplacedSize | SizeError):
                raise
            stopped_by.append(error)
            return ()

    try:
        with data.in_use(), HOOKS.installed() if data.are_allowed else contextlib.nullcontext():
            jaxpr, result = jax.make_jaxpr(standing_for(function, run), return_shape=True)(*structs)
        if is_partial := bool(stopped_by):
            _ask_for_values(session, data, jaxpr, stopped_by.pop())
        elif session.caught_a_jax_error():
            raise _CaughtError
        jaxpr = prepare(_jax.to_base_primitives(jaxpr))
        for each in nested(jaxpr):
            guard_values(each)
        if data.must_not_escape and (loop := scopes.first_escape(jaxpr)):
            raise _escaped(user_line(_jax.equation_frames(loop)))
    finally:
        session.close()
        if session.sizes:
            forget_shapes(lambda size: is_symbol(size) and not size.session.is_open)
    guards, assumptions = _split_guards(session)
    return Trace(
        jaxpr,
        jax.tree.structure(result),
        tuple(map(ArrayType.of, jaxpr.out_avals)),
        guards,
        session.ceilings,
        assumptions,
        session.scalars,
        has_fixed_sizes=any(isinstance(term, int) for term in terms.values()),
        needs_data=data.are_allowed,
        is_partial=is_partial,
    )


def _ask_for_values(session: Session, data: DataSizes, jaxpr: _jax.Jaxpr, error: Exception) -> None:
    """Make a trace that stopped early fail an assumption, so that running it finds its sizes."""
    defined = scopes.defined(jaxpr)
    if defined <= data.guesses.found.keys():  # no guess is left to blame
        if (
            data.must_not_escape
            and session.ceilings.keys() - defined
            and raised_by_control_flow(error)
        ):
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


def _split_guards(session: Session) -> tuple[tuple[Guard, ...], tuple[Guard, ...]]:
    on_data = tuple(g for g in session.guards if g.expr.variables & session.ceilings.keys())
    return tuple(g for g in session.guards if g not in on_data), on_data


def _cross_check(traced: Trace, concrete: Trace, sizes: Mapping[str, int]) -> Fallback | None:
    """Catch what no symbol can see, such as being put in a callback or the result's metadata."""
    if fallback := traced.fallback_for_data_sizes():
        return fallback
    if escapes.in_a_callback(traced.jaxpr):
        return idioms.fallback("size in a callback", "")

    # A length that depends on data is left out, since at a tiny size it may be a constant.
    def types(each: Trace) -> list[Any]:
        def length(size: Term, symbolic: Term) -> Any:
            if variables(symbolic) - sizes.keys():
                return None
            return size if variables(size) - sizes.keys() else evaluate(size, sizes)

        return [
            ([*map(length, out.shape, like.shape)], len(out.shape), out.dtype, out.weak_type)
            for out, like in zip(each.outputs, traced.outputs, strict=True)
        ]

    has_same_tree = (
        not escapes.holds_a_symbol(traced.out_tree) and traced.out_tree == concrete.out_tree
    )
    if not has_same_tree or types(traced) != types(concrete):
        return idioms.fallback("size-dependent type", "")
    return None


def _describe(error: Exception) -> Fallback:
    source = raised_at(error)
    if isinstance(error, _CaughtError):
        return idioms.fallback("caught error", "")
    if isinstance(error, NeedsConcreteSize):
        return idioms.fallback("concrete size", source)
    summary = str(error).strip().partition("\n")[0]
    if summary.startswith("unstack requires a constant size"):  # from JAX 0.12, for `for row in x`
        return idioms.fallback("iteration", source)
    detail = f"with a varying size it raises {type(error).__name__}({summary!r})"
    return Fallback("concrete size", f"{detail}, so {idioms.REWRITES['concrete size']}", source)
