"""Points messages at the user's code."""

import inspect
import linecache
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def user_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """Describe the innermost of (file, line) pairs, preferring code that the user can edit."""
    outside = [(file, line or 0) for file, line in frames if not file.startswith(_PACKAGE)]
    editable = [frame for frame in outside if not frame[0].startswith((*_INSTALLED, "<frozen"))]
    for file, line in editable or [frame for frame in outside if "/jax/_src/" not in frame[0]]:
        code = linecache.getline(file, line).strip()
        return f"{file}:{line} (`{code}`)" if code else f"{file}:{line}"
    return ""


def raised_at(error: BaseException) -> str:
    frames = [*traceback.walk_tb(error.__traceback__)][::-1]
    return user_line((frame.f_code.co_filename, line) for frame, line in frames)


def caller_level() -> int:
    """The `stacklevel` at which a warning from the calling function names the user's line."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return level


def standing_for(function: Callable[..., Any], wrapper: F) -> F:
    """Make JAX's errors and profiles name `function`, and its file, in place of `wrapper`."""
    vars(wrapper).update(__signature__=inspect.signature(wrapper), __wrapped__=function)
    return wrapper
