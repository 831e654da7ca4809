"""A worker's models, from warm-up to the last save."""

import collections
import logging
import threading
import time
from collections.abc import Sequence

import shapebuckets as sb
from shapebuckets.hosting import Board, Inspector, Tally

from ..errors import UserError
from ..model import Model
from .failures import one_line
from .hosted import HostedModel
from .metrics import READY
from .runner import Runner
from .settings import Settings
from .sizes_file import SizesFile

_log = logging.getLogger(__name__)
_SAVE_SECONDS = 30
_PROGRESS_SECONDS = 5


class Stopped(BaseException):
    """The worker was closed while it was warming up."""


class Worker:
    def __init__(self, models: Sequence[Model], settings: Settings) -> None:
        ((name, count),) = collections.Counter(model.name for model in models).most_common(1)
        if count > 1:
            raise UserError(f"{count} models are named {name!r}; give each a name of its own")
        self.settings = settings
        self._sizes_file = None
        if settings.cache_dir:
            try:
                self._sizes_file = SizesFile(settings.cache_dir)
                if settings.cache_dir.is_file():
                    raise NotADirectoryError("it is a file")
                sb.enable_disk_cache(settings.cache_dir / "executables")
            except OSError as error:
                raise UserError(f"cannot use {settings.cache_dir} as a cache: {error}") from None
        self.runners = {m.name: Runner(HostedModel(m, settings), settings) for m in models}
        self.is_ready = False
        self.board = Board(
            lambda: [{**r.metrics.summary(), "ready": self.is_ready} for r in self.runners.values()]
        )
        self._closing = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="sizes", daemon=True)
        self._evictions: dict[Tally, int] = {}
        self._reported_at = time.monotonic()

    def warm_up(self) -> None:
        start = time.monotonic()
        for name, runner in self.runners.items():
            _log.info("warming %s", name)
            try:
                runner.model.warm_up(self._found, self._progress)
            except Exception as error:
                reason = error if isinstance(error, UserError) else one_line(error)
                raise UserError(f"cannot serve {name!r}: {reason}") from error
        if pushed_out := [t.name for t, before in self._evictions.items() if t.evictions > before]:
            raise UserError(
                f"the models need more executables than the cache of {pushed_out[0]} holds; give "
                "it a larger sb.Cache, or lower --max-batch or max_sizes"
            )
        if self._sizes_file:
            self._sizes_file.begin()
        self._saver.start()
        self.is_ready = True
        READY.set(1)
        _log.info(
            "ready after %.1f s, with %d executables (%d from disk)",
            time.monotonic() - start,
            sum(tally.executables for tally in self._evictions),
            sum(tally.disk_hits for tally in self._evictions),
        )

    def close(self) -> None:
        """Finish the accepted requests, and save. A warm-up in progress stops soon after."""
        self._closing.set()
        self.is_ready = False
        READY.set(0)
        for runner in self.runners.values():
            runner.close()
        self.board.close()
        if self._saver.is_alive():
            self._saver.join()

    def _found(self, function: Inspector) -> None:
        self._evictions.setdefault(function.tally, function.tally.evictions)
        if self._sizes_file:
            self._sizes_file.attach(function)

    def _progress(self, done: int, total: int) -> None:
        if self._closing.is_set():
            raise Stopped
        if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            _log.info("warmed %d of %d executables", done, total)

    def _keep_saving(self) -> None:
        is_last = False
        while self._sizes_file and not is_last:
            is_last = self._closing.wait(_SAVE_SECONDS)
            self._sizes_file.save()
