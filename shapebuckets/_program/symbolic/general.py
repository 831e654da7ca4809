"""Traces a function with symbols for its sizes, for as many sizes as take the same path."""

from collections.abc import Collection, Mapping, Sequence

import jax

from ..._errors import Fallback
from ..._jax import errors
from ..._jax.interrupts import reraise_if_from_a_signal
from ..._jax.source import raised_at
from ..._sizes.expr import Var
from ..._sizes.region import Guard, all_hold
from .. import idioms
from ..data.datasize import DataSizes, NeedsData
from ..trace import CaughtError, Refusal, Subject, Trace, run_trace
from . import leaks
from .session import NeedsConcreteSize, Session, Specialization

# A size up to this that will not trace gets an executable of its own, with no warning.
_TINY = 8


def symbolic_trace(subject: Subject, sizes: Mapping[str, int], on_data: bool) -> Trace | Refusal:
    """If the function raises, the refusal's guards say which sizes take the same path."""
    # Empty arrays take paths of their own through JAX, so zero is never symbolic.
    fixed = {name for name, size in sizes.items() if not size}
    result = most_general_trace(subject, sizes, on_data, fixed)
    if isinstance(result, Refusal) and (tiny := _only_tiny(result.guards) - fixed):
        return most_general_trace(subject, sizes, on_data, fixed | tiny)
    return result


def most_general_trace(
    subject: Subject, sizes: Mapping[str, int], on_data: bool, fixed: Collection[str] = ()
) -> Trace | Refusal:
    """Try each level of specialization in turn, until one traces or a retry cannot help."""
    terms = {name: size if name in fixed else Var(name) for name, size in sizes.items()}
    outcome: Trace | Fallback
    for level in Specialization:
        session = Session(sizes, level, fixed)
        data = DataSizes(session, subject.guesses if on_data else None)
        try:
            # The session keeps stack frames, whose tracers would be reported as leaks. A real leak
            # shows in the concrete trace.
            with jax.check_tracer_leaks(False):
                outcome, may_retry = run_trace(subject, terms, session, data), False
        except Exception as error:  # the function's own, and so of any type
            reraise_if_from_a_signal(error)
            outcome = describe(error)
            may_retry = not (session.refusal or isinstance(error, NeedsConcreteSize))
        finally:
            is_kept = leaks.replace_kept_symbols(subject.function, session)
        if is_kept:  # the function's state has changed, so no earlier trace may serve
            return Refusal(idioms.fallback("kept size", ""), ())
        if not may_retry:
            break
    if isinstance(outcome := session.refusal or outcome, Fallback):
        return Refusal(outcome, session.guards_on_arguments)
    fallback = outcome.fallback_for_data_sizes()
    if leaks.in_a_callback(outcome.jaxpr):
        fallback = idioms.fallback("size in a callback", "")
    if leaks.holds_a_symbol(outcome.out_tree):
        fallback = idioms.fallback("size in the result's tree", "")
    return Refusal(fallback, outcome.guards) if fallback else outcome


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


def describe(error: Exception) -> Fallback:
    source = raised_at(error)
    if isinstance(error, CaughtError):
        return idioms.fallback("caught error", "")
    if isinstance(error, NeedsConcreteSize):
        return idioms.fallback("concrete size", source)
    if isinstance(error, NeedsData):
        return idioms.fallback("data-dependent size", raised_at(error.__cause__ or error))
    if errors.is_from_iteration(error):
        return idioms.fallback("iteration", source)
    summary = str(error).strip().partition("\n")[0]
    detail = f"with a varying size it raises {type(error).__name__}({summary!r})"
    return Fallback("concrete size", f"{detail}, so {idioms.REWRITES['concrete size']}", source)
