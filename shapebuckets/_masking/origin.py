"""What XLA would know about a value, had `jit` compiled the program for one size."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Operand: TypeAlias = Any
"""The class in `operand.py`. Each has an `Origin`, so this file cannot import it."""


class Known(enum.IntEnum):
    """When a value can be computed. A result is known no earlier than its operands are."""

    CONSTANT = 0
    COUNTED = 1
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
    """For a constant that has one value everywhere."""
    literal: Any = None
    """That value as a NumPy scalar, if it is the same at every size. Or 0, for a known zero."""
    is_broadcast: bool = False
    chain: Chain | None = None
    """How it was made, if XLA could merge the constants of that with one more."""
    quotient: tuple[Operand, Operand] | None = None
    """Its parts, if it is a passed constant over a variable. XLA rewrites a division by that."""
    is_inexact_product: bool = False
    is_uncertain: bool = False
    """Whether its last bit under `jit` depends on choices of the compiler that we cannot see."""
    follows_a_sum: bool = False
    """Whether it depends on a sum of floats, whose last bits are not promised."""

    @property
    def is_constant(self) -> bool:
        return self.known is Known.CONSTANT


UNKNOWN = Origin()
