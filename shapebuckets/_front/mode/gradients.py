"""JAX's own small functions under an eager `grad`, with no trace at a new size.

There JAX traces `jnp.tanh` at each size, and then derives two more programs from that trace. In
their place we call two jitted functions of our own, which the mode serves like any others:

    forward(x)        = tanh(x)
    backward(x, dy)   = vjp(tanh, x)[1](dy)

`backward` repeats the forward work, so this is only for functions where that is nearly free. A
function's first shape stays with JAX, so a program whose shapes never change is not affected.
"""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from ... import _jax
from ..._jax.devices import current_mesh
from ..._jax.entering import Entry, Traced
from ..._jax.meshes import is_spread
from ..._jax.source import BELOW, owner_of, standing_for
from ..._jax.transforms import Transformation
from ..._masking import table
from ..._program.jaxprs import CALLS, nested
from ..._tables import remember
from ..transforms import derivatives
from ..transforms.derivatives import Positions, merged, present
from .statics import users_objects

_MOST_KINDS = 1024
# XLA fuses these into the backward pass, or drops them as unused.
_LIGHT_FAMILIES = ("elementwise", "layout", "slicing")
_LIGHT = ("reduce_max", "reduce_min", "reduce_sum", *CALLS.split())


class Gradients:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Passes | None] = {}

    def enter(self, entry: Entry) -> Traced | tuple[list[Any], Any]:
        """The call's outputs, as tracers, and their tree. Or else JAX's trace."""
        if entry.primitive or not _is_jaxs_own(entry.function) or current_mesh():
            return entry.trace()
        transformation = Transformation()
        try:
            leaves, tree, statics = entry.split()
            values, tangents = transformation.unwrap(leaves)
            avals, wrt = [*map(jax.typeof, values)], present(tangents)
            kinds = [(each.dtype, each.ndim) for each in avals]
            typed = [(*static, type(static[1])) for static in statics]
            passes = self._known.get(key := (entry.function, tree, wrt, *typed, *kinds), False)
        except (AttributeError, OverflowError, TypeError, ValueError):  # JAX has its own errors
            return entry.trace()
        if passes is False:
            traced = entry.trace()
            is_fit = _is_light(traced.jaxpr) and not users_objects(tree, statics)
            call = functools.partial(entry.caller(tree), statics=statics)
            passes = _Passes(entry.function, call, wrt, traced) if is_fit else None
            remember(self._known, key, passes, _MOST_KINDS)
            return traced
        if not passes or avals == passes.first or not all(map(_is_on_one_device, values)):
            return entry.trace()
        with transformation.outside():
            pair = passes.forward(*values)
        derivative, outputs = _Derivative(passes, values, pair[0]), merged(pair)
        if derivative.moved:
            found = transformation.record(derivative, [tangents[i] for i in wrt])
            for i, tangent in zip(derivative.moved, found, strict=True):
                outputs[i] = transformation.wrap(outputs[i], tangent)
        return outputs, passes.out_tree


class _Passes:
    """The two jitted passes of one function, for one choice of the arguments that vary."""

    def __init__(self, original: Any, call: derivatives.Function, wrt: Positions, first: Traced):
        self.first, self.out_tree = [*first.jaxpr.in_avals], first.out_tree
        self.call, self.wrt = call, wrt

        def forward(*leaves: Any) -> Any:
            if not wrt:
                return [None] * first_count, jax.tree.leaves(call(leaves))
            return derivatives.pulled_back(call, leaves, wrt, (), ())[0]

        def backward(leaves: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            given = [each for each in cotangents if each is not None]
            return derivatives.pulled_back(call, leaves, wrt, present(cotangents), given)[1]

        first_count = self.out_tree.num_leaves
        self.forward, self.backward = (_jitted_as(original, each) for each in (forward, backward))


class _Derivative:
    """The `transforms.Linear` of one call."""

    residuals: list[Any] = []  # noqa: RUF012  (it keeps the arguments itself)

    def __init__(self, passes: _Passes, values: list[Any], results: Sequence[Any]) -> None:
        self._passes, self._values, self._count = passes, values, len(results)
        self.moved = present(results)
        self.out_avals = [jax.typeof(results[i]).to_tangent_aval() for i in self.moved]

    def __call__(self, _residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        function, primals = derivatives.partial(self._passes.call, self._values, self._passes.wrt)
        pushed = jax.jvp(function, primals, [*tangents], has_aux=True)[1]
        return [pushed[i] for i in self.moved]

    def transposed(self, _residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.moved, cotangents, strict=True))
        if all(each is None for each in cotangents):
            return [None] * len(self._passes.wrt)
        return self._passes.backward(self._values, [*map(given.get, range(self._count))])  # type: ignore[no-any-return]


def _jitted_as(original: Any, function: Callable[..., Any]) -> Any:
    function.__name__ = function.__qualname__ = original.__name__
    return jax.jit(standing_for(original, function))


def _is_jaxs_own(function: Any) -> bool:
    """A closure may hold the user's code, as one that `jax.vmap` returns does."""
    is_plain = type(function) is types.FunctionType and not function.__closure__
    is_below = is_plain and owner_of(function.__code__.co_filename) == BELOW
    return is_below and str(function.__module__).startswith("jax.")


def _is_light(jaxpr: _jax.Jaxpr) -> bool:
    primitives = [equation.primitive for each in nested(jaxpr) for equation in each.eqns]
    heavy = [
        x for x in primitives if x.name not in _LIGHT and table.family(x) not in _LIGHT_FAMILIES
    ]
    # The derivative of a lone product needs only its operands, so the product is not repeated.
    return not heavy or primitives == [jax.lax.dot_general_p]


def _is_on_one_device(value: Any) -> bool:
    return (type(value) is _jax.ArrayImpl and not is_spread(value)) or isinstance(
        value, np.ndarray | np.generic | int | float
    )
