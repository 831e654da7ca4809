"""Stand-ins for a varying size, and for the Python numbers computed from one.

JAX accepts any object with `dimension_as_value` as an axis length. JAX's own symbolic size says
that `n == 16` is false, and does arithmetic in 32 bits. Our symbols answer from the real size and
leave a guard. They also remember arithmetic, so that Python can redo it on each call.

A symbol that outlives its trace, in state that we cannot reach, acts as the number that it was.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
import opt_einsum

from ... import _jax
from ..._jax import callers, patches
from ..._sizes.expr import Apply, Expr, Function, Term, Var
from .session import NeedsConcreteSize, Session

size_value_p = jex.Primitive("size_value")
"""A size, or a number computed from sizes, as a scalar array."""
size_value_p.def_abstract_eval(lambda *, symbol: symbol.as_aval())

_EQUALITIES = (operator.eq, operator.ne)
_COMPARISONS = (*_EQUALITIES, operator.lt, operator.le, operator.gt, operator.ge)
_RING = (operator.add, operator.sub, operator.mul)
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
_UFUNC_COMPARISONS: dict[np.ufunc, Function] = dict(
    zip(
        (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
        _COMPARISONS,
        strict=True,
    )
)
_SHAPE_UFUNCS = (
    *(np.add, np.subtract, np.multiply, np.floor_divide, np.mod, np.negative),
    *(np.maximum, np.minimum, *_UFUNC_COMPARISONS),
)


def _binary(function: Function) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(self: "Symbol", other: Any) -> Any:
        return _operate(function, self, other)

    def reflected(self: "Symbol", other: Any) -> Any:
        return _operate(function, other, self)

    return forward, reflected


class Symbol:
    """A scalar that depends on the sizes alone."""

    __slots__ = ("expr", "session")
    __array_priority__ = 1000

    def __init__(self, expr: Expr, session: Session) -> None:
        self.expr = expr
        self.session = session

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance(n, int)` consults when the real type does not match."""
        is_shown = callers.may_see_a_symbol() and not _has_expired(self)
        return type(self) if is_shown else type(_value(self))

    def as_aval(self) -> _jax.Aval:
        return jax.typeof(_value(self))

    def dimension_as_value(self) -> Any:
        if _has_expired(self):
            return jnp.asarray(_value(self))
        self.session.scalars[self.expr] = self.as_aval().dtype
        return size_value_p.bind(symbol=self)

    def __jax_array__(self) -> Any:
        return self.dimension_as_value()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if any(map(_has_expired, args)):
            return getattr(ufunc, method)(*map(_number_if_expired, args), **options)
        if ufunc is np.divmod:
            return np.floor_divide(*args), np.mod(*args)
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(_is_scalar, args)):
            are_integers = all(map(_is_integer, args))
            if are_integers and ufunc in _UFUNC_COMPARISONS and not callers.is_jax():
                return np.bool_(_operate(_UFUNC_COMPARISONS[ufunc], *args))
            if not (are_integers and ufunc in _SHAPE_UFUNCS and callers.is_jax()):
                return apply(self.session, ufunc, *args)
        elif not callers.is_jax():
            self.session.refuse("NumPy array")
        # JAX computes shapes with NumPy. On Python objects that applies the operators below.
        return getattr(ufunc, method)(*(np.asarray(a).astype(object) for a in args), **options)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lt__, __gt__ = _binary(operator.lt)
    __le__, __ge__ = _binary(operator.le)
    __eq__ = _binary(operator.eq)[0]
    __ne__ = _binary(operator.ne)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply(self.session, abs, self)

    def __floor__(self) -> Any:
        return apply(self.session, math.floor, self)

    def __ceil__(self) -> Any:
        return apply(self.session, math.ceil, self)

    def __trunc__(self) -> Any:
        return apply(self.session, math.trunc, self)

    def __round__(self, *digits: int) -> Any:
        return apply(self.session, round, self, *digits)

    def __bool__(self) -> bool:
        if _has_expired(self):
            return bool(_value(self))
        return not self.session.decide(_truth(self), operator.eq)

    def __index__(self) -> int:
        return operator.index(self._concrete(None))

    def __int__(self) -> int:
        return int(self._concrete("int(n)"))

    def __float__(self) -> float:
        return float(self._concrete("float(n)"))

    def __hash__(self) -> int:
        if not self.session.is_open:
            if not callers.is_jax() and not callers.may_be_a_jax_cache() and _has_expired(self):
                return hash(_value(self))
        elif callers.checks_agreement() or (self._depends_on_data() and callers.is_jax()):
            self.session.note_inexact_answer()
        elif not (callers.is_cache() or callers.is_ours()):
            self.session.refuse("hash(n)")
        return hash((self.expr, self.session))

    def __repr__(self) -> str:
        return repr(_value(self)) if _has_expired(self) else self._text()

    def __format__(self, spec: str) -> str:
        return format(_value(self), spec) if _has_expired(self) else self._text()

    def __str__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> Any:
        if name == "__array_struct__":  # NumPy is making an array, and would make one of objects
            if _has_expired(self):
                return np.asarray(_value(self)).__array_struct__
            if self.session.is_open and not callers.is_jax():
                self.session.refuse("NumPy array")
        elif not name.startswith("_") and hasattr(_value(self), name):
            if _has_expired(self):
                return getattr(_value(self), name)
            if not callers.is_jax():
                self.session.refuse("concrete size")
            self.session.note_inexact_answer()
        raise AttributeError(f"a varying size has no attribute {name!r}")

    def __copy__(self) -> Any:
        return _number_if_expired(self)

    def __deepcopy__(self, _memo: object) -> Any:
        return _number_if_expired(self)

    def __reduce__(self) -> tuple[Any, ...]:
        number = self._concrete("concrete size")
        return type(number), (number,)

    def _concrete(self, idiom: str | None) -> Any:
        if _has_expired(self):
            return _value(self)
        if callers.is_jax() and not (idiom := callers.idiom()):
            self.session.note_inexact_answer()
            raise NeedsConcreteSize(f"the size {self.expr} varies, but a constant is needed")
        self.session.refuse(idiom)

    def _depends_on_data(self) -> bool:
        """Whether it involves a data size, which a template cannot turn into an int."""
        return not self.expr.variables.isdisjoint(self.session.ceilings)

    def _text(self) -> str:
        if self.session.is_open and not callers.only_words_a_message():
            self.session.refuse("str(n)")
        return self.expr.text


