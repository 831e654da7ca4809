"""Says in words what changed between compiles, and what to do about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._errors import NOTHING_TO_DO
from .._jax.compiling import FROM_HOST
from .._jax.source import Place
from . import remedies
from .changes import ABSORBED, MOST_VALUES, Aspect, Differences, History, Series, Topic, Value
from .ledger import Entry
from .sightings import IN_FALLBACK, Sighting
from .tally import EXACT
from .totals import Cause
from .wording import plural, some

_FEWEST_OCCURRENCES = 3
_RUN_UNDER_US = "run the program with `python -m shapebuckets`"
_WARM_UP = "call its `warmup` beforehand, with sizes up to the largest"
_ONCE_PER_BUCKET = "none is needed, unless calls must not wait: then use its `warmup`"
_DECORATORS = {"equinox": "sb.filter_bucketed", "flax": "shapebuckets.nnx.bucketed"}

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
    Aspect.FUNCTION: "a new function object",
    Aspect.OBJECT: "a new static object",
    Aspect.TREE: "the static part changed, such as a key, or a shape that it stores",
    Aspect.WEAK_TYPE: "weakly typed, like a Python number, in some calls and not in others",
}
_FIXES = {
    Aspect.FUNCTION: "define and jit {function} once, and pass what it closes over as arguments",
    Aspect.OBJECT: "make {name} once and reuse it, or give its class `__eq__` and `__hash__`",
    Aspect.STATIC_INT: "if {name} is a size, replace the `jit` of {function} with "
    '`{decorator}(size_argnames="{name}")`; if not, make it an ordinary argument',
    Aspect.STATIC_FLOAT: "make {name} an ordinary argument, not a static one",
    Aspect.STATIC: "keep {name} the same, or pass the part that changes as an ordinary argument",
    Aspect.COUNT: "stack the arrays of {name} into one, or bucket a function of one and use `map`",
    Aspect.TREE: "pass the arrays of {name}, and build the rest inside the function",
    Aspect.RANK: "give {name} the same number of axes in every call",
    Aspect.DTYPE: "convert {name} to one dtype before the call",
    Aspect.WEAK_TYPE: "give {name} a dtype from the start, as in `jnp.float32(0)`",
    Aspect.PLACEMENT: "`jax.device_put` {name} with one sharding before the first call",
    Aspect.SETTING: "set {name} once, before the first call",
    Aspect.LENGTH: "replace the `jit` of {function} with `{decorator}()`",
}
_FIXES_IF_BUCKETED = _FIXES | {
    Aspect.FUNCTION: "decorate it once, and keep the result",
    Aspect.STATIC_INT: "if {name} is a size, move it to `size_argnames`; if not, make it an "
    "ordinary argument",
    Aspect.COUNT: "stack the arrays of {name} into one, or run a function of one of them with "
    "`f.map(sb.each(arrays))`",
    Aspect.LENGTH: "name the axis of {name} that varies in `dims`",
}
_FIXES_FOR_PMAP = _FIXES | {
    Aspect.FUNCTION: "define and pmap {function} once, and pass what it closes over as arguments",
    Aspect.LENGTH: "call {function} inside a function under `sb.bucketed()`",
}


class Diagnosis(NamedTuple):
    changed: str
    traced: str
    fix: str


def over_time(entry: Entry) -> Diagnosis:
    """The fixes come in the order of the seconds that they could save."""
    losses, (changed, for_compiles) = entry.losses, _of_compiles(entry)
    stakes = [
        (losses.compile_seconds + losses.load_seconds, for_compiles),
        (losses.trace_seconds, remedies.for_traces(entry)),
        (losses.padding_seconds, remedies.for_padding(entry)),
        (losses.transfer_seconds, remedies.for_transfers(entry)),
    ]
    fixes = [*dict.fromkeys(fix for _, fix in sorted(stakes, reverse=True) if fix)]
    actions = [fix for fix in fixes if not fix.startswith(NOTHING_TO_DO)]
    why = remedies.why_traced(entry)
    traced = remedies.in_words(why) if why else ""
    return Diagnosis(changed, traced, ". Also, ".join(actions or fixes[:1]))


def _of_compiles(entry: Entry) -> tuple[str, str]:
    """What changed over an entry's compiles, and the fix. Both are empty if nothing recompiled."""
    (operation, _), history = max(
        (item for item in entry.histories.items() if not _is_a_few_of_one_name(entry, item[1])),
        key=lambda item: (_most_changes(item[1]), item[1].compiles),
        default=(("", 0), History()),
    )
    series = sorted(history.series.items(), key=lambda item: -item[1].changes)
    # One call in the source may serve several arrays. Ignore what differs only between those.
    if entry.origin.kind == "eager":
        series = [item for item in series if 2 * item[1].changes > series[0][1].changes]
        if entry.library and _most_changes(history) < _FEWEST_OCCURRENCES and not entry.reason:
            return "", ""  # the library is setting itself up, which the user cannot change
    said = {topic: _took(topic, each, history.compiles) for topic, each in series}
    changed, fix = _listed(entry, operation, said), _fix(entry, operation, [*said])
    if entry.buckets:
        changed = "; ".join(filter(None, [changed, _buckets(entry)]))
    elif history.compiles > 1 and not said:
        changed = "nothing in the arguments"
        fix = fix or (
            "keep the jitted function and its options, and do not clear JAX's caches, so that its "
            "executable is found again"
        )
    return changed, fix


