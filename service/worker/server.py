"""Runs a worker in this process, until SIGTERM or Ctrl-C."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from ..errors import UserError
from .app import application, monitoring_routes, protocol_routes
from .lifecycle import Stopped, Worker
from .loading import Selection
from .settings import TOKEN_VARIABLE, Settings

_log = logging.getLogger(__name__)
LOOPBACK = ("127.0.0.1", "::1", "localhost")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name in ("shapebuckets", "shapebuckets_service", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.WARNING if name == "uvicorn" else logging.INFO)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    if host not in LOOPBACK and not os.environ.get(TOKEN_VARIABLE):
        _log.warning("anyone who can reach %s can use this worker; set %s", host, TOKEN_VARIABLE)
    return listener


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def http_server(app: ASGIApp) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than a load balancer's usual minute
        )
    )


def serve(
    selection: Selection,
    settings: Settings,
    host: str,
    port: int,
    when_ready: Callable[[str], None] = lambda _url: None,
) -> None:
    log_to_stderr()
    listener = listen(host, port)  # first, so that a port in use fails before a long download
    url = f"http://{address(host, listener.getsockname()[1])}"
    worker = Worker(selection.load(), settings)
    server = http_server(application(protocol_routes(worker) + monitoring_routes(worker)))
    failures: list[UserError] = []

    def warm_up() -> None:
        try:
            with contextlib.suppress(Stopped):
                worker.warm_up()
                when_ready(url)
        except UserError as error:
            if not server.should_exit:  # or it is only that the worker has stopped answering
                failures.append(error)
            server.should_exit = True

    # Once it has drained, uvicorn raises the signal again, for these handlers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    _log.info("listening on %s, with the dashboard at %s/dashboard", url, url)
    warming = threading.Thread(target=warm_up, name="warm-up")
    warming.start()
    try:
        server.run([listener])
    finally:
        worker.close()
        warming.join()
    if failures:
        raise failures[0]
    _log.info("drained and stopped")
