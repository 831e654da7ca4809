"""The open `no_compiles` blocks, and what they do about a compile that is about to happen.

Code inside a block gets the error at once, in place of the compile. Any other thread may be doing
something unrelated, so it never gets the error: it compiles, and the block raises when it ends.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._errors import CompileForbiddenError
from .report import describe
from .sightings import Sighting


@dataclass(eq=False)
class _Block:
    unrelated: frozenset[threading.Thread]
    offence: str = ""
    """The first compile that was let through."""


_open: set[_Block] = set()
# A context variable also reaches asyncio's tasks, and the threads of `warmup` and `map`.
_entered: contextvars.ContextVar[tuple[_Block, ...]] = contextvars.ContextVar("blocks", default=())
_postponed: contextvars.ContextVar[list[str] | None]
_postponed = contextvars.ContextVar("postponed", default=None)


def compiles_are_forbidden() -> bool:
    """Whether the code that is running is inside `no_compiles()`."""
    return bool(_open) and any(block in _open for block in _entered.get())


@contextlib.contextmanager
def forbidden(all_threads: bool) -> Iterator[None]:
    block, outer = _Block(frozenset(() if all_threads else threading.enumerate())), _entered.get()
    _entered.set((*outer, block))
    _open.add(block)
    try:
        yield
    finally:
        _open.remove(block)
        _entered.set(outer)
    if block.offence:
        raise CompileForbiddenError(block.offence)


def check(sight: Callable[[], Sighting]) -> None:
    """Call it before each compile."""
    if compiles_are_forbidden():
        _refuse(f"a compile is needed inside no_compiles(), at {describe(sight())}")
        return
    for block in _open.copy():
        thread = threading.current_thread()
        if not (block.offence or thread in block.unrelated):
            what = describe(sight())
            block.offence = f"the thread {thread.name!r} compiled during no_compiles(), at {what}"


@contextlib.contextmanager
def raising_afterwards() -> Iterator[None]:
    """Let a forbidden compile in this block happen, and raise its error at the end."""
    messages: list[str] = []
    token = _postponed.set(messages)
    try:
        yield
    finally:
        _postponed.reset(token)
    if messages:
        _refuse(messages[0])


def _refuse(message: str) -> None:
    if (messages := _postponed.get()) is None:
        raise CompileForbiddenError(message)
    messages.append(message)
