"""The usual method: trace once with symbolic sizes, and mask that trace for each bucket."""

import functools
from collections import defaultdict
from collections.abc import Mapping

from .._masking.program import MaskedProgram, hoist_constants
from .._masking.table import add_guards
from .._sizes.expr import Expr, Var, variables
from .._tracing.state import Snapshot
from .._tracing.trace import Refusal, Trace, concrete_trace, trace
from . import Method, Subject, Variant


class Symbolic(Method):
    name = "symbolic"

    def trace(self, subject: Subject, sizes: Mapping[str, int]) -> Variant | Refusal:
        concrete: Trace | Exception
        try:
            concrete = concrete_trace(subject.function, subject.inputs, sizes)
        except Exception as error:  # the function's own, perhaps at a size that `warmup` chose
            concrete = error
        traced = trace(subject.function, subject.inputs, sizes, add_guards, concrete)
        if isinstance(traced, Trace):
            return masked(self, traced)
        if isinstance(concrete, Trace):
            Snapshot.restore(concrete.changes)  # the next method runs the Python once more
        return traced


def masked(method: Method, traced: Trace) -> Variant:
    return Variant(
        method,
        functools.partial(MaskedProgram, traced, hoist_constants(traced)),
        traced.guards,
        _growth(traced),
        traced.can_batch,
        knows_varying_axes=not traced.has_fixed_sizes,
    )


def _growth(traced: Trace) -> dict[str, list[Expr]]:
    sizes = {size for out in traced.outputs for size in out.shape if isinstance(size, Expr)}
    growth = defaultdict(list)
    for size in sorted(sizes, key=str):
        for name in sorted(size.variables - traced.data_sizes.keys()):
            rest = size - Var(name)
            if rest != 0 and not variables(rest) & {name, *traced.data_sizes}:
                growth[name].append(size)
    return dict(growth)