class SymbolicInt(Symbol):
    __slots__ = ()

    def as_aval(self) -> _jax.Aval:
        return jax.typeof(0)

    def dimension_as_value(self) -> Any:
        limits = np.iinfo(self.as_aval().dtype)
        if not int(limits.min) <= self <= int(limits.max):
            self.session.refuse("concrete size")
        return super().dimension_as_value()

    def min(self, other: Any) -> Any:
        return self._extreme(min, other)

    def max(self, other: Any) -> Any:
        return self._extreme(max, other)

    rmin, rmax = min, max

    def bit_length(self) -> Any:
        return apply(self.session, int.bit_length, self)

    def _extreme(self, function: Function, other: Any) -> Any:
        other = _number_if_expired(other)
        if _has_expired(self):
            return function(_value(self), other)
        return wrap(self.session.extreme(function, self.expr, term_of(other)), self.session)


class SymbolicFloat(Symbol):
    __slots__ = ()


class SymbolicComplex(Symbol):
    __slots__ = ()


class SymbolicNumpyScalar(Symbol):
    """Such as `np.sqrt(n)`, which unlike a Python float is not weakly typed."""

    __slots__ = ()
    shape = ()
    ndim = 0

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(_value(self))

    def __index__(self) -> int:
        if self.session.is_open and self.dtype.kind in "iu":  # or JAX would put it in a shape
            self.session.refuse("NumPy integer")
        return super().__index__()


def wrap(term: Term, session: Session) -> Any:
    return term if isinstance(term, int) else SymbolicInt(term, session)


def term_of(size: Any) -> Term:
    return size.expr if type(size) is SymbolicInt else operator.index(size)


def is_symbol(value: object) -> bool:
    return issubclass(type(value), Symbol)


def _value(symbol: Symbol) -> Any:
    return symbol.session.value(symbol.expr)


def _has_expired(value: Any) -> bool:
    return is_symbol(value) and value.session.has_expired(value.expr)


def _number_if_expired(value: Any) -> Any:
    return _value(value) if _has_expired(value) else value


def _truth(symbol: Symbol) -> Expr:
    """An integer expression that is zero just when the symbol is."""
    return symbol.expr if type(symbol) is SymbolicInt else Apply(bool, symbol.expr)


def _is_scalar(value: Any) -> bool:
    if type(value) is np.ndarray:  # NumPy hands its scalars over as arrays
        return bool(value.shape == () and value.dtype != object)
    return is_symbol(value) or isinstance(value, numbers.Number | np.generic)


def _is_integer(value: Any) -> bool:
    if is_symbol(value):
        return type(value) is SymbolicInt
    return isinstance(value, int) or bool(np.result_type(value).kind in "iu")


