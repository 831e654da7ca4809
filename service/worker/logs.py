"""The worker's log, as text or JSON, and the id that ties a request's lines together."""

import contextvars
import datetime
import json
import logging
import random
import re
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .settings import LogFormat

request_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("request_id", default=None)

_log = logging.getLogger(__name__)
_HEADER = "X-Request-ID"
_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_ids = random.Random()  # our own, since a model may seed the shared one


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.levelname} {record.message}"
        return f"{line} request_id={known}" if (known := request_id.get()) else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "exception": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in fields.items() if value is not None})


def log_to_stderr(log_format: LogFormat) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format is LogFormat.JSON else _Text())
    for name in ("shapebuckets", "shapebuckets_service", "uvicorn", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.WARNING if name == "uvicorn" else logging.INFO)
    if log_format is LogFormat.JSON:  # whatever else is said must parse too
        logging.captureWarnings(True)
        logging.basicConfig(handlers=[handler])


class LogRequests:
    """Gives each request an id, which is the client's own if it is safe to print, and logs it."""

    def __init__(self, app: ASGIApp, access_log: bool, returns_id: bool) -> None:
        self._app = app
        self._access_log = access_log
        self._returns_id = returns_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(_HEADER, "")
        identity = given if _SAFE_ID.fullmatch(given) else _ids.randbytes(8).hex()
        start, status = time.monotonic(), 500

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = int(message["status"])
                if self._returns_id:
                    MutableHeaders(scope=message).append(_HEADER, identity)
            await send(message)

        request_id.set(
            identity
        )  # for the rest of this task, so the server's own errors have it too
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
