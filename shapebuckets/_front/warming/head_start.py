"""Warms the first buckets while the later ones are still being traced.

Tracing holds the GIL and XLA does not, so the two can overlap. After a restart they take about
equally long.
"""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future

from ..._jax import captured_contexts


class HeadStart:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Future[bool], Callable[[], bool]] | None]
        self._waiting = queue.SimpleQueue()
        self._jobs: dict[Hashable, Future[bool]] = {}
        self._helper: threading.Thread | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A job that has not begun by the end of this block never does."""
        try:
            yield
        finally:
            for future in self._jobs.values():
                future.cancel()
            self._waiting.put(None)

    def offer(self, key: Hashable, job: Callable[[], bool]) -> None:
        if key not in self._jobs:
            self._waiting.put((self._jobs.setdefault(key, Future()), job))
        if self._helper is None:
            run, arguments = contextvars.copy_context().run, (self._work, captured_contexts())
            self._helper = threading.Thread(target=run, args=arguments, name="shapebuckets-warmup")
            with contextlib.suppress(RuntimeError):  # some Pythons start no thread while they exit
                self._helper.start()

    def has_done(self, key: Hashable) -> bool:
        """Call after `running()` ends. It waits for a job that has begun, and raises its error."""
        future = self._jobs.get(key)
        return future is not None and not future.cancelled() and future.result()

    def _work(self, settings: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        with settings():
            for future, job in iter(self._waiting.get, None):
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(job())
                    except BaseException as error:  # it is raised again in `has_done`
                        future.set_exception(error)
