"""One release, in its own process: it loads and warms the models, and does as its parent says."""

import contextlib
import faulthandler
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import jax

from shapebuckets.hosting import warming_up

from ..errors import UserError
from .app import application
from .hosting.loading import Selection
from .http.server import HttpServer
from .lifecycle import Worker
from .logs import log_to_stderr
from .messages import LateSizes, Launch, Legacy, Reloads, Report, Retire, Retired, Serve, Stop, Warm
from .metrics import count_reloads
from .settings import Settings
from .signals import exit_now, ignore_hangups, on_signal

_log = logging.getLogger(__name__)


def serve(launch: Launch, parent: Connection) -> None:
    worker = Worker([], launch.settings)
    sockets = (socket.socket(fileno=each) for each in launch.descriptors)
    server = HttpServer(application(worker, launch.host), launch.settings, *sockets)
    if launch.is_first:
        server.start()
    try:
        summary = _load_and_warm(worker, launch)
        _Release(worker, server, parent).run(summary)
    finally:
        server.drain()
        if server.is_alive():
            server.join()


def warm_and_exit(selection: Selection, settings: Settings) -> None:
    """Fill the disk cache. It opens no port, so it needs no second process."""
    log_to_stderr(settings.log_format)
    if (directory := settings.cache_dir) is None:
        raise UserError("--warm-and-exit needs --cache-dir, or nothing would be kept")
    with contextlib.suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # a worker that serves would only warn
        raise UserError(f"cannot write to {directory}, so nothing would be kept")
    with contextlib.closing(Worker(selection.load(), settings)) as worker:
        _log.info("ready %s", worker.warm_up())


def _load_and_warm(worker: Worker, launch: Launch) -> str:
    with warming_up():  # on the main thread, as an imported module may expect
        worker.set_models(launch.selection.load())
    if launch.legacy:
        require_platform(launch.legacy.platform)
    # Like a request, the warm-up must not see what an import has set for the main thread alone.
    with ThreadPoolExecutor(1, "warm-up") as pool:
        return pool.submit(
            worker.warm_up, launch.legacy.observed if launch.legacy else None
        ).result()


def require_platform(platform: str) -> None:
    """JAX may fall back to the CPU when it cannot open a device, and a TPU has only one owner."""
    if jax.default_backend() == "cpu" != platform and jax.config.values["jax_platforms"] != "cpu":
        raise UserError(
            f"the new process cannot use the {platform.upper()} while the old one does; "
            "restart the worker instead"
        )


class _Release:
    """The main thread's work once the models are warm."""

    def __init__(self, worker: Worker, server: HttpServer, parent: Connection) -> None:
        self._worker = worker
        self._server = server
        self._parent = parent
        self._is_retired = False

    def run(self, summary: str) -> None:
        # Again, since a module may have set its own handlers.
        on_signal(lambda _number: self._stop())
        ignore_hangups()
        self._say(Warm(summary))
        while not (self._worker.is_draining or self._server.has_ended):
            if self._parent.poll(0.1):
                self._obey(self._hear())
        if not (self._worker.is_draining or self._is_retired):
            raise UserError("the HTTP server failed; its error is above")
        self._finish()

    def _obey(self, message: object) -> None:
        match message:
            case Report():
                self._worker.sizes.save()
                self._report()
            case Reloads(done, failed):
                count_reloads(done, failed)
            case Serve():
                self._server.start()
            case LateSizes(sizes):
                self._worker.sizes.add(sizes)
            case Retire():
                self._is_retired = True
                self._server.retire()
                self._say(Retired())
            case Stop():
                self._stop()

    def _stop(self) -> None:
        """It may be asked twice, since Ctrl-C and systemd signal the parent and this process."""
        if not self._worker.is_draining:
            # It needs no GIL, and prints where each thread is.
            faulthandler.dump_traceback_later(self._worker.settings.seconds_to_stop, exit=True)
            self._worker.begin_draining()
            self._server.drain()

    def _finish(self) -> None:
        self._stop()
        if self._server.is_alive():
            self._server.join()
        self._worker.close()
        if self._is_retired:
            self._report()
        if unfinished := self._worker.busy_models:
            _log.error("stopped with %s still running (--max-drain-seconds)", ", ".join(unfinished))
            exit_now(1)

    def _report(self) -> None:
        self._say(Legacy(self._worker.sizes.observed(), jax.default_backend()))

    def _say(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the parent is stopping
            self._parent.send(message)

    def _hear(self) -> object:
        try:
            return self._parent.recv()
        except (EOFError, ConnectionError):
            return Stop()
