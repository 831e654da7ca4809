"""One inference request, from its body to its answer."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from ..errors import ClientGone, Refusal
from . import bodies, protocol
from .failures import as_refusal
from .hosted import Tensors
from .runner import Job, Runner
from .settings import Settings
from .tensors import memory_of

T = TypeVar("T")

_LARGE_BYTES = 2**16
_codec_thread = ThreadPoolExecutor(1, "codec")


async def infer(request: Request, runner: Runner, settings: Settings) -> Response:
    model, headers = runner.model, request.headers

    def decode(body: bytes) -> tuple[protocol.Inference, int]:
        inference = protocol.decode(body, headers.get(protocol.HEADER_LENGTH), model, settings)
        return inference, sum(map(memory_of, inference.inputs.values()))

    with runner.admit() as job:
        body = await bodies.read(request, settings, functools.partial(runner.charge, job))
        inference, size = await _without_stalling(functools.partial(decode, body), len(body))
        del body
        runner.charge(job, size)
        runner.submit(job, inference.inputs)
        results = await _outcome(request, runner, job, settings.max_queue_seconds)

    def respond() -> Response:
        try:
            answer, described = protocol.encode(model, inference, results, settings)
        except (KeyError, UnicodeEncodeError) as error:  # the result is not as the example's was
            raise as_refusal(model.name, error, inference.inputs) from None
        answer, encoding = bodies.compressed(answer, headers.get("Accept-Encoding", ""))
        return Response(answer, headers=described | encoding)

    return await _without_stalling(respond, sum(array.nbytes for array in results.values()))


async def _without_stalling(work: Callable[[], T], size: int) -> T:
    """Large bodies take turns on a thread, so that health still answers."""
    if size < _LARGE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_codec_thread, work)


async def _outcome(request: Request, runner: Runner, job: Job, patience: float) -> Tensors:
    result = asyncio.wrap_future(job.result)
    gone = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
    either: list[asyncio.Future[object]] = [result, gone]  # type: ignore[list-item]
    try:
        if not (await asyncio.wait(either, timeout=patience, return_when="FIRST_COMPLETED"))[0]:
            if runner.withdraw(job):
                message = f"the request waited over {patience:g} s to run (--max-queue-seconds)"
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)
            await asyncio.wait(either, return_when="FIRST_COMPLETED")
    finally:
        gone.cancel()
    if not result.done():
        raise ClientGone
    if isinstance(outcome := result.result(), Refusal):
        raise outcome
    return outcome