def _is_a_few_of_one_name(entry: Entry, history: History) -> bool:
    """Whether the line calls a few bucketed functions of one name, and not a new one each time."""
    is_of_functions = any(topic.aspect is Aspect.FUNCTION for topic in history.series)
    is_seldom = 2 * _most_changes(history) <= history.compiles
    return entry.origin.kind == "bucketed" and is_of_functions and is_seldom


def _most_changes(history: History) -> int:
    return max((each.changes for each in history.series.values()), default=0)


def this_time(entry: Entry, sighting: Sighting, news: Differences) -> Diagnosis:
    """For one compile that is about to happen."""
    operation = sighting.operation
    said = {topic: _became(topic, *pair) for topic, pair in news.items()}
    changed, fix = _listed(entry, operation, said), _fix(entry, operation, [*said])
    if not changed and IN_FALLBACK in entry.buckets:
        changed = "it runs as plain JAX, which has no executable for this shape"
    elif not changed and entry.buckets:
        (bucket,) = entry.buckets
        changed = "this shape" if bucket == EXACT else f"the bucket {bucket}"
        changed += " has no executable for a call like this one"
    if entry.origin.kind == "bucketed" and not (said or entry.fallback or entry.cause):
        fix = "" if IN_FALLBACK in entry.buckets else _WARM_UP
    return Diagnosis(
        changed or "it has not compiled before", "", fix or "run it once before the block"
    )


def in_words(changed: Differences) -> list[str]:
    """Such as `k: the static value is 3, and was 2`."""
    return [f"{topic.subject}: {_became(topic, *pair)}" for topic, pair in changed.items()]


def _took(topic: Topic, series: Series, compiles: int) -> str:
    values = [*series.values]
    if topic.aspect in (Aspect.FUNCTION, Aspect.OBJECT):
        is_always = series.changes >= max(compiles - 1, 2)
        how_often = "at each call" if is_always else f"in {plural(series.changes, 'call')}"
        return f"{_WITHOUT_VALUES[topic.aspect]} {how_often}"
    if topic.aspect in _WITHOUT_VALUES:
        return _WITHOUT_VALUES[topic.aspect]
    count = f"at least {MOST_VALUES}" if len(values) == MOST_VALUES else len(values)
    numbers = [each for each in values if isinstance(each, int)]
    if numbers:
        unit = "lengths" if topic.aspect is Aspect.LENGTH else "values"
        return f"{_noun(topic)} took {count} {unit}, from {min(numbers)} to {max(numbers)}"
    return f"{_noun(topic)} took {count} values: {some(map(str, values))}"


def _became(topic: Topic, old: Value, new: Value) -> str:
    return _WITHOUT_VALUES.get(topic.aspect) or f"{_noun(topic)} is {new}, and was {old}"


