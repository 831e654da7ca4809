"""`Template`: what the traces of a function that needs real ints have in common.

Such traces usually differ only in their numbers and constants. A template gives each number a
formula, and makes the constants that differ into arguments. The result is a symbolic trace, which
is masked like any other.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._sizes.expr import Var
from ..._sizes.formulas import Fit, Formulas, count_varying
from ..data.datasize import LARGE_GUESS
from ..symbolic.session import Session, Specialization
from ..trace import Trace
from .skeleton import Filler, Parts, Skeleton, is_same

Sizes = Mapping[str, int]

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
        """Fit a template to this trace and to all the traces that `earlier` fitted.

        `fixed` has lengths that never vary. The constants at `passed` always become arguments.
        """
        self.skeleton: Skeleton = parts.skeleton
        self.sizes: list[Sizes] = [*(earlier.sizes if earlier else ()), sizes]
        self._numbers: list[list[int]] = [*(earlier._numbers if earlier else ()), parts.numbers]
        self._formulas = Formulas({n: tuple(each[n] for each in self.sizes) for n in sizes}, fixed)
        constants = earlier._fixed if earlier else _likely_fixed(parts, sizes, self._formulas)
        passed = {*passed}
        self._fixed: dict[int, Any] = {
            i: value
            for i, value in constants.items()
            if i not in passed and is_same(value, parts.constants[i])
        }

    @functools.cached_property
    def _fit(self) -> Fit:
        """Made only when it is needed, since most families never get past their first template."""
        return Fit(self._numbers, self._formulas)

    @property
    def nbytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self._fixed.values())

    @property
    def samples(self) -> Sequence[Sizes]:
        """The `free_sizes` of each trace that it was fitted to."""
        return self._fit.samples

    def width(self, parts: Parts) -> int:
        """How many distinct varying lengths the template would have if it fitted this trace too."""
        return count_varying([*self._numbers, parts.numbers])

    def free_sizes(self, parts: Parts) -> dict[str, int]:
        return self._fit.free_sizes(parts.numbers)

    def agrees_with(self, sizes: Sizes, parts: Parts) -> bool:
        return (
            parts.skeleton == self.skeleton
            and self._fit.gives(parts.numbers, {**sizes, **self.free_sizes(parts)})
            and all(is_same(value, parts.constants[i]) for i, value in self._fixed.items())
        )

    def arguments(self, parts: Parts) -> list[Any]:
        return [value for i, value in enumerate(parts.constants) if i not in self._fixed]

    def symbolic_trace(
        self, sizes: Sizes, parts: Parts, add_guards: Callable[[_jax.Jaxpr], None]
    ) -> Trace:
        """`add_guards` makes the comparisons of sizes that the masking rules depend on."""
        session = Session({**sizes, **self.free_sizes(parts)}, Specialization.EQUALITY, ())
        session.guards.clear()
        filler = Filler(self._fit.terms, self._fixed, session)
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
            has_fixed_sizes=not {*map(Var, sizes)} <= self._fit.distinct,
            arguments=tuple(value for _, value in sorted(filler.arguments.items())),
        )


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
