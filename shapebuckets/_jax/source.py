"""Points messages at the user's code."""

import inspect
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from .._errors import INSIDE_LIBRARY

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_SITES = tuple({sysconfig.get_path(name) + "/" for name in ("purelib", "platlib")})
_PYTHON = (sysconfig.get_path("stdlib") + "/", "<frozen")
_SITE_FOLDER = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# A line in one of these only carries out what its caller wrote.
_FOUNDATIONS = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum")


def user_line(frames: Iterable[tuple[str, int | None]]) -> str:
    """Describe where something happened, given (file, line) pairs with the innermost first.

    That is the innermost line that the user can edit and, if that line called a library which
    did it, the library's line after it.
    """
    outside = [(file, line or 0) for file, line in frames if not file.startswith(_PACKAGE)]
    in_library = ""
    for file, line in outside:
        package = _installed_package(file)
        if not package and not file.startswith(_PYTHON):
            return _describe(file, line) + in_library
        if package and package not in _FOUNDATIONS and not in_library:
            in_library = INSIDE_LIBRARY.format(package) + _describe(file, line)
    return next((_describe(*frame) for frame in outside if "/jax/_src/" not in frame[0]), "")


def _installed_package(file: str) -> str:
    folder = _SITE_FOLDER.match(file)
    site = folder[0] if folder else next(filter(file.startswith, _SITES), "")
    return Path(file.removeprefix(site)).parts[0].removesuffix(".py") if site else ""


def _describe(file: str, line: int) -> str:
    code = linecache.getline(file, line).strip()
    return f"{file}:{line} (`{code}`)" if code else f"{file}:{line}"


def raised_at(error: BaseException) -> str:
    frames = [*traceback.walk_tb(error.__traceback__)][::-1]
    return user_line((frame.f_code.co_filename, line) for frame, line in frames)


def current_line() -> str:
    frames = traceback.walk_stack(inspect.currentframe())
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


def raised_by_control_flow(error: BaseException) -> bool:
    """Whether `scan`, `while_loop` or `cond` raised this itself, about what its body returned."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    cause = error.__cause__
    if "/jax/_src/lax/control_flow/" in innermost.f_code.co_filename:
        return True
    return bool(cause and cause.__traceback__ and raised_by_control_flow(cause))
