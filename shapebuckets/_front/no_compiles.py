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

    The error names the line, what changed and what to do. It comes in place of the compile, so
    the same call works once the block has ended. That holds in the block's asyncio tasks, `warmup`
    and `map` too. A compile during a bucketed function's trace raises when the trace ends. One in
    the background, for `on_miss="borrow"` or `Adaptive`, raises as the block ends, which waits.

    Another thread is never interrupted. If it compiles, and it was started while the block was
    open, the block raises as it ends. With `all_threads`, that holds for older threads too, such
    as those of a pool that is already running.
    """
    background.wait()  # earlier calls asked for those compiles
    with forbidden(all_threads):
        yield
        background.wait()
