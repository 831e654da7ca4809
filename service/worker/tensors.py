"""Tensors on the wire: their datatypes, and their JSON and binary forms."""

import itertools
import json
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np

from ..errors import BadRequest

DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(jnp.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
VARYING = -1

_JSON_TYPES = {"b": bool, "i": int, "u": int, "O": str}  # by dtype kind; the rest are floats
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class TensorType:
    name: str
    datatype: str
    shape: tuple[int, ...]


def as_tensor(value: Any) -> np.ndarray:
    """An array whose dtype the protocol has, with strings as Python objects."""
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        array = np.asarray(value, object)  # from `value`, since NumPy's strings drop trailing NULs
    is_mixed = array.dtype == object and not all(isinstance(x, str | bytes) for x in array.flat)
    if is_mixed or array.dtype not in DATATYPES:
        held = type(value).__name__ if is_mixed else array.dtype
        raise TypeError(f"the protocol has no datatype for {held}; it has {', '.join(DTYPES)}")
    return array


def from_json(data: msgspec.Raw, datatype: str, shape: Sequence[int]) -> np.ndarray:
    """`data` is flat, or nested just as `shape` is. Strings come back as UTF-8 bytes."""
    dtype = DTYPES[datatype]
    opening = re.match(rb"[\s\[]*", memoryview(data))
    depth = opening[0].count(b"[") if opening else 0
    if depth > max(len(shape), 1):
        raise BadRequest(f"its data is nested {depth} deep, but its shape is {list(shape)}")
    expected: Any = _JSON_TYPES.get(dtype.kind, float)
    for _ in range(depth):
        expected = tuple[expected, ...]  # unlike lists, the garbage collector soon ignores these
    try:
        rows = [msgspec.json.decode(data, type=expected)]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"its data is not all {datatype}: {error}") from None
    for length in shape[:depth] if depth > 1 else [None] * depth:
        if length is not None and any(len(row) != length for row in rows):
            raise BadRequest(f"its nested data does not have the shape {list(shape)}")
        rows = list(itertools.chain.from_iterable(rows))
    _require_count(len(rows), shape)
    try:
        with np.errstate(over="raise"):
            flat = np.array([*map(str.encode, rows)] if datatype == "BYTES" else rows, dtype)
    except (OverflowError, FloatingPointError):
        raise BadRequest(f"its data has a number outside the range of {datatype}") from None
    return flat.reshape(shape)


def from_binary(data: memoryview, datatype: str, shape: Sequence[int]) -> np.ndarray:
    dtype, count = DTYPES[datatype], math.prod(shape)
    if datatype == "BYTES":
        return np.array(_split(data, shape), object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise BadRequest(
            f"it has {len(data)} bytes, but {count} elements of {datatype}, as in the shape "
            f"{list(shape)}, take {count * dtype.itemsize}"
        )
    if datatype == "BOOL" and np.frombuffer(data, np.uint8).max(initial=0) > 1:
        raise BadRequest("its bytes must each be 0 or 1")
    return np.frombuffer(data, dtype).reshape(shape).copy()  # aligned, and writable


def _split(data: memoryview, shape: Sequence[int]) -> list[bytes]:
    elements: list[bytes] = []
    end, count = 0, math.prod(shape)
    while end + _LENGTH.size <= len(data) and len(elements) < count:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(bytes(data[start:end]))
    if end != len(data):
        raise BadRequest(f"its bytes are not {count} elements, each after its 4-byte length")
    _require_count(len(elements), shape)
    return elements


def _require_count(count: int, shape: Sequence[int]) -> None:
    if count != math.prod(shape):
        raise BadRequest(
            f"it has {count} elements, but its shape {list(shape)} needs {math.prod(shape)}"
        )


def to_json(array: np.ndarray) -> Any:
    values = array.ravel().tolist()
    if array.dtype == object:
        try:
            return [x if isinstance(x, str) else x.decode() for x in values]
        except UnicodeDecodeError:
            raise BadRequest("an output is not UTF-8, so ask for it as binary data") from None
    # msgspec would write null. NaN and Infinity are not JSON, but lose nothing.
    return values if np.isfinite(array).all() else msgspec.Raw(json.dumps(values))


def to_binary(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    elements = (x.encode() if isinstance(x, str) else x for x in array.flat)
    return b"".join(_LENGTH.pack(len(x)) + x for x in elements)
