"""Walks over a traced program."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .. import _jax


def parameter_leaves(value: Any) -> Iterator[Any]:
    """Everything in an equation's parameters, with the containers opened."""
    kind = type(value)
    if issubclass(kind, Mapping):
        yield from parameter_leaves(list(value.values()))
    elif issubclass(kind, tuple | list):
        for item in value:
            yield from parameter_leaves(item)
    else:
        yield value


def nested(jaxpr: _jax.Jaxpr, seen: set[int] | None = None) -> Iterator[_jax.Jaxpr]:
    """`jaxpr` and, once each, every jaxpr within it, all in base primitives."""
    jaxpr = _jax.to_base_primitives(jaxpr)
    seen = set() if seen is None else seen
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        yield jaxpr
        for equation in jaxpr.eqns:
            for inner in filter(_jax.is_jaxpr, parameter_leaves(equation.params)):
                yield from nested(inner, seen)


def map_parameters(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each instance of `kind` in its dicts, tuples and lists."""
    if issubclass(type(value), kind):
        return change(value)
    if type(value) is dict:
        return {name: map_parameters(item, kind, change) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_parameters(item, kind, change) for item in value)
    return value
