"""One inference request, from its body to its answer."""

import asyncio
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ..errors import Refusal
from . import bodies, protocol
from .failures import as_refusal
from .hosted import Tensors
from .metrics import CLIENT_GONE
from .runner import Runner
from .settings import Settings


async def infer(request: Request, runner: Runner, settings: Settings) -> Response:
    runner.require_room()  # before the body takes up memory
    try:
        body = await bodies.read(request, settings)
    except ClientDisconnect:
        raise Refusal(CLIENT_GONE, "the client has gone") from None
    header_length = request.headers.get(protocol.HEADER_LENGTH)
    inference = protocol.decode(body, header_length, runner.model, settings)
    del body
    results = await _run(request, runner, inference.inputs, settings.max_queue_seconds)
    try:
        answer, headers = protocol.encode(runner.model, inference, results)
    except (KeyError, UnicodeEncodeError) as error:  # the model's result is not as it was declared
        raise as_refusal(runner.model.name, error) from None
    answer, encoding = bodies.compressed(answer, request.headers.get("Accept-Encoding", ""))
    return Response(answer, headers=headers | encoding)


async def _run(request: Request, runner: Runner, inputs: Tensors, patience: float) -> Tensors:
    job = runner.submit(inputs)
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
            job.is_abandoned = True
            runner.withdraw(job)
    if job.is_abandoned:
        raise Refusal(CLIENT_GONE, "the client has gone")
    if isinstance(outcome := result.result(), Refusal):
        raise outcome
    return outcome
