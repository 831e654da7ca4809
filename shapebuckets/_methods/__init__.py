"""The ways to turn a function into programs. Each is a `Method`, and they are tried in turn."""

import abc
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._masking.program import Program
from .._masking.table import prepare
from .._sizes.expr import Expr
from .._sizes.region import Bucket, Guard
from .._tracing.costs import Products
from .._tracing.datasize import JAX_REFUSALS, Guesses, MisplacedSize, NeedsData
from .._tracing.natural import suggest_as_size
from .._tracing.state import Snapshot
from .._tracing.trace import ArrayType, FlatFunction, Refusal, Trace, concrete_trace

_serials = itertools.count()


@dataclass(frozen=True)
class Subject:
    """What is traced: a function of array leaves, and their types with the sizes left open."""

    function: FlatFunction
    inputs: Sequence[ArrayType]
    arguments: Sequence[str]
    """The name of the argument that holds each leaf."""
    guesses: Guesses = field(default_factory=Guesses)

    def concrete_trace(self, sizes: Mapping[str, int]) -> Trace:
        return concrete_trace(self.function, self.inputs, sizes, prepare, self.guesses)

    def needs_data(self, sizes: Mapping[str, int]) -> bool:
        """Whether a size depends on data. An error of the function's own is raised."""
        try:
            return self.concrete_trace(sizes).needs_data
        except NeedsData:
            return True
        except JAX_REFUSALS as error:
            suggest_as_size(error)
            raise

    def probe(self, sizes: Mapping[str, int]) -> Trace | None:
        """Trace at sizes that nobody passed, and undo whatever that changes in Python's state."""
        snapshot = Snapshot(self.function)
        try:
            return self.concrete_trace(sizes)
        except Exception:  # the function need not accept these sizes
            return None
        finally:
            snapshot.restore(snapshot.changes())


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
    assumptions: tuple[Guard, ...] = ()
    """What it takes for granted about sizes that depend on data."""
    learned: Mapping[str, bool] = field(default_factory=dict)
    """The data sizes whose capacity can be learned, and whether each has a ceiling."""
    is_light_step: bool = False
    """Whether it grows an array, and does little more with that array than read it."""
    constant_bytes: int = 0
    """The size of the large arrays that the function closes over."""
    products: Products | None = None
    template: Any = None
    """For the method of that name: what the trace of each size must agree with."""
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False)
class Instance:
    """A template's variant at one size, with what the trace of that size found."""

    variant: Variant
    free_sizes: Mapping[str, int]
    """The lengths that have no formula, such as `int(0.8 * n)`."""
    largest: Mapping[str, int]
    """How large those are likely to get in this bucket."""
    constants: Sequence[Any]
    out_tree: Any
    callbacks: Sequence[object]


@dataclass
class Request:
    """A call that no earlier trace serves. The methods pass it on from one to the next."""

    subject: Subject
    sizes: Mapping[str, int]
    ranges: Mapping[str, tuple[int, int]]
    """The least and the greatest size of each dimension in the call's bucket."""
    served: Collection[Variant]
    """The variants that other sizes of that bucket have taken."""
    refusals: Sequence[Refusal]
    """Those of the methods so far."""
    _concrete: Trace | Exception | None = field(default=None, init=False)

    @property
    def concrete(self) -> Trace | Exception:
        """The trace that `jit` would make, or the function's error. It is made only once."""
        if self._concrete is None:
            try:
                self._concrete = self.subject.concrete_trace(self.sizes)
            except Exception as error:  # running it at its exact shape raises this as `jit` does
                # With sizes that were found in the data, no later method would meet it.
                is_final = self.subject.guesses.found and not isinstance(error, NeedsData)
                if is_final or isinstance(error, MisplacedSize):
                    raise
                self._concrete = error
        return self._concrete

    def undo(self) -> None:
        """Take back what the concrete trace changed in Python's state."""
        if isinstance(self._concrete, Trace):
            Snapshot.restore(self._concrete.changes)


class Method(abc.ABC):
    """A way to trace. It keeps nothing: the `Compiler` remembers what it returns."""

    name: str
    pads = True
    """Whether its programs take a bucket's shapes, and not the call's own."""
    shows_padding = False
    """Whether the function sees the padding, and so cannot run without it."""
    traces_each_size = False
    """Whether it gives an `Instance` for one size, and not a `Variant` that guards delimit."""

    @abc.abstractmethod
    def trace(
        self, request: Request, known: Sequence[Variant]
    ) -> Variant | Instance | Refusal | None:
        """What serves a call, or why nothing does. `known` is what this method gave before."""
