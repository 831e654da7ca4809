"""Each request's id, and its line in the access log."""

import logging
import random
import re
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..logs import request_ids

_log = logging.getLogger("shapebuckets_service.worker.logs")  # the name that the manual gives
_HEADER = "X-Request-ID"
_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_ids = random.Random()  # our own, since a model may seed the shared one


class LogRequests:
    """Gives each request an id, which is the client's own if it is safe to print, and logs it."""

    def __init__(self, app: ASGIApp, access_log: bool) -> None:
        self._app = app
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given, trace = headers.get(_HEADER, ""), headers.get("traceparent", "")
        identity = given if _SAFE_ID.fullmatch(given) else _ids.randbytes(8).hex()
        start, status = time.monotonic(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = int(message["status"])
                MutableHeaders(scope=message).append(_HEADER, identity)
            await send(message)

        traced = [("traceparent", trace)] if _TRACEPARENT.fullmatch(trace) else []
        # They are never reset, so that the server's own errors in this task have them too.
        request_ids.set((("request_id", identity), *traced))
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._access_log:
                _log_access(scope, status, time.monotonic() - start)


def _log_access(scope: Scope, status: int, seconds: float) -> None:
    """It leaves out the query and the headers, where a secret could be."""
    fields = {
        "client": scope["client"][0] if scope.get("client") else None,
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": status,
        "seconds": round(seconds, 6),
    }
    line = "%(client)r %(method)s %(path)r %(status)d in %(seconds).3f s"
    _log.info(line, fields, extra={"fields": fields})
