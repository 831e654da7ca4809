"""Notes which Python code runs during a trace, other than JAX's and ours."""

import contextlib
import cProfile
import datetime
import enum
import functools
import gc
import io
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from jax._src.interpreters import partial_eval

from .interrupts import is_a_handler
from .source import BELOW, current_line, owner_of

_TRUSTED_PACKAGES = ("jax", "jaxlib", "ml_dtypes", "opt_einsum", __name__.partition(".")[0])
# These only write. Their clocks and caches do not reach a program.
_OUTPUT_MODULES = ("logging", "warnings")
_MODULES_THAT_LOOK_OUTSIDE = ("_io", "_socket", "io", "nt", "posix", "select", "time")
_HARMLESS_FUNCTIONS = ("fspath", "sleep")
_OTHERS_THAT_LOOK_OUTSIDE = ("input", "start_joinable_thread", "start_new_thread")


class _Role(enum.Enum):
    IGNORED = enum.auto()
    OUTPUT = enum.auto()
    """Ignored too, but for the fact that watched code has called it."""
    LISTENERS = enum.auto()
    """It tells the listeners of `jax.monitoring` about the trace. They are no part of it."""
    HELPER = enum.auto()
    """Python's own library and NumPy, which matter only when watched code has called them.

    Their globals are caches, so only what they read of their arguments counts.
    """
    WATCHED = enum.auto()
    REFLECTING = enum.auto()
    """Watched code that computes the name of an attribute, as `getattr(x, name)` does."""


_UNWATCHED = (_Role.IGNORED, _Role.OUTPUT, _Role.LISTENERS)


def is_trusted(module: object) -> bool:
    """Whether it is JAX's or ours. The settings of both are part of a call's signature."""
    return str(module).partition(".")[0] in _TRUSTED_PACKAGES


class UnknownCode(BaseException):
    """Raised before the first line of such code. No `except Exception` of the user's stops it."""


