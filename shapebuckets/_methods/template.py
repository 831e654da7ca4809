"""Templates: the method for Python that needs a size as a real int, such as `len(x)`.

Such a function's concrete traces usually differ only in their numbers and constants. Comparing a
few gives a formula for each number, and makes the constants that differ into arguments. The result
is a symbolic trace, which is masked like any other.

Nothing is extrapolated. Each new size is traced as `jit` would trace it, and uses a template only
if the whole trace agrees with it. A wrong guess costs a compile, and never an answer.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from .. import _host
from .._errors import Fallback
from .._jax.source import user_line
from .._masking.table import add_guards
from .._sizes.expr import evaluate
from .._sizes.formulas import Formulas
from .._sizes.region import all_hold, between
from .._tracing import idioms
from .._tracing.datasize import LARGE_GUESS
from .._tracing.session import Session, Specialization
from .._tracing.trace import ArrayType, Refusal, Trace
from . import Instance, Method, Request, Variant
from .skeleton import Filler, Parts, Skeleton, first_difference
from .symbolic import masked

Sizes = Mapping[str, int]
Sample = tuple[Sizes, Parts]

# With this many programs at as many sizes, every size is taken to have its own.
_MOST_UNRELATED = 4
# Below this, sizes often have programs of their own: `n - 1` is then broadcast, or empty.
_ORDINARY = 5


class Template:
    """A skeleton, with a formula for each of its numbers and the constants that never differed."""

    def __init__(self, samples: Sequence[Sample], earlier: "Template | None") -> None:
        first = samples[0][1]
        self.skeleton: Skeleton = first.skeleton
        self.sizes: list[Sizes] = [*(earlier.sizes if earlier else ()), *(s for s, _ in samples)]
        self._numbers: list[list[int]] = [*(earlier._numbers if earlier else ())]
        self._numbers += [parts.numbers for _, parts in samples]
        formulas = Formulas({n: tuple(each[n] for each in self.sizes) for n in self.sizes[0]})
        columns = [*zip(*self._numbers, strict=True)]
        self._terms = [*map(formulas.of, columns)]
        self._distinct = set(self._terms)
        self._free = {name: columns.index(values) for name, values in formulas.free.items()}
        """The numbers that have no formula, each with a place where it stands."""
        constants = earlier._fixed if earlier else dict(enumerate(first.constants))
        self._fixed: dict[int, Any] = {
            i: value
            for i, value in constants.items()
            if all(_is_same(value, parts.constants[i]) for _, parts in samples)
        }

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
            and all(_is_same(value, parts.constants[i]) for i, value in self._fixed.items())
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
            tuple(map(ArrayType.of, jaxpr.out_avals)),
            # What the rules need of a data size is among the skeleton's assumptions already.
            tuple(guard for guard in session.guards if guard.expr.variables.isdisjoint(ceilings)),
            ceilings,
            filler.assumptions(self.skeleton),
            scalars={},
            has_fixed_sizes=any(len({s[name] for s in self.sizes}) == 1 for name in sizes),
            arguments=tuple(value for _, value in sorted(filler.arguments.items())),
        )


class Templates(Method):
    name = "template"
    traces_each_size = True

    def trace(self, request: Request, known: Sequence[Variant]) -> Instance | Refusal | None:
        concrete = request.concrete
        if isinstance(concrete, Exception):  # the exact method will raise the function's own error
            return None
        if fallback := concrete.fallback_for_data_sizes():
            return Refusal(fallback, between(request.ranges))
        if concrete.is_partial:
            return None
        sample = request.sizes, Parts(concrete, request.sizes)
        agreeing = [variant for variant in known if _serves(variant, *sample)]
        if compiled := [variant for variant in agreeing if variant in request.served]:
            return _instance(request, compiled[-1], [sample])

        # Before anything compiles, other sizes of the bucket show what varies, and how far.
        probes = _Probes(request, sample)
        top = {name: high for name, (_, high) in request.ranges.items()}
        if agreeing and all(_serves(agreeing[-1], *each) for each in probes.add([top]).alike):
            return _instance(request, agreeing[-1], probes.alike)
        others = [parts.skeleton for _, parts in probes.add(_neighbours(request)).samples[1:]]
        others += [each.template.skeleton for each in known if _is_one_off(each, request)]
        if _all_differ([sample[1].skeleton, *others]):
            fallback = _changing_program(request, sample[1].skeleton, others[0])
            return Refusal(fallback, between(request.ranges))
        probes.add([top, {n: max(low, min(high, 2)) for n, (low, high) in request.ranges.items()}])
        earlier = [each.template for each in known if each.template.skeleton == sample[1].skeleton]
        template = Template(probes.alike, earlier[-1] if earlier else None)
        variant = replace(
            masked(self, template.symbolic_trace(*sample), request.sizes.keys()), template=template
        )
        return _instance(request, variant, probes.alike)


class _Probes:
    """A call's own trace, and traces at sizes that nobody passed, where those are harmless."""

    def __init__(self, request: Request, sample: Sample) -> None:
        self.samples = [sample]
        self._subject = request.subject
        self._tried = [request.sizes]
        self._is_harmless = isinstance(request.concrete, Trace) and not request.concrete.changes

    @property
    def alike(self) -> list[Sample]:
        return [each for each in self.samples if each[1].skeleton == self.samples[0][1].skeleton]

    def add(self, candidates: Iterable[Sizes]) -> Self:
        for sizes in candidates:
            if self._is_harmless and sizes not in self._tried:
                self._tried.append(sizes)
                with np.errstate(all="ignore"):  # a warning about these sizes would only puzzle
                    trace = self._subject.probe(sizes)
                if trace and trace.changes:
                    self._is_harmless = False
                elif trace:
                    self.samples.append((sizes, Parts(trace, sizes)))
        return self


