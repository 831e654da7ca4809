"""Limits on a request's header, which is read before the token can be checked.

Uvicorn has no option for the time that a header takes, nor, with its fast parser, for the size.
Its limit on connections answers 503 to health checks, and keeps the connections that have stalled.
"""

import asyncio
import contextlib
import json
import os
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..metrics import DROPPED_FOR_HEADER_SIZE, DROPPED_FOR_HEADER_TIME, DROPPED_FOR_ROOM
from ..settings import Settings


class LimitedConnection(HttpToolsProtocol):
    """Uvicorn's HTTP connection, within the `--max-header-*` and `--max-connections` limits.

    One that `was_kept_alive` comes from the release before, and may be idle for as long as any.
    """

    def __init__(self, settings: Settings, was_kept_alive: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self._settings = settings
        self._header_bytes_left = settings.max_header_bytes
        self._header_timer: asyncio.TimerHandle | None = None
        self._is_in_header = False
        self._is_in_request = False
        self._used_at = time.monotonic()
        self._was_kept_alive = was_kept_alive
        self._pass_on: Callable[[socket.socket], None] | None = None
        self._leaving: socket.socket | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._was_kept_alive:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            self._start_timer()
        if len(self.connections) > self._settings.max_connections:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)
        if self._pass_on and self._leaving:
            with self._leaving:
                self._pass_on(self._leaving)

    def leave_when_idle(self, pass_on: Callable[[socket.socket], None]) -> None:
        """Give the socket away, still open, once every byte that was read has been answered."""
        self._pass_on = pass_on
        if self._is_idle and not (self._is_in_request or self.transport.is_closing()):
            with contextlib.suppress(OSError):  # no descriptor is free; it is asked again later
                descriptor = self.transport.get_extra_info("socket").fileno()
                self._leaving = socket.socket(fileno=os.dup(descriptor))
                self.transport.close()  # it reads no more, and sends what is in its buffer

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._pass_on:
            self.leave_when_idle(self._pass_on)

    def data_received(self, data: bytes) -> None:
        # The parser is fed no more than a header may still take. Each callback resets that.
        while data and not self.transport.is_closing():
            if not self._header_bytes_left:
                DROPPED_FOR_HEADER_SIZE.inc()
                return self._refuse(
                    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                    f"the header is over {self._settings.max_header_bytes} bytes "
                    "(--max-header-bytes)",
                )
            chunk, data = data[: self._header_bytes_left], data[self._header_bytes_left :]
            self._header_bytes_left -= len(chunk)
            data = self._parse(chunk) + data
        if self._is_idle:  # also after a refusal, while the rest of its body is thrown away
            self._start_timer()

    def _parse(self, data: bytes) -> bytes:
        """As uvicorn's `data_received`, but it declines an upgrade. Returns what to parse next.

        Java's client offers HTTP/2 with its first request. The parser takes all that follows such
        a header for the new protocol, so the body would be lost. It is given the header again,
        without the offer.
        """
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._offers_upgrade:  # CONNECT raises this too
                version = self.parser.get_http_version().encode()
                start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
                lines = [b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"]
                self.parser = httptools.HttpRequestParser(self)
                return b"\r\n".join([start, *lines, b"", data[upgrade.args[0] :]])
        return b""

    @property
    def _offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def on_message_begin(self) -> None:
        self._is_in_header = self._is_in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_in_header, self._used_at = False, time.monotonic()
        self._header_bytes_left = self._settings.max_header_bytes
        self._stop_timer()
        if not self._offers_upgrade:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_in_request = False
        if not self._offers_upgrade:
            super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes_left = self._settings.max_header_bytes
        super().on_body(body)

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _make_room(self) -> None:
        """Close the idle connection that was used longest ago. At worst that is this one."""
        still_open = [
            each
            for each in self.connections
            if isinstance(each, LimitedConnection) and not each.transport.is_closing()
        ]
        if len(still_open) > self._settings.max_connections:
            DROPPED_FOR_ROOM.inc()
            idle = (each for each in still_open if each._is_idle)
            min(idle, key=lambda each: each._used_at).transport.abort()

    def _start_timer(self) -> None:
        if self._header_timer is None:
            seconds = self._settings.max_header_seconds
            self._header_timer = self.loop.call_later(seconds, self._time_out)

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _time_out(self) -> None:
        if self._is_in_header and not self.transport.is_closing():
            DROPPED_FOR_HEADER_TIME.inc()
            seconds = self._settings.max_header_seconds
            message = f"the header took over {seconds:g} s (--max-header-seconds)"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, message)
        self.transport.close()

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        if self._is_idle:  # or it would be taken for the answer to an earlier request
            body = json.dumps({"error": message})
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()
