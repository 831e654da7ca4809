"""The launcher's report and dashboard. Both are of the program's first process alone."""

import atexit
import functools
import os
import sys

from .imports import when_jax_is_imported

COMMAND = "python -m shapebuckets"

_FIRST_PROCESS = os.getpid()  # a forked child inherits the handlers below


def report_at_exit() -> None:
    atexit.unregister(_print_report)  # `pdb` may run the program again
    atexit.register(_print_report)  # first in, so after the program's handlers


@functools.cache  # `pdb` may run the program again
def serve_dashboard(port: int) -> None:
    when_jax_is_imported(functools.partial(_serve, port))


def _serve(port: int) -> None:
    from ..._observe.dashboard.server import serve_metrics

    if os.getpid() == _FIRST_PROCESS:
        try:
            server = serve_metrics(port)
        except OSError as error:
            sys.exit(f"{COMMAND}: --metrics-port {port}: {error.strerror}")
        _say(f"the dashboard is at {server.url}/dashboard")


def _print_report() -> None:
    if os.getpid() == _FIRST_PROCESS:
        library = sys.modules.get("shapebuckets")
        _say(str(library.compile_report()) if library else "JAX was never imported")


def _say(text: str) -> None:
    if sys.__stderr__ and not sys.__stderr__.closed:
        print(f"shapebuckets: {text}", file=sys.__stderr__, flush=True)
