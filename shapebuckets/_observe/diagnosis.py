"""Says in words what a row's calls changed, why they are traced, and what to do about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import fixes, remedies
from .changes import ABSORBED, MOST_VALUES, Aspect, Differences, Series, Topic, Value
from .courses import Course
from .ledger import Entry
from .sightings import IN_FALLBACK, Sighting
from .tally import EXACT
from .wording import cut, names_an_action, plural, some

_FEWEST_OCCURRENCES = 3
_LONGEST_LINE, _LONGEST_CHANGES, _LONGEST_NAME = 200, 130, 40
_MOST_BUCKETS = 2

_NOUNS = {
    Aspect.STATIC_INT: "the static value",
    Aspect.STATIC_FLOAT: "the static value",
    Aspect.STATIC: "the static value",
    Aspect.COUNT: "the number of arrays",
    Aspect.RANK: "the number of axes",
    Aspect.DTYPE: "the dtype",
    Aspect.PLACEMENT: "the placement",
    Aspect.SETTING: "the setting",
}
_WITHOUT_VALUES = {
    Aspect.CLEARED: "it dropped the executable",
    Aspect.FUNCTION: "a new function object",
    Aspect.OBJECT: "a new static object",
    Aspect.TREE: "the static part changed, such as a key, or a shape that it stores",
    Aspect.COMMITTED: "committed in only some calls, as after a restore",
    Aspect.WEAK_TYPE: "weakly typed in only some calls",
}


class Diagnosis(NamedTuple):
    changed: str
    traced: str
    fix: str


def over_time(entry: Entry) -> Diagnosis:
    """The fixes come in the order of the seconds that they could save."""
    losses, (operation, course) = entry.losses, _worst_call(entry)
    changed, for_compiles = _of_compiles(entry, operation, course)
    stakes = [
        (losses.compile_seconds + losses.load_seconds, for_compiles),
        (losses.trace_seconds, for_traces := remedies.for_traces(entry)),
        (losses.padding_seconds, remedies.for_padding(entry)),
        (losses.transfer_seconds, remedies.for_transfers(entry)),
    ]
    every = [*dict.fromkeys(fix for _, fix in sorted(stakes, reverse=True) if fix)]
    actions = filter(names_an_action, every)
    changed = cut("; ".join(filter(None, [changed, _buckets(entry, course)])), _LONGEST_LINE)
    fix = ". Also, ".join(actions) or for_traces or next(iter(every), "")
    return Diagnosis(changed, remedies.why_traced(entry), fix)


def _worst_call(entry: Entry) -> tuple[str, Course]:
    """Among a line's calls, the one that keeps compiling, and its operation."""
    (operation, _), course = max(
        (item for item in entry.histories.items() if not _is_a_few_of_one_name(entry, item[1])),
        key=lambda item: (bool(item[1].obstacle()), item[1].most_changes, item[1].compiles),
        default=(("", 0), Course()),
    )
    return operation, course


def _of_compiles(entry: Entry, operation: str, course: Course) -> tuple[str, str]:
    """What changed, and the fix. Both are empty if nothing compiled twice."""
    series = sorted(
        course.series.items(), key=lambda item: (-item[1].changes, item[0].aspect.value)
    )
    # One call in the source may serve several arrays. Ignore what differs only between those.
    if entry.origin.kind == "eager":
        series = [item for item in series if 2 * item[1].changes > course.most_changes]
        if entry.library and course.most_changes < _FEWEST_OCCURRENCES:
            return "", ""  # the library is setting itself up, which the user cannot change
    if course.is_under_the_mode:  # what the mode cannot absorb matters most
        series.sort(key=lambda item: item[0].aspect in ABSORBED)
    if course.is_mostly_reordered:
        names = some(dict.fromkeys(topic.argument for topic, _ in series))
        return cut(f"{names}: the same values in another order", _LONGEST_CHANGES), fixes.ONE_ORDER
    said = {topic: _took(topic, each, course.compiles) for topic, each in series}
    changes = {topic: next(iter(each.values), "") for topic, each in series}
    changed, fix = _listed(entry, operation, said), fixes.for_compiles(entry, course, changes)
    if course.compiles > 1 and not (said or entry.buckets):
        return "nothing in the arguments", fix or fixes.KEEP_THE_FUNCTION
    return changed, fix


def _is_a_few_of_one_name(entry: Entry, course: Course) -> bool:
    """Whether the line calls a few bucketed functions of one name, and not a new one each time."""
    is_of_functions = any(topic.aspect is Aspect.FUNCTION for topic in course.series)
    is_seldom = 2 * course.most_changes <= course.compiles
    return entry.origin.kind == "bucketed" and is_of_functions and is_seldom


