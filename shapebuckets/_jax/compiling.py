"""Reads from the stack what JAX is compiling now. Its monitoring events give only a name.

Three of JAX's functions have the rest among their variables, so nothing is patched:

    _run_python_pjit   a call of a jitted function, or an eager operation, with its arguments
    _pjit_call_impl    the program that `grad` or `vmap` made of such a call
    from_hlo           any compile, even that of `f.lower(x).compile()`
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax._src import pjit
from jax._src.interpreters import pxla

from . import ArrayImpl, Aval, Jaxpr, jit_key, named_settings, open_jaxpr, versions
from .source import BELOW, Caller, Place, current_caller, owner_of, stack, user_line

_CALL = _PROGRAM = _MISS = _COMPILE = None
if not versions.REPORT.lacks:
    _CALL = pjit._run_python_pjit.__code__
    _PROGRAM = pjit._pjit_call_impl.__code__
    _MISS = next(c for c in pjit._cpp_pjit.__code__.co_consts if inspect.iscode(c))
    _COMPILE = pxla.UnloadedMeshExecutable.from_hlo.__code__

FROM_HOST = "asarray"
"""What to call the primitive `stage`, by which `jnp.asarray` takes in a NumPy array."""


def operation_name(name: str) -> str:
    """One of JAX's own functions, as a user would know it."""
    return FROM_HOST if name == "stage" else name.lstrip("_")


@dataclass
class Compiling:
    """It holds the user's objects, so it must not be kept."""

    name: str
    caller: Caller = field(init=False)
    definition: Place = field(default_factory=Place)
    """Where the function is defined. It is empty for an object that has `__call__`."""
    path: int = 0
    """A hash of JAX's own calls, which tells a function's backward pass from its forward one."""
    inputs: Mapping[str, Aval] = field(default_factory=dict)
    """Those of the program, which a transformation may have changed from the call's."""
    outputs: Sequence[Aval] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Those of the primitive, if the program is only one."""
    jaxpr: Jaxpr | None = None

    # The rest is known only while the call itself is on the stack.
    function: Any = None
    arrays: Mapping[str, Aval] = field(default_factory=dict)
    placements: Mapping[str, Any] = field(default_factory=dict)
    """The sharding of each array, or None if it is not committed to its devices."""
    trees: Mapping[str, Any] = field(default_factory=dict)
    static: Mapping[str, Any] = field(default_factory=dict)


def compiling_now(event_name: str) -> Compiling:
    found = Compiling(re.sub(r"^jit\((.*)\)$", r"\1", event_name))
    steps: list[tuple[str, str]] = []
    start, has_program = None, False
    for frame in stack() if versions.REPORT.is_on() else ():
        code = frame.f_code
        if owner_of(code.co_filename) != BELOW:
            break
        steps.append((code.co_filename, code.co_name))
        if code in (_COMPILE, _PROGRAM, _CALL) and not has_program:
            # Further in, the calls depend on who is asking, and when.
            start, steps = frame, []
        try:
            if code is _COMPILE:
                _read_compile(found, frame.f_locals)
            elif code is _PROGRAM and not has_program:
                _read_program(found, frame.f_locals)
                has_program = True
            elif code is _CALL and found.function is None and frame.f_back:
                program = frame.f_locals["p"].params
                if not has_program:
                    _read_program(found, program)
                    has_program = True
                if program["name"] == found.name:  # and not a function that it calls
                    _read_call(found, frame.f_locals, frame.f_back.f_locals["jit_info"])
        except (AttributeError, KeyError):
            continue  # a newer JAX has renamed a variable: the row says less, and the program runs
    found.caller, found.path = current_caller(start), hash(tuple(steps))
    return found


def called_now() -> tuple[Compiling, Jaxpr | None]:
    """Only the function of the innermost call, and its caller. It is quicker than `compiling_now`.

    If a transformation has made a program of the call, that comes with it.
    """
    found, transformed = Compiling(""), None
    for frame in stack() if versions.REPORT.is_on() else ():
        code = frame.f_code
        with contextlib.suppress(AttributeError, KeyError):  # as in `compiling_now`
            if code is _PROGRAM and transformed is None:
                transformed, found.name = frame.f_locals["jaxpr"], frame.f_locals["name"]
                found.definition = defined_at(open_jaxpr(transformed)[0])
            elif code is _MISS:
                function, options = frame.f_locals["fun"], frame.f_locals["jit_info"]
                definition = _place_in(options.fun_sourceinfo)
                name = str(getattr(function, "__name__", definition.function))
                if transformed is None or definition == found.definition:
                    found.name = found.name or name
                    found.function, found.definition = function, definition
        if code is _MISS or owner_of(code.co_filename) != BELOW:
            break
    found.caller = current_caller(with_path=False)
    return found, transformed


def outermost_jit() -> tuple[str, str, Hashable] | None:
    """For a `jit` that is being traced to be run: its function, its caller's line, its shapes."""
    calls = [frame for frame in stack() if frame.f_code is _MISS]
    if not calls:
        return None
    variables = calls[-1].f_locals
    leaves = jax.tree.leaves((variables["args"], variables["kwargs"]))
    shapes = tuple(x if type(x) is int else getattr(x, "shape", ()) for x in leaves)
    callers = ((frame.f_code.co_filename, frame.f_lineno) for frame in stack(calls[-1]))
    return variables["jit_info"].fun_sourceinfo, user_line(callers), shapes


