"""Passes a Ray replica's requests to the release that it runs, and the answers back."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import quote

import aiohttp
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from yarl import URL

from .http.refusals import path_of

_NOT_PASSED_ON = {b"connection", b"expect", b"transfer-encoding", b"upgrade", b"x-forwarded-for"}
_NOT_PASSED_BACK = {b"connection", b"transfer-encoding", b"date", b"server", b"x-request-id"}
"""Ray's proxy adds its own."""


class Relay:
    """An ASGI application. It leaves every check to the release, and reads no more than that does.

    It answers `/replicas` itself, with what `replicas` returns.
    """

    def __init__(self, url: str, replicas: Callable[[], Awaitable[Any]]) -> None:
        self._url = url
        self._replicas = replicas
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept", "Accept-Encoding", "Content-Type", "User-Agent"],
        )

    async def is_ready(self) -> bool:
        async with self._session.get(f"{self._url}/v2/health/ready") as answer:
            return answer.ok

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """When a client goes, Ray cancels this, which closes the connection to the release."""
        request = Request(scope, receive)
        lists_replicas = path_of(scope) == "/replicas"
        # For the list, the release is asked for a page of its own, to learn if the client may.
        path = "/v2" if lists_replicas else quote(path_of(scope)) or "/"
        async with self._session.request(
            request.method,
            URL(f"{self._url}{path}?{scope['query_string'].decode('latin-1')}", encoded=True),
            headers=_headers(request),
            data=_body(request),
            allow_redirects=False,
        ) as answer:
            if lists_replicas and answer.ok:
                return await JSONResponse(await self._replicas())(scope, receive, send)
            headers = [(name.lower(), value) for name, value in answer.raw_headers]
            headers = [each for each in headers if each[0] not in _NOT_PASSED_BACK]
            await send({"type": "http.response.start", "status": answer.status, "headers": headers})
            async for chunk in answer.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


def _headers(request: Request) -> list[tuple[str, str]]:
    headers = [
        (name.decode(), value.decode(errors="replace"))
        for name, value in request.headers.raw
        if name not in _NOT_PASSED_ON
    ]
    return [*headers, ("X-Forwarded-For", request.client.host)] if request.client else headers


def _body(request: Request) -> AsyncIterator[bytes] | None:
    has_body = "Content-Length" in request.headers or "Transfer-Encoding" in request.headers
    return request.stream() if has_body else None