class Watch:
    """What has run in the blocks of `running`."""

    def __init__(
        self, reflects: Callable[[CodeType], bool], only: Container[int] | None = None
    ) -> None:
        """With `only`, the `id`s of some code, any other watched code raises `UnknownCode`."""
        self._only = only
        self.code: list[tuple[CodeType, dict[str, Any]]] = []
        """Each piece of code with its globals, which are empty for a helper."""
        self.reflected_on: set[int] = set()
        """The `id`s of the objects that reflecting code had at hand."""
        self.imported: set[str] = set()
        """The names of the modules that a function returned."""
        self.is_complete = True
        """False if the code read a clock or a file, or ran where it could not be watched."""
        self.has_output = False
        """Whether the code printed, wrote or logged, or whether anything gave a warning."""
        self.output_at = self.input_at = ""
        """For the report: the first line that did so, and the first that looked outside."""
        self._reflects = reflects
        self._roles: dict[int, tuple[_Role, CodeType]] = {}  # by `id`, since code is slow to hash

    @property
    def has_traced(self) -> bool:
        """Whether JAX traced a function, and did not just find its trace in a cache."""
        return id(partial_eval.DynamicJaxprTrace.__init__.__code__) in self._roles

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        outer, note = sys.getprofile(), self._noter()
        # `cProfile` can be resumed afterwards. Any other profiler keeps its place.
        resume = outer.enable if isinstance(outer, cProfile.Profile) else None
        is_free = outer is None or resume
        if is_free:
            sys.setprofile(note)
        try:
            yield
        finally:
            self.is_complete &= sys.getprofile() is note
            if is_free:
                sys.setprofile(None)
            if resume:
                resume()

    def _noter(self) -> Callable[[FrameType, str, Any], None]:
        roles, ignored, reflecting = self._roles, _Role.IGNORED, _Role.REFLECTING
        warn = warnings.warn

        def note(frame: FrameType, event: str, argument: Any) -> None:
            """It runs at every call and return, mostly within JAX, so that case comes first."""
            known = roles.get(id(frame.f_code))
            if known and known[0] is ignored and argument is not warn:
                return
            role = self._role(frame)
            if event == "c_call" and _is_output(argument):
                self._note_output(argument is warn or self._is_needed(frame))
            elif event == "call" and role is _Role.LISTENERS:
                self._note_output(self._is_needed(frame.f_back))
                sys.setprofile(functools.partial(resume_after, frame))
            elif event == "call" and role is _Role.OUTPUT:
                self._note_output(self._is_needed(frame.f_back))
            if role in _UNWATCHED:
                return
            if role is _Role.HELPER and event in ("call", "c_call") and self._is_needed(frame):
                role = self._watch(frame)
            if event == "c_call" and _looks_outside(argument) and self._is_needed(frame):
                self.is_complete, self.input_at = False, self.input_at or current_line()
            elif role is reflecting and (event == "return" or argument is getattr):
                self.reflected_on.update(map(id, frame.f_locals.values()))
            if event == "return":
                if type(argument) is ModuleType:  # as from `importlib.import_module`
                    self.imported.add(argument.__name__)
                if frame.f_back and self._role(frame.f_back) is reflecting:
                    self.reflected_on.add(id(argument))

        def resume_after(skipped: FrameType, frame: FrameType, event: str, _argument: Any) -> None:
            if event == "return" and frame is skipped:
                sys.setprofile(note)

        return note

    def _note_output(self, is_output: bool) -> None:
        if is_output and not self.has_output:
            self.has_output, self.output_at = True, current_line()

    def _role(self, frame: FrameType) -> _Role:
        if known := self._roles.get(id(frame.f_code)):
            return known[0]
        module = frame.f_globals.get("__name__")
        is_below = owner_of(frame.f_code.co_filename) == BELOW
        is_output = is_below and str(module).startswith(_OUTPUT_MODULES)
        if module == "jax._src.monitoring":
            role = _Role.LISTENERS
        elif is_output:
            role = _Role.OUTPUT
        elif is_trusted(module) or _times_the_collector(frame.f_code) or _makes_a_tuple(module):
            role = _Role.IGNORED
        elif is_below:
            role = _Role.HELPER
        else:
            return self._watch(frame)
        self._roles[id(frame.f_code)] = role, frame.f_code
        return role

    def _watch(self, frame: FrameType) -> _Role:
        code, is_helper = frame.f_code, owner_of(frame.f_code.co_filename) == BELOW
        is_unknown = self._only is not None and id(code) not in self._only and not is_helper
        if is_unknown and not is_a_handler(frame):
            raise UnknownCode
        role = _Role.REFLECTING if self._reflects(code) else _Role.WATCHED
        self._roles[id(code)] = role, code
        self.code.append((code, {} if is_helper else frame.f_globals))
        return role

    def _is_needed(self, frame: FrameType | None) -> bool:
        """Whether it runs for watched code. JAX reads clocks too, and Python's caches."""
        while frame and owner_of(frame.f_code.co_filename) == BELOW:
            if self._role(frame) in _UNWATCHED:
                return False
            frame = frame.f_back
        return frame is not None and self._role(frame) not in _UNWATCHED


def _makes_a_tuple(module: object) -> bool:
    """A named tuple's constructor is generated, so it has no file to say whose it is."""
    return str(module).startswith("namedtuple_")


def _times_the_collector(code: CodeType) -> bool:
    """Monitoring tools read a clock at each garbage collection, which any trace may set off."""
    return any(getattr(each, "__code__", None) is code for each in gc.callbacks)


def is_input_or_output(function: Any) -> bool:
    """For a built-in function."""
    return _is_output(function) or _looks_outside(function)


def _is_output(function: Any) -> bool:
    return function in (print, warnings.warn) or isinstance(function.__self__, io.IOBase)


def _looks_outside(function: Any) -> bool:
    """For a built-in function: whether it reads a clock, a file or a socket, or starts a thread."""
    if function.__module__ in _MODULES_THAT_LOOK_OUTSIDE:
        return function.__name__ not in _HARMLESS_FUNCTIONS
    owner = function.__self__
    is_a_clock = owner is datetime.datetime or owner is datetime.date
    return is_a_clock or function.__name__ in _OTHERS_THAT_LOOK_OUTSIDE
