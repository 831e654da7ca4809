"""The state of every bucketed function in the process, as data for JSON."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..report import shortened
from ..stats import snapshot
from ..tally import Tally, tallies
from ..tuning import Suggestion, as_code, is_kept, ladder_facts, suggest
from .curves import Curve, curve
from .finder import finder
from .history import History

# Fitting holds the GIL and slows calls, so refit only when the call count grows by this factor.
_REFIT_GROWTH = 1.05


class _Fit(NamedTuple):
    curve: Curve
    best: Suggestion


_fits: weakref.WeakKeyDictionary[Tally, tuple[Hashable, dict[str, _Fit]]]
_fits = weakref.WeakKeyDictionary()


def report(history: History) -> dict[str, Any]:
    functions = [tally for tally in tallies() if tally.rows]
    caches = {tally.occupancy().identity: tally.occupancy() for tally in functions}
    cards = [{**_function(tally), "recent": history.recent(tally)} for tally in functions]
    fitted = {card["name"] for card in cards if card["better_buckets"]}
    return {
        "functions": cards,
        "caches": [*map(dataclasses.asdict, caches.values())],
        **finder(history.recent_seconds, fitted),
    }


def _function(tally: Tally) -> dict[str, Any]:
    stats = snapshot(tally)
    ladders, used = ladder_facts(tally), {name: tally.rungs(name) for name in stats.sizes}
    fits = {} if tally.is_automatic else _fitted(tally, stats.sizes, used)
    better = {name: best for name, (_, best) in fits.items() if best.is_worthwhile(stats.waste)}
    return {
        **vars(stats),
        "waste": stats.waste,
        "compile_seconds": stats.compile_seconds - tally.overlap_seconds,
        "buckets": [{**vars(row), "waste": row.waste} for row in stats.buckets],
        "sizes": {
            name: {
                "observed": [*histogram.items()],
                "rungs": used[name],
                "suggested": vars(fits[name].best) if name in fits else None,
                "curve": fits[name].curve if name in fits else None,
                "is_worth_changing": name in better,
            }
            for name, histogram in stats.sizes.items()
        },
        "ladders": ladders,
        "better_buckets": as_code(ladders, used, better),
        "fallback_reasons": [
            {**vars(fallback), "source": shortened(fallback.source), "calls": count.value}
            for fallback, count in tally.fallbacks.copy().values()
        ],
        "is_automatic": tally.is_automatic,
        "cache": tally.occupancy().identity,
        "executables": tally.executables,
        "disk_hits": tally.disk_hits,
    }


def _fitted(
    tally: Tally, sizes: Mapping[str, Mapping[int, int]], used: Mapping[str, list[int]]
) -> dict[str, _Fit]:
    calls = sum(sum(histogram.values()) for histogram in sizes.values())
    largest = [max(histogram, default=0) for histogram in sizes.values()]
    state = int(math.log(calls + 1, _REFIT_GROWTH)), *largest, *map(tuple, used.values())
    fitted_at, fits = _fits.get(tally, (None, {}))
    if fitted_at != state:
        fits, ladders = {}, ladder_facts(tally)
        for name, histogram in sizes.items():
            ladder = ladders.get(name) or ladders.get("")
            if not ladder or is_kept(ladder):
                continue
            if priced := curve(tally, name, min(histogram, default=0)):
                cost = functools.partial(np.interp, xp=priced["rungs"], fp=priced["costs"])
                fit = suggest(histogram, used[name], None, cost, len(sizes), ladder["step"])
                fits |= {name: _Fit(priced, fit)} if fit else {}
        _fits[tally] = state, fits
    return fits
