"""The bounded record of the time that each line has lost, from which the report is made."""

import contextlib
import copy
import itertools
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import cachetools

from .._errors import Fallback
from .._jax.source import BELOW, Place, current_place, owner_of
from . import retracing, totals
from .changes import ABSORBED, Differences, History, clears
from .courses import Course, count_up
from .losses import Losses
from .sampling import Sampler
from .sightings import EXACT_BY_CHOICE, HOT, IN_FALLBACK, ModeBucket, Origin, Sighting
from .tally import EXACT, Tally
from .totals import Cause
from .warm_up import is_warming_up

_MOST_ENTRIES = 512
_MOST_PER_ENTRY = 32
_MOST_BURSTS = 512
_LONGEST_PAUSE_IN_A_BURST = 0.25
_serials = itertools.count()


@dataclass
class Entry:
    """The compiles and the other losses of one origin."""

    origin: Origin
    code: str = ""
    library: str = ""
    through: str = ""
    compiles: int = 0
    seconds: float = 0.0
    """These two count loads from disk as compiles, and JAX's trace as a part of its compile."""
    losses: Losses = field(default_factory=Losses)
    operations: Counter[str] = field(default_factory=Counter)
    """JAX's name for each thing that the line ran, with the number of its compiles."""
    why_traced: Counter[Fallback] = field(default_factory=Counter)
    """For the traces that led to no compile, where each size needs one."""
    clears: int = field(default_factory=clears)
    """How often JAX's caches had been cleared at the latest trace."""
    serial: int = field(default_factory=_serials.__next__)
    causes: Counter[Cause] = field(default_factory=Counter)
    recompiles: int = 0
    """The compiles caused by a change between calls, or by a size that could not be padded."""
    latest_seconds: float = 0.0
    lost_seconds: float = 0.0
    """The seconds spent compiling outside a warm-up."""
    lost_at: float = 0.0
    waited_at: float = 0.0
    """When a call of a bucketed function last waited for one of these compiles."""
    histories: dict[tuple[str, int], Course] = field(default_factory=dict)
    """By operation and path."""
    buckets: Counter[str] = field(default_factory=Counter)
    dimensions: Mapping[str, str] = field(default_factory=dict)
    """Those of the latest bucket."""
    has_a_ladder: bool = False
    """Whether the process-wide mode obeyed a ladder of the user's here."""
    is_in_trace: bool = False
    fallback: Fallback | None = None
    cause: str | None = None
    """Why a bucketed function keeps compiling, in the words of its warning."""
    tally: Callable[[], Tally | None] = lambda: None
    samplers: weakref.WeakSet[Sampler] = field(default_factory=weakref.WeakSet)
    """Those that have sampled a call here."""

    @property
    def function(self) -> str:
        """The compiled function's name if it is the user's, or else the calling function's."""
        _, place, name, _ = self.origin
        return place.function if self.library or not name else name

    @property
    def falls_back(self) -> bool:
        """A bucketed function may fall back for the calls of one line, and not of another."""
        is_exact = EXACT in self.buckets or IN_FALLBACK in self.buckets
        return self.fallback is not None and (is_exact or self.origin.kind != "bucketed")

    def settle(self) -> None:
        """Add the calls that have been counted since a sample was taken here."""
        for sampler in self.samplers:
            if sampler.account is self.losses:
                sampler.settle()

    def refresh_from_tally(self) -> None:
        """Copy the reasons from the function's tally, which learns them only after the compile."""
        if tally := self.tally():
            fallbacks = tally.fallbacks.copy().values()
            self.fallback, _ = max(fallbacks, key=lambda f: f[1].value, default=(None, None))
            self.cause = tally.recompile_cause


@dataclass
class Burst:
    """Compiles of one origin, one straight after another."""

    entry: Entry
    is_warm_up: bool
    start: float
    end: float = 0.0
    compiles: int = 0
    seconds: float = 0.0


@dataclass
class _Use:
    place: Place
    """The line that last called the function, or else its definition."""
    recompiles_before: int | None = None


# Reentrant, since the garbage collector may run code that compiles while it is held.
_lock = threading.RLock()
_entries: dict[Origin, Entry] = {}
"""Ordered by latest loss, the oldest first."""
dropped = Losses()
"""The losses of the entries that there was no room for."""
_bursts: deque[Burst] = deque(maxlen=_MOST_BURSTS)
_functions: cachetools.LRUCache[Hashable, History] = cachetools.LRUCache(_MOST_ENTRIES)
"""A jitted function's history over all the lines that call it."""
_uses: weakref.WeakKeyDictionary[Tally, _Use] = weakref.WeakKeyDictionary()
_recompiles = 0


