"""Gives each value of two programs a number, so that equal computations get the same one."""

import contextlib
import gc
import hashlib
import types
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core as jex
import numpy as np
from jax import lax

from ... import _jax
from ..._jax import host_arrays
from ..._jax.source import user_line
from ..._sizes.expr import evaluate
from ..data.datasize import Guesses
from ..jaxprs import INLINED, ONLY_FOR_DERIVATIVES, body_of, solver_operands
from ..placements import is_placed_call
from ..symbolic.symbols import is_symbol, size_value_p
from ..trace import Trace
from . import views
from .folding import folded, is_small
from .views import Shape, View

_DEEPEST_CLOSURE = 6
_WRITES = ("dynamic_update_slice", "pad", "scatter", "scatter-add")


def first_difference(concrete: Trace, symbolic: Trace, sizes: Mapping[str, int]) -> str | None:
    """None if they compute the same at these sizes. Otherwise the user's line, if one is known."""
    traces, values = (concrete, symbolic), dict(sizes)
    if concrete.out_tree != symbolic.out_tree or [*concrete.data_sizes] != [*symbolic.data_sizes]:
        return ""
    for name, ceiling in concrete.data_sizes.items():
        guess = (symbolic.guesses_at(sizes) or Guesses()).of(name)
        values[name] = guess if ceiling is None else min(guess, evaluate(ceiling, values))
    kinds = [[(x.dtype, x.weak_type) for x in each.outputs] for each in traces]
    numbering = _Numbering(values, shared_constants(*traces))
    expected = numbering.program(concrete.jaxpr)
    numbering.blames_from = len(numbering.numbers)
    found = numbering.program(symbolic.jaxpr)
    if found == expected and kinds[0] == kinds[1]:
        return None
    blamed = (numbering.blamed.get(value.base) for value in found[0])
    return user_line(next(filter(None, blamed), ()))


def shared_constants(first: Trace, second: Trace) -> dict[int, Any]:
    """What both close over, by `id`."""
    return {key: each for key, each in first.constants.items() if key in second.constants}


