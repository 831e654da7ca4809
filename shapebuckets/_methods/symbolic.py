"""The usual method: trace once with symbolic sizes, and mask that trace for each bucket."""

import functools
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import replace

from .._masking.data_sizes import learnable, reports_from_a_loop
from .._masking.program import MaskedProgram, hoist_constants
from .._masking.table import prepare
from .._sizes.expr import Expr, Var, variables
from .._sizes.region import between
from .._tracing.costs import Products, padding_is_only_read
from .._tracing.trace import Refusal, Trace, trace
from . import Method, Request, Variant


class Symbolic(Method):
    name = "symbolic"

    def trace(self, request: Request, known: Sequence[Variant]) -> Variant | Refusal:
        subject, sizes, concrete = request.subject, request.sizes, request.concrete
        if isinstance(concrete, Trace) and concrete.is_partial:
            here = between({name: (size, size) for name, size in sizes.items()})
            if fallback := concrete.fallback_for_data_sizes():
                return Refusal(fallback, here)
            return masked(self, replace(concrete, guards=here), sizes.keys())
        traced = trace(subject.function, subject.inputs, sizes, prepare, concrete, subject.guesses)
        return traced if isinstance(traced, Refusal) else masked(self, traced, sizes.keys())


def masked(method: Method, traced: Trace, dimensions: Set[str]) -> Variant:
    hoisted, growth = hoist_constants(traced), _growth(traced, dimensions)
    return Variant(
        method,
        functools.partial(MaskedProgram, traced, hoisted),
        traced.guards,
        growth,
        traced.can_batch and not (traced.is_partial or reports_from_a_loop(traced)),
        knows_varying_axes=not traced.has_fixed_sizes,
        assumptions=traced.assumptions,
        learned=learnable(traced),
        is_light_step=bool(growth and not traced.data_sizes) and padding_is_only_read(traced.jaxpr),
        constant_bytes=sum(each.nbytes for each in hoisted.values()),
        products=Products(traced.jaxpr),
    )


def _growth(traced: Trace, dimensions: Set[str]) -> dict[str, list[Expr]]:
    sizes = {size for out in traced.outputs for size in out.shape if isinstance(size, Expr)}
    growth = defaultdict(list)
    for size in sorted(sizes, key=str):
        for name in sorted(size.variables & dimensions):
            rest = size - Var(name)
            if rest != 0 and variables(rest) <= dimensions - {name}:
                growth[name].append(size)
    return dict(growth)
