"""The dashboard of one process: its page, its data, and a short history for the charts."""

import base64
import collections
import functools
import hashlib
import importlib.resources
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import compiles
from ..tally import tallies
from .report import report

_SAMPLE_SECONDS = 2
_SAMPLES = 450


@dataclass(frozen=True)
class Document:
    body: bytes
    headers: Mapping[str, str]


class Board:
    """The page and its data, for any server to serve from `routes`.

    In a worker, `models` reports on each model, and `unrouted` counts by status the requests that
    reached none.
    """

    def __init__(
        self,
        models: Callable[[], list[dict[str, Any]]] = list,
        unrouted: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        self._models = models
        self._unrouted = unrouted
        self._history = collections.deque([self._sample()], maxlen=_SAMPLES)
        self._closed = threading.Event()
        threading.Thread(target=self._record, name="shapebuckets-history", daemon=True).start()
        self.routes: Mapping[str, Callable[[], Document]] = {
            "/dashboard": _page,
            "/dashboard/data": self._data,
        }

    def close(self) -> None:
        self._closed.set()

    def _data(self) -> Document:
        history = [*self._history.copy(), self._sample()]
        data = {**report(), "models": self._models(), "history": history}
        data["unrouted"] = dict(self._unrouted())
        headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
        return Document(json.dumps(data).encode(), headers)

    def _record(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            self._history.append(self._sample())

    def _sample(self) -> dict[str, Any]:
        functions, models = tallies(), self._models()
        rows = [row for tally in functions for row in tally.rows.copy().values()]
        return {
            "time": time.time(),
            "hits": sum(row.hits for row in rows),
            "misses": sum(row.misses for row in rows),
            "compiles": sum(row.compiles for row in rows),
            "compile_seconds": sum(tally.compile_seconds for tally in functions),
            "evictions": sum(tally.evictions for tally in functions),
            "unbucketed": compiles.unbucketed.copy().total(),
            "requests": sum(sum(model["requests"].values()) for model in models),
            "queue": sum(model["queue"] for model in models),
            "p99_seconds": max((model["p99_seconds"] or 0 for model in models), default=0),
        }


@functools.cache
def _page() -> Document:
    """One document, so that it loads nothing else and works under any path prefix."""
    files = importlib.resources.files(__package__)
    html, style, *scripts = (
        (files / name).read_text("utf-8")
        for name in ("page.html", "page.css", "dom.js", "charts.js", "findings.js", "page.js")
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
