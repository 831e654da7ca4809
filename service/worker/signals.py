"""Stopping on SIGTERM or Ctrl-C, in a bounded time whatever a model is doing."""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn


def on_signal(handle: Callable[[int], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _frame: handle(number))


def stop_on_signal(stop: Callable[[], None], patience: float) -> None:
    """The first signal calls `stop`. The process ends at a second, or `patience` seconds later."""

    def first(_number: int) -> None:
        on_signal(lambda number: os._exit(128 + number))
        # It needs no GIL, and prints where each thread is.
        faulthandler.dump_traceback_later(patience, exit=True)
        stop()

    on_signal(first)


def exit_now(status: int) -> NoReturn:
    """For when a thread is still in a model's code, which a normal exit may wait for or crash."""
    sys.stdout.flush()
    os._exit(status)