def this_time(entry: Entry, course: Course, sighting: Sighting, news: Differences) -> Diagnosis:
    """For one compile that is about to happen."""
    said = {topic: _became(topic, *pair) for topic, pair in news.items()}
    changed = _listed(entry, sighting.operation, said)
    fix = fixes.for_compiles(entry, course, {topic: old for topic, (old, _) in news.items()})
    if not changed and sighting.bucket == IN_FALLBACK:
        changed = "it runs as plain JAX, which has no executable for this shape"
    elif not changed and sighting.bucket:
        changed = "this shape" if sighting.bucket == EXACT else f"the bucket {sighting.bucket}"
        changed += f" has no executable for a call like this one{_legend(sighting.dimensions)}"
    if entry.origin.kind == "bucketed" and not (said or entry.fallback or entry.cause):
        fix = "" if sighting.bucket == IN_FALLBACK else fixes.WARM_UP
    if not names_an_action(fix):
        fix = "run it once before the block"
    return Diagnosis(changed or "it has not compiled before", "", fix)


def in_words(changed: Differences) -> list[str]:
    """Such as `k: the static value is 3, and was 2`."""
    return [
        f"{topic.subject}: {_noun(topic.aspect, [topic.axis])}{_became(topic, *pair)}"
        for topic, pair in changed.items()
    ]


def _took(topic: Topic, series: Series, compiles: int) -> str:
    values = [*series.values]
    if topic.aspect in (Aspect.FUNCTION, Aspect.OBJECT, Aspect.CLEARED):
        is_always = series.changes >= max(compiles - 1, 2)
        how_often = "at each call" if is_always else f"in {plural(series.changes, 'call')}"
        is_cleared = topic.aspect is Aspect.CLEARED
        how_often = plural(series.changes, "time") if is_cleared else how_often
        return f"{_WITHOUT_VALUES[topic.aspect]} {how_often}"
    if topic.aspect in _WITHOUT_VALUES:
        return _WITHOUT_VALUES[topic.aspect]
    count = f"at least {MOST_VALUES}" if len(values) == MOST_VALUES else len(values)
    numbers = [each for each in values if isinstance(each, int)]
    if numbers:
        unit = "lengths" if topic.aspect is Aspect.LENGTH else "values"
        return f"took {count} {unit}, from {min(numbers)} to {max(numbers)}"
    return f"took {count} values: {some(map(str, values), most=2)}"


def _became(topic: Topic, old: Value, new: Value) -> str:
    if topic.aspect is Aspect.COMMITTED:
        return f"the placement is {new}, and was {old}"
    return _WITHOUT_VALUES.get(topic.aspect) or f"is {new}, and was {old}"


def _noun(aspect: Aspect, axes: Sequence[int]) -> str:
    """The start of a sentence that `_took` or `_became` ends."""
    if aspect is Aspect.LENGTH:
        return f"each of axes {', '.join(map(str, axes))} " if axes[1:] else f"axis {axes[0]} "
    return f"{_NOUNS[aspect]} " if aspect in _NOUNS else ""


def _listed(entry: Entry, operation: str, said: Mapping[Topic, str]) -> str:
    """As much as fits on a line. Axes and arguments that changed in step are named together."""
    axes, subjects = defaultdict(list), defaultdict(list)
    for topic, text in said.items():
        axes[topic.subject, topic.aspect, text].append(topic.axis)
    for (subject, aspect, text), numbers in axes.items():
        of = f" of {operation}" * (entry.origin.kind == "eager" and aspect is not Aspect.CLEARED)
        subjects[f"{of}: {_noun(aspect, numbers)}{text}"].append(cut(subject, _LONGEST_NAME))

    def spelled(most_parts: int, most_names: int) -> str:
        parts = [some(dict.fromkeys(x), most=most_names) + text for text, x in subjects.items()]
        rest = [f"and {plural(len(parts) - most_parts, 'other change')}"]
        return "; ".join(parts[:most_parts] + rest * (len(parts) > most_parts))

    texts = (spelled(parts, names) for parts in (3, 2, 1) for names in (3, 1))
    fitting = (text for text in texts if len(text) <= _LONGEST_CHANGES)
    return next(fitting, cut(spelled(1, 1), _LONGEST_CHANGES))


def _buckets(entry: Entry, course: Course) -> str:
    is_bucketed = entry.origin.kind == "bucketed"
    of = entry if is_bucketed else course
    parts = []
    if is_bucketed and (exact := of.buckets[EXACT]):
        parts.append(plural(exact, "exact shape"))
    if padded := [bucket for bucket in of.buckets if bucket not in (EXACT, IN_FALLBACK)]:
        # Earlier buckets may have had other dimensions, which the legend would not fit.
        latest = sorted(padded[-_MOST_BUCKETS:], key=lambda bucket: (len(bucket), bucket))
        labels = some([*latest, *padded[:-_MOST_BUCKETS]], "; ", _MOST_BUCKETS)
        parts.append(f"{plural(len(padded), 'bucket')}: {labels}{_legend(of.dimensions)}")
    if plain := of.buckets[IN_FALLBACK]:
        parts.append(f"{plural(plain, 'compile')} {IN_FALLBACK}")
    return ", and ".join(parts)


def _legend(dimensions: Mapping[str, str]) -> str:
    meanings = [f"{name} is {cut(place, _LONGEST_NAME)}" for name, place in dimensions.items()]
    return f" ({some(meanings)})" if meanings else ""
