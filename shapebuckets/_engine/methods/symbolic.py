"""The usual method: trace once with symbolic sizes, and mask that trace for each bucket."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from dataclasses import replace

from ..._masking.closures import without_closures
from ..._masking.data_sizes import learnable, reports_from_a_loop
from ..._masking.program import MaskedProgram, Program, hoist_constants
from ..._masking.table import can_batch
from ..._program import idioms
from ..._program.comparison.patterns import Patterns
from ..._program.data.datasize import NeedsData
from ..._program.placements import spread_of
from ..._program.symbolic.general import describe, symbolic_trace
from ..._program.templates.skeleton import are_identical
from ..._program.trace import Refusal, Trace
from ..._sizes.expr import Expr, Var, variables
from ..._sizes.region import Bucket, between
from . import Method, Request, Variant
from .checks import difference


class Symbolic(Method):
    name = "symbolic"

    def trace(self, request: Request, known: Sequence[Variant]) -> Variant | Refusal:
        # Trace with ints first, so that a function that stores a size gets an int, not a symbol.
        sizes, concrete = request.sizes, request.concrete
        if isinstance(concrete, Exception):
            on_data = isinstance(concrete, NeedsData)
        elif concrete.is_partial or concrete.keeps_a_data_size:
            here = between({name: (size, size) for name, size in sizes.items()})
            if fallback := concrete.fallback_for_data_sizes():
                return Refusal(fallback, here if concrete.is_partial else ())
            return masked(self, replace(concrete, guards=here), sizes.keys())
        else:
            on_data = concrete.guesses is not None
        traced = symbolic_trace(request.subject, sizes, on_data)
        if isinstance(traced, Refusal):
            return traced
        if isinstance(concrete, Exception):
            return Refusal(describe(concrete), traced.guards)
        traced = replace(traced, concrete_outputs=concrete.jaxpr.out_avals)
        variant = replace(masked(self, traced, sizes.keys()), patterns=Patterns(traced))
        return self.check(request, variant) or variant

    def check(self, request: Request, variant: Variant, is_stale: bool = False) -> Refusal | None:
        assert variant.trace
        assert variant.patterns
        sizes, concrete = request.sizes, request.concrete
        if isinstance(concrete, Exception):
            return Refusal(describe(concrete), between({n: (s, s) for n, s in sizes.items()}))
        source = "" if concrete.is_partial else difference(concrete, variant.trace, sizes)
        if source is None:
            return None
        if is_stale:
            return Refusal(idioms.fallback(idioms.CHANGED_STATE, source), ())
        # Two lengths that happen to be equal may cause the difference. So refuse only the sizes
        # where they are equal, and let other sizes get a check of their own.
        equal = [each for each in variant.patterns.guards(sizes) if each.relation is operator.eq]
        return Refusal(idioms.fallback("different program", source), (*variant.guards, *equal))

    def traces_alike(self, request: Request, variant: Variant) -> bool:
        assert variant.trace
        on_data = variant.trace.guesses is not None
        again = symbolic_trace(request.subject, request.sizes, on_data)
        return isinstance(again, Trace) and are_identical(again, variant.trace, without_closures)


def masked(
    method: Method,
    traced: Trace,
    dimensions: Set[str],
    program: Callable[[Bucket], Program] | None = None,
) -> Variant:
    return Variant(
        method,
        program or functools.partial(MaskedProgram, traced, hoist_constants(traced)),
        traced,
        traced.guards,
        _growth(traced, dimensions),
        can_batch(traced.jaxpr) and not (traced.is_partial or reports_from_a_loop(traced)),
        assumptions=traced.assumptions,
        learned=learnable(traced),
        spread=spread_of(traced.jaxpr),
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
