"""The masking rules, a module for each family of primitives."""

from . import (
    control,
    elementwise,
    fourier,
    indexing,
    layout,
    linalg,
    ordering,
    random,
    reductions,
    slicing,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "fourier",
    "indexing",
    "layout",
    "linalg",
    "ordering",
    "random",
    "reductions",
    "slicing",
    "windows",
]
