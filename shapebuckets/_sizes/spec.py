"""Shape specs, such as `"b, n, _"`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._errors import SizeError

Axes: TypeAlias = tuple[str | None, ...]
"""For each axis of an array, its dimension's name, or None if it is fixed."""


@dataclass(frozen=True)
class Spec:
    text: str
    items: tuple[str, ...]

    @classmethod
    def parse(cls, text: Any, owner: str) -> "Spec":
        if not isinstance(text, str):
            raise TypeError(f'the spec of {owner} must be a string such as "n, _", not {text!r}')
        bare = text.strip()
        bare = bare[1:-1] if bare.startswith("(") and bare.endswith(")") else bare
        items = tuple(item.strip() for item in bare.strip().removesuffix(",").split(","))
        items = () if items == ("",) else items
        for item in items:
            if not (item.isidentifier() or item.isdecimal() or item == "..."):
                raise ValueError(
                    f"the spec of {owner}, {text!r}, has {item!r} for an axis; write a name, "
                    '"_", a number or "...", with commas between, such as "n, _"'
                )
        if items.count("...") > 1:
            raise ValueError(f'the spec of {owner}, {text!r}, has more than one "..."; keep one')
        return cls(text, items)

    @property
    def names(self) -> list[str]:
        return list(filter(_is_name, self.items))

    def axes(self, shape: Sequence[int], owner: str) -> Axes:
        axes, numbers = _spread(self.items, len(shape))
        if len(axes) != len(shape):
            raise SizeError(
                f"{owner} has shape {tuple(shape)}, but its spec {self.text!r} needs rank "
                f"{len(axes)}{' or more' * ('...' in self.items)}; give each axis an entry, "
                'use "..." for any number of fixed axes, or None for a leaf that is all fixed'
            )
        for axis, length in numbers:
            if shape[axis] != length:
                raise SizeError(
                    f"{owner} has shape {tuple(shape)}, but its spec {self.text!r} fixes axis "
                    f'{axis} at {length}; pass that length, or write "_"'
                )
        return axes


@functools.lru_cache(maxsize=1024)
def _spread(spec: tuple[str, ...], rank: int) -> tuple[Axes, list[tuple[int, int]]]:
    """Each axis's name, and the axes that are fixed at a number."""
    items = list(spec)
    if "..." in items:
        at = items.index("...")
        items[at : at + 1] = ["_"] * (rank - len(items) + 1)
    numbers = [(axis, int(item)) for axis, item in enumerate(items) if item.isdecimal()]
    return tuple(item if _is_name(item) else None for item in items), numbers


def _is_name(item: str) -> bool:
    return item.isidentifier() and item != "_"


def spell(axes: Axes) -> str:
    return ", ".join(name or "_" for name in axes)
