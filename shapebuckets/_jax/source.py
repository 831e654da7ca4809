"""Points messages at the user's code."""

import functools
import inspect
import itertools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from .._errors import INSIDE_LIBRARY

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_SITES = tuple({sysconfig.get_path(name) + "/" for name in ("purelib", "platlib")})
_PYTHON = (sysconfig.get_path("stdlib") + "/", "<frozen")
_COMMANDS = sysconfig.get_path("scripts") + "/"  # such as `pytest`, which starts a library
_SITE_FOLDER = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# A line in one of these only carries out what its caller wrote.
_FOUNDATIONS = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum")
_GENERATED = ("<string>", "<attrs generated")
_WORKER = "shapebuckets_service"

USER = "<user>"
BELOW = "<below>"
"""Python, JAX and this library, where no message should send anyone."""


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


class Place(NamedTuple):
    """A line of the user's."""

    file: str = ""
    line: int = 0
    function: str = ""
    """The function or method that the line is in."""

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def definition_of(function: Callable[..., Any]) -> Place:
    """It is empty for what has no code of its own, such as an object with `__call__`."""
    function = inspect.unwrap(function)
    while isinstance(function, functools.partial):
        function = inspect.unwrap(function.func)
    code = getattr(function, "__code__", None)
    return Place(code.co_filename, code.co_firstlineno, code.co_name) if code else Place()


class Caller(NamedTuple):
    """How the user's code led to what is running now."""

    place: Place
    library: str
    """The installed package that the line called, if it did not call JAX itself."""
    path: int
    """A hash of the calls from that line to here. It tells apart the operations of one line."""


def current_caller(start: FrameType | None = None, with_path: bool = True) -> Caller:
    """The innermost line that the user can edit; failing that, the innermost of any library.

    Generated code, such as a dataclass's `__init__`, has no line to edit. It counts only if nothing
    better called it, as under `python -c`. Nothing outside the worker's own code counts at all.
    """
    steps: list[object] = []
    library, installed, generated = "", None, None
    for frame in stack(start):
        code, file = frame.f_code, frame.f_code.co_filename
        owner = owner_of(file)
        if owner == BELOW:
            steps.append(with_path and (file, frame.f_lineno))
            continue
        if str(frame.f_globals.get("__package__")).partition(".")[0] == _WORKER:
            break
        if with_path:
            steps.append(next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None), 0))
        here = Place(file, frame.f_lineno or 0, code.co_qualname.rpartition("<locals>.")[2])
        if owner != USER:
            installed = installed or Caller(here, "", hash(tuple(steps)))
            library, generated = owner, None
        elif file.startswith(_GENERATED):
            generated = generated or Caller(here, library, hash(tuple(steps)))
        else:
            return Caller(here, library, hash(tuple(steps)))
    return generated or installed or Caller(Place(), "", 0)


def current_place() -> Place:
    return current_caller(with_path=False).place


def stack(start: FrameType | None = None) -> Iterator[FrameType]:
    """The frames outside `start`, or outside this one. Keep none: they hold the user's arrays."""
    frame = start or inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> str:
    """`USER`, `BELOW`, or the name of an installed library."""
    package = _installed_package(file)
    if package in _FOUNDATIONS or file.startswith(_PACKAGE):
        return BELOW
    return package or (BELOW if file.startswith((*_PYTHON, _COMMANDS)) else USER)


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
