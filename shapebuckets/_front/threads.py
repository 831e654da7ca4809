"""Runs jobs side by side. `concurrent.futures` refuses work once the main thread has ended."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable

from .._jax import captured_contexts


def run_together(jobs: Iterable[Callable[[], object]], threads: int, name: str) -> None:
    """Run jobs on `threads` threads, the caller's included, all with the caller's JAX settings.

    No job starts after the first error.
    """
    waiting, errors, settings = collections.deque(jobs), [], captured_contexts()

    def work() -> None:
        try:
            with settings():
                for job in iter(take, None):
                    job()
        except BaseException as error:  # it is raised again in the caller
            errors.append(error)

    def take() -> Callable[[], object] | None:
        with lock:
            return waiting.popleft() if waiting and not errors else None

    lock, helpers = threading.Lock(), []
    for _ in range(min(threads, len(waiting)) - 1):
        helper = threading.Thread(target=contextvars.copy_context().run, args=[work], name=name)
        with contextlib.suppress(RuntimeError):  # some Pythons start no thread while they exit
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
