"""Makes sure that the processes which share a program are about to run the same one.

Processes that run different programs would wait for ever in a collective, or exchange garbage. So
before each call, every process posts a line to `jax.distributed`'s coordinator and reads the lines
of the others.
"""

import collections
import json
import os
import threading
import zlib
from collections.abc import Iterable
from typing import Any

import jax

from .._errors import SizeError
from .._jax.devices import coordinator
from .._jax.errors import is_timeout

TIMEOUT_VARIABLE = "SHAPEBUCKETS_PEER_TIMEOUT"
_DEFAULT_SECONDS = 600

_rounds: collections.Counter[tuple[int, ...]] = collections.Counter()
_lock = threading.Lock()


def are_several() -> bool:
    """Whether several processes run. If so, timings differ, and must not choose a program."""
    return bool(jax.process_count() > 1)


def of(devices: Iterable[Any]) -> tuple[int, ...]:
    """The processes that hold these devices, or none if that is only one."""
    found = sorted({device.process_index for device in devices})
    return tuple(found) if len(found) > 1 else ()


def agree(processes: tuple[int, ...], call: str, choice: str = "") -> bool:
    """Whether all processes gave the same `choice`. If their calls differ, all of them raise."""
    store, own = coordinator(), jax.process_index()
    if store is None or own not in processes:
        return True
    with _lock:
        _rounds[processes] += 1
        group, number = f"shapebuckets/{zlib.crc32(repr(processes).encode())}", _rounds[processes]
        store.key_value_set(f"{group}/{number}/{own}", json.dumps([call, choice]))
        posted = dict(store.key_value_dir_get(f"{group}/{number}"))
        keys = {each: f"{group}/{number}/{each}" for each in processes}
        said = {i: json.loads(posted.get(k) or _wait(store, k, i, call)) for i, k in keys.items()}
        if number > 1:  # whoever has posted in this round has finished reading the last
            store.key_value_delete(f"{group}/{number - 1}/{own}")
    for process, (theirs, _) in said.items():
        if theirs != call:
            raise SizeError(
                f"process {own} calls {call}, but process {process} calls {theirs}. Processes that "
                "share a mesh must make the same calls in the same order, with the same global "
                "shapes and buckets; pad each one's part of a batch to a length that they agree on"
            )
    return all(theirs == choice for _, theirs in said.values())


def _wait(store: Any, key: str, process: int, call: str) -> str:
    given = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_SECONDS))
    if not given.isdecimal():
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, not {given!r}")
    try:
        return str(store.blocking_key_value_get(key, int(given) * 1000))
    except jax.errors.JaxRuntimeError as error:
        if not is_timeout(error):
            raise
        raise TimeoutError(
            f"process {process} did not join the call of {call} within {given} seconds. "
            f"Every process of a mesh must make the call; if it is only slow, raise "
            f"{TIMEOUT_VARIABLE}"
        ) from None
