"""Walks over a traced program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.extend.core as jex
import numpy as np

from .. import _jax
from .._jax import host_arrays

CALLS = "call closed_call composite custom_jvp_call custom_vjp_call custom_vmap_call eval_jaxpr jit"
"""The primitives that only run their body. Their derivative rules are not needed after a trace."""
INLINED = frozenset([*CALLS.split(), "remat2"])
"""The primitives whose body masking evaluates in line, unlike that of a loop or a branch."""
ONLY_FOR_DERIVATIVES = frozenset(["bwd", "fwd_jaxpr_thunk", "jvp_jaxpr_fun", "out_trees", "policy"])
_PLAIN = frozenset([type(None), bool, int, str])


def parameter_leaves(value: Any) -> Iterator[Any]:
    """Everything in an equation's parameters, with the containers opened."""
    kind = type(value)
    is_mapping = kind is dict or (kind is not tuple and issubclass(kind, Mapping))
    if not (is_mapping or issubclass(kind, (tuple, list))):
        yield value
        return
    for item in value.values() if is_mapping else value:
        if type(item) in _PLAIN:  # most are, and every trace is walked several times
            yield item
        else:
            yield from parameter_leaves(item)


def nested(jaxpr: _jax.Jaxpr, seen: set[int] | None = None) -> Iterator[_jax.Jaxpr]:
    """`jaxpr` and, once each, every jaxpr within it, all in base primitives."""
    jaxpr = _jax.to_base_primitives(jaxpr)
    seen = set() if seen is None else seen
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        yield jaxpr
        for equation in jaxpr.eqns:
            for inner in filter(_jax.is_jaxpr, parameter_leaves(equation.params)):
                yield from nested(inner, seen)


def map_parameters(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each instance of `kind` in its dicts, tuples and lists."""
    if issubclass(type(value), kind):
        return change(value)
    if type(value) is dict:
        return {name: map_parameters(item, kind, change) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_parameters(item, kind, change) for item in value)
    return value


class Rewriter:
    """One pass over a program, at every depth. Whatever it leaves alone stays the same object."""

    def __init__(self) -> None:
        self._jaxprs: dict[_jax.Jaxpr, _jax.Jaxpr] = {}

    def jaxpr(self, closed: _jax.Jaxpr) -> _jax.Jaxpr:
        if closed not in self._jaxprs:
            base = _jax.to_base_primitives(closed)
            jaxpr, consts = _jax.open_jaxpr(base)
            old = jaxpr.eqns, jaxpr.outvars, consts
            changes = self.equation, self._atom, self.constant
            new = [[*map(change, part)] for change, part in zip(changes, old, strict=True)]
            is_same = all(map(_identical, new, old))
            self._jaxprs[closed] = closed if is_same else _jax.rebuilt(base, *new)
        return self._jaxprs[closed]

    def equation(self, equation: _jax.Equation) -> _jax.Equation:
        operands = [*map(self._atom, equation.invars)]
        values = [*map(self._parameter, equation.params.values())]
        if _identical(operands, equation.invars) and _identical(values, equation.params.values()):
            return equation
        params = dict(zip(equation.params, values, strict=True))
        return equation.replace(invars=operands, params=params)

    def constant(self, value: Any) -> Any:
        return value

    def _atom(self, atom: Any) -> Any:
        if type(atom) is jex.Literal and (value := self.constant(atom.val)) is not atom.val:
            return jex.Literal(value, atom.aval)
        return atom

    def _parameter(self, value: Any) -> Any:
        kind = type(value)
        if not issubclass(kind, tuple):
            return self.jaxpr(value) if _jax.is_jaxpr(value) else value
        items = [*map(self._parameter, value)]
        return value if _identical(items, value) else getattr(kind, "_make", kind)(items)


class OwnConstants(Rewriter):
    """Copies a program's NumPy constants. JAX keeps the user's arrays, which may be overwritten."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, Any] = {}

    def constant(self, value: Any) -> Any:
        if not issubclass(type(value), np.ndarray) or not value.nbytes:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = host_arrays.copied(value)
        return self._copies[id(value)]


def _identical(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def body_of(params: Mapping[str, Any]) -> _jax.Jaxpr:
    """The program that one of the `CALLS` runs."""
    return next(params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in params)


def solver_operands(operands: Sequence[Any], const_lengths: Any) -> list[Any]:
    """The operands of `custom_linear_solve`'s `solve`. Its other functions are for derivatives."""
    start = const_lengths.matvec + const_lengths.vecmat
    return [*operands[start : start + const_lengths.solve], *operands[sum(const_lengths) :]]
