"""The spec of a function that was given none, worked out from its calls."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import cachetools

from ..._sizes.spec import Axes
from ..arguments.call import Roles
from ..arguments.layout import Dims, Layout
from ..transfers.padded import Padded

_LETTERS = "nmkpqr"
_MOST_STRUCTURES = 256


class InferredDims(Dims):
    """For a bare `@bucketed`: an axis varies once its length has changed.

    Axes whose lengths have always been equal share a dimension.
    """

    names: Sequence[str] = ()

    def __init__(self) -> None:
        self._histories: cachetools.LRUCache[Hashable, _History]
        self._histories = cachetools.LRUCache(_MOST_STRUCTURES)
        self._lock = threading.Lock()

    def specs(self, _roles: Roles) -> dict[str, Any]:
        return {}

    def axes(self, key: Hashable, _layout: Layout, leaves: Sequence[Any]) -> dict[int, Axes]:
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        lengths = [length for shape in shapes for length in shape]
        declared = [
            isinstance(leaf, Padded) and axis in leaf._axes
            for leaf, shape in zip(leaves, shapes, strict=True)
            for axis in range(len(shape))
        ]
        with self._lock:
            history = self._histories.setdefault((key, *map(len, shapes)), _History(lengths))
            names = iter(history.observe(lengths, declared))
        every = [tuple(next(names) for _ in shape) for shape in shapes]
        return {i: axes for i, axes in enumerate(every) if any(axes)}


class _History:
    """For each axis: its first length, whether it has changed, and which others always matched."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.first = lengths
        self.changed = [False] * len(lengths)
        self.classes = list(lengths)

    def observe(self, lengths: Sequence[int], declared: Sequence[bool]) -> list[str | None]:
        news = zip(self.changed, declared, lengths, self.first, strict=True)
        self.changed = [before or known or now != first for before, known, now, first in news]
        refined: dict[tuple[int, int], int] = {}
        pairs = zip(self.classes, lengths, strict=True)
        self.classes = [refined.setdefault(pair, len(refined)) for pair in pairs]
        names: dict[int, str] = {}
        return [
            names.setdefault(group, _name(len(names))) if changed else None
            for group, changed in zip(self.classes, self.changed, strict=True)
        ]


def _name(index: int) -> str:
    return _LETTERS[index] if index < len(_LETTERS) else f"n{index}"
