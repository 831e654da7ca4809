"""Chooses the programs that run in the caller's thread, as the caller would only wait anyway."""

from ..._masking.program import Program
from ..routing.definition import Returns
from ..routing.route import Route

# XLA's thread runs one program at a time, but many callers may run inline at once. This limit
# bounds the memory that each can hold. A longer run would gain little anyway.
_MOST_WORK = 2**26
# A result that happens to fill its bucket is not trimmed, so its caller need not have waited. That
# makes the limit lower here.
_MOST_WORK_IF_TRIMMED = 2**18


def runs_inline(route: Route, program: Program, returns: Returns) -> bool:
    slots = route.batch.slots if route.batch else 1
    if returns == "numpy":
        return slots * program.work() <= _MOST_WORK
    if returns == "padded" or route.bucket.is_tight or route.variant.trace is None:
        return False
    is_trimmed = any(each.varies for each in program.outputs)
    return is_trimmed and slots * program.work() <= _MOST_WORK_IF_TRIMMED
