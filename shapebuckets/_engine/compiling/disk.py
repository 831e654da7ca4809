"""`sb.enable_disk_cache`: executables that survive a restart.

JAX's persistent cache makes the keys and serialises the executables. JAX's file store never
replaces a bad entry, and fails when it is given a size limit, so `Store` keeps the files instead.

JAX's key is a hash of the lowered program, and masking and lowering take longer than loading does.
So a second, small entry leads straight from a trace and a bucket to JAX's entry: see `fetch`.
A third kind notes that two traces were found to agree: see `methods/checks.py`.
"""

import contextlib
import functools
import hashlib
import logging
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import platformdirs

from ..._jax import stored, versions
from ..._masking.spelling import Unspellable
from ..._observe import compiles
from ..._sizes.ladders import positive
from ..methods import checks

_log = logging.getLogger("shapebuckets")

FORMAT_VERSION = 1
_HEADER = b"shapebuckets executable %d\n" % FORMAT_VERSION
_SUFFIX = ".executable"
_UNFINISHED = ".unfinished"
_ABANDONED_AFTER_SECONDS = 3600
_DEFAULT_MAX_BYTES = 2**30
# Measuring the directory reads every file's size. So a full one is cut by this share, and a process
# measures again once it has written as much, since other processes may be writing too.
_SLACK = 1 / 16

_store: "Store | None" = None


def enable_disk_cache(path: str | os.PathLike[str], max_bytes: int = 2**31) -> None:
    """Keep compiled executables in the directory `path`, dropping the least recently used.

    This turns on JAX's persistent cache for the whole process, plain `jit` included. Processes
    may share a directory. Whoever can write to it can run code in those processes, so a directory
    that other users can write to is refused.

    After a restart, a function whose traces are unchanged loads its executables with no comparing,
    masking or lowering. Only the compile is saved for a program with a callback, a primitive or
    rule from outside JAX, a native call such as LAPACK's, or several devices. The same goes for
    every program once after an upgrade of this library, and whenever one of JAX's lowering rules
    has been replaced.
    """
    store = Store(Path(path).expanduser().absolute(), positive("max_bytes", max_bytes))
    store.open()
    if not versions.DISK_CACHE.is_on():
        return
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", str(store.path))
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # XLA's own caches put the directory's name into each key, and ignore the size limit.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    stored.look_for_a_store_again()
    _use(store)


def enable_default_cache() -> None:
    """The cache of `python -m shapebuckets`. Nobody asked for it, so it must never be in the way.

    It changes none of JAX's settings, and stands aside if the program names a cache of its own.
    """
    with contextlib.suppress(OSError, RuntimeError):  # the latter for a user with no home
        path = platformdirs.user_cache_path("shapebuckets", appauthor=False) / "executables"
        if path.is_absolute() and not versions.DISK_CACHE.lacks:
            (store := Store(path, _DEFAULT_MAX_BYTES, is_default=True)).open()
            _use(store)


def _use(store: "Store") -> None:
    global _store
    if _store is None:
        stored.use_executable_store(_current, compiles.is_building)
        checks.use_record(_Statements())
    _store = store


def _current() -> "Store | None":
    if _store is None or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    return None if _store.is_default and jax.config.jax_compilation_cache_dir else _store  # type: ignore[attr-defined]


def _require_private_directory(path: Path) -> None:
    if not path.is_dir():
        raise NotADirectoryError(f"the disk cache {str(path)!r} is a file; give a directory")
    if _others_can_write(path.stat()):
        raise PermissionError(
            f"other users can write to the disk cache {str(path)!r}, and so could run code in this "
            "process; own it and run `chmod go-w` on it, or name a new directory inside it"
        )


def _others_can_write(status: os.stat_result) -> bool:
    if os.name != "posix":  # Windows keeps permissions in lists that `stat` does not show
        return False
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return bool(is_open) or status.st_uid not in (0, os.geteuid())


