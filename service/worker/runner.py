"""One model's queue, and the thread that runs its requests in batches."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus

from ..errors import ClientGone, Refusal
from . import logs
from .failures import as_refusal
from .hosted import HostedModel, Tensors
from .metrics import ModelMetrics
from .settings import Settings


@dataclass(eq=False)
class Job:
    """One request, from the first byte of its body to its result."""

    inputs: Tensors = field(default_factory=dict)
    result: Future[Tensors | Refusal] = field(default_factory=Future)
    queued_at: float = 0.0
    is_abandoned: bool = False
    request_id: str | None = field(default_factory=logs.request_id.get)


class Runner:
    """Admits one model's requests within the limits, and runs them on a thread of its own."""

    def __init__(self, model: HostedModel, settings: Settings) -> None:
        self.model = model
        self._settings = settings
        self._admitted: dict[Job, int] = {}
        """The bytes held by each job that has not started: it is arriving, or is in `_queue`."""
        self._queue: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._running_since: float | None = None
        self.metrics = ModelMetrics(model.name, self._admitted.__len__, settings.max_queue)
        self.metrics.stuck.set_function(lambda: self.is_stuck)
        self._thread = threading.Thread(target=self._work, name=f"model-{model.name}", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._running_since is not None

    @property
    def is_stuck(self) -> bool:
        """Nothing can interrupt a thread, so all that the worker can do is to say so."""
        since = self._running_since
        return since is not None and time.monotonic() - since > self._settings.max_run_seconds

    @contextlib.contextmanager
    def admit(self) -> Iterator[Job]:
        """Keep a place for a request whose body is yet to be read. Leaving abandons its work."""
        job, most = Job(), self._settings.max_queue
        with self._changed:
            if len(self._admitted) >= most:
                raise _full(f"{most} requests (--max-queue)")
            self._admitted[job] = 0
        try:
            yield job
        finally:
            job.is_abandoned = True
            self.withdraw(job)

    def charge(self, job: Job, size: int) -> None:
        """Record that a job now holds `size` bytes. One that is alone may hold any number."""
        most = self._settings.max_queue_bytes
        with self._changed:
            others = sum(self._admitted.values()) - self._admitted[job]
            if others and others + size > most:
                raise _full(f"{most} bytes (--max-queue-bytes)")
            self._admitted[job] = size

    def submit(self, job: Job, inputs: Tensors) -> None:
        job.inputs, job.queued_at = inputs, time.monotonic()
        with self._changed:
            self._queue.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Give up a job's place, unless it has started."""
        with self._changed:
            is_waiting = self._admitted.pop(job, None) is not None
            if is_waiting and job in self._queue:
                self._queue.remove(job)
        return is_waiting

    def close(self, seconds: float) -> None:
        """Finish what is queued, waiting no longer than `seconds` for it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join(seconds)

    def _work(self) -> None:
        while self._queue or not self._is_closed:
            if batch := self._next_batch():
                self.metrics.started([time.monotonic() - job.queued_at for job in batch])
                self._run(batch)

    def _next_batch(self) -> list[Job]:
        queue, most = self._queue, self.model.max_batch
        with self._changed:
            self._changed.wait_for(lambda: queue or self._is_closed)
            if len(queue) > 1:  # company suggests that more is coming; a lone request goes now
                left = queue[0].queued_at + self._settings.max_wait_ms / 1000 - time.monotonic()
                self._changed.wait_for(lambda: len(queue) >= most or self._is_closed, left)
            jobs = [queue.popleft() for _ in range(min(len(queue), most))]
            for job in jobs:
                del self._admitted[job]
        return [job for job in jobs if job.result.set_running_or_notify_cancel()]

    def _run(self, batch: list[Job]) -> None:
        if len(batch) == 1:
            (job,) = batch
            job.result.set_result(self._run_alone(job))
            return
        try:
            results = self._call(batch)
        except BaseException:
            results = None
        for i, job in enumerate(batch):
            if results:
                job.result.set_result(results[i])
            else:  # so that a bad request fails alone
                self._run([job])

    def _run_alone(self, job: Job) -> Tensors | Refusal:
        token = logs.request_id.set(job.request_id)
        try:
            return self._call([job])[0]
        except BaseException as error:  # not even a model's `sys.exit` may end this thread
            return as_refusal(self.model.name, error, job.inputs)
        finally:
            logs.request_id.reset(token)

    def _call(self, batch: list[Job]) -> list[Tensors]:
        def checkpoint() -> None:
            if all(job.is_abandoned for job in batch):
                raise ClientGone

        self._running_since = time.monotonic()
        try:
            return self.model.run([job.inputs for job in batch], checkpoint)
        finally:
            self._running_since = None


def _full(limit: str) -> Refusal:
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"the queue is full at {limit}")
