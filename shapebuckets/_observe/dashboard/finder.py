"""The compile report, its timeline and what the process-wide mode has done, as data for JSON."""

import functools
import heapq
import time
from collections.abc import Container, Iterable, Sequence
from typing import Any

from ..._jax.source import Place
from .. import compiles, ledger, overlap, remedies, totals
from ..ledger import Burst, Entry
from ..losses import Losses
from ..report import VISIBLE_SECONDS, file_and_line, printable, row_of, shortened, what_compiled
from ..sightings import Origin
from ..tally import Tally
from ..totals import Cause
from ..wording import cut, names_an_action
from .lost import lost_by, lost_in_all

# Describing a row holds the GIL and slows calls, and nobody reads more rows than this.
_MOST_ROWS = 50
_MOST_LISTED = 20
_LONGEST_CODE = 300
# Two shapes may be a whole batch and a last short one, which is no reason to edit a program.
_FEWEST_OCCURRENCES = 3
_USE_THE_FIT = "pad less, with the fitted ladder on its card"


def finder(recent_seconds: float, fitted: Container[str] = ()) -> dict[str, Any]:
    """`fitted` names the functions for which the page has a better ladder."""
    now = time.time()
    with ledger.reading() as (every, bursts):
        entries = [e for e in every if e.compiles or e.losses.seconds >= VISIBLE_SECONDS]
        recent = [entry for entry in entries if now - entry.lost_at < recent_seconds]
        shown = {e.serial: e for e in (*_worst(entries, _MOST_ROWS), *_worst(recent, _MOST_ROWS))}
        compiled = (entry for entry in entries if entry.losses.compiles)
        latest = max(compiled, key=lambda entry: entry.lost_at, default=None)
        # A line that has only made warm calls does not know its function's tally. Another may.
        known = {_function_of(entry): tally for entry in every if (tally := entry.tally())}
        tallies = {e.serial: e.tally() or known.get(_function_of(e)) for e in shown.values()}
        return {
            "rows": [
                _row(e, tallies[e.serial], now - recent_seconds, fitted) for e in shown.values()
            ],
            "lost": _losses(lost_in_all(every)),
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
    return heapq.nlargest(most, entries, key=lambda entry: (lost_by(entry).seconds, entry.seconds))


def _name(entry: Entry) -> dict[str, Any]:
    function = "" if entry.function == "<module>" else printable(entry.function)
    return {"id": entry.serial, "function": function, "where": _where(entry.origin.place)}


@functools.lru_cache(maxsize=1024)  # each poll names every burst
def _where(place: Place) -> str:
    return printable(file_and_line(place.file, place.line))


def _function_of(entry: Entry) -> Origin:
    return entry.origin._replace(place=Place())


def _losses(losses: Losses) -> dict[str, Any]:
    return {**vars(losses), "seconds": losses.seconds}


def _row(
    entry: Entry, tally: Tally | None, recent_since: float, fitted: Container[str]
) -> dict[str, Any]:
    row = row_of(entry)
    fix, for_padding = row.fix, remedies.for_padding(entry)
    if for_padding and tally and tally.name in fitted:  # the fitted ladder is the better advice
        fix = fix.replace(for_padding, _USE_THE_FIT) if row.needs_action else _USE_THE_FIT
        for_padding = ""
    # Only compiles end by themselves. Any other loss comes back with the line's next call, as does
    # the compile of a line that cannot be masked, so that advice outlasts a pause.
    is_there = tally is not None or entry.origin.kind != "bucketed"
    is_slow = names_an_action(for_padding) or names_an_action(remedies.for_transfers(entry))
    if entry.losses.trace_seconds >= remedies.NOTABLE_SECONDS:
        is_slow |= names_an_action(remedies.for_traces(entry))
    is_current = entry.lost_at > recent_since or (entry.falls_back and entry.lost_at and is_there)
    needs_an_edit = (is_current and _keeps_compiling(entry)) or (is_slow and is_there)
    is_cold = tally is not None and entry.waited_at > max(tally.warmed_at, recent_since)
    return {
        **_name(entry),
        "what": printable(what_compiled(row)),
        "code": cut(row.code, _LONGEST_CODE),
        "changed": printable(row.changed),
        "traced": printable(shortened(row.traced)),
        "fix": printable(shortened(fix)),
        "lost": _losses(lost_by(entry)),
        "warm_up_seconds": (entry.seconds - entry.lost_seconds) * _share_waited(tally),
        "card": tally and tally.name,
        "needs": "edit" if needs_an_edit and row.needs_action else "warm-up" if is_cold else None,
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
    return _name(burst.entry) | fields | {"is_from_disk": not burst.entry.losses.compiles}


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