def _neighbours(request: Request) -> Iterator[Sizes]:
    """The next sizes, which show each remainder by 4. Dimensions step apart, to be told apart."""
    for step in (1, 2, 3):
        sizes = {}
        for i, (name, (low, high)) in enumerate(request.ranges.items()):
            low = max(low, min(_ORDINARY, high))
            ahead = max(request.sizes[name] - low, 0) + step + i * (step - 1) ** 2
            sizes[name] = low + ahead % (high - low + 1)
        yield sizes


def _serves(variant: Variant, sizes: Sizes, parts: Parts) -> bool:
    template: Template = variant.template
    return template.agrees_with(sizes, parts) and all_hold(
        variant.guards, {**sizes, **template.free_sizes(parts)}
    )


def _instance(request: Request, variant: Variant, samples: Sequence[Sample]) -> Instance:
    template: Template = variant.template
    parts = samples[0][1]
    largest: dict[str, int] = {}
    for sizes, each in samples:
        # Where the top of the bucket was not traced, guess that a size grows as the dimensions do.
        growth = math.prod(request.ranges[name][1] / size for name, size in sizes.items() if size)
        if growth == 1 or not any(_is_top(request, other) for other, _ in samples):
            for name, size in template.free_sizes(each).items():
                largest[name] = max(largest.get(name, 0), math.ceil(size * growth) + (growth > 1))
    free = template.free_sizes(parts)
    return Instance(
        variant, free, largest, template.arguments(parts), parts.out_tree, parts.handles
    )


def _is_top(request: Request, sizes: Sizes) -> bool:
    return all(sizes[name] == high for name, (_, high) in request.ranges.items())


def _is_one_off(variant: Variant, request: Request) -> bool:
    """Whether a template was fitted to one size alone, in this bucket."""
    sizes, *others = variant.template.sizes
    is_ordinary = max(sizes.values(), default=0) >= _ORDINARY
    return not others and is_ordinary and all_hold(between(request.ranges), sizes)


def _all_differ(skeletons: Sequence[Skeleton]) -> bool:
    pairs = itertools.combinations(skeletons, 2)
    return len(skeletons) >= _MOST_UNRELATED and all(a != b for a, b in pairs)


def _changing_program(request: Request, one: Skeleton, other: Skeleton) -> Fallback:
    symbolic = request.refusals[-1].fallback
    if symbolic.reason in idioms.LOOPS:
        return symbolic
    return idioms.fallback("changing program", user_line(first_difference(one, other)))


def _is_same(a: Any, b: Any) -> bool:
    """Bit for bit, so that NaN equals itself and -0.0 is not 0.0."""
    if a is b:
        return True
    if isinstance(a, jax.Array) and a.is_deleted():  # donated since, and replaced by `b`
        return False
    a, b = _host.raw(a), _host.raw(b)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
