"""Runs each release of the models in a fresh process, so that none can reach another.

As in nginx, the parent only holds the listening socket, which its children inherit. On a reload a
new child warms up while the old one serves. The old one then stops accepting, finishes its
requests and exits. The parent imports neither JAX nor the models.
"""

import contextlib
import dataclasses
import logging
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import UserError
from .hosting.loading import Selection
from .messages import LateSizes, Launch, Legacy, Reloads, Report, Retire, Retired, Serve, Stop, Warm
from .settings import Settings

T = TypeVar("T")

_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05
_SECONDS_TO_ANSWER = 15
# With `-m`, the child could not find this package wherever the parent did.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.child import main; main()"


class _Stopping(Exception):
    """Ends whatever the parent is waiting for."""


class _Child:
    def __init__(self, launch: Launch) -> None:
        self.channel, theirs = multiprocessing.Pipe()
        arguments = theirs.fileno(), os.getpid(), *sys.path
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
                pass_fds=[theirs.fileno(), *launch.descriptors],
                # JAX would take 75% of a GPU, and leave no room for the next release.
                env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
            )
        self.said: dict[type, Any] = {}
        """Its latest message of each type."""
        self.passed_on: Legacy | None = None
        """What its successor was launched with."""
        self.tell(launch)

    def tell(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has exited, which `poll` will show
            self.channel.send(message)

    def read(self) -> None:
        try:
            while not self.channel.closed and self.channel.poll():
                message = self.channel.recv()
                self.said[type(message)] = message
        except (EOFError, OSError):
            self.channel.close()

    @property
    def error(self) -> UserError | ImportError | None:
        """Why it cannot serve, if it has said."""
        return self.said.get(UserError) or self.said.get(ImportError)

    def failure(self) -> UserError | ImportError:
        """For one that has said why it failed, or has exited."""
        if self.error:
            return self.error
        status = self.process.returncode
        how = f"with status {status}" if status >= 0 else f"at signal {-status}"
        return UserError(f"the models' process, {self.process.pid}, ended {how}")


class Releases:
    """The children that serve one listening socket, which `run` closes.

    Only `stop` may be called from another thread, or from a signal handler.
    """

    def __init__(
        self, selection: Selection, settings: Settings, host: str, listener: socket.socket
    ) -> None:
        self._sockets = listener, *socket.socketpair()
        descriptors = tuple(each.fileno() for each in self._sockets)
        self._launch = Launch(selection, settings, host, descriptors)
        self._children: list[_Child] = []
        self._serving: _Child | None = None
        self._reloads = Reloads()
        self.is_stopping = False

    def stop(self) -> None:
        self.is_stopping = True

    def run(self, when_ready: Callable[[], None], wants_reload: Callable[[], bool]) -> int:
        """Serve until `stop`, and return the exit status. Raises if the models cannot be served."""
        try:
            with contextlib.suppress(_Stopping):
                self._serving, warm = self._start(self._launch)
                _log.info("ready %s", warm.summary)
                when_ready()
                while True:
                    self._poll()
                    if wants_reload():
                        self._reload(self._serving)
        finally:
            self._end_all()
        if self._serving is None:
            _log.info("stopped before the warm-up was complete")
            return 0
        if self._serving.process.returncode and not self.is_stopping:
            raise self._serving.failure()
        return int(self._serving.process.returncode != 0)

    def _start(self, launch: Launch) -> tuple[_Child, Warm]:
        try:
            child = _Child(launch)
        except OSError as error:
            raise UserError(f"cannot start a process for the models: {error}") from None
        self._children.append(child)
        if (warm := self._wait_for(child, Warm)) and child in self._children:
            return child, warm
        raise child.failure()

    def _reload(self, old: _Child) -> None:
        _log.info("loading the models again")
        legacy = self._ask(old, Report(), Legacy)
        try:
            new, warm = self._start(
                dataclasses.replace(self._launch, is_first=False, legacy=legacy)
            )
        except (UserError, ImportError) as error:
            self._reloads = Reloads(self._reloads.done, self._reloads.failed + 1)
            old.tell(self._reloads)
            _log.error("the reload failed, so the models that were serving go on: %s", error)
            return
        self._serving, old.passed_on = new, legacy
        # In this order, whoever sees the reload counted gets only the new models from then on.
        # Connections that come in between wait in the socket's backlog.
        try:
            self._ask(old, Retire(), Retired)
        finally:
            self._reloads = Reloads(self._reloads.done + 1, self._reloads.failed)
            new.tell(self._reloads)
            new.tell(Serve())
        _log.info("reloaded %s", warm.summary)

    def _ask(self, child: _Child, question: object, answer: type[T]) -> T | None:
        """A release that has hung gives no answer, and must not keep its successor out."""
        child.said.pop(answer, None)
        child.tell(question)
        return self._wait_for(child, answer, _SECONDS_TO_ANSWER)

    def _wait_for(self, child: _Child, kind: type[T], seconds: float = float("inf")) -> T | None:
        deadline = time.monotonic() + seconds
        while child in self._children and not child.error and time.monotonic() < deadline:
            self._poll()
            if kind in child.said:
                break
        return child.said.get(kind)

    def _poll(self) -> None:
        """Wait a moment, read what the children have said, and see to those that have exited."""
        channels = [each.channel for each in self._children if not each.channel.closed]
        multiprocessing.connection.wait(channels, _POLL_SECONDS)
        exited = [each for each in self._children if each.process.poll() is not None]
        for child in self._children:
            child.read()
        if self.is_stopping:
            raise _Stopping
        for child in exited:
            self._children.remove(child)
            child.channel.close()
            if child is self._serving:
                raise _Stopping
            if child.process.returncode < 0 and Retired in child.said:
                _log.warning("before its last request was answered, %s", child.failure())
            if self._serving and child.passed_on and (last := child.said.get(Legacy)):
                self._serving.tell(LateSizes(last.observed.sizes - child.passed_on.observed.sizes))

    def _end_all(self) -> None:
        for each in self._sockets:
            each.close()
        for child in self._children:
            if Warm in child.said or child.error:
                child.tell(Stop())
                child.channel.close()  # or it might wait for its last message to be read
            else:  # it has no request to finish, and may be in the middle of a long import
                child.process.kill()
        deadline = time.monotonic() + self._launch.settings.seconds_to_stop + 1
        for child in self._children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(deadline - time.monotonic())
            child.process.kill()
            child.process.wait()