class _Value(NamedTuple):
    base: int
    """The number of the array that it is a view of."""
    view: View

    @property
    def key(self) -> Hashable:
        return self.base, self.view.order, self.view.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Value) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class _Numbering:
    def __init__(self, sizes: Mapping[str, int], shared: Iterable[int]) -> None:
        self._sizes = sizes
        self._shared = {*shared}
        """The `id`s of the arrays that both programs close over, which need not be read."""
        self.numbers: dict[Hashable, int] = {}
        self._known: dict[int, np.ndarray] = {}
        self._joins: dict[int, tuple[Sequence[_Value], int, Shape]] = {}
        self._effects: list[int] = []
        self._stack: list[_jax.Equation] = []
        self._depth = 0
        self.blames_from = float("inf")
        self.blamed: dict[int, list[tuple[str, int]]] = {}
        """For each number that only the second program has, the frames where the two diverge."""

    def program(self, jaxpr: _jax.Jaxpr, given: Sequence[_Value | None] = ()) -> Any:
        """Number a body's outputs and effects. An input not `given` is numbered by its position."""
        inputs, count = [], 0
        for i, variable in enumerate(_jax.open_jaxpr(jaxpr)[0].invars):
            value = given[i] if i < len(given) else None
            inputs.append(value or self._new(self._shape(variable), "input", self._depth, count))
            count += value is None
        outer, self._effects = self._effects, []
        self._depth += 1
        outputs = self._call(jaxpr, inputs)
        self._depth -= 1
        effects, self._effects = self._effects, outer
        return tuple(outputs), tuple(effects)

    def _call(self, closed: _jax.Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr, consts = _jax.open_jaxpr(_jax.to_base_primitives(closed))
        constants = map(self._constant, consts, (each.aval for each in jaxpr.constvars))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> _Value:
            return (
                self._constant(atom.val, atom.aval) if type(atom) is jex.Literal else values[atom]
            )

        for equation in jaxpr.eqns:
            self._stack.append(equation)
            results = self._apply(equation, operands := [*map(read, equation.invars)])
            self._blame(results, operands)
            self._stack.pop()
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _apply(self, equation: _jax.Equation, operands: list[_Value]) -> Sequence[_Value]:
        primitive, params = equation.primitive, equation.params
        name = primitive.name if _jax.is_own(primitive) else ""
        if name in INLINED and not is_placed_call(equation):
            return self._call(body_of(params), operands)
        if name in ("pvary", "reshard") and _moves_nothing(equation):
            return operands
        if name == "custom_linear_solve":
            operands = solver_operands(operands, params["const_lengths"])
            return self._call(params["jaxprs"].solve, operands)
        if primitive is size_value_p:
            return [self._constant(params["symbol"], equation.outvars[0].aval)]
        shapes = [*map(self._shape, equation.outvars)]
        key: Hashable
        labels: Sequence[Hashable] = range(len(shapes))
        if name == "cond":
            branches = (self.program(each, operands[1:]) for each in params["branches"])
            key = name, operands[0], params.get("branches_platforms"), *branches
        elif name == "while":
            key, labels = self._while(params, operands)
        elif name == "scan":
            key, labels = self._scan(params, operands)
        else:
            params = {
                k: self._comparable(v) for k, v in params.items() if k not in ONLY_FOR_DERIVATIVES
            }
            # Simplifying may fail if the guess for a data size does not suit the equation.
            with contextlib.suppress(IndexError, ValueError):
                if simple := self._simplified(equation, name, operands, params):
                    return [simple]
            key = primitive, equation.ctx, tuple(sorted(params.items())), *operands
        if equation.effects:  # two equal reads of a reference may differ, by what came between
            self._effects.append(key := self._number(key, self._depth, *self._effects[-1:]))
        step = self._number(key)
        return [self._new(shape, step, label) for shape, label in zip(shapes, labels, strict=True)]

    def _scan(self, params: Mapping[str, Any], operands: list[_Value]) -> tuple[Any, list[Any]]:
        """A scan's key, and a label for each result.

        A stacked result is labelled by the value of its rows and not by its position, since JAX may
        save different values for a gradient in the two traces.
        """
        consts, carried = _jax.scan_arity(params)
        length, initial = self._comparable(params["length"]), operands[consts : consts + carried]
        order = length, params["reverse"]
        rows = [self._new(x.view.shape[1:], self._depth, x) for x in operands[consts + carried :]]
        given = [*operands[:consts], *[None] * carried, *rows]
        outputs, effects = self.program(params["jaxpr"], given)
        return (order, *initial, outputs[:carried], effects), [*range(carried), *outputs[carried:]]

    def _while(self, params: Mapping[str, Any], operands: list[_Value]) -> tuple[Any, list[Any]]:
        """A while loop's key, and a label for each result.

        JAX makes `fori_loop` a scan if its bound is an int. So a loop that counts up to a known
        bound gets the same key as that scan.
        """
        first, loop = params["cond_nconsts"], _jax.open_jaxpr(params["body_jaxpr"])[0]
        start = first + params["body_nconsts"]
        carried = zip(operands[start:], loop.invars[start - first :], loop.outvars, strict=True)
        kept = [value if before is after else None for value, before, after in carried]
        moving = [i for i, value in enumerate(kept) if value is None]
        test = self.program(params["cond_jaxpr"], [*operands[:first], *kept])
        outputs, effects = self.program(params["body_jaxpr"], [*operands[first:start], *kept])
        initial, outputs = [operands[start + i] for i in moving], tuple(outputs[i] for i in moving)
        for end in filter(None, [*operands[:first], *kept]) if moving else ():
            low, high = self._data(initial[0]), self._data(end)
            if low is not None and high is not None and not high.shape and high.dtype.kind == "i":
                one = self._number_of(np.ones((), high.dtype))
                is_below, plus_one = (
                    self._on_counter(lax.lt_p, end),
                    self._on_counter(lax.add_p, one),
                )
                if (test, outputs[0]) == (((is_below,), ()), plus_one):
                    test = max(int(high) - int(low), 0), False
        labels = [value or moving.index(i) for i, value in enumerate(kept)]
        return (test, *initial, outputs, effects), labels

    def _on_counter(self, primitive: jex.Primitive, other: _Value) -> _Value:
        counter = self._new((), "input", self._depth, 0)
        return self._new((), self._number((primitive, self._stack[-1].ctx, (), counter, other)), 0)

    def _simplified(
        self, equation: _jax.Equation, name: str, operands: list[_Value], params: Any
    ) -> _Value | None:
        """The result as a constant, a view or a write, if it is one."""
        if equation.effects or not name or len(equation.outvars) != 1:
            return None
        (result,), arrays = equation.outvars, [*map(self._data, operands)]
        shape, dtype = self._shape(result), getattr(result.aval, "dtype", None)
        if 0 in shape:
            return self._new(shape, "empty", dtype)
        keeps_dtype = operands and getattr(equation.invars[0].aval, "dtype", ()) == dtype
        may_be_a_view = keeps_dtype and _all_known(arrays[1:])
        if may_be_a_view and (value := self._read(name, operands[0], arrays[1:], params, shape)):
            return value
        if is_small(shape) and _all_known(arrays) and isinstance(dtype, np.dtype):
            data = folded(name, arrays, params, shape)
            if data is not None and (dtype.kind == "c" or not np.iscomplexobj(data)):
                with np.errstate(all="ignore"):
                    return self._number_of(np.broadcast_to(data, shape).astype(dtype))
        if name == "concatenate":
            return self._joined(operands, params["dimension"], shape)
        return self._write(name, operands, params, shape) if name in _WRITES else None

    def _read(self, name: str, x: _Value, indices: Any, params: Any, shape: Shape) -> _Value | None:
        base, view = x.base, views.read(name, x.view, indices, params, shape)
        if not view and (
            view := views.read(name, View.whole(x.view.shape), indices, params, shape)
        ):
            base = self._number("copy", x.base, x.view.order)
        if not view:
            return None
        data = self._data(value := _Value(base, view))
        return self._part_of_a_join(value) if data is None else self._number_of(data)

    def _joined(self, parts: Iterable[_Value], axis: int, shape: Shape) -> _Value:
        parts = [each for each in parts if each.view.shape[axis]]
        if len(parts) == 1:
            return parts[0]
        value = self._new(shape, "join", axis, *parts)
        self._joins[value.base] = parts, axis, shape
        return value

    def _part_of_a_join(self, value: _Value) -> _Value:
        """Rewrite a slice of a concatenation as joined slices, as JAX writes `roll` for an int."""
        parts, axis, whole = self._joins.get(value.base, ((), 0, ()))
        shape, strides, offset = value.view
        if not parts or strides != View.whole(whole).strides or offset % strides[axis]:
            return value
        if any(a != b for i, (a, b) in enumerate(zip(shape, whole, strict=True)) if i != axis):
            return value
        start, windows = offset // strides[axis], []
        for base, view in parts:
            low, high = np.clip([start, start + shape[axis]], 0, view.shape[axis]).tolist()
            starts = [low * (i == axis) for i in range(len(shape))]
            cut = (*shape[:axis], high - low, *shape[axis + 1 :])
            window = _Value(base, view.window(starts, cut, None))
            windows.append(
                window if (data := self._data(window)) is None else self._number_of(data)
            )
            start -= view.shape[axis]
        return self._joined(windows, axis, shape)

    def _write(self, name: str, operands: list[_Value], params: Any, shape: Shape) -> _Value | None:
        if name == "pad":
            (new, old), indices = operands, []
        elif name == "dynamic_update_slice":
            old, new, *indices = operands
        else:
            old, *indices, new = operands
        arrays, fill = [*map(self._data, indices)], self._fill(old)
        is_a_write = name != "scatter-add" or (fill and not self._known[fill.base].any())
        if not (is_a_write and _all_known(arrays)):
            return None
        place = views.written(name, View.whole(shape), arrays, params, new.view.shape)
        if place is None:
            return None
        backwards = [axis for axis, stride in enumerate(place.strides) if stride < 0]
        place, view = place.flipped(backwards), new.view.flipped(backwards)
        if place.order == View.whole(shape).order and (whole := view.reshaped(shape)):
            return _Value(new.base, whole)
        return self._new(shape, "write", fill or old, place.order, new.base, view.order)

    def _fill(self, value: _Value) -> _Value | None:
        """The constant that fills the whole array, or None if there is no such constant."""
        known = self._known.get(value.base)
        if known is None or known.tobytes() != known[:1].tobytes() * known.size:
            return None
        return self._number_of(known[:1].reshape(()))

    def _data(self, value: _Value) -> np.ndarray | None:
        if value.base not in self._known or not is_small(value.view.shape):
            return None
        return np.asarray(self._known[value.base][value.view.positions()])

    def _constant(self, value: Any, aval: _jax.Aval) -> _Value:
        shape = self._comparable(getattr(aval, "shape", ()))
        is_unread = type(value) is _jax.ArrayImpl and (
            id(value) in self._shared or value.is_deleted()
        )
        if is_unread or type(aval) is not _jax.ShapedArray or isinstance(value, jax.core.Tracer):
            return self._new(shape, "object", id(value))
        if host_arrays.is_key(aval.dtype):
            return self._new(shape, aval.dtype, host_arrays.raw(value).tobytes())
        value = evaluate(value.expr, self._sizes) if is_symbol(value) else value
        return self._number_of(np.asarray(value).astype(aval.dtype, copy=False))

    def _number_of(self, data: np.ndarray) -> _Value:
        if not data.size:
            return self._new(data.shape, "empty", data.dtype)
        value = self._new(data.shape, data.dtype, hashlib.sha256(data.tobytes()).digest())
        if is_small(data.shape):
            self._known[value.base] = data.ravel()
        return value

    def _new(self, shape: Shape, *key: Hashable) -> _Value:
        return _Value(self._number(*key), View.whole(shape))

    def _number(self, *key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def _shape(self, variable: Any) -> Shape:
        shape: Shape = self._comparable(getattr(variable.aval, "shape", ()))
        return shape

    def _comparable(self, value: Any) -> Any:
        """A parameter, as something that can be compared."""
        if is_symbol(value):
            return evaluate(value.expr, self._sizes)
        if _jax.is_jaxpr(value):
            return self.program(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._comparable, value))
        if type(value) is _jax.ShapedArray:
            return self._comparable(value.shape), value.dtype
        if isinstance(value, float | complex | np.inexact | np.ndarray):  # for NaN and -0.0
            return np.asarray(value).tobytes()
        return _described(value) if callable(value) else value

    def _blame(self, results: Iterable[_Value], operands: Iterable[_Value]) -> None:
        for result in results:
            if result.base >= self.blames_from and result.base not in self._known:
                earlier = filter(None, (self.blamed.get(x.base) for x in operands))
                frames = (f for each in self._stack[::-1] for f in _jax.equation_frames(each))
                self.blamed.setdefault(result.base, next(earlier, []) or [*frames])


def _described(value: Any, depth: int = _DEEPEST_CLOSURE) -> Hashable:
    """A key for a callback, which each trace makes anew: its code and the numbers in it."""
    kind: Any
    if type(value) is types.FunctionType:
        kind, parts = value.__code__, [*(value.__closure__ or ()), value.__defaults__]
    elif isinstance(value, int | float | complex | np.generic):
        return repr(value)
    else:
        is_open = callable(value) or type(value) in (types.CellType, tuple, dict)
        is_open = is_open and not isinstance(value, type)
        kind, parts = type(value), gc.get_referents(value) if is_open else []
    return kind, tuple(_described(each, depth - 1) for each in parts if depth)


def _moves_nothing(equation: _jax.Equation) -> bool:
    pairs = zip(equation.invars, equation.outvars, strict=True)
    return all(x.aval.sharding.spec == y.aval.sharding.spec for x, y in pairs)


def _all_known(arrays: Iterable[np.ndarray | None]) -> bool:
    return all(each is not None for each in arrays)
