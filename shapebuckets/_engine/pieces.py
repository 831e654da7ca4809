"""Cuts an array into many pieces, or joins many, with NumPy. Nothing is compiled.

`for row in x`, `jnp.split` and `jnp.stack` have another program for each number of pieces, so no
bucket can serve them. They only copy, so the host gives the very same bits.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _jax
from .._jax import host_arrays
from .._jax.meshes import committed_sharding, is_spread
from .._program.workload import Workload
from .routing.family import Family
from .tuning.meter import HostMeter
from .tuning.prices import DETOUR, compile_seconds, copy_seconds
from .tuning.tiers import Standing

# With fewer, as in `concatenate([cache, row])`, the count seldom varies, and a bucket is quicker.
_FEWEST_PIECES = 4
_meter = HostMeter()

_WITH_NUMPY: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "split": lambda x, *, sizes, axis: np.split(x, [*itertools.accumulate(sizes[:-1])], axis),
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "unstack": lambda x, *, axis: [*map(np.asarray, np.moveaxis(x, axis, 0))],
}


def operation_of(jaxpr: _jax.Jaxpr, arguments: Sequence[Any]) -> _jax.Equation | None:
    """The program's only equation, if it cuts or joins many ordinary arrays on one device."""
    program = _jax.open_jaxpr(jaxpr)[0]
    if len(program.eqns) != 1:
        return None
    (equation,) = program.eqns
    is_known = equation.primitive.name in _WITH_NUMPY and _jax.is_own(equation.primitive)
    if not is_known or max(len(equation.invars), len(equation.outvars)) < _FEWEST_PIECES:
        return None
    is_whole = [*equation.invars, *equation.outvars] == [*program.invars, *program.outvars]
    dtype = equation.outvars[0].aval.dtype
    is_ordinary = not host_arrays.is_key(dtype) and dtype != jax.dtypes.float0
    places = {*map(committed_sharding, arguments)} - {None}
    is_on_one_device = len(places) < 2 and not any(map(is_spread, arguments))
    return equation if is_whole and is_ordinary and is_on_one_device else None


class Pieces:
    """One such operation at one set of shapes, and what the host's copies have cost it."""

    def __init__(self, jaxpr: _jax.Jaxpr, arguments: Sequence[Any], family: Family) -> None:
        self.family = family
        (equation,) = jaxpr.eqns
        self._run, self._params = _WITH_NUMPY[equation.primitive.name], equation.params
        self._dtype = equation.outvars[0].aval.dtype
        # As in JAX, the results are beside a committed argument, or else on the default device.
        like = next(filter(committed_sharding, arguments), None)
        like = jax.device_put(False) if like is None else like
        maker = _jax.array_makers(like, self._dtype, jaxpr.out_avals[0].weak_type)
        self._makers = [maker(aval.shape) for aval in jaxpr.out_avals]
        is_on_accelerator = host_arrays.is_on_accelerator(like)
        sizes = (x.size * x.dtype.itemsize for x in (*jaxpr.in_avals, *jaxpr.out_avals))
        loss = DETOUR + sum(copy_seconds(nbytes, is_on_accelerator) for nbytes in sizes)
        seconds = compile_seconds(Workload(jaxpr), next(iter(like.devices())).platform)
        self.pays = loss < seconds
        self.standing = Standing(family.traffic, seconds, loss)

    def run(self, arguments: Sequence[Any]) -> list[jax.Array]:
        self.standing.note_call()
        _meter.add(self.standing.loss)
        results = self._run(*(np.asarray(x, self._dtype) for x in arguments), **self._params)
        # A piece may be a view, and must not change if the argument is a NumPy array that does.
        pieces = (host_arrays.copied(x) if x.base is not None else x for x in results)
        return [make(piece) for make, piece in zip(self._makers, pieces, strict=True)]
