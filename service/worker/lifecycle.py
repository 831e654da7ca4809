"""A worker's models, from warm-up to the last save."""

import gc
import logging
import threading
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import shapebuckets as sb
from shapebuckets.hosting import Board, Inspector, Tally, tallies, warming_up

from ..errors import Refusal, UserError
from ..model import Model
from .catalog import Catalog
from .hosting.hosted import HostedModel
from .hosting.sizes_file import SizesFile
from .messages import Observed
from .metrics import READY, ModelMetrics, report_device_memory, unrouted_counts
from .scheduling.admission import Admission
from .scheduling.own_threads import OwnThreads
from .scheduling.runner import Runner
from .settings import Settings

_log = logging.getLogger(__name__)
_WARMING = "the worker is still warming up"
_SAVE_SECONDS = 30
_PROGRESS_SECONDS = 5
_SECONDS_TO_NOTICE = 1
"""How long a run that has been abandoned gets to stop, at the least."""


class Worker:
    """The models of one process, and whether each can take a request.

    It can start with none, so that health has something to answer for while they load.
    """

    def __init__(self, models: Sequence[Model], settings: Settings) -> None:
        self.settings = settings
        self.catalog = Catalog([], self._runner_for)
        self.unrouted = unrouted_counts()
        self.arriving = Admission(settings)
        """Requests that name their model in a body which is still being read."""
        self._metrics: dict[str, ModelMetrics] = {}
        self._own_threads = OwnThreads(lambda: self.catalog.runners, settings.allow_fallback)
        self._is_warm = False
        self._stuck_since: dict[str, float] = {}
        """For each model that is stuck, when the run began."""
        self._drain_by: float | None = None
        self.sizes = SizesFile(None)
        self._closed = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="sizes", daemon=True)
        self._reported_at = time.monotonic()
        self.board = Board(self._summaries, unrouted=self.unrouted.by_status)
        READY.set_function(lambda: self.is_ready)
        self.set_models(models)

    def set_models(self, models: Sequence[Model]) -> None:
        """Before `warm_up`."""
        self.catalog = Catalog(models, self._runner_for)

    @property
    def is_ready(self) -> bool:
        return self._is_warm and not self.is_draining and not self.stuck_models

    @property
    def is_draining(self) -> bool:
        return self._drain_by is not None

    @property
    def stuck_models(self) -> list[str]:
        return [runner.model.name for runner in self.catalog.runners if runner.is_stuck]

    @property
    def busy_models(self) -> list[str]:
        return [runner.model.name for runner in self.catalog.runners if runner.is_busy]

    def require_ready(self, runner: Runner) -> None:
        if reason := self.why_unready(runner):
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason)

    def require_loaded(self) -> None:
        if not self.catalog.runners:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the worker is still loading its models")

    def require_warm(self) -> None:
        if not self._is_warm:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _WARMING)

    def why_unready(self, runner: Runner) -> str | None:
        if not self._is_warm:
            return _WARMING
        if runner.is_stuck:
            return (
                f"model {runner.model.name!r} has been on one run for over "
                f"{self.settings.max_run_seconds:g} s (--max-run-seconds)"
            )
        return None

    def warm_up(self, inherited: Observed | None = None) -> str:
        """Returns a summary for the log."""
        report_device_memory()
        if self.settings.cache_dir:
            _open_cache(self.settings.cache_dir)
        self.sizes = SizesFile(self.settings.cache_dir, inherited)
        self._own_threads.start()
        summary = self._warm()
        for tally in tallies():
            if tally.is_automatic:
                self.sizes.attach_undecorated(tally)
        self.sizes.begin()
        # Keep later collections off the models' traces. Going over those stalls every stream.
        gc.collect()
        gc.freeze()
        self._saver.start()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self._is_warm = True
        return summary

    def _warm(self) -> str:
        start = time.monotonic()
        evictions: dict[Tally, int] = {}

        def found(function: Inspector) -> None:
            evictions.setdefault(function.tally, function.tally.evictions)
            self.sizes.attach(function)

        for runner in self.catalog.runners:
            self._own_threads.warming = model = runner.model
            _log.info("warming %s", model.name)
            try:
                with warming_up():
                    model.warm_up(found, self._progress)
            except (Exception, SystemExit) as error:  # a model may raise anything
                raise UserError(f"cannot serve {model.name!r}: {model.explain(error)}") from error
            finally:
                self._own_threads.warming = None
            runner.start()
        if pushed_out := [t.name for t, before in evictions.items() if t.evictions > before]:
            raise UserError(
                f"the models need more executables than the cache of {pushed_out[0]} holds; give "
                "it a larger sb.Cache, or lower --max-batch or max_sizes"
            )
        return (
            f"after {time.monotonic() - start:.1f} s, "
            f"with {sum(tally.executables for tally in evictions)} executables "
            f"({sum(tally.disk_hits for tally in evictions)} from disk)"
        )

    def begin_draining(self) -> None:
        """Start the clock on `--max-drain-seconds`, unless it has started."""
        self._drain_by = self._drain_by or time.monotonic() + self.settings.max_drain_seconds

    def close(self) -> None:
        """Finish the accepted requests if there is time, and save."""
        self.begin_draining()
        assert self._drain_by is not None
        deadline = max(self._drain_by, time.monotonic() + _SECONDS_TO_NOTICE)
        for runner in self.catalog.runners:
            runner.close(deadline - time.monotonic())
        self._closed.set()
        self._own_threads.stop()
        gc.unfreeze()
        self.board.close()
        if self._saver.is_alive():
            self._saver.join()

    def _runner_for(self, model: Model) -> Runner:
        if (name := model.name) not in self._metrics:

            def versions() -> list[Runner]:
                return self.catalog.versions.get(name, [])

            self._metrics[name] = ModelMetrics(name, self.settings.max_queue, versions)
        return Runner(HostedModel(model, self.settings), self.settings, self._metrics[name])

    def _summaries(self) -> list[dict[str, Any]]:
        now, stuck_since = time.monotonic(), self._stuck_since
        return [
            self._metrics[name].summary()
            | {
                "ready": not any(map(self.why_unready, versions)),
                "stuck_seconds": now - stuck_since[name] if name in stuck_since else None,
                "streams": any(each.model.streams for each in versions),
            }
            for name, versions in self.catalog.versions.items()
        ]

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            _log.info("warmed %d of %d executables", done, total)

    def _keep_saving(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(_SAVE_SECONDS)
            self.sizes.save()

    def _watch(self) -> None:
        while not self._closed.wait(1):
            stuck, reported = set(self.stuck_models), self._stuck_since
            for name in stuck - reported.keys():
                _log.error("%s is stuck: a run has lasted past --max-run-seconds", name)
            for name in reported.keys() - stuck:
                _log.info("%s is no longer stuck", name)
            began = time.monotonic() - self.settings.max_run_seconds
            self._stuck_since = {name: reported.get(name, began) for name in stuck}


def _open_cache(directory: Path) -> None:
    try:
        if directory.is_file():
            raise NotADirectoryError("it is a file")
        sb.enable_disk_cache(directory / "executables")
    except OSError as error:
        raise UserError(f"cannot use {directory} as a cache: {error}") from None
