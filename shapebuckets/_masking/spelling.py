"""Spells out a trace as text that is the same in every process, to be the key of its executables.

Equal texts must mean equal programs. So only what is understood here is spelled: any other
parameter, such as a Python function, or another library's primitive, raises `Unspellable`.
"""

import enum
import hashlib
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from .. import _jax
from .._jax.meshes import committed_sharding
from .._jax.stored import UnspecifiedValue
from .._program.data.datasize import define_size_p
from .._program.data.scopes import is_effect
from .._program.jaxprs import ONLY_FOR_DERIVATIVES
from .._program.scans.primitives import SCAN_PRIMITIVES
from .._program.symbolic.symbols import is_symbol, size_value_p
from .._program.trace import ArrayType
from .._sizes.expr import Apply, Expr, subexpressions
from .._sizes.region import Guard
from . import table

_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])


class Unspellable(Exception):
    pass


class Speller:
    """`arguments` has the `id` of each constant that the program takes as an argument."""

    def __init__(self, arguments: Sequence[int] = ()) -> None:
        self._arguments = {key: position for position, key in enumerate(arguments)}
        self._primitives = {*_jax.own_primitives(), size_value_p, define_size_p, *SCAN_PRIMITIVES}
        self._primitives -= table.REGISTERED.keys()
        self._seen: dict[int, tuple[Any, str]] = {}

    def __call__(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:  # the entry keeps the value, and so its `id`, alive
            self._seen[id(value)] = value, f"{type(value).__name__}({self._inside(value)})"
        return self._seen[id(value)][1]

    def _each(self, *values: Any) -> str:
        return ",".join(map(self, values))

    def _inside(self, value: Any) -> str:
        if is_symbol(value):  # first, since a symbol passes for a number
            return self(value.expr)
        if _jax.is_jaxpr(value):
            return self._jaxpr(value)
        if type(value) is _jax.ShapedArray:
            sharding, space = value.sharding, value.memory_space
            return self._each(value.shape, value.dtype, value.weak_type, sharding, space)
        return self._data(value)

    def _data(self, value: Any) -> str:
        match value:
            case tuple() | list():
                return self._each(*value)
            case dict():
                return self._each(*value.items())
            case frozenset():
                return ",".join(sorted(map(self, value)))
            case Expr() if all(map(_is_standard, subexpressions(value))):
                return value.text
            case Guard():
                return f"{self(value.expr)} {value.relation.__name__}"
            case ArrayType():
                return self._each(value.shape, value.dtype, value.weak_type)
            case jax.ShapeDtypeStruct():
                kind = value.shape, value.dtype, value.weak_type, value.is_ref
                return self._each(*kind, value.sharding, value.format.layout)
            case np.generic() | np.ndarray():
                return self._each(
                    value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
                )
            case np.dtype() | enum.Enum():
                return repr(value)
            case jax.sharding.Mesh() if value.empty:
                return ""
            case jax.NamedSharding() if value.mesh.empty:
                return ""
            case jax.sharding.Sharding() if not hasattr(value, "mesh") and value.num_devices == 1:
                return repr(value)
            case _ if type(value) is UnspecifiedValue:
                return ""
            case _ if _is_threefry(value):
                return "threefry"
        raise Unspellable(type(value).__name__)

    def _jaxpr(self, closed: _jax.Jaxpr) -> str:
        jaxpr, consts = _jax.open_jaxpr(_jax.to_base_primitives(closed))
        order = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atom: Any) -> str:
            if type(atom) is jex.Literal:
                return self._constant(atom.val) + self(atom.aval)
            return str(order[atom])

        lines = [*map(self._constant, consts), *(self(variable.aval) for variable in order)]
        for equation in jaxpr.eqns:
            if equation.primitive not in self._primitives or is_effect(equation):
                raise Unspellable(equation.primitive.name)
            params = sorted(equation.params.keys() - ONLY_FOR_DERIVATIVES)
            lines += [
                equation.primitive.name,
                *map(read, equation.invars),
                *(f"{name}={self(equation.params[name])}" for name in params),
                repr(equation.ctx),
                *(self(variable.aval) for variable in equation.outvars),
            ]
            order.update((v, i) for i, v in enumerate(equation.outvars, len(order)))
        text = " ".join([*lines, "return", *map(read, jaxpr.outvars)])
        # A hash keeps the text short when one jaxpr is called from many places.
        return hashlib.sha256(text.encode()).hexdigest()

    def _constant(self, value: Any) -> str:
        if id(value) in self._arguments:
            return f"argument{self._arguments[id(value)]}"
        is_deleted = type(value) is _jax.ArrayImpl and value.is_deleted()
        if is_deleted or type(value) is jax.Ref or issubclass(type(value), jax.core.Tracer):
            raise Unspellable("a constant with no value")
        if is_symbol(value) or not isinstance(getattr(value, "dtype", np.dtype(int)), np.dtype):
            return self(value)
        return self._each(np.asarray(value), committed_sharding(value))


def _is_standard(expr: Expr) -> bool:
    """Whether the function is Python's or NumPy's, so that its name in the text identifies it."""
    if not isinstance(expr, Apply):
        return True
    function = expr.function
    is_built_in = isinstance(function, types.BuiltinFunctionType | type)
    return is_built_in or getattr(np, function.__name__, None) is function


def _is_threefry(value: Any) -> bool:
    return type(value) is type(jax.random.key_dtype()) and _jax.is_threefry(value)
