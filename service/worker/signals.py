"""SIGHUP reloads. SIGTERM, Ctrl-C or a closed terminal stops, in a bounded time."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

_SAME_EVENT_SECONDS = 2


def on_signal(handle: Callable[[int], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: handle(number))


def ignore_hangups() -> None:
    """With a handler, since the programs that a model starts would inherit `SIG_IGN`."""
    signal.signal(signal.SIGHUP, lambda *_: None)


class Hangups:
    """SIGHUP asks for a reload, but it is also how a terminal says that it has closed.

    So a SIGHUP at about the time that the terminal goes, in either order, becomes a SIGTERM. That
    is when any other program would end: not under `nohup`, nor after `disown` or `setsid`.
    """

    def __init__(self) -> None:
        self._has_come = False
        self._came_at = float("-inf")
        before = signal.signal(signal.SIGHUP, self._note)
        self._may_close = before is not signal.SIG_IGN and _has_terminal()
        if self._may_close:
            threading.Thread(target=self._watch_terminal, name="terminal", daemon=True).start()

    def take(self) -> bool:
        """Whether a reload has been asked for since the last time. Several count as one."""
        if not self._has_come or (self._may_close and not _has_terminal()):
            return False
        self._has_come = False
        return True

    def _note(self, *_: object) -> None:
        """It does no more, since a handler may interrupt any code of the main thread."""
        self._has_come, self._came_at = True, time.monotonic()

    def _watch_terminal(self) -> None:
        while _has_terminal():
            time.sleep(0.2)
        closed_at = time.monotonic()
        while time.monotonic() < closed_at + _SAME_EVENT_SECONDS:
            if self._came_at > closed_at - _SAME_EVENT_SECONDS:
                return os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.05)
        self._may_close = False


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def stop_on_signal(stop: Callable[[], None], patience: float) -> None:
    """The first signal calls `stop`. The process ends at a second, or `patience` seconds later."""

    def first(_number: int) -> None:
        on_signal(lambda number: os._exit(128 + number))
        faulthandler.dump_traceback_later(patience, exit=True)
        stop()

    on_signal(first)


def exit_now(status: int) -> NoReturn:
    """For when a thread is still in a model's code, which a normal exit may wait for or crash."""
    with contextlib.suppress(OSError):  # the terminal may have closed
        sys.stdout.flush()
    os._exit(status)
