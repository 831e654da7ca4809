"""Traces a function at a call's own sizes, as `jit` would."""

from collections.abc import Mapping
from dataclasses import replace

from .._errors import SizeError
from .._jax import errors
from .._jax.interrupts import reraise_if_from_a_signal
from .data.datasize import JAX_REFUSALS, DataSizes, MisplacedSize, NeedsData
from .data.natural import suggest_as_size
from .symbolic import leaks
from .symbolic.session import Session, Specialization
from .trace import Subject, Trace, run_trace


def concrete_trace(subject: Subject, sizes: Mapping[str, int]) -> Trace:
    """The trace that `jit` would make or, if `jit` refuses a size, one that has data sizes."""
    session = Session({}, Specialization.EQUALITY, ())
    plain = DataSizes(session, None)
    try:
        traced = run_trace(subject, sizes, session, plain)
    except JAX_REFUSALS as error:
        refusal: Exception = error
    else:
        if not plain.were_wanted:
            return traced
        refusal = NeedsData("the function caught the error of a size that depends on data")

    for level in (Specialization.NONE, Specialization.EQUALITY):
        session, is_last = Session({}, level, ()), level == Specialization.EQUALITY
        data = DataSizes(session, subject.guesses)
        try:
            traced = run_trace(subject, sizes, session, data, may_stop=is_last)
            break
        except Exception as error:  # the function's own, and so of any type
            reraise_if_from_a_signal(error)
            if errors.wants_an_int(error):  # only an eager run has that value
                raise NeedsData("Python needs the value of a traced integer") from error
            if not data.were_wanted:
                raise refusal from None
            if data.are_all_exact or isinstance(error, MisplacedSize | SizeError):
                raise
            if is_last or session.refusal:
                raise NeedsData(f"the function cannot be traced: {error}") from error
        finally:
            is_kept = data.were_wanted and leaks.replace_kept_symbols(subject.function, session)
    escaped = is_kept or leaks.in_a_callback(traced.jaxpr) or leaks.holds_a_symbol(traced.out_tree)
    return replace(traced, keeps_a_data_size=escaped)


def needs_data(subject: Subject, sizes: Mapping[str, int]) -> bool:
    """Whether a size depends on data. An error of the function's own is raised."""
    try:
        return concrete_trace(subject, sizes).guesses is not None
    except NeedsData:
        return True
    except JAX_REFUSALS as error:
        suggest_as_size(error)
        raise
