"""The process that holds the port and takes the signals, until SIGTERM or Ctrl-C."""

import logging
import sys
import threading
from collections.abc import Callable

from ..errors import UserError
from .hosting.loading import Selection
from .http.listening import address, listen, warn_if_open
from .logs import log_to_stderr
from .releases import Releases
from .settings import Settings
from .signals import Hangups, exit_now, stop_on_signal

_log = logging.getLogger(__name__)


def serve(
    selection: Selection,
    settings: Settings,
    host: str,
    port: int,
    when_ready: Callable[[str], None] = lambda _url: None,
) -> None:
    """`when_ready` gets the worker's address, on a thread of its own."""
    log_to_stderr(settings.log_format)
    listener = listen(host, port)
    url = f"http://{address(host, listener.getsockname()[1])}"
    releases = Releases(selection, settings, host, listener)
    stop_on_signal(releases.stop, settings.seconds_to_stop + 5)
    hangups = Hangups()
    warn_if_open(host, settings)
    _log.info("listening on %s, with the dashboard at %s/dashboard", url, url)
    failures: list[UserError] = []

    def use_worker() -> None:
        try:
            when_ready(url)
        except UserError as error:
            if not releases.is_stopping:  # during a drain, it fails for want of a worker
                failures.append(error)
            releases.stop()

    user = threading.Thread(target=use_worker, name="when-ready", daemon=True)
    status = releases.run(user.start, hangups.take)
    if failures:
        raise failures[0]
    if status == 0:
        _log.info("drained and stopped")
    (exit_now if user.is_alive() else sys.exit)(status)
