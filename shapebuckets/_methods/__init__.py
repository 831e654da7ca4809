"""The ways to turn a function into programs. Each is a `Method`, and they are tried in turn."""

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from .._masking.program import Program
from .._sizes.expr import Expr
from .._sizes.region import Bucket, Guard
from .._tracing.trace import ArrayType, FlatFunction, Refusal

_serials = itertools.count()


@dataclass(frozen=True)
class Subject:
    """What is traced: a function of array leaves, and their types with the sizes left open."""

    function: FlatFunction
    inputs: Sequence[ArrayType]
    arguments: Sequence[str]
    """The name of the argument that holds each leaf."""


@dataclass(frozen=True, eq=False)
class Variant:
    """One path through the function's Python. It has a program for each bucket."""

    method: "Method"
    program: Callable[[Bucket], Program]
    guards: tuple[Guard, ...] = ()
    """The sizes that pass these take this path."""
    growth: Mapping[str, Sequence[Expr]] = field(default_factory=dict)
    """For a dimension `n`, the output sizes that are `n` plus something."""
    can_batch: bool = False
    knows_varying_axes: bool = True
    """False if a size was traced as a constant, so that an output's axis may vary unnoticed."""
    serial: int = field(default_factory=_serials.__next__)


class Method(abc.ABC):
    """A way to trace. It keeps nothing: the `Compiler` remembers what it returns."""

    name: str
    pads = True
    """Whether its programs take a bucket's shapes, and not the call's own."""
    shows_padding = False
    """Whether the function sees the padding, and so cannot run without it."""

    @abc.abstractmethod
    def trace(self, subject: Subject, sizes: Mapping[str, int]) -> Variant | Refusal:
        """The variant that serves these sizes, or the reason that this method has none."""
