"""Lets an object that stands for a Python number be an argument of a compiled function."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src.interpreters import pxla


def pass_as_number(cls: type, number: Callable[[Any], Any]) -> None:
    def put(values: Sequence[Any], shardings: Any, layouts: Any, copying: Any) -> Any:
        return pxla.shard_args(shardings, layouts, copying, [*map(number, values)])

    pxla.shard_arg_handlers[cls] = put