def note_definition(tally: Tally, definition: Place) -> None:
    """Give a bucketed function a row, even if no line of the user's calls it, as in the worker."""
    if definition.file and owner_of(definition.file) != BELOW:
        with _lock:
            _uses.setdefault(tally, _Use(definition))


def note_use(tally: Tally) -> None:
    """Remember where a bucketed function is called, for the threads that compile for it."""
    place = current_place()
    with _lock:
        use = _uses.setdefault(tally, _Use(place))
        if use.recompiles_before is None:
            use.recompiles_before = _recompiles
        use.place = place if place.file else use.place


def recompiles_around(tally: Tally) -> int:
    use = _uses.get(tally)
    return _recompiles - use.recompiles_before if use and use.recompiles_before is not None else 0


def record(sighting: Sighting, seconds: float, from_disk: bool) -> None:
    global _recompiles
    with _lock:
        entry = _charged(sighting, _losses_of(sighting, seconds, from_disk))
        entry.compiles += 1
        entry.seconds += seconds
        course, is_repeat, news = _compare(entry, sighting)
        _recompiles += is_repeat and not sighting.bucket
        if sighting.reason == EXACT_BY_CHOICE:
            sighting = replace(sighting, reason=course.changing_program() or sighting.reason)
        _copy_details(entry, sighting)
        cause = _cause(sighting, is_repeat)
        _count(entry, cause, seconds)
        if cause is Cause.REPEAT and news and {topic.aspect for topic in news} <= ABSORBED:
            totals.absorbable.add(seconds)
        if cause is Cause.BUCKETED:
            is_recompile = bool(news) or (is_repeat and sighting.bucket == IN_FALLBACK)
        else:
            is_recompile = is_repeat and cause in (Cause.REPEAT, Cause.MODE_UNMASKED)
        if is_recompile:
            _count_recompile(entry)


def charge(sighting: Sighting, losses: Losses, why_traced: Fallback | None = None) -> Entry:
    """Add a loss that is no compile."""
    with _lock:
        entry = _charged(sighting, losses)
        entry.library = sighting.library or entry.library
        entry.has_a_ladder |= sighting.has_a_ladder
        if losses.traces:
            before, entry.clears = entry.clears, clears()
            is_cleared = before != entry.clears and entry.origin.kind != "bucketed"
            if is_cleared and why_traced in (None, retracing.NEW_FUNCTION):
                why_traced = retracing.CLEARED
        if why_traced:
            count_up(entry.why_traced, why_traced, 1)
        return entry


def charge_a_sample(sighting: Sighting, sampler: Sampler, each: Losses, seconds: float) -> None:
    """`each` is what the sampled call loses, and `seconds` is how long it runs."""
    with _lock:
        entry = charge(sighting, sampler.restart(each, seconds))
        sampler.account = entry.losses
        entry.samplers.add(sampler)


def total(entries: Iterable[Entry]) -> Losses:
    """The losses of these entries, and of all that have been dropped."""
    return Losses.total([dropped, *(entry.losses for entry in entries)])


def _losses_of(sighting: Sighting, seconds: float, from_disk: bool) -> Losses:
    traced = min(sighting.trace_seconds, seconds)
    losses = Losses(traces=bool(traced), trace_seconds=traced)
    if from_disk:
        return replace(losses, loads=1, load_seconds=seconds - traced)
    return replace(losses, compiles=1, compile_seconds=seconds - traced)


def _charged(sighting: Sighting, losses: Losses) -> Entry:
    entry = _entry_for(sighting)
    _entries.pop(entry.origin, None)
    _entries[entry.origin] = entry
    entry.losses.add(losses)
    count_up(entry.operations, sighting.operation, losses.compiles + losses.loads)
    if len(_entries) > _MOST_ENTRIES:
        _drop_one()
    return entry


def explain(sighting: Sighting, is_fallback: bool) -> None:
    """Add the signature of a call to the bucketed function's compile that it has waited for."""
    with _lock:
        entry = _entry_for(sighting)
        _, is_repeat, news = _compare(entry, sighting)
        # Another line may have made the compile, while this one waited for it.
        if entry.compiles and not is_warming_up():
            entry.waited_at = time.time()
            if news or (is_repeat and is_fallback):
                _count_recompile(entry)


def foresee(sighting: Sighting) -> tuple[Entry, Course, Differences]:
    """An entry and a course for a compile that has not happened, and what is new about it."""
    with _lock:
        known = _entry_for(sighting)
        entry, earlier = Entry(known.origin, known.code, compiles=1), _course(known, sighting)
        entry.operations[sighting.operation] = 1
        _copy_details(entry, sighting)
        course = Course(outlines=copy.deepcopy(earlier.outlines))
        course.note(sighting)
        history = _functions.get(_function_key(sighting)) or earlier
        is_new_bucket = sighting.tally and sighting.bucket not in known.buckets
        return entry, course, {} if is_new_bucket else history.news(sighting.facts)


