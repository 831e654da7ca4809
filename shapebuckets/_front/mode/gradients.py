"""JAX's own small functions under an eager `grad`, with no trace at a new size.

There JAX traces `jnp.tanh` at each size, and then derives two more programs from that trace. In
their place we call two jitted functions of our own, which the mode serves like any others:

    forward(x)        = tanh(x), and a copy of x
    backward(x, dy)   = vjp(tanh, x)[1](dy)

`backward` repeats the forward work, so this is only for functions where that is nearly free. The
first shape that each function sees stays with JAX.
"""

import contextlib
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

from ... import _jax
from ..._engine.arguments.leaves import struct
from ..._jax.devices import current_mesh
from ..._jax.entering import Entry, Traced
from ..._jax.meshes import is_spread
from ..._jax.source import BELOW, owner_of, standing_for
from ..._jax.transforms import Transformation, has_named_axes
from ..._masking import table
from ..._program.jaxprs import CALLS, nested
from ..._tables import remember
from ..transforms import derivatives
from ..transforms.derivatives import Positions, merged, present, with_gaps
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
            kinds = [(each.dtype, each.weak_type, each.ndim) for each in avals]
            spelled = *statics.values(), repr(statics)  # 1 and 1.0 are equal, but trace apart
            key = entry.function, tree, wrt, spelled, _jax.jit_key(), *kinds
            passes = self._known.get(key)
        except (AttributeError, OverflowError, TypeError, ValueError):  # JAX has its own errors
            return entry.trace()
        if passes is None and key not in self._known:
            traced = entry.trace()
            is_fit = _is_light(traced.jaxpr) and not users_objects(tree, statics)
            if is_fit:
                call = entry.caller(tree)
                passes = _Passes(entry.function, lambda x: call(x, statics), wrt, traced)
            remember(self._known, key, passes, _MOST_KINDS)
            return traced
        is_ordinary = all(map(_is_on_one_device, values)) and not entry.has_options
        if not (passes and is_ordinary) or avals == passes.first:
            return entry.trace()
        with transformation.outside():
            pair, residuals = passes.start(values, avals)
        derivative, outputs = _Derivative(passes, avals, residuals, pair[0]), merged(pair)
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
        self.settings, self.contexts = _jax.jit_key(), _jax.captured_contexts()
        self._uses: dict[Hashable, tuple[Positions, Positions]] = {}

        def forward(copied: Positions, *leaves: Any) -> Any:
            if not wrt:
                return ([None] * self.out_tree.num_leaves, jax.tree.leaves(call(leaves))), []
            pair = derivatives.pulled_back(call, leaves, wrt, (), ())[0]
            return pair, [lax.optimization_barrier(leaves[i]) for i in copied]

        def backward(shapes: Any, read: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            leaves, given = self.filled(shapes, read), [x for x in cotangents if x is not None]
            return derivatives.pulled_back(call, leaves, wrt, present(cotangents), given)[1]

        self._forward, self.backward = (_jitted_as(original, x) for x in (forward, backward))

    def start(self, values: Sequence[Any], avals: Sequence[_jax.Aval]) -> tuple[Any, list[Any]]:
        """The two lists of results, and each argument that `backward` reads, or else None.

        The caller may delete or overwrite an argument that JAX would not keep, so that is copied.
        """
        axes = tuple([tuple([min(n, 2) for n in each.shape]) for each in avals])
        if axes not in self._uses:  # an axis of length 0 or 1 may give another program
            self._uses[axes] = self._read_and_copied(avals) if self.wrt else ((), ())
        read, copied = self._uses[axes]
        pair, copies = self._forward(copied, *values)
        kept = {i: values[i] for i in read} | dict(zip(copied, copies, strict=True))
        return pair, [*map(kept.get, range(len(values)))]

    def filled(self, shapes: Sequence[Any], read: Sequence[Any]) -> list[Any]:
        """The arguments, with zeros for those of which only the shape matters."""
        return [
            _jax.with_weak_type(jnp.zeros(shape, like.dtype), like.weak_type) if x is None else x
            for x, shape, like in zip(read, shapes, self.first, strict=True)
        ]

    def _read_and_copied(self, avals: Sequence[_jax.Aval]) -> tuple[Positions, Positions]:
        kept: list[int] = []

        def residuals(*leaves: Any) -> Any:
            function, primals = derivatives.partial(self.call, leaves, self.wrt)
            found = jax.tree.leaves(jax.vjp(function, *primals, has_aux=True)[1])
            kept.extend(i for i, leaf in enumerate(leaves) if id(leaf) in map(id, found))
            return found

        jaxpr = _jax.open_jaxpr(jax.make_jaxpr(residuals)(*map(struct, avals)))[0]
        read = present([x or None for x in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]])
        return read, tuple([i for i in read if i not in kept])


class _Derivative:
    """The `transforms.Linear` of one call."""

    def __init__(
        self, passes: _Passes, avals: Sequence[Any], read: Sequence[Any], results: Sequence[Any]
    ) -> None:
        self._passes, self._shapes = passes, tuple([each.shape for each in avals])
        self._read, self._count = present(read), len(results)
        self.residuals, self.moved = [read[i] for i in self._read], present(results)
        self.out_avals = [jax.typeof(results[i]).to_tangent_aval() for i in self.moved]

    def __call__(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        passes = self._passes
        with self._as_in_the_forward_pass():
            leaves = passes.filled(self._shapes, self._by_position(residuals))
            function, primals = derivatives.partial(passes.call, leaves, passes.wrt)
            pushed = jax.jvp(function, primals, [*tangents], has_aux=True)[1]
        return [pushed[i] for i in self.moved]

    def transposed(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        if all(each is None for each in cotangents):
            return [None] * len(self._passes.wrt)
        given = with_gaps(self.moved, cotangents, self._count)
        with self._as_in_the_forward_pass():
            return [*self._passes.backward(self._shapes, self._by_position(residuals), given)]

    def _by_position(self, residuals: Sequence[Any]) -> list[Any]:
        return with_gaps(self._read, residuals, len(self._shapes))

    def _as_in_the_forward_pass(self) -> contextlib.AbstractContextManager[None]:
        """The settings of the call, unless they would hide an axis that `vmap` has named since."""
        is_same = _jax.jit_key() == self._passes.settings or has_named_axes()
        return contextlib.nullcontext() if is_same else self._passes.contexts()


def _jitted_as(original: Any, function: Callable[..., Any]) -> Any:
    function.__name__ = function.__qualname__ = original.__name__
    return jax.jit(standing_for(original, function), static_argnums=0)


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
    return not heavy or primitives == [lax.dot_general_p]


def _is_on_one_device(value: Any) -> bool:
    return (type(value) is _jax.ArrayImpl and not is_spread(value)) or isinstance(
        value, np.ndarray | np.generic | int | float
    )
