"""`sb.no_compiles()`."""

import contextlib
from collections.abc import Iterator

from .._engine.compiling import background
from .._observe.forbidding import forbidden


@contextlib.contextmanager
def no_compiles(*, all_threads: bool = False) -> Iterator[None]:
    """Raise `CompileForbiddenError` at any compile in this block, bucketed or not.

        step(first_batch)
        with sb.no_compiles():
            step(second_batch)

    The error names the line, what changed and what to do. It is raised in place of the compile, so
    the same call works once the block has ended. The block also covers its asyncio tasks, `warmup`
    and `map`. A compile during a bucketed function's trace raises when the trace ends. The block
    waits for background compiles, from `on_miss="borrow"` or `Adaptive`, and raises for them as it
    ends.

    Another thread is never interrupted. If it compiles, and it was started while the block was
    open, the block raises as it ends. With `all_threads`, that holds for older threads too, such
    as those of a pool that is already running.
    """
    background.wait()  # let compiles that earlier calls began finish outside the block
    with forbidden(all_threads):
        yield
        background.wait()
