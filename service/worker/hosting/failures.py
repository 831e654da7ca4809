"""Turns a model's exception into a line for the log, and a message that is safe for a client."""

import inspect
import logging
import traceback
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import numpy as np

import shapebuckets as sb
from shapebuckets.hosting import StateChangedError, StrayCompileError, user_line

from ...errors import BadRequest, Refusal

_log = logging.getLogger(__name__)
_WORKER = str(Path(__file__).parents[1])


def raised_at(error: BaseException) -> str:
    """The model's line, if it has one. The worker's own lines would only mislead."""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    return user_line(frame for frame in reversed(frames) if not frame[0].startswith(_WORKER))


def is_the_models(line: str) -> bool:
    return bool(line) and not line.startswith(_WORKER)


def defined_at(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return user_line([(code.co_filename, code.co_firstlineno)] if code else [])


def one_line(error: BaseException) -> str:
    source = raised_at(error)
    summary = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}({summary!r})" + f" at {source}" * bool(source)


def as_refusal(model: str, error: BaseException, inputs: Mapping[str, np.ndarray]) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, sb.SizeError):
        return BadRequest(str(error))
    if type(error) is sb.CompileForbiddenError:
        return BadRequest(
            "this input would need a compile of its own, which a ready worker never does: "
            "it is empty or makes a size 0, or the model rejects its shape or was not warmed for it"
        )
    _log.error("%s failed: %s", model, one_line(error))
    if isinstance(error, StateChangedError):
        return Refusal(
            HTTPStatus.INTERNAL_SERVER_ERROR,
            f"model {model!r} would have to compile, because its own state has changed; "
            "see the worker's log",
        )
    if isinstance(error, StrayCompileError):
        return BadRequest(
            "this input would make the model compile outside its bucketed functions, at a line "
            "that its warm-up did not reach; the worker's log has the line"
        )
    if empty := [name for name, array in inputs.items() if not array.size]:
        return BadRequest(
            f"input {empty[0]!r} is empty, and the model raised {type(error).__name__}"
        )
    is_out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
    cause = "ran out of memory" if is_out_of_memory else f"raised {type(error).__name__}"
    return Refusal(
        HTTPStatus.INTERNAL_SERVER_ERROR, f"model {model!r} {cause}; see the worker's log"
    )
