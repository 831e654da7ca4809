"""The ways to turn a function into programs. Each is a `Method`, and they are tried in turn."""

import abc
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._jax.interrupts import reraise_if_from_a_signal
from ..._masking.program import Program
from ..._program.comparison.patterns import Patterns
from ..._program.concrete import concrete_trace
from ..._program.data.datasize import MisplacedSize, NeedsData
from ..._program.placements import Spread
from ..._program.trace import Refusal, Subject, Trace
from ..._sizes.expr import Expr
from ..._sizes.region import Bucket, Guard

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Variant:
    """One path through the function's Python. It has a program for each bucket."""

    method: "Method"
    program: Callable[[Bucket], Program]
    trace: Trace | None = None
    """The trace to mask. None for a method that does not mask."""
    guards: tuple[Guard, ...] = ()
    """The variant is valid for the sizes that pass these guards."""
    growth: Mapping[str, Sequence[Expr]] = field(default_factory=dict)
    """For a dimension `n`, the output sizes that are `n` plus something."""
    can_batch: bool = False
    assumptions: tuple[Guard, ...] = ()
    """Guards on the sizes that depend on data. They are checked after each run."""
    learned: Mapping[str, bool] = field(default_factory=dict)
    """The data sizes whose capacity can be learned, and whether each has a ceiling."""
    patterns: Patterns | None = None
    """For a symbolic trace: the patterns of equal lengths. Each is checked by a concrete trace."""
    template: Any = None
    """For the template method: the `Template` that the trace of each size must agree with."""
    spread: Spread = field(default_factory=Spread)
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, eq=False, kw_only=True)
class Binding:
    """What a call gives its variant, besides its arguments and sizes. Only a template needs any."""

    free_sizes: Mapping[str, int] = field(default_factory=dict)
    """The lengths that have no formula, such as `int(0.8 * n)`."""
    largest: Mapping[str, int] = field(default_factory=dict)
    """How large each of the `free_sizes` is likely to get in this bucket."""
    constants: Sequence[Any] = ()
    out_tree: Any = None
    """The result's tree, whose metadata may hold a size. None if the executable's is right."""
    callbacks: Sequence[object] = ()


NOTHING_BOUND = Binding()


@dataclass(frozen=True, eq=False)
class Instance(Binding):
    """A template's variant, with the `Binding` taken from the trace of one size."""

    variant: Variant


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
    """The refusals of the methods tried so far."""

    _concrete: Trace | Exception | None = field(default=None, init=False)

    @property
    def concrete(self) -> Trace | Exception:
        """The trace that `jit` would make, or the function's error. It is made only once."""
        try:
            if self._concrete is None:
                self._concrete = concrete_trace(self.subject, self.sizes)
        except Exception as error:  # the exact method will raise this, as `jit` does
            reraise_if_from_a_signal(error)
            # Later methods run without the sizes found in the data, so they would miss this error.
            is_final = self.subject.guesses.found and not isinstance(error, NeedsData)
            if is_final or isinstance(error, MisplacedSize):
                raise
            self._concrete = error
        return self._concrete

    @property
    def found_data_sizes(self) -> bool:
        """Whether the concrete trace, once it is made, shows that `jit` refuses the function."""
        concrete = self._concrete
        return (
            bool(concrete.guesses)
            if isinstance(concrete, Trace)
            else isinstance(concrete, NeedsData)
        )


class Method(abc.ABC):
    """A way to trace. It keeps nothing: the `Router` remembers what it returns."""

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
        """A variant or instance for a call, or a refusal. `known` has this method's variants."""

    def check(self, request: Request, variant: Variant, is_stale: bool = False) -> Refusal | None:
        """Why a variant with `patterns` cannot serve a call, although its guards hold.

        `is_stale` says that the state which its trace read may have changed since.
        """
        return None

    def traces_alike(self, request: Request, variant: Variant) -> bool:
        """Whether a new trace gives the same program as the variant's, for all of its sizes."""
        return False
