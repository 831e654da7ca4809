"""`sizes.json`: the sizes that each function has seen, and the rungs that it has learned."""

import logging
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import filelock
import msgspec

from shapebuckets.hosting import Inspector, Tally, write_atomically

from ...errors import UserError
from ..messages import Observed, Sizes

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Rung = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Histograms = dict[str, dict[_Count, _Count]]


class _Function(msgspec.Struct):
    sizes: _Histograms = {}
    learned_rungs: dict[str, list[_Rung]] = {}


class _Versioned(msgspec.Struct):
    format_version: int


class _Contents(_Versioned):
    functions: dict[str, _Function] = {}


class SizesFile:
    """Workers may share it: each adds only what it has seen since it last wrote.

    After a reload it starts from what it has `inherited` from the release before, which works with
    a read-only directory too, or with none.
    """

    def __init__(self, directory: Path | None, inherited: Observed | None = None) -> None:
        self._file = directory and directory / "sizes.json"
        try:
            self._earlier = inherited or _observed(_read(self._file) if self._file else {})
        except OSError as error:
            raise UserError(f"cannot use {directory} as a cache: {error}") from None
        self._lock = threading.Lock()
        self._functions: dict[str, Inspector] = {}
        self._tallies: dict[str, Tally] = {}
        self._not_traffic = Sizes()
        """The counts in the functions' histograms that this process's requests did not make."""
        self._written = Sizes()

    def attach(self, function: Inspector) -> None:
        name = function.tally.name
        if name not in self._functions:
            function.restore(_of(name, self._earlier.sizes), self._earlier.rungs.get(name, {}))
            self._functions[name], self._tallies[name] = function, function.tally

    def attach_undecorated(self, tally: Tally) -> None:
        """For a function of the process-wide mode, which has sizes but learns no rungs."""
        _count(tally, self._earlier.sizes)
        self._tallies[tally.name] = tally

    def begin(self) -> None:
        """Count from here. The sizes so far came from earlier or from the warm-up."""
        self._not_traffic = self._counts()

    def add(self, sizes: Sizes) -> None:
        """Take in sizes that another process has seen, and has saved itself."""
        with self._lock:
            self._earlier.sizes.update(sizes)
            self._not_traffic += sizes
            for tally in self._tallies.values():
                _count(tally, sizes)

    def observed(self) -> Observed:
        with self._lock:
            rungs = {name: self._earlier.rungs.get(name, {}) | x for name, x in self._rungs()}
            return Observed(self._earlier.sizes + self._traffic(), self._earlier.rungs | rungs)

    def save(self) -> None:
        if self._file:
            with self._lock:  # two at once would both add the same new sizes
                try:
                    self._save(self._file)
                except (OSError, UserError) as error:
                    _log.warning("cannot save the observed sizes: %s", error)

    def _save(self, file: Path) -> None:
        traffic = self._traffic()
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(file.with_suffix(".lock"), timeout=10):
            functions = _read(file)
            sizes = _observed(functions).sizes + (traffic - self._written)
            for name in self._tallies:
                functions.setdefault(name, _Function()).sizes = _of(name, sizes)
            for name, rungs in self._rungs():
                functions[name].learned_rungs |= rungs
            write_atomically(file, msgspec.json.encode(_Contents(FORMAT_VERSION, functions)))
        self._written = traffic

    def _traffic(self) -> Sizes:
        return self._counts() - self._not_traffic

    def _counts(self) -> Sizes:
        return _flat({name: each.histograms() for name, each in self._tallies.items()})

    def _rungs(self) -> list[tuple[str, dict[str, list[int]]]]:
        return [
            (name, {dimension: [*rungs] for dimension, rungs in each.learned_rungs.items()})
            for name, each in self._functions.items()
        ]


def _count(tally: Tally, sizes: Sizes) -> None:
    """Unlike `restore`, it leaves the function's rungs as they are."""
    for (name, dimension, size), calls in sizes.items():
        if name == tally.name:
            tally.size_counts({dimension: size})[0].value += calls


def _flat(functions: dict[str, _Histograms]) -> Sizes:
    return Counter(
        {
            (name, dimension, size): calls
            for name, histograms in functions.items()
            for dimension, histogram in histograms.items()
            for size, calls in histogram.items()
        }
    )


def _of(function: str, sizes: Sizes) -> _Histograms:
    histograms: _Histograms = {}
    for (name, dimension, size), calls in sizes.items():
        if name == function:
            histograms.setdefault(dimension, {})[size] = calls
    return histograms


def _observed(functions: dict[str, _Function]) -> Observed:
    sizes = _flat({name: each.sizes for name, each in functions.items()})
    return Observed(sizes, {name: each.learned_rungs for name, each in functions.items()})


def _read(file: Path) -> dict[str, _Function]:
    try:
        text = file.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version != FORMAT_VERSION:
            raise UserError(
                f"{file} has format version {version}, but this release reads "
                f"{FORMAT_VERSION}; upgrade, or use another --cache-dir"
            )
        return msgspec.json.decode(text, type=_Contents).functions
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        kept = file.with_suffix(f".damaged-{time.time_ns()}")
        try:
            file.rename(kept)
        except OSError as failure:  # the directory is read-only, so no save will overwrite it
            _log.warning("%s is damaged (%s), and is ignored: %s", file, error, failure.strerror)
        else:
            _log.warning("%s is damaged (%s), and is kept as %s", file, error, kept.name)
        return {}
