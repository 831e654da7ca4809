"""Tells a warm-up from traffic. Its calls are not counted, and its compiles are not lost time."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class _Block:
    is_open: bool


# A context variable also reaches the threads of `warmup`.
_block: contextvars.ContextVar[_Block | None] = contextvars.ContextVar("warm-up", default=None)


def is_warming_up() -> bool:
    block = _block.get()
    return block is not None and block.is_open


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    token = _block.set(block := _Block(is_open=True))
    try:
        yield
    finally:
        block.is_open = False  # a thread that began in it may keep a copy of the context for ever
        _block.reset(token)