def _read_compile(found: Compiling, variables: Mapping[str, Any]) -> None:
    arguments = variables["all_args_info"]
    found.definition = defined_at(arguments)
    found.inputs = _named(arguments.debug_info.arg_names, arguments.in_avals)
    found.outputs = variables["global_out_avals"]


def _read_program(found: Compiling, variables: Mapping[str, Any]) -> None:
    closed = variables["jaxpr"]
    jaxpr, _ = open_jaxpr(closed)
    found.name, found.definition = variables["name"], defined_at(jaxpr)
    found.inputs = _named(jaxpr.debug_info.arg_names, closed.in_avals)
    found.jaxpr, found.outputs = closed, closed.out_avals
    found.parameters = jaxpr.eqns[0].params if len(jaxpr.eqns) == 1 else {}


def _read_call(found: Compiling, variables: Mapping[str, Any], options: Any) -> None:
    call, args, kwargs = variables["p"], variables["args"], variables["kwargs"]
    found.function = variables["fun"]
    found.arrays = _named(call.arg_names, call.in_avals)
    values = [*variables["args_flat"]][len(call.consts) :]
    found.placements = {
        name: x.sharding if type(x) is ArrayImpl and x.committed else None
        for name, x in zip(found.arrays, values, strict=False)
    }
    names = positional_names(options.fun_signature, len(args))
    numbers = {i % len(args) for i in options.static_argnums if -len(args) <= i < len(args)}
    static = {names[i]: args[i] for i in sorted(numbers)}
    found.static = static | {
        name: kwargs[name] for name in options.static_argnames if name in kwargs
    }
    traced = [name for name in (*names, *sorted(kwargs)) if name not in found.static]
    trees = [tree for part in call.in_tree.children() for tree in part.children()]
    found.trees = dict(zip(traced, trees, strict=True)) if len(traced) == len(trees) else {}


def positional_names(signature: inspect.Signature | None, count: int) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind == each.VAR_POSITIONAL), "args")
    return [*named[:count], *(f"{rest}[{i}]" for i in range(count - len(named)))]


def _named(names: Sequence[str] | None, avals: Sequence[Aval]) -> dict[str, Aval]:
    """A transformation leaves some of a program's inputs with no name, or all of them."""
    known = names if names and len(names) == len(avals) else [""] * len(avals)
    pairs = enumerate(zip(known, avals, strict=True), 1)
    return {name or f"input {i}": aval for i, (name, aval) in pairs}


def defined_at(jaxpr: Jaxpr) -> Place:
    """The function that a jaxpr was traced from."""
    return _place_in(jaxpr.debug_info.func_src_info)


@functools.lru_cache(maxsize=256)
def _place_in(source_info: str | None) -> Place:
    parts = re.fullmatch(r"(\S+) at (.*):(\d+)", source_info or "")
    return Place(parts[2], int(parts[3]), parts[1]) if parts else Place()


def settings() -> dict[str, Any]:
    """Those that JAX keeps a separate executable for, such as `jax_enable_x64`."""
    return named_settings(jit_key())