def fetch(
    spelled: Callable[[], str], lower: Callable[[], jax.stages.Lowered]
) -> jax.stages.Compiled:
    """`lower().compile()`, skipping both if the disk has an entry for the text `spelled()`."""
    if (store := _current()) is None:
        return lower().compile()
    if (lowerings := stored.lowering_rules()) is None:
        return lower().compile()
    try:
        key = f"shortcut {_library_digest()} {stored.environment()} {lowerings} {spelled()}"
    except Unspellable:
        return lower().compile()
    # A load that fails is JAX's to report and repair.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if (saved := store.get(key)) and (compiled := stored.unwrapped(saved)):
            compiles.note_disk_hit()
            return compiled
    lowered, store.asked.key = lower(), None
    compiled = lowered.compile()
    is_stored = store.asked.key and not stored.is_withheld(store.asked.key)
    if is_stored and (saved := stored.wrapping(lowered, compiled, store.asked.key)):
        store.put(key, saved)
    return compiled


@functools.cache
def _library_digest() -> str:
    """A hash of our source. Programs depend on the masking rules, which change within a version."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


class Store:
    """A file is a header, a SHA-256 of the rest, and an entry. Any other file is a miss."""

    def __init__(self, path: Path, max_bytes: int, is_default: bool = False) -> None:
        self.path, self.is_default = path, is_default
        self.keeps_arrays = not is_default
        """Whether it takes an executable with an array built in, which may be the user's data."""
        self._max_bytes = max_bytes
        self._room = 0
        """The bytes that may be written before the directory is measured again."""
        self._has_warned = is_default
        self.asked = threading.local()
        """`asked.key` is the last key that this thread looked up."""

    def open(self) -> None:
        with contextlib.suppress(OSError):  # the first write reports a full or read-only disk
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.exists():
            _require_private_directory(self.path)

    def get(self, key: str) -> bytes | None:
        self.asked.key = key
        file = self._file(key)
        try:
            if _others_can_write(self.path.stat()):  # the directory changed after its check
                return None
            sealed = file.read_bytes()
        except OSError:
            return None
        value = sealed[len(_HEADER) + hashlib.sha256().digest_size :]
        if sealed != _sealed(value):
            _log.warning("the disk cache entry %r is damaged, and will be replaced", str(file))
            return None
        with contextlib.suppress(OSError):  # a read-only cache is still worth reading
            os.utime(file)
        return value

    def put(self, key: str, value: bytes) -> None:
        sealed = _sealed(value)
        if len(sealed) > self._max_bytes:
            return
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._file(key), sealed)
            self._room -= len(sealed)
            if self._room < 0:
                self._shrink()
        except OSError as error:
            if not self._has_warned:
                _log.warning("cannot write to the disk cache, so restarts will compile: %s", error)
            self._has_warned = True

    def _file(self, key: str) -> Path:
        return self.path / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)

    def _shrink(self) -> None:
        entries = []
        abandoned_before = time.time() - _ABANDONED_AFTER_SECONDS
        for file in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process got there first
                status = file.stat()
                if file.suffix == _SUFFIX:
                    entries.append((status.st_mtime_ns, status.st_size, file))
                elif file.suffix == _UNFINISHED and status.st_mtime < abandoned_before:
                    file.unlink()
        total, slack = sum(size for _, size, _ in entries), int(_SLACK * self._max_bytes)
        for _, size, file in sorted(entries) if total > self._max_bytes else ():
            if total > self._max_bytes - slack:
                file.unlink(missing_ok=True)
                total -= size
        self._room = min(self._max_bytes - total, slack)


class _Statements:
    """The `checks.Record` on disk: an empty entry for each statement, keyed by library versions."""

    def __contains__(self, statement: str) -> bool:
        return (store := _current()) is not None and store.get(self._key(statement)) is not None

    def add(self, statement: str) -> None:
        if store := _current():
            store.put(self._key(statement), b"")

    def _key(self, statement: str) -> str:
        return f"statement {_library_digest()} {jax.__version__} {np.__version__} {statement}"


def _sealed(value: bytes) -> bytes:
    return _HEADER + hashlib.sha256(value).digest() + value


def write_atomically(file: Path, data: bytes) -> None:
    """Readers see the old contents or the new, and never a part."""
    descriptor, name = tempfile.mkstemp(_UNFINISHED, dir=file.parent)
    try:
        with os.fdopen(descriptor, "wb") as unfinished:
            unfinished.write(data)
        Path(name).replace(file)
    finally:
        Path(name).unlink(missing_ok=True)
