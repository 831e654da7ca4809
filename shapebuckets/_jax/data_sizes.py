"""Hooks at the places where JAX would refuse a size that depends on data.

Each stands in for a private helper, and changes only the arguments that JAX was about to refuse.
JAX's own function goes on from there, with a symbolic size in place of the tracer. This file knows
where those places are, and `_program/data/natural.py` has what to put there.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from . import patches
from .hooks import Caller, Hooks
from .patches import Original
from .versions import Feature

# The helpers through which JAX asks for a value that a tracer does not have.
DIMENSION = "jax._src.core:_canonicalize_dimension"
CONCRETE = "jax._src.core:concrete_or_error"
TRUTH = "jax._src.core:ShapedArray._bool"
GET = "jax._src.numpy.indexing:rewriting_take"
UPDATE = "jax._src.ops.scatter:_scatter_update"
NONZERO = "jax._src.numpy.lax_numpy:" + (
    "hijax.nonzero"
    if "hijax" in inspect.unwrap(jnp.nonzero).__code__.co_names
    else "array_creation.zeros"
)
ARANGE = patches.ARANGE
REPEAT = "jax._src.numpy.lax_numpy:_repeat"
SPLIT = "jax._src.random.core:_split"
DRAWS = "jax._src.random.core:math.prod"
SLICE = "jax._src.lax.slicing:slice_p.bind"
TOP_K = "jax._src.lax.lax:top_k_p.bind"

# These five work together, as when `nonzero` asks for its count and then for its positions.
Feature(
    "a size that depends on data needs `sb.as_size` or `sb.compress`",
    helpers=[DIMENSION, CONCRETE, TRUTH, NONZERO, TOP_K],
)
for _helper, _idiom in {
    GET: "`x[mask]` and `x[:k]`",
    UPDATE: "`x.at[mask]` and `x.at[:k]`",
    ARANGE: "`jnp.arange`",
    REPEAT: "`jnp.repeat`",
    SPLIT: "`jax.random.split`",
    DRAWS: "`jax.random.choice`",
    SLICE: "`lax.slice`",
}.items():
    Feature(f"a size that depends on data may be refused in {_idiom}", helpers=[_helper])

# These ask for a concrete array, but need no more of it than a boolean index does.
_SELECTING = ("jnp.compress", "jnp.unique", "union1d", "setdiff1d")


class Answers(Protocol):
    """What the library does for each request."""

    def is_traced(self, value: Any) -> bool: ...
    def is_traced_integer(self, value: Any) -> bool: ...
    def is_symbol(self, value: Any) -> bool: ...
    def size_if_traced(self, value: Any, ceiling: Any = None) -> Any: ...
    def nonzero(self, mask: Any) -> Sequence[jax.Array]: ...
    def bin_count(self, x: Any, minlength: Any) -> Any: ...
    def get(self, plain_get: Callable[..., Any], x: Any, index: Any) -> Any: ...
    def update(self, plain_update: Callable[..., Any], x: Any, index: Any) -> Any: ...
    def repeat(self, repeats: Any, x: Any, axis: int, total: Any) -> tuple[Any, Any]: ...
    def arange(
        self, plain_arange: Callable[..., Any], start: Any, stop: Any, step: Any, dtype: Any
    ) -> Any: ...


def hooks_for(answers: Answers, is_wanted: Callable[[], object]) -> Hooks:
    table: dict[str, Callable[..., Any]] = {
        DIMENSION: _dimension,
        CONCRETE: _concrete,
        TRUTH: _truth,
        GET: _get,
        UPDATE: _update,
        NONZERO: _nonzero,
        ARANGE: _arange,
        REPEAT: _repeat,
        SPLIT: _with_sizes,
        DRAWS: _with_sizes,
        SLICE: _slice,
        TOP_K: _top_k,
    }
    return Hooks(
        {name: functools.partial(hook, answers) for name, hook in table.items()}, is_wanted
    )


def _dimension(answers: Answers, original: Original, dim: Any) -> Any:
    if answers.is_traced(dim) and (caller := Caller()).name == "top_k":
        return original(_top_count(answers, caller))
    return original(answers.size_if_traced(dim))


def _concrete(answers: Answers, original: Original, force: Any, val: Any, context: str = "") -> Any:
    caller, is_traced = Caller(), answers.is_traced
    if caller.name == "bincount" and caller["length"] is None:
        x, minlength = caller["x"], caller["minlength"]
        # JAX takes the larger of `minlength` and what `x` needs, so the first is made the answer.
        if force is operator.index and (is_traced(x) or is_traced(minlength)):
            return answers.bin_count(x, minlength)
        if force is not operator.index and (is_traced(x) or answers.is_symbol(minlength)):
            return np.zeros(0, int)
    if not is_traced(val):
        return original(force, val, context)
    if caller.name == "nonzero" and caller["size"] is None:
        return _Found(answers.nonzero(caller["mask"]))
    if force in (operator.index, int) and answers.is_traced_integer(val):
        return answers.size_if_traced(val)
    if force is None and any(name in context for name in _SELECTING):
        return val
    return original(force, val, context)


def _truth(answers: Answers, original: Original, aval: Any, tracer: Any) -> Any:
    """Answers the two checks of an argument that JAX writes as an `if` on a traced value."""
    caller = Caller()
    if caller.name == "top_k" and answers.is_traced_integer(caller["k"]):
        return _top_count(answers, caller) < 0
    if caller.name == "compress" and caller["size"] is None:
        extra = caller["extra"]  # the part of the condition that lies past the array's end
        return bool(extra.size and answers.size_if_traced(extra.sum(), extra.size))
    return original(aval, tracer)


def _top_count(answers: Answers, top_k: Caller) -> Any:
    return answers.size_if_traced(top_k["k"], np.shape(top_k["operand"])[top_k["axis"]])


def _get(answers: Answers, original: Original, arr: Any, idx: Any, **options: Any) -> Any:
    return answers.get(functools.partial(original, **options), arr, idx)


def _update(
    answers: Answers, original: Original, x: Any, idx: Any, *rest: Any, **options: Any
) -> Any:
    return answers.update(lambda x, index: original(x, index, *rest, **options), x, idx)


class _Found:
    """The count that `nonzero` is given. It takes our positions to the helper that finds them.

    A symbolic count would work too, but JAX's own way flattens the mask, and takes paths of its
    own for the counts 0 and 1, each of which would cost a compile.
    """

    def __init__(self, positions: Sequence[jax.Array]) -> None:
        self.positions = iter(positions)

    def __eq__(self, other: object) -> bool:
        """JAX 0.10 has no such helper, but for a count of 0 it calls `zeros` once for each axis.

        That is the only call in its `nonzero` whose result it returns unchanged. This can go once
        JAX 0.11 is the oldest that the library supports.
        """
        return other == 0


def _nonzero(_answers: Answers, original: Original, *args: Any, **options: Any) -> Any:
    if type(found := options.get("size")) is _Found:
        return tuple(each.astype(options["dtype"]) for each in found.positions)
    if args and type(args[0]) is _Found:
        return next(args[0].positions)
    return original(*args, **options)


def _repeat(
    answers: Answers, original: Original, repeats: Any, a: Any, *, axis: int, **options: Any
) -> Any:
    repeats, total = answers.repeat(repeats, a, axis, options.get("total_repeat_length"))
    return original(repeats, a, axis=axis, **options | {"total_repeat_length": total})


def _arange(
    answers: Answers,
    original: Original,
    start: Any,
    stop: Any,
    step: Any,
    dtype: Any,
    **options: Any,
) -> Any:
    return answers.arange(functools.partial(original, **options), start, stop, step, dtype)


def _with_sizes(answers: Answers, original: Original, *args: Any, **options: Any) -> Any:
    """For a helper whose last argument is a shape."""
    *others, shape = args
    return original(*others, jax.tree.map(answers.size_if_traced, shape), **options)


def _top_k(answers: Answers, original: Original, operand: Any, *, k: Any, **params: Any) -> Any:
    return original(operand, k=answers.size_if_traced(k), **params)


def _slice(answers: Answers, original: Original, operand: Any, **params: Any) -> Any:
    for name in ("start_indices", "limit_indices"):
        # JAX reports a wrong number of bounds.
        lengths = itertools.chain(np.shape(operand), itertools.repeat(None))
        params[name] = tuple(map(answers.size_if_traced, params[name], lengths))
    return original(operand, **params)
