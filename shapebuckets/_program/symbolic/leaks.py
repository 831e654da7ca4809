"""Finds the symbols that outlive a trace, where one size would stand in for all the others."""

import contextlib
import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import jax

from ... import _jax
from ..._sizes.expr import evaluate
from ..jaxprs import nested
from ..reach import reachable
from .session import Session
from .symbols import is_symbol

_SHAPED = (jax.core.Tracer, jax.ShapeDtypeStruct, _jax.ShapedArray)
_CALLBACK_PARAMETERS = frozenset(["callback", "static_args"])
_DICTS = (dict, defaultdict, OrderedDict)


def holds_a_symbol(value: object) -> bool:
    return any(map(_symbols, reachable(value)))


def in_a_callback(jaxpr: _jax.Jaxpr) -> bool:
    """Whether a callback holds a symbol. Its Python runs at every call, long after the trace."""
    every = (equation.params for each in nested(jaxpr) for equation in each.eqns)
    return holds_a_symbol([each[name] for each in every for name in _CALLBACK_PARAMETERS & {*each}])


def replace_kept_symbols(function: object, session: Session) -> bool:
    """Whether the function kept a symbol of this trace. Each is swapped for its number.

    This is the library's only write to the user's objects. A symbol in any other kind of place
    stays there, and acts as its number.
    """
    objects = reachable(function)
    if not any(symbol.session is session for each in objects for symbol in _symbols(each)):
        return False
    # A size that depends on data has no value until the program runs.
    sizes = session.sizes | dict.fromkeys(session.ceilings, 0)

    def swapped(value: Any) -> Any:
        if is_symbol(value) and value.session is session:
            return evaluate(value.expr, sizes)
        if type(value) is tuple and any(map(is_symbol, value)):
            return tuple(map(swapped, value))
        if type(value) is jax.ShapeDtypeStruct and _symbols(value):
            return value.update(shape=swapped(value.shape))
        return value

    for holder in objects:
        if type(holder) in (*_DICTS, list, deque):
            entries = holder.copy()
            for key, old in entries.items() if type(holder) in _DICTS else enumerate(entries):
                if (new := swapped(old)) is not old:
                    _swap(holder, key, old, new)
        elif type(holder) is types.CellType:
            for old in gc.get_referents(holder):  # an empty cell has none
                if (new := swapped(old)) is not old:
                    holder.cell_contents = new
        else:
            for name, old in _slots_or_members(holder):
                if (new := swapped(old)) is not old:
                    base: Any = type if issubclass(type(holder), type) else object
                    base.__setattr__(holder, name, new)
    return True


def _slots_or_members(holder: Any) -> list[tuple[str, Any]]:
    """The attributes that are in no dict of the holder's own: a class's members, or slots."""
    if issubclass(type(holder), type):
        return [*vars(holder).items()]
    found = []
    for base in (each for each in type(holder).__mro__ if "__slots__" in vars(each)):
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it is empty
                    found.append((name, slot.__get__(holder)))
    return found


def _swap(holder: Any, key: Any, old: Any, new: Any) -> None:
    """Replace an entry, unless another thread changed it. Threads cannot switch after the test."""
    try:
        if holder[key] is old:
            holder[key] = new
    except LookupError:
        pass


def _symbols(value: Any) -> Sequence[Any]:
    sizes = getattr(value, "shape", ()) if issubclass(type(value), _SHAPED) else [value]
    return [*filter(is_symbol, sizes)]
