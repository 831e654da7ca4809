"""Takes Python functions out of a program, since each trace has new ones and none compare equal.

Most such functions are derivative rules, and differentiation is over by now. A callback is still
needed, and its closure may hold the size. So a template's program takes a number as the callback's
first operand, and the host looks the function up by that number.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from .. import _jax
from .._program.jaxprs import body_of, solver_operands
from .._program.placements import is_placed_call
from . import table
from .rules import callbacks, control, reductions

# They start high, since a template would mistake a small number for a constant.
_numbers = itertools.count(1000)
_functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()


def without_closures(equation: _jax.Equation, kept: list[object]) -> _jax.Equation:
    """A callback is added to `kept`, which must live for as long as the program may run."""
    rule, params = table.find(equation.primitive), equation.params
    if rule is control.inline and not is_placed_call(equation):
        return _jax.as_call(equation, body_of(params))
    if rule is control.linear_solve:
        operands = solver_operands(equation.invars, params["const_lengths"])
        return _jax.as_call(equation.replace(invars=operands), params["jaxprs"].solve)
    if rule is control.checkpoint:
        return equation.replace(params={**params, "policy": None})
    if rule is reductions.custom_reduction:  # its `jaxpr` says the same
        return equation.replace(params={**params, "computation": None})
    if rule in (callbacks.callback, callbacks.debug_print):
        equation, function = _made_indirect(equation)
        kept.append(function)
    return equation


def _made_indirect(equation: _jax.Equation) -> tuple[_jax.Equation, object]:
    """The equation with its function behind a number, and what to keep while it may run."""
    params = equation.params
    if "callback" in params:
        function = functools.partial(params["callback"])
    else:  # a print, whose text may hold the size too
        function = functools.partial(equation.primitive.impl, **params)
        like = _debug_callback(params["ordered"], params["partitioned"])
        equation = equation.replace(primitive=like.primitive, params=like.params)
    _functions[number := next(_numbers) % 2**31] = function
    operand = jex.Literal(np.int32(number), _jax.ShapedArray((), np.int32))
    params = {**equation.params, "callback": _look_up_and_call}
    return equation.replace(invars=[operand, *equation.invars], params=params), function


def _look_up_and_call(number: Any, *arrays: Any) -> Any:
    return _functions[int(number)](*arrays)


@functools.cache
def _debug_callback(ordered: bool, partitioned: bool) -> _jax.Equation:
    call = functools.partial(jax.debug.callback, print, ordered=ordered, partitioned=partitioned)
    return jax.make_jaxpr(call)().eqns[0]
