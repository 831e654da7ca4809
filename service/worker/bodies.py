"""Reads and writes HTTP bodies, within the limits, in gzip and deflate too."""

import asyncio
import re
import zlib
from http import HTTPStatus

from starlette.requests import Request

from ..errors import BadRequest, Refusal, quoted
from .settings import Settings

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read(request: Request, settings: Settings) -> bytes:
    limit = settings.max_body_bytes
    encoding = request.headers.get("Content-Encoding", "identity").strip().lower()
    if encoding not in ("identity", *_WINDOW_BITS):
        message = f"Content-Encoding is {quoted(encoding)}; use gzip, deflate or none"
        raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, message)
    _require_within(int(request.headers.get("Content-Length", 0)), limit)
    body = bytearray()
    try:
        async with asyncio.timeout(settings.max_queue_seconds):
            async for chunk in request.stream():
                body += chunk
                _require_within(len(body), limit)
    except TimeoutError:
        message = f"the body took over {settings.max_queue_seconds:g} s (--max-queue-seconds)"
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return bytes(body) if encoding == "identity" else _decompressed(body, encoding, limit)


def _decompressed(body: bytearray, encoding: str, limit: int) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"the body is not valid {encoding}: {error}") from None
    _require_within(len(plain), limit, "the decompressed body")
    if not stream.eof or stream.unused_data:
        raise BadRequest(f"the body is not one whole {encoding} stream")
    return plain


def _require_within(length: int, limit: int, what: str = "the body") -> None:
    if length > limit:
        message = f"{what} is over the limit of {limit} bytes (--max-body-bytes)"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def compressed(body: bytes, accepted: str) -> tuple[bytes, dict[str, str]]:
    """The body in the first encoding that the client accepts, and the header that says so."""
    for choice in accepted.lower().split(","):
        encoding, _, weight = choice.replace(" ", "").partition(";")
        if encoding in _WINDOW_BITS and not re.fullmatch(r"q=0\.?0*", weight):
            return zlib.compress(body, 1, _WINDOW_BITS[encoding]), {"Content-Encoding": encoding}
    return body, {}
