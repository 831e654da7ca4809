"""Who is asking about a symbolic size.

JAX compares, hashes and prints shapes all the time, and its program is the same whatever it
hears. Anyone else may branch on the answer. An unlisted caller is always treated as one who does,
so a gap in these tables costs a compile and never an answer.
"""

import dis
import inspect
import sys
import traceback
from types import FrameType

from .source import user_line

_RELAYS = (
    "abc.",
    "jax._src.tree.",
    "jax._src.tree_util.",
    "numpy.",
    f"{__name__}.",
    "shapebuckets._tracing.session.",
    "shapebuckets._tracing.symbols.",
)

# They hash and print sizes only to cache work, to check that shapes agree and to word errors.
_SHAPE_CHECKERS = (
    "chex.",
    "einops.",
    "equinox.",
    "flax.",
    "haiku.",
    "jaxtyping.",
    "numpyro.",
    "optax.",
)

# Told that two sizes differ, these take their general path or raise.
_STRUCTURAL_MODULES = tuple(
    f"jax._src.{name}."
    for name in (
        "ad_util",
        "api",
        "custom_derivatives",
        "interpreters",
        "lax.control_flow.common",
        "lax.convolution",
        "lax.lax",
        "lax.slicing",
        "lax.utils",
        "lax.windowed_reductions",
        "pjit",
        "util",
    )
)
_STRUCTURAL_FUNCTIONS = ("definitely_equal", "typecompat", "typematch")
# `resize` skips an axis that keeps its size, where its general path would spread a NaN.
_SHORTCUT_MODULES = ("jax._src.image.",)

# JAX keeps a symbolic size in a shape only if it is not an int, but indexes only with an int.
_INDEXING_MODULE = "jax._src.numpy.indexing."

# Hash tables, which compare whatever keys happen to collide.
_CACHE_FUNCTIONS = ("ShapedArray.", "Static.__eq__")


def _frame() -> FrameType:
    frame = sys._getframe(2)
    while _module(frame).startswith(_RELAYS) and frame.f_back:
        frame = frame.f_back
    return frame


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def function() -> str:
    return _frame().f_code.co_name


def is_jax() -> bool:
    return _module(_frame()).startswith(("jax.", "jaxlib.", "shapebuckets."))


def may_see_a_symbol() -> bool:
    """Whether `isinstance` should show a size as it is, and not as the number it stands for."""
    return is_jax() and _module(_frame()) != _INDEXING_MODULE


def only_checks_shapes() -> bool:
    return is_jax() or _module(_frame()).startswith(_SHAPE_CHECKERS)


def is_structural() -> bool:
    frame = _frame()
    if _is_in(frame, _STRUCTURAL_FUNCTIONS):
        return not (frame.f_back and _module(frame.f_back).startswith(_SHORTCUT_MODULES))
    return _module(frame).startswith(_STRUCTURAL_MODULES)


def is_cache() -> bool:
    return _is_in(_frame(), _CACHE_FUNCTIONS)


def call_into_jax() -> FrameType:
    """The frame of the JAX function that other code called, and that is now asking."""
    frame = _frame()
    while frame.f_back and _module(frame.f_back).startswith("jax."):
        frame = frame.f_back
    return frame


def raised(frame: FrameType) -> bool:
    """Whether a call that is over ended in an exception."""
    code = frame.f_code
    returned = dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN")
    return not returned and not code.co_flags & inspect.CO_GENERATOR


def _is_in(frame: FrameType, functions: tuple[str, ...]) -> bool:
    return _module(frame).startswith("jax._src.") and frame.f_code.co_qualname.startswith(functions)


def source() -> str:
    stack = traceback.walk_stack(sys._getframe(1))
    return user_line((frame.f_code.co_filename, line) for frame, line in stack)
