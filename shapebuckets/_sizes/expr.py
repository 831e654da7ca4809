"""Expressions over sizes, in a normal form: `(n + 1) - 1` and `n` are the same object by value.

An expression is a variable, a call of a pure function, or a polynomial over those two.
Constants stay plain Python numbers.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

Term: TypeAlias = "Expr | int"
Ceiling: TypeAlias = "Term | None"
"""An upper bound on a size, or None if it has no bound."""
Monomial: TypeAlias = tuple["Expr", ...]
Function: TypeAlias = Callable[..., Any]

INTEGER_FUNCTIONS = (operator.floordiv, operator.mod, min, max)


class Expr:
    """Compared and hashed by `text`, which spells out the normal form."""

    __slots__ = ("text", "variables")
    text: str
    variables: frozenset[str]

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __add__(self, other: Term) -> Term:
        total = Counter(terms(self))
        total.update(terms(other))
        return polynomial(total)

    def __mul__(self, other: Term) -> Term:
        product: Counter[Monomial] = Counter()
        for left, a in terms(self).items():
            for right, b in terms(other).items():
                product[tuple(sorted(left + right, key=str))] += a * b
        return polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __rsub__(self, other: int) -> Term:
        return -self + other

    def __floordiv__(self, divisor: Term) -> Term:
        if isinstance(divisor, int):
            return _divide_by_constant(self, divisor)
        exact = _divide_exactly(self, divisor)
        return Apply(operator.floordiv, self, divisor) if exact is None else exact

    def __mod__(self, divisor: Term) -> Term:
        if isinstance(divisor, Expr):
            divides = _divide_exactly(self, divisor) is not None
            return 0 if divides else Apply(operator.mod, self, divisor)
        rest = polynomial({m: c % abs(divisor) for m, c in terms(self).items()})
        return rest % divisor if isinstance(rest, int) else Apply(operator.mod, rest, divisor)

    def __rfloordiv__(self, dividend: int) -> Term:
        return Apply(operator.floordiv, dividend, self)

    def __rmod__(self, dividend: int) -> Term:
        return Apply(operator.mod, dividend, self)


class Var(Expr):
    __slots__ = ()

    def __init__(self, name: str) -> None:
        self.text = name
        self.variables = frozenset([name])


class Apply(Expr):
    """`function(*args)`. Its value may be any scalar, but in a polynomial it is an int."""

    __slots__ = ("args", "function")

    def __init__(self, function: Function, *args: Any) -> None:
        self.function = function
        self.args = args
        prefix = "np." if type(function).__name__ == "ufunc" else ""
        self.text = f"{prefix}{function.__name__}({', '.join(map(repr, args))})"
        self.variables = frozenset().union(*map(variables, args))


class Polynomial(Expr):
    __slots__ = ("shift", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        spelled = (
            "*".join(map(str, monomial if c == 1 and monomial else (c, *monomial)))
            for monomial, c in terms.items()
        )
        self.text = " + ".join(spelled).replace("-1*", "-").replace("+ -", "- ")
        self.variables = frozenset().union(*(a.variables for m in terms for a in m))
        self.shift: tuple[str, int] | None = None
        """`("n", 1)` for `n + 1`. A shortcut, since a growing cache evaluates this form often."""
        match [*terms.items()]:
            case [((Var(text=name),), 1), ((), constant)]:
                self.shift = name, constant


def polynomial(coefficients: Mapping[Monomial, int]) -> Term:
    kept = sorted(
        ((m, c) for m, c in coefficients.items() if c),
        key=lambda t: (-len(t[0]), [*map(str, t[0])]),
    )
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Polynomial(dict(kept))


def terms(term: Term) -> dict[Monomial, int]:
    if isinstance(term, Polynomial):
        return term.terms
    return {(term,): 1} if isinstance(term, Expr) else {(): term}


def variables(term: Any) -> frozenset[str]:
    return term.variables if isinstance(term, Expr) else frozenset()


def subexpressions(term: Any) -> Iterator[Expr]:
    if isinstance(term, Expr):
        yield term
    if isinstance(term, Apply):
        for arg in term.args:
            yield from subexpressions(arg)
    if isinstance(term, Polynomial):
        for atom in {atom for monomial in term.terms for atom in monomial}:
            yield from subexpressions(atom)


def is_integer_arithmetic(term: Any) -> bool:
    calls = (each for each in subexpressions(term) if isinstance(each, Apply))
    return all(
        call.function in INTEGER_FUNCTIONS and all(isinstance(a, Expr | int) for a in call.args)
        for call in calls
    )


def evaluate(
    term: Any, values: Mapping[str, Any], lift: Callable[[Function], Function] | None = None
) -> Any:
    """The value of `term`. `values` maps the text of variables or subexpressions to values.

    `lift` swaps each function for one that suits the values.
    """
    if not isinstance(term, Expr):
        return term
    if term.text in values:
        return values[term.text]
    if type(term) is Polynomial and term.shift:
        return values[term.shift[0]] + term.shift[1]
    if isinstance(term, Apply):
        function = lift(term.function) if lift else term.function
        return function(*[evaluate(arg, values, lift) for arg in term.args])
    if not isinstance(term, Polynomial):
        raise KeyError(term.text)
    # Plain loops are faster, and this runs for each new size. They also avoid `0 +` and `1 *`,
    # which a JAX trace would record as operations.
    total: Any = None
    for monomial, coefficient in term.terms.items():
        product: Any = None if coefficient == 1 and monomial else coefficient
        for atom in monomial:
            value = evaluate(atom, values, lift)
            product = value if product is None else product * value
        total = product if total is None else total + product
    return total


def _divide_by_constant(dividend: Expr, divisor: int) -> Term:
    """Normalised, so that the two ways to round up, `-(-n // 2)` and `(n + 1) // 2`, agree."""
    if divisor < 0:
        return -dividend // -divisor
    whole = polynomial(
        {m: c // divisor for m, c in terms(dividend).items() if not m or c % divisor == 0}
    )
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    if next(iter(terms(rest).values())) < 0:
        return whole - (divisor - 1 - rest) // divisor
    constant = terms(rest).get((), 0)
    inner = rest - constant
    if isinstance(inner, Apply) and inner.function is operator.floordiv:
        numerator, first = inner.args
        if isinstance(first, int):
            merged: Term = (numerator + constant * first) // (first * divisor)
            return whole + merged
    common = math.gcd(divisor, *(c for m, c in terms(rest).items() if m))
    reduced = polynomial({m: c // common for m, c in terms(rest).items()})
    return whole + Apply(operator.floordiv, reduced, divisor // common)


def _divide_exactly(dividend: Term, divisor: Expr) -> "Term | None":
    """Long division; None if it leaves a remainder."""
    leading, scale = next(iter(terms(divisor).items()))
    quotient: Term = 0
    while dividend != 0:
        monomial, coefficient = next(iter(terms(dividend).items()))
        if coefficient % scale or Counter(leading) - Counter(monomial):
            return None
        left = Counter(monomial) - Counter(leading)
        step = polynomial({tuple(sorted(left.elements(), key=str)): coefficient // scale})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient
