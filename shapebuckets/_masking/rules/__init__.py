"""The masking rules, a module for each family of primitives."""

from . import (
    callbacks,
    control,
    elementwise,
    fourier,
    indexing,
    layout,
    linalg,
    loops,
    ordering,
    random,
    reductions,
    slicing,
    windows,
)

__all__ = [
    "callbacks",
    "control",
    "elementwise",
    "fourier",
    "indexing",
    "layout",
    "linalg",
    "loops",
    "ordering",
    "random",
    "reductions",
    "slicing",
    "windows",
]
