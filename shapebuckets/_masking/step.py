"""What a masking rule is given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core as jex

from .. import _jax
from .._program.jaxprs import map_parameters, parameter_leaves
from .._program.symbolic.symbols import is_symbol
from . import limits
from .data_sizes import Definitions
from .mesh_types import varying_alike
from .operand import Operand
from .size import BY_HAND, Shape, Size, Unmaskable
from .table import REGISTERED

# A size in one of these parameters can be replaced by its capacity, which only adds padding. In any
# other parameter, that would change the answer.
_LENGTH_PARAMETERS = {
    *("shape", "slice_sizes", "permutation_size", "window_dimensions"),
    *("batch_group_count", "feature_group_count"),
}
_WAYS_OUT = {"integer_pow": "write `x ** float(n)` for `x ** n`"}


@dataclass(frozen=True)
class Step:
    """One equation, as its rule sees it."""

    primitive: jex.Primitive
    params: Mapping[str, Any]
    """The equation's parameters, with a `Size` wherever one varies."""
    shapes: Sequence[Shape]
    """The true shape of each result."""
    call: Callable[..., list[Operand]]
    """`call(jaxpr, operands)` evaluates a nested program on `Operand`s or padded arrays."""
    has_sizes: Callable[[_jax.Jaxpr], bool]
    matters: Callable[[], Any]
    """A traced flag, which is false where this step's results will be thrown away."""
    definitions: Definitions

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def bind(self, *arrays: jax.Array, **changed: Any) -> Any:
        """Apply the primitive to padded arrays, with each size in `params` at its capacity."""
        params = {**self.params, **changed}
        if any(map(self.has_sizes, filter(_jax.is_jaxpr, parameter_leaves(params)))):
            raise Unmaskable("its inner function uses a varying size")
        if self.primitive not in REGISTERED:
            way_out = _WAYS_OUT.get(self.primitive.name, BY_HAND)
            for name in params.keys() - _LENGTH_PARAMETERS:
                require_fixed(parameter_leaves(params[name]), f"its `{name}`", way_out)
        at_capacity = map_parameters(params, Size, lambda size: size.capacity)
        operands = list(arrays) if self.primitive.multiple_results else varying_alike(arrays)
        return _jax.bind(self.primitive, operands, at_capacity)

    def require_its_limit(self, first: Operand) -> None:
        """Raise if one of the lengths in the primitive's entry in `limits.py` varies."""
        if limit := limits.BY_PRIMITIVE.get(self.primitive.name):
            lengths = limit.lengths(first.shape, self.shapes, self.params)
            require_fixed(lengths, limit.what, limit.way_out)


def require_fixed(dims: Iterable[Any], what: str, way_out: str = BY_HAND) -> None:
    if any(is_symbol(dim) or isinstance(dim, Size) for dim in dims):
        raise fixed(what, way_out)


def fixed(what: str, way_out: str) -> Unmaskable:
    return Unmaskable(f"{what} must not vary", way_out)
