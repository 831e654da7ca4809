"""Who is asking about a symbolic size.

JAX compares and hashes shapes all the time, and mostly builds the same program whatever it hears.
The functions that are known to do so are named here. Any other may branch on the answer, so its
comparison leaves a guard and its hash refuses the trace: a gap in these tables costs time, and
never an answer. Code is recognised by where its file is, since anyone may choose a module's name.
"""

import abc
import collections
import dataclasses
import dis
import enum
import functools
import importlib.metadata
import inspect
import os
import reprlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType

import jax
import numpy as np

from .source import user_line

JAX_PACKAGES = ("jax", "jaxlib")

# Told that two sizes differ, these take their general path or raise.
_GENERAL_IF_UNEQUAL = frozenset(
    [
        *("definitely_equal", "typecompat", "typematch"),
        *("broadcast_in_dim", "_tile_abstract_eval", "_tile_sharding_rule"),
        *("_conv_general_dilated_batch_rule", "_conv_general_dilated_transpose_rhs"),
        "_get_sharding_for_varying_out_shape",
    ]
)
# `resize` skips an axis that keeps its size, where its general path would spread a NaN.
_SHORTCUTS = ("jax/_src/image/scale.py",)

# These hash sizes to cache their work, and compare whatever keys happen to collide.
_CACHES = frozenset(
    [
        *("ShapedArray", "HashableWrapper", "FTStatic"),
        *("cache", "broadcast_shapes", "_infer_params", "_trace_for_jit"),
        "Sharding.shard_shape",
        "DynamicJaxprTrace.default_process_primitive",
    ]
)
# These hand a size to a `jit` of their own as a static argument, which only its cache looks at.
_STATIC_SIZES = frozenset(["linspace", *(name for name in dir(jax.random) if name.islower())])
_FILES_WITH_STATIC_SIZES = ("jax/_src/random", "jax/_src/numpy/array_creation.py")
# These put sizes in a set, and raise unless it has one member.
_AGREEMENT_CHECKS = frozenset(
    [
        *("_infer_scan_length", "_mapped_axis_size", "expand_dims_batcher"),
        *("_stack_shape_rule", "_random_gamma_sharding_rule"),
        *("lexsort", "_lexsort_tuple"),
    ]
)
# Caches and checks of those kinds in other libraries, with the file that each is installed as.
_LIBRARY_CHECKS = {
    "_apply_recipe": "einops/einops.py",
    "scan.<locals>.inner": "flax/core/lift.py",
    "vmap.<locals>.inner": "flax/core/lift.py",
}
# These print a callable, with the arrays in it, to label a jaxpr.
_NAMERS = frozenset(["fun_sourceinfo", "fun_name"])

_IDIOMS = {
    "_iter": "iteration",
    "_unstack_weak_type_rule": "iteration",
    "_infer_scan_length": "scan(length=n)",
}

# Code that only passes a question on. What matters is who called it.
_RELAY_FILES = (
    *("jax/_src/tree.py", "jax/_src/tree_util.py"),
    "shapebuckets/_jax/hooks.py",
    *("shapebuckets/_jax/patches.py", "shapebuckets/_jax/callers.py"),
    *("shapebuckets/_program/symbolic/session.py", "shapebuckets/_program/symbolic/symbols.py"),
)
_STANDARD_RELAYS = tuple(each.__file__ for each in (abc, collections, dataclasses, reprlib))
_RELAY_METHODS = ("__eq__", "__ne__", "__hash__", "__repr__", "__str__", "__format__")
_RELAYS_IN_JAX = (*_RELAY_METHODS, "str_short", "str_short_aval", "_get_shape_sharding_str")

# JAX keeps a symbolic size in a shape only if it is not an int, but indexes only with an int.
_INDEXING_FILE = "jax/_src/numpy/indexing.py"
_JAXPR_READERS = tuple(f"shapebuckets/{name}/" for name in ("_jax", "_masking", "_program"))


class _Owner(enum.Enum):
    JAX = enum.auto()
    SHAPEBUCKETS = enum.auto()
    RELAY = enum.auto()
    OTHER = enum.auto()


def _folder(package: ModuleType) -> Path:
    return Path(package.__path__[0])


_FOLDERS = {
    _folder(jax): ("jax", _Owner.JAX),
    _folder(np): ("numpy", _Owner.RELAY),
    Path(__file__).parent.parent: ("shapebuckets", _Owner.SHAPEBUCKETS),
}


@functools.lru_cache(maxsize=4096)
def _locate(file: str) -> tuple[_Owner, str]:
    """Whose file this is, and its path from its package down."""
    for folder, (package, owner) in _FOLDERS.items():
        if Path(file).is_relative_to(folder):
            path = f"{package}/{Path(file).relative_to(folder).as_posix()}"
            return _Owner.RELAY if path in _RELAY_FILES else owner, path
    return _Owner.RELAY if file in _STANDARD_RELAYS else _Owner.OTHER, ""


def _file(frame: FrameType) -> str:
    """From the globals, because a dataclass's generated methods name no file of their own."""
    return str(frame.f_globals.get("__file__"))


def _owner(frame: FrameType) -> _Owner:
    return _locate(_file(frame))[0]


def _path(frame: FrameType) -> str:
    return _locate(_file(frame))[1]


