"""Where a release's process starts. It is tied to its parent before the slow imports begin."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from ..errors import UserError
from .logs import log_to_stderr
from .signals import exit_now, ignore_hangups, on_signal

_log = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_EXIT = 5


def main() -> None:
    ignore_hangups()
    on_signal(lambda _number: exit_now(0))  # until the models are warm there is nothing to finish
    descriptor, parent_id = map(int, sys.argv[1:3])
    _die_with(parent_id)
    del sys.argv[1:]  # a model's module may parse them
    with Connection(descriptor) as parent:
        launch = parent.recv()
        for each in (descriptor, *launch.descriptors):
            os.set_inheritable(each, False)  # a program that a model runs must not hold the port
        log_to_stderr(launch.settings.log_format)
        try:
            from .serving import serve

            return serve(launch, parent)
        except ImportError as error:
            failure: Exception = ImportError(str(error), name=error.name)
        except UserError as error:
            failure = UserError(str(error))
        except Exception as error:  # so that it is in the log's format, and the process does end
            _log.exception("the models' process failed")
            failure = UserError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(ConnectionError):
            parent.send(failure)
    # A normal exit runs the models' own clean-up, but also waits for any thread that they started.
    faulthandler.dump_traceback_later(_SECONDS_TO_EXIT, exit=True)
    sys.exit(1)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, name="parent", daemon=True).start()
    if sys.platform == "linux":  # this works even if a model has hung while it holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
