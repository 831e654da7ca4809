"""The dashboard of one process: its page, and the data that the page polls."""

import base64
import collections
import functools
import hashlib
import importlib.resources
import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .history import READING, History
from .report import report

_SCRIPTS = ("dom.js", "charts.js", "findings.js", "advice.js", "finder.js", "cards.js", "page.js")
_TIMINGS = ("p99_seconds", "first_token_seconds", "token_seconds")


@dataclass(frozen=True)
class Document:
    body: bytes
    headers: Mapping[str, str]


class Board:
    """The page and its data, for any server to serve from `routes`.

    In a worker, `models` reports on each model, and `unrouted` counts by status the requests that
    reached none.
    """

    tells_its_end = False
    """Whether the server also has `/dashboard/end`, where a page waits for the last figures."""

    def __init__(
        self,
        models: Callable[[], list[dict[str, Any]]] = list,
        unrouted: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        self._models = models
        self._unrouted = unrouted
        self._history = History(self._of_worker)
        # Tells the page of a restart, or of another replica behind the same address.
        self._process = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        self._ended_at: float | None = None
        self.routes: Mapping[str, Callable[[], Document]] = {
            "/dashboard": _page,
            "/dashboard/data": self._data,
        }

    def note_exit(self) -> None:
        """From now on, the data says that its figures are the final ones."""
        self._ended_at = time.time()

    def close(self) -> None:
        self._history.close()

    def _data(self) -> Document:
        with READING:
            compiles = report(self._history)
        data = {
            **compiles,
            "process": self._process,
            "ended_at": self._ended_at,
            "tells_its_end": self.tells_its_end,
            "models": self._models(),
            "unrouted": dict(self._unrouted()),
            "history": self._history.samples(),
            "recent_seconds": self._history.recent_seconds,
        }
        headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        return Document(json.dumps(data).encode(), headers)

    def _of_worker(self) -> dict[str, Any]:
        models = self._models()
        statuses: collections.Counter[str] = collections.Counter()
        for counts in (self._unrouted(), *(model["requests"] for model in models)):
            statuses.update({str(status): count for status, count in counts.items() if count})
        return {
            "requests": statuses.total(),
            "statuses": statuses,
            "queue": sum(model["queue"] for model in models),
            "running": sum(model["running"] for model in models if model["streams"]),
            **{key: max((model[key] or 0 for model in models), default=0) for key in _TIMINGS},
        }


@functools.cache
def _page() -> Document:
    """One document, so that it loads nothing else and works under any path prefix."""
    files = importlib.resources.files(__package__)
    html, style, *scripts = (
        (files / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; "
        f"style-src {_digest(style)}; script-src {_digest(script)}"
    )
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return Document(html.encode(), headers)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
