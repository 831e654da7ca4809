"""Runs a worker in this process, until SIGTERM or Ctrl-C."""

import functools
import logging
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..errors import UserError
from .app import application, monitoring_routes, protocol_routes
from .connections import LimitedConnection
from .lifecycle import Worker
from .loading import Selection
from .logs import log_to_stderr
from .settings import TOKEN_VARIABLE, Settings
from .signals import exit_now, on_signal, stop_on_signal

_log = logging.getLogger(__name__)
LOOPBACK = ("127.0.0.1", "::1", "localhost")
_SECONDS_TO_SAVE = 15


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def warn_if_open(host: str, settings: Settings) -> None:
    if host not in LOOPBACK and not settings.token:
        _log.warning("anyone who can reach %s can use this worker; set %s", host, TOKEN_VARIABLE)


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class HttpServer(threading.Thread):
    """Uvicorn on a thread of its own, so that it answers while the main one loads the models."""

    def __init__(self, app: ASGIApp, listener: socket.socket, settings: Settings) -> None:
        super().__init__(name="http", daemon=True)
        connection: Any = functools.partial(LimitedConnection, settings)
        config = uvicorn.Config(
            app,
            http=connection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than a load balancer's usual minute
            timeout_graceful_shutdown=settings.max_drain_seconds,  # type: ignore[arg-type]
        )
        self._server = uvicorn.Server(config)
        self._listener = listener

    def run(self) -> None:
        self._server.run([self._listener])

    def drain(self) -> None:
        """Stop listening, and end once the accepted requests are answered or the time is up."""
        self._server.should_exit = True


def serve(
    selection: Selection,
    settings: Settings,
    host: str,
    port: int,
    when_ready: Callable[[str], None] = lambda _url: None,
) -> None:
    log_to_stderr(settings.log_format)
    on_signal(lambda _number: exit_now(0))  # until the models are loaded there is nothing to finish
    listener = listen(host, port)  # first, so that a port in use fails before a long download
    warn_if_open(host, settings)
    url = f"http://{address(host, listener.getsockname()[1])}"
    worker = Worker([], settings)
    routes = protocol_routes(worker) + monitoring_routes(worker)
    server = HttpServer(application(routes, worker), listener, settings)
    server.start()
    _log.info("listening on %s, with the dashboard at %s/dashboard", url, url)
    try:
        worker.add(selection.load())  # on the main thread, as a module that is imported may expect
        _warm_and_serve(worker, server, functools.partial(when_ready, url))
    finally:
        server.drain()
        server.join()
    _log.info("drained and stopped")


def _warm_and_serve(worker: Worker, server: HttpServer, when_ready: Callable[[], None]) -> None:
    failures: list[UserError] = []

    def stop() -> None:
        worker.begin_draining()
        server.drain()

    def warm_up() -> None:
        try:
            worker.warm_up()
            when_ready()
        except UserError as error:
            if not worker.is_draining:  # or it is only that the worker has stopped answering
                failures.append(error)
            stop()

    stop_on_signal(stop, worker.settings.max_drain_seconds + _SECONDS_TO_SAVE)
    warming = threading.Thread(target=warm_up, name="warm-up", daemon=True)
    warming.start()
    while server.is_alive():
        time.sleep(0.1)  # a `join` could miss a signal that another thread was given
    if failures:
        raise failures[0]
    if not worker.is_draining:
        raise UserError("the HTTP server failed; its error is above")
    worker.close()
    if unfinished := worker.busy_models:
        _log.error("stopped with %s still running (--max-drain-seconds)", ", ".join(unfinished))
        exit_now(1)
    if warming.is_alive():
        _log.info("stopped before the start was complete")
        exit_now(0)
