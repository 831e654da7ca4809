"""Finds the common mistakes in a `Model` at the start, and words them for its author."""

import inspect
import numbers
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from ...errors import UserError
from ...model import Model
from .interface import Input


def wrong_name(model: Model) -> str | None:
    """Ask only once the example has failed: a decorator may take other names than it shows."""
    parameters = inspect.signature(model.function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    sources = {"example": model.example, "bound": model.bound, "parameters": model.parameters}
    for where, given in sources.items():
        if not takes_any and (unknown := [name for name in given if name not in names]):
            return f"{where} has {unknown[0]!r}, but the function's parameters are {names}"
    for p in named:
        if p.default is p.empty and p.name not in {*model.example, *model.bound}:
            return f"the function's parameter {p.name!r} is in neither example nor bound"
    return None


def require_whole_numbers(max_sizes: Mapping[str, object]) -> None:
    for name, size in max_sizes.items():
        if not isinstance(size, numbers.Integral) or int(size) < 0:
            raise UserError(f"max_sizes[{name!r}] must be an int of 0 or more, not {size!r}")


def require_max_sizes(
    function: str, dimensions: Collection[str], max_sizes: Mapping[str, int]
) -> None:
    if missing := [name for name in dimensions if name not in max_sizes]:
        raise UserError(
            f"max_sizes has {list(max_sizes)}, but not {missing[0]!r}, a dimension of {function}; "
            f"give a largest size for each of {list(dimensions)}"
        )


def other_shapes(
    inputs: Mapping[str, Input], max_sizes: Mapping[str, int]
) -> Iterator[dict[str, np.ndarray]]:
    """For each dimension, the example made one longer along it, or one shorter at its limit."""
    sizes = {
        name: length
        for each in inputs.values()
        for name, length in zip(each.axes, each.example.shape, strict=True)
        if name and length
    }
    for dimension, size in sizes.items():
        if other := size - 1 if size == max_sizes.get(dimension) else size + 1:
            yield {name: resized(each, {dimension: other}) for name, each in inputs.items()}


def largest_shapes(
    inputs: Mapping[str, Input], max_sizes: Mapping[str, int]
) -> Iterator[dict[str, np.ndarray]]:
    """For each dimension that has a limit, the example made that long."""
    dimensions = {name for each in inputs.values() if each.example.size for name in each.axes}
    for dimension in filter(dimensions.__contains__, max_sizes):
        size = max_sizes[dimension]
        yield {name: resized(each, {dimension: size}) for name, each in inputs.items()}


def resized(given: Input, sizes: Mapping[str, int]) -> np.ndarray:
    """The example, repeated or cut along these dimensions."""
    array = given.example
    for axis, name in enumerate(given.axes):
        if name and name in sizes:
            array = array.take(np.arange(sizes[name]), axis, mode="wrap")
    return array
