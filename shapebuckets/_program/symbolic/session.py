"""One symbolic trace: answers Python's questions about sizes, and keeps them as guards."""

import enum
import operator
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any, NoReturn, cast

import jax

from ..._errors import Fallback
from ..._jax import callers
from ..._sizes.bounds import Interval, bounds
from ..._sizes.expr import Apply, Ceiling, Expr, Function, Term, Var, evaluate
from ..._sizes.region import Guard, verdict
from .. import idioms

LARGEST_SIZE = 2**31 - 1

# Nested `min` and `max` double in length with each layer of a model; past this they become guards.
_LONGEST_EXPRESSION = 120
_MOST_GUARDS = 256


class Specialization(enum.IntEnum):
    """What JAX's own shape code may learn from the real sizes.

    A function that raises at one level may trace at the next, but that trace has more guards.
    """

    NONE = 0
    """`min` and `max` stay symbolic, and two sizes are equal only if they always are."""
    ORDER = 1
    """`min` and `max` pick a side, as `table[:n] + x` needs."""
    EQUALITY = 2
    """Sizes that happen to be equal are equal, as `x.reshape(-1, 2)` needs."""


class NeedsConcreteSize(TypeError, jax.errors.InconclusiveDimensionOperation):
    """A constant was needed. It has two bases, since JAX catches either when it probes a size."""


class Session:
    """What the symbols of one trace share: the real sizes, and the guards made so far."""

    def __init__(
        self, sizes: Mapping[str, int], level: Specialization, fixed: Collection[str]
    ) -> None:
        self.sizes = dict(sizes)
        self.level = level
        self.guards: dict[Guard, None] = dict.fromkeys(  # an ordered set
            Guard(cast(Expr, Var(name) - size), operator.eq if name in fixed else operator.ge)
            for name, size in ((name, size if name in fixed else 1) for name, size in sizes.items())
        )
        self.ceilings: dict[str, Ceiling] = {}
        """The sizes that depend on data, each with the size that it cannot exceed, if any."""
        self.scalars: dict[Expr, Any] = {}
        """Values that the program may need, with their dtypes."""
        self.refusal: Fallback | None = None
        self.is_open = True
        self._ranges: dict[str, Interval] = {
            name: (min(size, 1), LARGEST_SIZE) for name, size in sizes.items()
        }
        self._inexactly_answered: set[FrameType] = set()
        self._bounds: dict[Term, Interval] = {}

    @property
    def assumptions(self) -> tuple[Guard, ...]:
        """The guards on data sizes, which can only be checked after a run."""
        return tuple(each for each in self.guards if each.expr.variables & self.ceilings.keys())

    @property
    def guards_on_arguments(self) -> tuple[Guard, ...]:
        return tuple(each for each in self.guards if each.expr.variables.isdisjoint(self.ceilings))

    def new_data_size(self, name: str, ceiling: Ceiling, guess: int) -> Var:
        self.ceilings[name] = ceiling
        self.sizes[name] = guess
        self._ranges[name] = (0, LARGEST_SIZE)
        return Var(name)

    def assume(self, term: Term, relation: Function) -> None:
        """Take `relation(term, 0)` for granted, to be checked once the call has run."""
        assert isinstance(term, Expr)
        self.guards.setdefault(Guard(term, relation, callers.source()))

    def value(self, term: Any) -> Any:
        return evaluate(term, self.sizes)

    def has_expired(self, expr: Expr) -> bool:
        """Whether a symbol is being used after its trace, by code that takes it for a number."""
        if self.is_open or expr.variables & self.ceilings.keys():  # a data size has no value
            return False
        return not callers.reads_a_finished_trace()

    def decide(self, difference: Term, relation: Function) -> bool:
        """`relation(difference, 0)` for the real sizes, guarded unless it is so for all sizes."""
        known = verdict(relation, self._bound(difference))
        if known is not None:
            return known
        if not self.is_open:
            self.refuse("concrete size")
        answer = bool(relation(self.value(difference), 0))
        if not answer and relation is operator.ge:
            difference = -1 - difference
        elif not answer:
            relation = operator.ne
        assert isinstance(difference, Expr)
        if Guard(difference, relation) not in self.guards:
            self.guards[Guard(difference, relation, callers.source())] = None
        if len(self.guards) > _MOST_GUARDS:
            self.refuse("branches")
        return answer

    def equal(self, a: Term, b: Term) -> bool:
        if a == b:
            return True
        if not self.is_open or callers.is_cache():
            return False
        if self.level < Specialization.EQUALITY and callers.is_general_if_unequal():
            self.note_inexact_answer()
            return isinstance(a, Expr) and isinstance(b, Expr) and self._bound(a - b) == (0, 0)
        return self.decide(a - b, operator.eq)

    def extreme(self, function: Function, a: Term, b: Term) -> Term:
        """`min(a, b)` or `max(a, b)`; `a` on a tie."""
        margin = a - b if function is max else b - a
        low, high = self._bound(margin)
        if low >= 0 or high <= 0:
            return a if low >= 0 else b
        symbolic = Apply(function, *sorted((a, b), key=str))
        short = len(symbolic.text) <= _LONGEST_EXPRESSION
        if short and (
            self.level == Specialization.NONE or symbolic.variables & self.ceilings.keys()
        ):
            return symbolic
        return a if self.decide(margin, operator.ge) else b

    def note_inexact_answer(self) -> None:
        """Note that a shape check did not get the answer that an int gives, and so may raise."""
        if self.is_open:
            self._inexactly_answered.add(callers.call_into_jax())

    def caught_a_jax_error(self) -> bool:
        """Whether a shape check raised after an inexact answer, and the function caught the error.

        The function has then taken a path that it would not take under `jit`.
        """
        return any(map(callers.raised, self._inexactly_answered))

    def close(self) -> None:
        self.is_open = False
        self._inexactly_answered.clear()

    def refuse(self, idiom: str | None) -> NoReturn:
        """Give up on this trace, even if the caller swallows the exception."""
        source = callers.source()
        fallback = idioms.fallback(idiom or idioms.spelled_in(source), source)
        self.refusal = self.refusal or fallback
        raise NeedsConcreteSize(f"a varying size has no single value here: {fallback.detail}")

    def _bound(self, term: Term) -> Interval:
        if term not in self._bounds:
            low, high = bounds(term, self._ranges)
            if isinstance(term, Expr) and term.variables & self.ceilings.keys():
                # Writing a data size k as `ceiling - k` also shows that `ceiling - k >= 0`.
                flipped: dict[str, Term] = {name: Var(name) for name in term.variables}
                flipped |= {n: top - Var(n) for n, top in self.ceilings.items() if top is not None}
                other = bounds(evaluate(term, flipped, _symbolically), self._ranges)
                low, high = max(low, other[0]), min(high, other[1])
            self._bounds[term] = low, high
        return self._bounds[term]


def _symbolically(function: Function) -> Function:
    if function in (operator.floordiv, operator.mod):
        return function
    return lambda *args: Apply(function, *args)
