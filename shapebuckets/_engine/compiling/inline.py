"""Chooses the programs that run in the caller's thread, as handing them over would take longer."""

from ..._masking.program import Program
from ..routing.definition import Returns
from ..routing.route import Route

# XLA's thread runs one program at a time, but many callers may run inline at once. This limit
# bounds the memory that each can hold. A longer run would gain little anyway.
_MOST_WORK = 2**26
# The caller of a JAX array need not wait, so here the run must take about as long as a handover.
_MOST_WORK_FOR_JAX_ARRAYS = 2**18


def runs_inline(route: Route, program: Program, returns: Returns) -> bool:
    slots = route.batch.slots if route.batch else 1
    if returns == "numpy":
        return slots * program.work() <= _MOST_WORK
    if returns == "padded" or route.bucket.is_tight or route.variant.trace is None:
        return False
    return slots * program.work() <= _MOST_WORK_FOR_JAX_ARRAYS
