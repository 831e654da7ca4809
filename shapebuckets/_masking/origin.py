"""What XLA would know about a value, had `jit` compiled the program for one size."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Operand: TypeAlias = Any
"""Stands for `operand.Operand`. Importing that class here would be circular."""


class Known(enum.IntEnum):
    """When a value can be computed. A result is known no earlier than its operands are."""

    CONSTANT = 0
    FROM_IOTA = 1
    """From constants and `iota`. XLA leaves it to the run, but LLVM folds it if it is short."""
    AT_RUN_TIME = 2


class Link(NamedTuple):
    """One constant of a `Chain`."""

    constant: Operand
    is_inverted: bool = False
    """Whether it was written as a division or a subtraction, which XLA must rewrite first."""


class Chain(NamedTuple):
    """`variable * a * b ...`, `variable + a + b ...`, or `a - variable + b ...` for "sub"."""

    operation: str
    variable: Operand
    links: tuple[Link, ...]


@dataclass(frozen=True)
class Origin:
    known: Known = Known.AT_RUN_TIME
    is_passed: bool = False
    """Whether it comes from a constant that our program takes as an argument, such as a size."""
    scalar: Operand | None = None
    """If the value is a constant whose elements are all equal, that element."""
    literal: Any = None
    """`scalar` as a NumPy scalar, if it is the same at every size. Also 0 for any known zero."""
    is_broadcast: bool = False
    chain: Chain | None = None
    """The arithmetic that made the value, if XLA could merge one more constant into it."""
    quotient: tuple[Operand, Operand] | None = None
    """`(c, x)` if the value is `c / x` for a passed constant. XLA rewrites `y / (c / x)`."""
    is_inexact_product: bool = False
    is_uncertain: bool = False
    """Whether its last bit under `jit` depends on choices of the compiler that we cannot see."""
    follows_a_sum: bool = False
    """Whether it depends on a sum of floats, whose last bits are not promised."""

    @property
    def is_constant(self) -> bool:
        return self.known is Known.CONSTANT


UNKNOWN = Origin()
