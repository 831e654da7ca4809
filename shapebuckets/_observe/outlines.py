"""What stands between a program and a bucket, as far as a few of its exact compiles show it.

Plain JAX never tries to mask, and the process-wide mode sees each trace of a Python loop as an
unrelated program. So each compile leaves an `Outline`, and those of one call are compared.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import _jax
from .._errors import Fallback
from .._jax.source import user_line
from .._masking import limits, table
from .._masking.rules.unsupported import UNSUPPORTED, advice
from .._masking.step import fixed
from .._program import idioms
from .._program.jaxprs import nested

# The smallest sizes may have a program of their own, and that is no loop.
_FEWEST_FORMS = 3
_MOST_FORMS = 16
_UNSUPPORTED = frozenset(name for names in UNSUPPORTED.values() for name in names)


class Outline(NamedTuple):
    """Text and numbers alone, so it keeps nothing of the user's alive."""

    repeats: Mapping[int, str]
    """How many equations a line has made in one way, as a loop does, and such a line."""
    exponents: Mapping[int, str]
    """The exponents that are built into the program, each with its line."""
    lengths: Mapping[Fallback, Hashable]
    """The lengths that must not vary, by the fallback that they would cause."""


def outline(jaxpr: _jax.Jaxpr) -> Outline:
    made: dict[Hashable, list[_jax.Equation]] = {}
    exponents: dict[int, str] = {}
    lengths: dict[Fallback, Hashable] = {}
    for equation in (equation for each in nested(jaxpr) for equation in each.eqns):
        name = equation.primitive.name
        made.setdefault((name, _jax.equation_stack(equation)), []).append(equation)
        if name == "integer_pow" and equation.params["y"] not in exponents:
            exponents[equation.params["y"]] = _line(equation)
        elif found := _fixed_lengths(equation):
            fallback, now = found
            lengths[fallback] = lengths.get(fallback), now
    firsts = {len(alike): alike[0] for alike in made.values()}
    return Outline({count: _line(first) for count, first in firsts.items()}, exponents, lengths)


def _line(equation: _jax.Equation) -> str:
    return user_line(_jax.equation_frames(equation))


def _fixed_lengths(equation: _jax.Equation) -> tuple[Fallback, Hashable] | None:
    """What masking would say if certain lengths of an equation varied, and those lengths."""
    primitive, limit = equation.primitive, limits.BY_PRIMITIVE.get(equation.primitive.name)
    is_limited = limit or (primitive.name in _UNSUPPORTED and not table.find(primitive))
    if not is_limited or not _jax.is_own(primitive) or primitive in table.REGISTERED:
        return None
    operands, results = (
        [getattr(each.aval, "shape", ()) for each in variables]
        for variables in (equation.invars, equation.outvars)
    )
    name, line = primitive.name, _line(equation)
    if limit is None:
        return Fallback(name, advice(name), line), (*operands, *results)
    detail = str(fixed(limit.what, limit.way_out))
    fallback = Fallback(name, detail, line, way_out_is_numpy=limit.way_out_is_numpy)
    return fallback, (*limit.lengths(operands[0], results, equation.params),)


@dataclass
class Outlines:
    """How the outlines of one call's compiles have differed."""

    latest: Outline | None = None
    _forms: dict[str, set[frozenset[int]]] = field(default_factory=dict)
    _lines: Counter[tuple[str, str]] = field(default_factory=Counter)
    _unmaskable: Fallback | None = None

    def add(self, now: Outline) -> None:
        before, self.latest = self.latest or now, now
        for what in "repeats", "exponents":
            old, new = getattr(before, what), getattr(now, what)
            if len(forms := self._forms.setdefault(what, set())) < _MOST_FORMS:
                forms.add(frozenset(new))
                self._lines.update((what, new[key]) for key in new.keys() - old.keys())
        varied = (key for key, each in now.lengths.items() if before.lengths.get(key, each) != each)
        self._unmaskable = next(varied, self._unmaskable)

    def obstacle(self) -> Fallback | None:
        return self._unmaskable or self.changing_program()

    def changing_program(self) -> Fallback | None:
        for what, detail in ("repeats", idioms.UNROLLED), ("exponents", idioms.EXPONENT):
            if len(self._forms.get(what, ())) >= _FEWEST_FORMS:
                lines = (line for (of, line), _ in self._lines.most_common() if of == what)
                return Fallback(idioms.CHANGING_PROGRAM, detail, next(lines, ""))
        return None
