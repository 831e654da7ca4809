"""One model's queue, and the thread that runs its requests in batches."""

import collections
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus

from ..errors import ClientGone, Refusal
from .failures import as_refusal
from .hosted import HostedModel, Tensors
from .metrics import ModelMetrics
from .settings import Settings


@dataclass(eq=False)
class Job:
    inputs: Tensors
    result: Future[Tensors | Refusal] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    is_abandoned: bool = False


class Runner:
    def __init__(self, model: HostedModel, settings: Settings) -> None:
        self.model = model
        self._settings = settings
        self._queue: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self.metrics = ModelMetrics(model.name, self._queue.__len__, settings.max_queue)
        self._thread = threading.Thread(target=self._work, name=f"model-{model.name}", daemon=True)
        self._thread.start()

    def require_room(self) -> None:
        if len(self._queue) >= self._settings.max_queue:
            raise Refusal(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"the queue is full at {self._settings.max_queue} requests (--max-queue)",
            )

    def submit(self, inputs: Tensors) -> Job:
        with self._changed:
            self.require_room()
            self._queue.append(job := Job(inputs))
            self._changed.notify()
        return job

    def withdraw(self, job: Job) -> bool:
        """Take a job out of the queue, unless it has started."""
        with self._changed:
            if is_waiting := job in self._queue:
                self._queue.remove(job)
        return is_waiting

    def close(self) -> None:
        """Finish what is queued."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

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
        return [job for job in jobs if job.result.set_running_or_notify_cancel()]

    def _run(self, batch: list[Job]) -> None:
        def checkpoint() -> None:
            if all(job.is_abandoned for job in batch):
                raise ClientGone

        try:
            results = self.model.run([job.inputs for job in batch], checkpoint)
        except BaseException as error:  # not even a model's `sys.exit` may end this thread
            if len(batch) == 1:
                batch[0].result.set_result(as_refusal(self.model.name, error, batch[0].inputs))
                return
        else:
            for job, result in zip(batch, results, strict=True):
                job.result.set_result(result)
            return
        for job in batch:  # so that a bad request fails alone
            self._run([job])