def _outermost_name(frame: FrameType) -> str:
    """The function or method that a frame's code is written in, be it in a comprehension."""
    return frame.f_code.co_qualname.partition(".<locals>")[0]


def _is_relay(frame: FrameType) -> bool:
    if (owner := _owner(frame)) is not _Owner.JAX:
        return owner is _Owner.RELAY
    is_generated = frame.f_code.co_name in _RELAY_METHODS
    return is_generated or _outermost_name(frame).rpartition(".")[2] in _RELAYS_IN_JAX


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _asker() -> FrameType:
    frame = sys._getframe(2)
    while _is_relay(frame) and frame.f_back:
        frame = frame.f_back
    return frame


def _is_in(frame: FrameType, names: frozenset[str]) -> bool:
    """Whether this is one of JAX's named functions, or a method of one of its named classes."""
    name = _outermost_name(frame)
    return (name in names or name.partition(".")[0] in names) and _owner(frame) is _Owner.JAX


def idiom() -> str | None:
    """What the user wrote, if the JAX function that needs a real int shows that."""
    return _IDIOMS.get(_asker().f_code.co_name)


def is_jax() -> bool:
    """Whether JAX or this library asks. Both know that a size may be symbolic."""
    return _owner(_asker()) is not _Owner.OTHER


def may_see_a_symbol() -> bool:
    """Whether `isinstance` should show a size as it is, and not as the number it stands for."""
    frame = _asker()
    return _owner(frame) is not _Owner.OTHER and _path(frame) != _INDEXING_FILE


def is_general_if_unequal() -> bool:
    frame = _asker()
    if _is_in(frame, frozenset(["nonzero"])):  # with no `size`, a hook makes its result
        return frame.f_locals.get("size") is None
    return _is_in(frame, _GENERAL_IF_UNEQUAL) and _path(frame.f_back or frame) not in _SHORTCUTS


def is_cache() -> bool:
    """Whether one of JAX's caches is looking up a key.

    Beside the named ones, that is what it means when JAX reaches a size through the `__hash__` or
    `__eq__` of an object of its own, such as a `vmap`'s axis, without having written `==`.
    """
    frame = _asker()
    if _owner(frame) is not _Owner.JAX:
        return False
    if _is_in(frame, _STATIC_SIZES) and _path(frame).startswith(_FILES_WITH_STATIC_SIZES):
        return not _is_comparing(frame)
    innermost = next(each for each in _outwards(sys._getframe(1)) if _owner(each) is _Owner.JAX)
    return _is_in(frame, _CACHES) or (innermost is not frame and not _is_comparing(frame))


def is_ours() -> bool:
    return _owner(_asker()) is _Owner.SHAPEBUCKETS


def only_words_a_message() -> bool:
    """JAX prints sizes in its errors, and in the name that it gives to a callable object."""
    return is_jax() or any(_is_in(frame, _NAMERS) for frame in _outwards(_asker()))


def checks_agreement() -> bool:
    frame = _asker()
    if path := _LIBRARY_CHECKS.get(frame.f_code.co_qualname):
        return _is_installed_as(_file(frame), path)
    return _is_in(frame, _AGREEMENT_CHECKS)


@functools.lru_cache(maxsize=64)
def _is_installed_as(file: str, path: str) -> bool:
    try:
        installed = importlib.metadata.distribution(path.partition("/")[0]).locate_file(path)
    except importlib.metadata.PackageNotFoundError:
        return False
    return os.path.realpath(file) == os.path.realpath(str(installed))


def reads_a_finished_trace() -> bool:
    """Whether this library is at work on a jaxpr, whose sizes stay symbolic after its trace."""
    is_direct = True
    for frame in _outwards(_asker()):
        if _owner(frame) is _Owner.SHAPEBUCKETS:
            return is_direct or _path(frame).startswith(_JAXPR_READERS)
        is_direct = is_direct and _owner(frame) is not _Owner.OTHER
    return False


def may_be_a_jax_cache() -> bool:
    """Whether JAX hashes or compares by a call, as its caches do, and not by writing `==`.

    A cache also reaches a size through the `__eq__` of a user's class, in a static argument.
    """
    for frame in _outwards(_asker()):
        if frame.f_code.co_name not in _RELAY_METHODS and not _is_relay(frame):
            return _owner(frame) is _Owner.JAX and not _is_comparing(frame)
    return False


def call_into_jax() -> FrameType:
    """The frame of the JAX function that other code called, and that is now asking."""
    frame = _asker()
    while _owner(frame) is _Owner.JAX and frame.f_back and _path(frame.f_back).startswith("jax/"):
        frame = frame.f_back
    return frame


def raised(frame: FrameType) -> bool:
    """Whether a call that is over ended in an exception."""
    returned = _instruction(frame).startswith("RETURN")
    return not returned and not frame.f_code.co_flags & inspect.CO_GENERATOR


def _is_comparing(frame: FrameType) -> bool:
    """Whether the frame has written `==`, and is not calling a cache that compares its keys.

    JAX's caches are in C++ and have no frame, so only the caller's instruction tells. No one answer
    suits both. `linspace` must hear that its `num == 1`, even from a symbol that has outlived its
    trace, which no check of programs covers. A cache must not take that symbol for the int 1.
    """
    return _instruction(frame) == "COMPARE_OP"


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def source() -> str:
    stack = traceback.walk_stack(sys._getframe(1))
    return user_line((frame.f_code.co_filename, line) for frame, line in stack)