def _operate(function: Function, a: Any, b: Any) -> Any:
    if _has_expired(a) or _has_expired(b):
        # A cache that took an old symbol for its number would hand out a symbolic jaxpr.
        if function in _EQUALITIES and callers.may_be_a_jax_cache():
            return (a is b) == (function is operator.eq)
        return function(_number_if_expired(a), _number_if_expired(b))
    session = (a if is_symbol(a) else b).session
    if not (_is_scalar(a) and _is_scalar(b)):
        return NotImplemented  # an array takes over: `__jax_array__` or `__array_ufunc__`
    if is_symbol(a) and is_symbol(b) and a.session is not b.session:
        return NotImplemented
    if function in _DIVISIONS and is_symbol(b):
        session.decide(_truth(b), operator.eq)
    if function in _DIVISIONS and session.value(b.expr if is_symbol(b) else b) == 0:
        raise ZeroDivisionError("division by zero")
    if function is operator.pow and not (type(b) is int and b >= 0):
        for operand in (a, b):  # the signs decide between int, float and complex: guard them
            bool(type(operand) in (complex, SymbolicComplex) or operand >= 0)
    if not (_is_integer(a) and _is_integer(b)):
        return apply(session, function, a, b)
    if any(issubclass(type(x), np.generic | np.ndarray) for x in (a, b)) and not callers.is_jax():
        if function in _COMPARISONS:
            return np.bool_(_operate(function, *(x if is_symbol(x) else int(x) for x in (a, b))))
        return apply(session, function, a, b)
    left, right = term_of(a), term_of(b)
    if function in _EQUALITIES:
        return session.equal(left, right) == (function is operator.eq)
    if function in _COMPARISONS:
        margin = left - right if function in (operator.gt, operator.ge) else right - left
        return session.decide(margin - (function in (operator.gt, operator.lt)), operator.ge)
    if function in (*_RING, operator.floordiv, operator.mod):
        return wrap(function(left, right), session)
    if function is operator.pow and right in range(9):
        return math.prod([a] * b)
    return apply(session, function, a, b)


def apply(session: Session, function: Function, *args: Any) -> Any:
    """Remember `function(*args)`, to be redone on the host with each call's sizes."""
    if any(map(_has_expired, args)):
        return function(*map(_number_if_expired, args))
    plain = (a.expr if is_symbol(a) else a[()] if type(a) is np.ndarray else a for a in args)
    expr = Apply(function, *plain)
    if not session.is_open and function in _EQUALITIES:
        return function is operator.ne
    try:
        value = session.value(expr)
    except (ArithmeticError, ValueError):
        for name in sorted(expr.variables):  # other sizes may not raise
            session.decide(Var(name) - session.sizes[name], operator.eq)
        raise
    if isinstance(value, bool | np.bool_):
        session.decide(expr, operator.eq)
        return value
    if type(value) is int:
        session.scalars[expr] = jax.typeof(0).dtype  # it may end up in a shape
        return SymbolicInt(expr, session)
    if type(value) is float:
        return SymbolicFloat(expr, session)
    if type(value) is complex:
        return SymbolicComplex(expr, session)
    if isinstance(value, np.generic):
        return SymbolicNumpyScalar(expr, session)
    session.refuse("concrete size")


def _argument(symbol: Symbol) -> Any:
    """A symbol's number, when JAX takes it as an argument.

    A live symbol gets here only under `ensure_compile_time_eval`, which needs a concrete value.
    """
    return _value(symbol) if _has_expired(symbol) else symbol.session.refuse("concrete size")


def _plan_einsum(*operands: Any, **options: Any) -> tuple[list[Any], Any]:
    """Order an einsum's contractions as is best for the sizes of the call being traced."""

    def concrete(size: Any) -> int:
        # At least 2, since a 1 would be taken for an axis to broadcast.
        return max(2, _value(size)) if is_symbol(size) else int(size)

    stand_ins = [
        jax.ShapeDtypeStruct(tuple(map(concrete, np.shape(x))), x.dtype)
        if hasattr(x, "dtype")
        else x
        for x in operands
    ]
    originals = {id(stand_in): x for stand_in, x in zip(stand_ins, operands, strict=True)}
    ordered, contractions = opt_einsum.contract_path(*stand_ins, **options)
    return [originals[id(stand_in)] for stand_in in ordered], contractions


patches.register_scalar_type(SymbolicInt, int, _argument)
patches.register_scalar_type(SymbolicFloat, float, _argument)
patches.register_scalar_type(SymbolicComplex, complex, _argument)
patches.register_scalar_type(SymbolicNumpyScalar, None, _argument)
patches.register_einsum_planner(SymbolicInt, _plan_einsum)
patches.allow_symbolic_parameters(lambda x: type(x) is SymbolicInt and not _has_expired(x))