@contextlib.contextmanager
def reading() -> Iterator[tuple[list[Entry], list[Burst]]]:
    """The entries and the latest bursts, the newest last. They hold still until the block ends."""
    with _lock:
        entries = [*_entries.values()]
        for entry in entries:
            entry.refresh_from_tally()
            entry.settle()
        yield entries, [*_bursts]


def _compare(entry: Entry, sighting: Sighting) -> tuple[Course, bool, Differences]:
    """Add a compile to its course. Also say whether it had a forerunner, and what has changed."""
    course, courses = _course(entry, sighting), entry.histories
    is_repeat, news = bool(course.recent), course.add(sighting.facts)
    course.note(sighting)
    courses.pop(key := (sighting.operation, sighting.path), None)
    if (
        len(courses) >= _MOST_PER_ENTRY
    ):  # the operation that keeps compiling may be the last to come
        del courses[min(courses, key=lambda each: courses[each].compiles)]
    courses[key] = course
    # Two bucketed functions may have one name. Only a signature's path tells them apart.
    if sighting.origin.kind != "eager" and sighting.path:
        _functions.setdefault(_function_key(sighting), History()).add(sighting.facts)
    return course, is_repeat, news


def _cause(sighting: Sighting, is_repeat: bool) -> Cause:
    if is_warming_up():
        return Cause.WARM_UP
    if sighting.tally:
        return Cause.BUCKETED
    if isinstance(sighting.reason, ModeBucket):
        return Cause.MODE_BUCKET
    if isinstance(sighting.reason, Fallback):
        return Cause.MODE_UNMASKED
    if sighting.reason:
        return Cause.MODE_HOT if sighting.reason == HOT else Cause.MODE_NEW
    return Cause.REPEAT if is_repeat else Cause.FIRST


def _count(entry: Entry, cause: Cause, seconds: float) -> None:
    now, is_warm_up = time.time(), cause is Cause.WARM_UP
    totals.by_cause[cause].add(seconds)
    entry.causes[cause] += 1
    entry.latest_seconds = seconds
    if not is_warm_up:
        entry.lost_seconds, entry.lost_at = entry.lost_seconds + seconds, now
    burst, start = _bursts[-1] if _bursts else None, now - seconds
    is_alike = burst and burst.entry is entry and burst.is_warm_up == is_warm_up
    if not (burst and is_alike and start - burst.end < _LONGEST_PAUSE_IN_A_BURST):
        _bursts.append(burst := Burst(entry, is_warm_up, start))
    burst.start, burst.end = min(burst.start, start), now
    burst.compiles += 1
    burst.seconds += seconds


def _count_recompile(entry: Entry) -> None:
    place = entry.origin.place
    entry.recompiles += 1
    line = totals.Line(entry.function, place.file and f"{place.file}:{place.line}")
    totals.note_recompile(line, entry.latest_seconds)


def _entry_for(sighting: Sighting) -> Entry:
    origin = sighting.origin
    if not origin.place.file:  # none of the user's code is on this thread's stack
        use = _uses.get(sighting.tally) if sighting.tally else None
        is_users = origin.definition.file and not sighting.library
        place = use.place if use else origin.definition if is_users else origin.place
        origin = origin._replace(place=place)
    return _entries.get(origin) or Entry(origin, origin.place.code)


def _course(entry: Entry, sighting: Sighting) -> Course:
    """A line's first compile of a function is compared with those that other lines caused."""
    elsewhere = _functions.get(_function_key(sighting))
    known = entry.histories.get((sighting.operation, sighting.path))
    return known or Course(elsewhere.recent if elsewhere else ())


def _function_key(sighting: Sighting) -> Hashable:
    return sighting.origin._replace(place=Place()), sighting.path


def _copy_details(entry: Entry, sighting: Sighting) -> None:
    entry.library = sighting.library or entry.library
    entry.through = sighting.through
    entry.dimensions = sighting.dimensions or entry.dimensions
    if sighting.bucket:
        count_up(entry.buckets, sighting.bucket, 1)
    entry.is_in_trace |= sighting.is_in_trace
    if isinstance(sighting.reason, Fallback):
        entry.fallback = sighting.reason
    if sighting.tally:
        entry.tally = weakref.ref(sighting.tally)
        entry.refresh_from_tally()


def _drop_one() -> None:
    """Drop the cheapest entry of the older half, so that a new entry has time to show its cost."""
    older = itertools.islice(_entries.values(), _MOST_ENTRIES // 2)
    entry = _entries.pop(min(older, key=lambda each: each.losses.seconds).origin)
    entry.histories.clear()  # a burst may keep the entry, for its name
    entry.settle()
    dropped.add(entry.losses)
