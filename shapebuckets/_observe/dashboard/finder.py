"""The compile report, its timeline and what the process-wide mode has done, as data for JSON."""

import functools
import heapq
import time
from collections.abc import Iterable, Sequence
from typing import Any

from ..._jax.source import Place
from .. import compiles, ledger, overlap, totals
from ..ledger import Burst, Entry
from ..report import file_and_line, printable, row_of, shortened, what_compiled
from ..tally import Tally
from ..totals import Cause

# Describing a row holds the GIL and slows calls, and nobody reads more rows than this.
_MOST_ROWS = 50
_MOST_LISTED = 20
_LONGEST_CODE = 300
# Two shapes may be a whole batch and a last short one, which is no reason to edit a program.
_FEWEST_OCCURRENCES = 3


def finder(recent_seconds: float) -> dict[str, Any]:
    now = time.time()
    with ledger.reading() as (entries, bursts):
        recent = [entry for entry in entries if now - entry.lost_at < recent_seconds]
        shown = {e.serial: e for e in (*_worst(entries, _MOST_ROWS), *_worst(recent, _MOST_ROWS))}
        latest = max(entries, key=lambda entry: entry.lost_at, default=None)
        return {
            "rows": [_row(entry, now - recent_seconds) for entry in shown.values()],
            "more_rows": len(entries) - len(shown),
            "latest_lost": {**_name(latest), "time": latest.lost_at}
            if latest and latest.lost_at
            else None,
            "bursts": [*map(_burst, bursts)],
            "compiling": [*map(_running, compiles.in_progress())],
            "causes": {cause: vars(total).copy() for cause, total in totals.by_cause.items()},
            "warm_up_seconds": totals.by_cause[Cause.WARM_UP].seconds - overlap.in_warm_up.seconds,
            "absorbable": vars(totals.absorbable).copy(),
            "avoided": vars(totals.avoided()),
            "mode": {
                cause: _listed(entries, cause)
                for cause in (Cause.MODE_BUCKET, Cause.MODE_HOT, Cause.MODE_UNMASKED)
            },
        }


def _worst(entries: Iterable[Entry], most: int) -> list[Entry]:
    return heapq.nlargest(most, entries, key=lambda entry: (entry.lost_seconds, entry.seconds))


def _name(entry: Entry) -> dict[str, Any]:
    function = "" if entry.function == "<module>" else printable(entry.function)
    return {"id": entry.serial, "function": function, "where": _where(entry.origin.place)}


@functools.lru_cache(maxsize=1024)  # each poll names every burst
def _where(place: Place) -> str:
    return printable(file_and_line(place.file, place.line))


def _row(entry: Entry, recent_since: float) -> dict[str, Any]:
    row, tally = row_of(entry), entry.tally()
    is_recent = entry.lost_at > recent_since
    # A pause does not mend a line that cannot be masked: its next new size will compile.
    is_there = tally is not None or entry.origin.kind != "bucketed"
    is_unmasked = entry.falls_back and entry.lost_at and is_there
    needs_an_edit = bool((is_recent or is_unmasked) and row.fix and _keeps_compiling(entry))
    is_cold = tally is not None and entry.waited_at > max(tally.warmed_at, recent_since)
    return {
        **_name(entry),
        "what": printable(what_compiled(row)),
        "code": row.code[:_LONGEST_CODE] + "..." * (len(row.code) > _LONGEST_CODE),
        "changed": printable(row.changed),
        "fix": printable(shortened(row.fix)),
        "count": row.count,
        "seconds": row.seconds,
        "lost_seconds": entry.lost_seconds,
        "warm_up_seconds": (entry.seconds - entry.lost_seconds) * _share_waited(tally),
        "card": tally and tally.name,
        "needs": "edit" if needs_an_edit else "warm-up" if is_cold else None,
    }


def _share_waited(tally: Tally | None) -> float:
    """How long a function's warm-up took, as a share of the sum of its parallel compiles."""
    if not (tally and tally.warm_up_seconds):
        return 1
    return 1 - tally.overlap_seconds / tally.warm_up_seconds


def _keeps_compiling(entry: Entry) -> bool:
    """Whether more of the same calls would compile again, even after a warm-up."""
    if entry.origin.kind == "bucketed":
        return entry.falls_back or bool(entry.cause) or entry.recompiles + 1 >= _FEWEST_OCCURRENCES
    compiles_of_one = max((each.compiles for each in entry.histories.values()), default=0)
    return entry.recompiles > 0 and compiles_of_one >= _FEWEST_OCCURRENCES


def _burst(burst: Burst) -> dict[str, Any]:
    fields = {key: value for key, value in vars(burst).items() if key != "entry"}
    return _name(burst.entry) | fields


def _running(running: compiles.Compile) -> dict[str, Any]:
    return {
        "function": running.function,
        "where": running.place.file and _where(running.place),
        "kind": running.kind,
        "bucket": running.bucket,
        "is_warm_up": running.is_warm_up,
        "seconds": running.seconds,
    }


def _listed(entries: Sequence[Entry], cause: Cause) -> dict[str, Any]:
    """The lines that have had compiles of this cause."""
    found = [entry for entry in entries if entry.causes[cause]]
    worst = [
        _name(entry)
        | {"count": entry.causes[cause], "reason": getattr(entry.fallback, "reason", "")}
        for entry in _worst(found, _MOST_LISTED)
    ]
    return {"lines": len(found), "worst": worst}