def _noun(topic: Topic) -> str:
    return f"axis {topic.axis}" if topic.aspect is Aspect.LENGTH else _NOUNS[topic.aspect]


def _listed(entry: Entry, operation: str, said: Mapping[Topic, str]) -> str:
    """Arguments that changed in step are named together."""
    subjects = defaultdict(list)
    for topic, text in said.items():
        subjects[text].append(topic.subject)
    of = f" of {operation}" if entry.origin.kind == "eager" else ""
    parts = [f"{some(dict.fromkeys(names))}{of}: {text}" for text, names in subjects.items()]
    return some(parts, "; ")


def _buckets(entry: Entry) -> str:
    padded = [bucket for bucket in entry.buckets if bucket not in (EXACT, IN_FALLBACK)]
    parts = [f"{plural(len(padded), 'bucket')}: {some(padded, '; ')}"] if padded else []
    if exact := entry.buckets[EXACT]:
        parts.insert(0, plural(exact, "exact shape"))
    if plain := entry.buckets[IN_FALLBACK]:
        parts.append(f"{plural(plain, 'compile')} {IN_FALLBACK}")
    return ", and ".join(parts)


def _fix(entry: Entry, operation: str, topics: Sequence[Topic]) -> str:
    kind, aspects = entry.origin.kind, {topic.aspect for topic in topics}
    if entry.falls_back and not (kind == "bucketed" and Aspect.FUNCTION in aspects):
        return f"it cannot be masked, because of {entry.fallback}"
    if kind == "bucketed":
        edit = _steps(_FIXES_IF_BUCKETED, entry, topics)
        is_cold = entry.compiles - entry.causes[Cause.WARM_UP] > 1
        return edit or entry.cause or _ONCE_PER_BUCKET * is_cold
    if not aspects or (entry.reason and aspects <= ABSORBED):
        return ""
    if entry.is_in_trace:
        return "it runs while a bucketed function is traced, so compute it with NumPy"
    if not aspects <= ABSORBED:
        return _edit(entry, operation, topics)
    if entry.library:
        return f"{_RUN_UNDER_US}. Or {_edit(entry, operation, topics)}"
    return f"{_edit(entry, operation, topics)}. Or {_RUN_UNDER_US}"


def _edit(entry: Entry, operation: str, topics: Sequence[Topic]) -> str:
    """The change to the source that would stop the compiles."""
    aspects, origin = {topic.aspect for topic in topics}, entry.origin
    if entry.library and aspects & {Aspect.FUNCTION, Aspect.OBJECT}:
        return (
            f"reuse what {entry.library} builds for this line, or call it inside a function of "
            "yours that is jitted or bucketed once"
        )
    if entry.library and Aspect.LENGTH in aspects:
        return "move this line into a function under `sb.bucketed()`, if it can be traced"
    if origin.kind == "eager" and Aspect.LENGTH in aspects:
        if operation == FROM_HOST and all(name == FROM_HOST for name, _ in entry.histories):
            return "keep it a NumPy array, or use `jax.device_put`, which compiles nothing"
        return "move this line into a function under `sb.bucketed()`"
    if origin.kind == "eager" or entry.library:
        if aspects == {Aspect.FUNCTION}:
            return "jit the function around this line, or define the body once, outside it"
        return "keep that the same from call to call"
    return _steps(_FIXES_FOR_PMAP if origin.kind == "pmap" else _FIXES, entry, topics)


def _steps(fixes: Mapping[Aspect, str], entry: Entry, topics: Sequence[Topic]) -> str:
    names, origin = {topic.aspect: topic.subject for topic in reversed(topics)}, entry.origin
    function = origin.name + _in_brackets(origin.definition, origin.place)
    decorator = _DECORATORS.get(entry.through, "sb.bucketed")
    steps = [
        fixes[aspect].format(name=names[aspect], function=function, decorator=decorator)
        for aspect in Aspect
        if aspect in names
    ]
    return "; then ".join(steps)


def _in_brackets(definition: Place, call: Place) -> str:
    if not definition.file:
        return ""
    is_near = definition.file == call.file
    return f" (line {definition.line})" if is_near else f" ({definition.file}:{definition.line})"
