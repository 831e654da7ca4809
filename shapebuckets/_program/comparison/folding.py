"""The arithmetic that JAX does in Python on an int, and in the program on a symbol."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .views import Shape

_MOST_ELEMENTS = 2**16


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "sign": np.sign, "max": np.maximum, "min": np.minimum},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which, cases),
}


def is_small(shape: Shape) -> bool:
    """Whether an array is small enough to fold. Any vector is, as it may hold an axis's indices."""
    return math.prod(shape) <= max(_MOST_ELEMENTS, 1, *shape)


def folded(name: str, arrays: Sequence[Any], params: Mapping[str, Any], shape: Shape) -> Any:
    """The result of a primitive on constants, or None if that is not known here."""
    if name == "iota":
        return np.indices(shape, sparse=True)[params["dimension"]]
    if name == "concatenate":
        return np.concatenate(arrays, params["dimension"])
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[name](*arrays) if name in _ELEMENTWISE else None
