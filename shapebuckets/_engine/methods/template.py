"""The method for Python that needs a size as a real int, such as `len(x)`.

The first template is a guess from one trace. Each new size is traced as `jit` would trace it, and
uses a template only if the whole trace agrees with it. Otherwise the template is fitted again, to
all the sizes so far. So a wrong guess costs a compile, and never an answer.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import _jax
from ..._errors import Fallback
from ..._jax.source import user_line
from ..._masking.closures import without_closures
from ..._masking.table import add_guards
from ..._program import idioms
from ..._program.data.datasize import NeedsData
from ..._program.jaxprs import nested
from ..._program.templates.skeleton import Parts, Skeleton, first_difference
from ..._program.templates.template import Template
from ..._program.trace import Refusal, Trace
from ..._sizes.formulas import SMALLEST_DISTINCTIVE_SIZE
from ..._sizes.region import all_hold, between
from . import Instance, Method, Request, Variant
from .symbolic import masked

Sizes = Mapping[str, int]

# After this many sizes with a different program each, assume that every size has its own.
_MOST_UNRELATED = 4


class Templates(Method):
    name = "template"
    traces_each_size = True

    def trace(self, request: Request, known: Sequence[Variant]) -> Instance | Refusal | None:
        concrete = request.concrete
        if isinstance(concrete, NeedsData) or (isinstance(concrete, Trace) and concrete.is_partial):
            return Refusal(request.refusals[-1].fallback, between(request.ranges))
        if isinstance(concrete, Exception):  # the exact method will raise the function's own error
            return None
        if fallback := concrete.fallback_for_data_sizes():
            return Refusal(fallback, between(request.ranges))
        sizes, parts = request.sizes, Parts(concrete, request.sizes, without_closures)
        if agreeing := [variant for variant in known if serves(variant, sizes, parts)]:
            # A variant that this bucket has used needs no compile. Failing that, take the newest,
            # which fits the most sizes.
            variant = next((each for each in agreeing if each in request.served), agreeing[0])
            return _instance(request, variant, parts)
        if fallback := _changes_with_each_size(request, concrete, parts.skeleton, known):
            return Refusal(fallback, between(request.ranges))
        earlier = (each.template for each in known if each.template.skeleton == parts.skeleton)
        fixed = {n for each in request.subject.inputs for n in each.shape if isinstance(n, int)}
        template = Template(sizes, parts, next(earlier, None), fixed)
        variant = masked(self, template.symbolic_trace(sizes, parts, add_guards), sizes.keys())
        return _instance(request, replace(variant, template=template), parts)


def serves(variant: Variant, sizes: Sizes, parts: Parts) -> bool:
    template: Template = variant.template
    return template.agrees_with(sizes, parts) and all_hold(
        variant.guards, {**sizes, **template.free_sizes(parts)}
    )


def _instance(request: Request, variant: Variant, parts: Parts) -> Instance:
    template: Template = variant.template
    free = template.free_sizes(parts)
    # A length with no formula is taken to grow as the dimensions do, up to the top of the bucket.
    growth = math.prod(request.ranges[name][1] / n for name, n in request.sizes.items() if n)
    largest = {name: math.ceil((size + (growth > 1)) * growth) for name, size in free.items()}
    arguments = template.arguments(parts)
    return Instance(
        variant,
        free_sizes=free,
        largest=largest,
        constants=arguments,
        out_tree=parts.out_tree,
        callbacks=parts.handles,
    )


def _changes_with_each_size(
    request: Request, concrete: Trace, skeleton: Skeleton, known: Sequence[Variant]
) -> Fallback | None:
    """A fallback if the operations differ at nearly every size, so that no template would help."""
    refused = request.refusals[-1].fallback
    is_a_loop = refused.reason in ("range(n)", "iteration")
    if is_a_loop and _is_unrolled(concrete, request.sizes):
        return refused
    others = [each.template.skeleton for each in known if _is_one_off(each, request)]
    pairs = itertools.combinations([skeleton, *others], 2)
    if len(others) + 1 < _MOST_UNRELATED or any(a == b for a, b in pairs):
        return None
    if is_a_loop:
        return refused
    return idioms.fallback("changing program", user_line(first_difference(skeleton, others[0])))


def _is_unrolled(trace: Trace, sizes: Sizes) -> bool:
    """Whether some line made a value for each element, give or take one."""
    made: Counter[Any] = Counter()
    for equation in (equation for each in nested(trace.jaxpr) for equation in each.eqns):
        made[equation.primitive, *_jax.equation_frames(equation)] += len(equation.outvars)
    return any(abs(count - n) <= 1 < count for count in made.values() for n in sizes.values())


def _is_one_off(variant: Variant, request: Request) -> bool:
    """Whether a template was fitted to one size alone, in this bucket."""
    sizes, *others = variant.template.sizes
    is_ordinary = max(sizes.values(), default=0) >= SMALLEST_DISTINCTIVE_SIZE
    return not others and is_ordinary and all_hold(between(request.ranges), sizes)
