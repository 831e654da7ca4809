"""One model's queue, and the threads that run its requests."""

import collections
import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Iterator, Sequence

from ...errors import Refusal
from ...model import Result
from .. import logs
from ..hosting.failures import as_refusal
from ..hosting.hosted import HostedModel
from ..hosting.interface import Arguments
from ..metrics import ModelMetrics
from ..settings import Settings
from .admission import Admission
from .batching import Batcher
from .jobs import Job, Run


class Runner:
    """Admits one model's requests within the limits, and runs as many at once as it can take."""

    def __init__(self, model: HostedModel, settings: Settings, metrics: ModelMetrics) -> None:
        self.model = model
        self.metrics = metrics
        self._settings = settings
        self.admission = Admission(settings)
        """The jobs that have not started: they are arriving, or are in `_queue`."""
        self._queue: collections.deque[Job] = collections.deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._runs: set[Run] = set()
        self._threads = 0
        self._batcher = Batcher(settings.max_wait_ms / 1000, self.metrics.batched)

    def start(self) -> None:
        """After the model's warm-up, which finds how many runs it can have at once."""
        with self._changed:
            for _ in range(self.model.max_runs):
                self._add_thread()

    @property
    def queue_depth(self) -> int:
        return len(self.admission)

    @property
    def running(self) -> int:
        return sum(len(run.jobs) for run in self._runs.copy())

    @property
    def max_running(self) -> int:
        return self.model.max_runs * self.model.requests_per_run

    @property
    def is_busy(self) -> bool:
        return bool(self._runs)

    @property
    def is_stuck(self) -> bool:
        """Nothing can interrupt a thread, so all that the worker can do is to say so."""
        return any(run.seconds > self._settings.max_run_seconds for run in self._runs.copy())

    @contextlib.contextmanager
    def admit(self) -> Iterator[Job]:
        """Keep a place for a request whose body is yet to be read. Leaving abandons its work."""
        with self.admission.admit() as job:
            try:
                yield job
            finally:
                job.abandon()
                self.withdraw(job)

    def submit(self, job: Job, arguments: Arguments) -> None:
        job.arguments, job.queued_at = arguments, time.monotonic()
        with self._changed:
            self._queue.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Take a job out of the queue, unless it has started."""
        with self._changed:
            if is_waiting := job in self._queue:
                self._queue.remove(job)
        return is_waiting

    def close(self, seconds: float) -> None:
        """Finish what is queued, waiting no longer than `seconds` for it."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads, seconds)

    def _add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._work, name=f"model-{self.model.name}", daemon=True).start()

    def _work(self) -> None:
        while True:
            self._serve(self._next_jobs())
            with self._changed:
                if self._is_closed and not self._queue:
                    self._threads -= 1
                    self._changed.notify_all()
                    return

    def _next_jobs(self) -> list[Job]:
        queue, most = self._queue, self.model.requests_per_run
        with self._changed:
            self._changed.wait_for(lambda: queue or self._is_closed)
            if len(queue) > 1:  # several suggest that more are coming; a lone one never waits
                left = queue[0].queued_at + self._settings.max_wait_ms / 1000 - time.monotonic()
                self._changed.wait_for(lambda: len(queue) >= most or self._is_closed, left)
            jobs = [queue.popleft() for _ in range(min(len(queue), most))]
        for job in jobs:
            self.admission.release(job)
            self.metrics.started(time.monotonic() - job.queued_at)
        if jobs and not self.model.shares_batches:
            self.metrics.batched(len(jobs))
        return jobs

    def _serve(self, jobs: Sequence[Job]) -> None:
        if len(jobs) > 1:  # if the batch fails they run one by one, so that a bad one fails alone
            with contextlib.suppress(BaseException):
                self._run(jobs)
                return
        for job in jobs:
            token = logs.request_ids.set(job.request_ids)
            try:
                self._run([job])
            except BaseException as error:  # not even a model's `sys.exit` may end this thread
                refusal = as_refusal(self.model.name, error, job.arguments.inputs)
                traceback.clear_frames(error.__traceback__)  # they hold the request's cache
                job.end(Refusal(refusal.status, str(refusal), refusal.code, refusal.param))
            logs.request_ids.reset(token)

    def _run(self, jobs: Sequence[Job]) -> None:
        run, yielded_at = Run(jobs), None

        def deliver(results: Sequence[Result]) -> None:
            nonlocal yielded_at
            if self.model.streams:
                run.checkpoint()
                now = time.monotonic()
                self.metrics.yielded(now - (yielded_at or jobs[0].queued_at), not yielded_at)
                yielded_at = now
            with run.waiting():
                for job, result in zip(jobs, results, strict=True):
                    job.put(result, self._settings.max_queue_seconds)
            run.restart_clock()

        in_batches = functools.partial(self._batcher.results, run)
        self._runs.add(run)
        try:
            with self._batcher.expecting(run):
                self.model.run([job.arguments for job in jobs], deliver, run.checkpoint, in_batches)
        finally:
            self._runs.remove(run)
        for job in jobs:
            job.end()
