"""Templates: the method for Python that needs a size as a real int, such as `len(x)`.

Such a function's concrete traces usually differ only in their numbers and constants. A template
gives each number a formula, and makes the constants that differ into arguments. The result is a
symbolic trace, which is masked like any other.

The first template is a guess from one trace. Each new size is traced as `jit` would trace it, and
uses a template only if the whole trace agrees with it. Otherwise the template is fitted again, to
all the sizes so far. So a wrong guess costs a compile, and never an answer.
"""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._errors import Fallback
from .._jax.source import user_line
from .._masking.table import add_guards
from .._sizes.expr import Var, evaluate
from .._sizes.formulas import ORDINARY, Formulas
from .._sizes.region import all_hold, between
from .._tracing import idioms
from .._tracing.data.datasize import LARGE_GUESS, NeedsData
from .._tracing.jaxprs import nested
from .._tracing.symbolic.session import Session, Specialization
from .._tracing.trace import Refusal, Trace
from . import Instance, Method, Request, Variant
from .skeleton import Filler, Parts, Skeleton, first_difference, is_same
from .symbolic import masked

Sizes = Mapping[str, int]

# With this many programs at as many sizes, every size is taken to have its own.
_MOST_UNRELATED = 4
# Scalars such as 0.5 and 2 seldom come from a size, and XLA does better when it sees them.
_LARGEST_PLAIN = 4


class Template:
    """A skeleton, with a formula for each of its numbers and the constants that never differed."""

    def __init__(
        self,
        sizes: Sizes,
        parts: Parts,
        earlier: "Template | None",
        fixed: Collection[int] = (),
        passed: Collection[int] = (),
    ) -> None:
        """It fits this trace and all that `earlier` did.

        `fixed` has lengths that never vary. The constants at `passed` are arguments in any case.
        """
        self.skeleton: Skeleton = parts.skeleton
        self.sizes: list[Sizes] = [*(earlier.sizes if earlier else ()), sizes]
        self._numbers: list[list[int]] = [*(earlier._numbers if earlier else ()), parts.numbers]
        formulas = Formulas({n: tuple(each[n] for each in self.sizes) for n in sizes}, fixed)
        columns = [*zip(*self._numbers, strict=True)]
        self._terms = [*map(formulas.of, columns)]
        self._distinct = set(self._terms)
        self._free = {name: columns.index(values) for name, values in formulas.free.items()}
        """The numbers that have no formula, each with a place where it stands."""
        constants = earlier._fixed if earlier else _likely_fixed(parts, sizes, formulas)
        passed = {*passed}
        self._fixed: dict[int, Any] = {
            i: value
            for i, value in constants.items()
            if i not in passed and is_same(value, parts.constants[i])
        }

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self._fixed.values())

    def width(self, parts: Parts) -> int:
        """How many lengths would vary, each in a way of its own, if it fitted this trace too."""
        columns = zip(*self._numbers, parts.numbers, strict=True)
        return len({column for column in columns if len({*column}) > 1})

    def free_sizes(self, parts: Parts) -> dict[str, int]:
        return {name: parts.numbers[place] for name, place in self._free.items()}

    def agrees_with(self, sizes: Sizes, parts: Parts) -> bool:
        if parts.skeleton != self.skeleton:
            return False
        known = {**sizes, **self.free_sizes(parts)}
        values = {term: evaluate(term, known) for term in self._distinct}
        return (
            min(known.values(), default=0) >= 0
            and [*map(values.__getitem__, self._terms)] == parts.numbers
            and all(is_same(value, parts.constants[i]) for i, value in self._fixed.items())
        )

    def arguments(self, parts: Parts) -> list[Any]:
        return [value for i, value in enumerate(parts.constants) if i not in self._fixed]

    def symbolic_trace(self, sizes: Sizes, parts: Parts) -> Trace:
        session = Session({**sizes, **self.free_sizes(parts)}, Specialization.EQUALITY, ())
        session.guards.clear()
        filler = Filler(self._terms, self._fixed, session)
        ceilings = filler.ceilings(self.skeleton)
        for name, ceiling in ceilings.items():
            session.new_data_size(name, ceiling, LARGE_GUESS)
        with contextlib.closing(session):
            jaxpr = filler.jaxpr(self.skeleton.block)
            add_guards(jaxpr)
        return Trace(
            jaxpr,
            parts.out_tree,
            # What the rules need of a data size is among the skeleton's assumptions already.
            session.guards_on_arguments,
            ceilings,
            filler.assumptions(self.skeleton),
            has_fixed_sizes=not {*map(Var, sizes)} <= self._distinct,
            arguments=tuple(value for _, value in sorted(filler.arguments.items())),
        )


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
        sizes, parts = request.sizes, Parts(concrete, request.sizes)
        if agreeing := [variant for variant in known if serves(variant, sizes, parts)]:
            # One that this bucket has used needs no compile. Otherwise the newest fits the most.
            variant = next((each for each in agreeing if each in request.served), agreeing[0])
            return _instance(request, variant, parts)
        if fallback := _changes_with_each_size(request, concrete, parts.skeleton, known):
            return Refusal(fallback, between(request.ranges))
        earlier = (each.template for each in known if each.template.skeleton == parts.skeleton)
        fixed = {n for each in request.subject.inputs for n in each.shape if isinstance(n, int)}
        template = Template(sizes, parts, next(earlier, None), fixed)
        variant = masked(self, template.symbolic_trace(sizes, parts), sizes.keys())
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
    return Instance(variant, free, largest, arguments, parts.out_tree, parts.handles)


def _likely_fixed(parts: Parts, sizes: Sizes, formulas: Formulas) -> dict[int, Any]:
    """The constants of a first trace, but for those that look as if they came from a size."""
    constants = dict(enumerate(parts.constants))
    for i in parts.passable if sizes else ():
        shape, dtype = np.shape(constants[i]), jax.typeof(constants[i]).dtype
        is_number = not shape and jnp.issubdtype(dtype, np.number)
        has_varying_axis = any(formulas.of((length,)) != length for length in shape)
        if has_varying_axis or (is_number and not _is_plain(constants[i], sizes)):
            del constants[i]
    return constants


def _is_plain(scalar: Any, sizes: Sizes) -> bool:
    value = abs(complex(scalar))
    is_round = value <= _LARGEST_PLAIN and math.isclose(float(f"{value:.2g}"), value, rel_tol=1e-6)
    return not math.isfinite(value) or (is_round and value not in {*sizes.values()} - {0, 1})


def _changes_with_each_size(
    request: Request, concrete: Trace, skeleton: Skeleton, known: Sequence[Variant]
) -> Fallback | None:
    """Why no template is worth making, if nearly every size has other operations."""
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
    is_ordinary = max(sizes.values(), default=0) >= ORDINARY
    return not others and is_ordinary and all_hold(between(request.ranges), sizes)
