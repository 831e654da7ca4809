"""One inference request of the Open Inference Protocol, from its body to its answer."""

import functools

from starlette.responses import Response

from . import protocol
from .exchange import Exchange, size_of, without_stalling
from .runner import Runner


async def infer(exchange: Exchange, runner: Runner) -> Response | None:
    model, settings = runner.model, exchange.settings
    header_length = exchange.request.headers.get(protocol.HEADER_LENGTH)
    with runner.admit() as job:
        inference = await exchange.read(
            runner.admission,
            job,
            lambda body: protocol.decode(body, header_length, model, settings),
        )
        runner.admission.charge(job, inference.size)
        encode = functools.partial(protocol.encode, model, inference, settings=settings)
        with exchange.running(runner, job, inference.arguments):
            if not inference.streams:
                result, _ = await exchange.whole(runner, job)
                return await exchange.respond(functools.partial(encode, result), result)
            async for piece in job:
                event, _ = await without_stalling(functools.partial(encode, piece), size_of(piece))
                await exchange.send_event(event)
    return None
