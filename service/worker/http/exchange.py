"""What every request that runs a model goes through, whichever protocol it speaks."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...errors import BadRequest, ClientGone, Refusal
from ...model import Result
from ..hosting.failures import as_refusal
from ..hosting.interface import Arguments
from ..hosting.results import joined
from ..hosting.tensors import memory_of_all
from ..lifecycle import Worker
from ..scheduling.admission import Admission
from ..scheduling.jobs import Job
from ..scheduling.runner import Runner
from . import bodies
from .refusals import refusal_body

T = TypeVar("T")

_log = logging.getLogger(__name__)
_LARGE_BYTES = 2**16
_PIECE_BYTES = 512  # about what Python takes for a result, besides its data
_codec_thread = ThreadPoolExecutor(1, "codec")
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Exchange:
    """One request, and its answer: a whole body, or server-sent events."""

    def __init__(self, worker: Worker, request: Request, send: Send) -> None:
        self._worker = worker
        self.settings = worker.settings
        self.request = request
        self._send = send
        self._runner: Runner | None = None
        self._is_streaming = False

    def route(self, runner: Runner) -> Runner:
        """From now on it counts as a request for this model."""
        self._runner = runner
        self._worker.require_ready(runner)
        return runner

    async def read(self, admission: Admission, job: Job, decode: Callable[[bytes], T]) -> T:
        charge = functools.partial(admission.charge, job)
        body = await bodies.read(self.request, self.settings, charge)
        return await without_stalling(functools.partial(decode, body), len(body))

    @contextlib.contextmanager
    def running(self, runner: Runner, job: Job, arguments: Arguments) -> Iterator[None]:
        """Queue a job, and end it if it waits too long or its client goes."""
        patience = self.settings.max_queue_seconds

        def give_up() -> None:
            if runner.withdraw(job):
                message = f"the request waited over {patience:g} s to run (--max-queue-seconds)"
                job.end(Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message))

        async def watch() -> None:
            await self.request.receive()  # after the body, only a disconnect can come
            job.end(ClientGone())
            job.abandon()

        runner.submit(job, arguments)
        timer = asyncio.get_running_loop().call_later(patience, give_up)
        watcher = asyncio.create_task(watch())
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:  # a result is not as the example's was
            raise as_refusal(runner.model.name, error, arguments.inputs) from None
        finally:
            timer.cancel()
            watcher.cancel()

    async def whole(self, runner: Runner, job: Job) -> tuple[Result, int]:
        """A job's result, and how many pieces it came in."""
        pieces, size, most = [], 0, self.settings.max_queue_bytes
        async for piece in job:
            pieces.append(piece)
            if runner.model.streams:
                size += _PIECE_BYTES + memory_of_all(piece.outputs)
            if size > most:
                raise BadRequest(f"the answer is over {most} bytes (--max-queue-bytes); stream it")
        if not runner.model.streams:
            return pieces[0], 1
        return joined(pieces) if pieces else runner.model.empty_result(), len(pieces)

    async def respond(
        self, encode: Callable[[], tuple[bytes, Mapping[str, str]]], result: Result
    ) -> Response:
        def response() -> Response:
            body, headers = encode()
            body, encoding = bodies.compressed(
                body, self.request.headers.get("Accept-Encoding", "")
            )
            return Response(body, headers={**headers, **encoding})

        return await without_stalling(response, size_of(result))

    async def send_event(self, data: bytes) -> None:
        """The status waits for the first event, so that an early failure is a plain error."""
        await self._start_events()
        event = b"data: %b\n\n" % data
        await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def _start_events(self) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": [*_EVENT_HEADERS]}
            await self._send(start)

    async def carry_out(self, answer: "Answer") -> None:
        try:
            response = await self._counted(answer)
        except Refusal as refusal:
            if not self._is_streaming:
                raise
            response = None
            await self.send_event(msgspec.json.encode(refusal_body(self.request.scope, refusal)))
        if response is None:
            await self._start_events()
            await self._send({"type": "http.response.body"})
        else:
            await response(self.request.scope, self.request.receive, self._send)

    async def _counted(self, answer: "Answer") -> Response | None:
        start, status = time.monotonic(), 500
        try:
            response = await answer(self)
            status = HTTPStatus.OK
            return response
        except Refusal as refusal:
            status = refusal.status
            if self._runner:
                _log.info("%s answered %d: %r", self._runner.model.name, status, str(refusal))
            raise
        except asyncio.CancelledError:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            message = "the worker stopped before it could answer (--max-drain-seconds)"
            raise Refusal(status, message) from None
        finally:
            if self._runner:
                self._runner.metrics.answered(status, time.monotonic() - start)
            else:
                self._worker.unrouted.add(status)


Answer = Callable[[Exchange], Awaitable[Response | None]]
"""Returns the response, or None once it has sent events."""


class Endpoint:
    """An ASGI application, since a stream must keep its job until its last event is sent."""

    def __init__(self, worker: Worker, answer: Answer) -> None:
        self._worker = worker
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._worker, Request(scope, receive), send).carry_out(self._answer)


def size_of(result: Result) -> int:
    return sum(array.nbytes for array in result.outputs.values())


async def without_stalling(work: Callable[[], T], size: int) -> T:
    """Large bodies take turns on a thread, so that health still answers."""
    if size < _LARGE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_codec_thread, work)
