"""`sb.serve_metrics`: `/metrics` and `/dashboard` from any process."""

import atexit
import contextlib
import http.server
import ipaddress
import os
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from http import HTTPStatus

import prometheus_client

from .board import Board

# Relative, so that they work under a proxy's path prefix.
_WAYS_TO_THE_PAGE = {"/": "dashboard", "/dashboard/": "../dashboard"}
# In seconds. The first frees the thread of a page that was closed, and is below proxies' limits.
_LONGEST_WAIT_FOR_THE_END, _LONGEST_FAREWELL = 25, 3
_THIS_MACHINE = r"([\w.-]+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\]"


class _Farewell:
    """Gives each open page the last figures, which its next poll would be too late for.

    A page keeps one request waiting here, since a browser slows the polls of a hidden tab.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_over = False
        self._waiting = 0

    @contextlib.contextmanager
    def awaited(self) -> Iterator[bool]:
        """Whether the end came in time. If so, the process lasts until the block has answered."""
        with self._changed:
            self._waiting += 1
            is_over = self._changed.wait_for(lambda: self._is_over, _LONGEST_WAIT_FOR_THE_END)
        try:
            yield is_over
        finally:
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()

    def say(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting, _LONGEST_FAREWELL)


class MetricsServer:
    """It serves from a daemon thread until `close()`, or until the process ends."""

    def __init__(self, port: int, host: str) -> None:
        try:
            self._server = http.server.ThreadingHTTPServer((host, port), _Handler)
        except OSError as error:
            error.add_note(f"cannot serve metrics on {host}:{port}; port 0 takes any free one")
            raise
        self._board = vars(self._server)["board"] = Board()
        self._board.tells_its_end = True
        self._farewell = vars(self._server)["farewell"] = _Farewell()
        is_loopback = ipaddress.ip_address(self._server.socket.getsockname()[0]).is_loopback
        vars(self._server)["loopback_name"] = host if is_loopback else None
        self.port: int = self._server.server_port
        self.url = f"http://{host}:{self.port}"
        _servers.add(self)
        serve = self._server.serve_forever
        threading.Thread(target=serve, name="shapebuckets-metrics", daemon=True).start()

    def close(self) -> None:
        if self not in _servers:
            return
        _servers.remove(self)
        self._farewell.say()
        self._server.shutdown()
        self._server.server_close()
        self._board.close()

    def __repr__(self) -> str:
        return f"<metrics at {self.url}/metrics, dashboard at {self.url}/dashboard>"


_servers: set[MetricsServer] = set()


@atexit.register
def _at_exit() -> None:
    for server in [*_servers]:
        server._board.note_exit()
        server._farewell.say()


def _leave_to_the_parent() -> None:
    """A forked child must not keep the port, since no thread of its own would answer there."""
    while _servers:
        _servers.pop()._server.socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)


def serve_metrics(port: int, host: str = "127.0.0.1") -> MetricsServer:
    """Serve `/metrics` and `/dashboard` in the background. Port 0 takes any free port.

    The result has `.url`, `.port` and `.close()`.
    """
    return MetricsServer(port, host)


def other_site(header: Callable[[str], str | None], own_name: str) -> str | None:
    """Why a server on loopback should refuse a request with these headers, if it should.

    Any page in a browser on this machine can reach loopback. Its requests have its site's `Origin`,
    or its site's `Host` if the site's name has been pointed at 127.0.0.1.
    """
    for name, prefix in (("Host", ""), ("Origin", "https?://")):
        if (value := header(name)) is not None:
            pattern = rf"{prefix}({_THIS_MACHINE}|{re.escape(own_name)})\.?(:\d*)?"
            if not re.fullmatch(pattern, value, re.IGNORECASE):
                return f"the {name} header names another site, {value[:80]!r}"
    return None


class _Handler(prometheus_client.MetricsHandler):
    def do_GET(self) -> None:
        path = urllib.parse.urlsplit(self.path).path
        own = vars(self.server)["loopback_name"]
        if own and (reason := other_site(self.headers.get, own)):
            self._send(HTTPStatus.FORBIDDEN, {"Content-Type": "text/plain"}, reason.encode())
        elif path == "/metrics":
            super().do_GET()
        elif route := vars(self.server)["board"].routes.get(path):
            document = route()
            self._send(HTTPStatus.OK, document.headers, document.body)
        elif path == "/dashboard/end":
            self._send_the_end()
        elif path in _WAYS_TO_THE_PAGE:
            self._send(HTTPStatus.FOUND, {"Location": _WAYS_TO_THE_PAGE[path]}, b"")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send_the_end(self) -> None:
        # The page may have been closed while its request waited.
        with (
            vars(self.server)["farewell"].awaited() as is_over,
            contextlib.suppress(ConnectionError),
        ):
            if is_over:
                document = vars(self.server)["board"].routes["/dashboard/data"]()
                self._send(HTTPStatus.OK, document.headers, document.body)
            else:
                self._send(HTTPStatus.NO_CONTENT, {"Cache-Control": "no-store"}, b"")

    def _send(self, status: HTTPStatus, headers: dict[str, str], body: bytes) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
