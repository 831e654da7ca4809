"""What to do about compiles, given what changed between them."""

from collections.abc import Mapping

from .._errors import NOTHING_TO_DO, Fallback
from .._jax.compiling import FROM_HOST
from .._jax.source import Place
from .changes import ABSORBED, Aspect, Topic, Value
from .courses import Course
from .ledger import Entry
from .retracing import CLEARED
from .totals import Cause

Changes = Mapping[Topic, Value]
"""What changed, the most often first, each with one of its values."""

WARM_UP = "call its `warmup` beforehand, with sizes up to the largest"
ONE_ORDER = "pass them in one order every time, as by sorting them before the call"
KEEP_THE_FUNCTION = (
    "keep the jitted function and its options, and do not call its `clear_cache()`, so that its "
    "executable is found again"
)
_RUN_UNDER_US = "run the program with `python -m shapebuckets`"
_KEEP_THE_SAME = "keep what changed the same from call to call"
_ONCE_PER_BUCKET = f"{NOTHING_TO_DO}, unless calls must not wait: then use its `warmup`"
_BUCKETED_BY_THE_MODE = f"{NOTHING_TO_DO}: the mode buckets this line, so its compiles will stop"
_NEW_TO_THE_MODE = f"{NOTHING_TO_DO}: the mode leaves the first few shapes of a program to JAX"
_FEW_KINDS = f"{NOTHING_TO_DO}: an operation compiles only once for each dtype and number of axes"
_DECORATORS = {"equinox": "sb.filter_bucketed", "flax": "shapebuckets.nnx.bucketed"}

_SIZES = frozenset([Aspect.LENGTH, Aspect.STATIC_INT])
# One eager operation in the source often serves arrays of several kinds, as in `jax.tree.map`.
_KINDS = frozenset([Aspect.RANK, Aspect.DTYPE, Aspect.WEAK_TYPE])

_FIXES = {
    Aspect.CLEARED: CLEARED.detail,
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
    Aspect.COMMITTED: "commit {whole} before the first call too, with "
    "`jax.device_put({whole}, jax.devices()[0])` or with the sharding that it has later",
    Aspect.WEAK_TYPE: 'give {name} its dtype from the start, with `jnp.asarray({name}, "{value}")`',
    Aspect.PLACEMENT: "`jax.device_put` {whole} with one sharding before the first call",
    Aspect.SETTING: "set {name} once, before the first call",
    Aspect.LENGTH: "replace the `jit` of {function} with `{decorator}()`",
}
_IF_BUCKETED = _FIXES | {
    Aspect.FUNCTION: "decorate it once, and keep the result",
    Aspect.STATIC_INT: "if {name} is a size, move it to `size_argnames`; if not, make it an "
    "ordinary argument",
    Aspect.COUNT: "stack the arrays of {name} into one, or run a function of one of them with "
    "`f.map(sb.each(arrays))`",
    Aspect.LENGTH: "name the axis of {name} that varies in `dims`",
}
_AS_AN_ARRAY = "pass `jnp.asarray({name})`, since `filter_jit` takes a Python number as static"
_FOR_EQUINOX = _FIXES | {
    Aspect.STATIC_INT: "if {name} is a size, replace the `jit` of {function} with "
    '`{decorator}(size_argnames="{name}")`; if not, ' + _AS_AN_ARRAY,
    Aspect.STATIC_FLOAT: _AS_AN_ARRAY,
}
_FOR_PMAP = _FIXES | {
    Aspect.FUNCTION: "define and pmap {function} once, and pass what it closes over as arguments",
    Aspect.LENGTH: "call {function} inside a function under `sb.bucketed()`",
}
# The user wrote neither the function nor the names of its arguments.
_FOR_A_LINE = dict.fromkeys(Aspect, _KEEP_THE_SAME) | {
    Aspect.CLEARED: CLEARED.detail,
    Aspect.COMMITTED: "commit this line's arrays before its first run too, with "
    "`jax.device_put(x, jax.devices()[0])` or with the sharding that they have later",
    Aspect.SETTING: _FIXES[Aspect.SETTING],
}
_IF_EAGER = _FOR_A_LINE | {
    Aspect.FUNCTION: "jit the function around this line, or define the body once, outside it",
    Aspect.COUNT: "join the arrays with NumPy, as with `np.stack` or `np.concatenate`",
    Aspect.LENGTH: "move this line into a function under `sb.bucketed()`",
}
_FROM_THE_HOST = _IF_EAGER | {
    Aspect.LENGTH: "keep it a NumPy array, or use `jax.device_put`, which compiles nothing"
}
_INSIDE_A_JIT = "call it inside a function of yours that is jitted or bucketed once"
_IN_A_LIBRARY = _FOR_A_LINE | {
    Aspect.FUNCTION: f"reuse what {{library}} builds for this line, or {_INSIDE_A_JIT}",
    Aspect.OBJECT: f"make {{name}} once and reuse it, or {_INSIDE_A_JIT}",
    Aspect.LENGTH: "move this line into a function under `sb.bucketed()`, if it can be traced",
}


def for_compiles(entry: Entry, course: Course, changes: Changes) -> str:
    """The fix for the compiles of one of a row's calls. It is empty if nothing changed."""
    if entry.origin.kind == "bucketed":
        return _for_a_bucketed_function(entry, changes)
    if not changes:
        return ""
    if entry.is_in_trace:
        return "it runs while a bucketed function is traced, so compute it with NumPy"
    aspects, absorbed = {topic.aspect for topic in changes}, ABSORBED
    if is_eager := entry.origin.kind == "eager":
        # JAX's own static values are mostly shapes and offsets.
        aspects, absorbed = aspects - _KINDS, ABSORBED | {Aspect.STATIC}
    obstacle = course.obstacle() if aspects & absorbed and Aspect.COUNT not in aspects else None
    if obstacle and (is_eager or aspects & _SIZES):
        way_out, rest = _past(obstacle), aspects - (absorbed if is_eager else _SIZES)
        if not obstacle.needs_action:
            return _steps(entry, changes, rest) or way_out
        is_done = course.is_under_the_mode or (is_eager and obstacle.way_out_is_numpy)
        steps = [_steps(entry, changes, rest), way_out, "" if is_done else _RUN_UNDER_US]
        return "; then ".join(filter(None, steps))
    if course.is_under_the_mode and not obstacle:
        settled = _BUCKETED_BY_THE_MODE if course.buckets else _NEW_TO_THE_MODE
        return _steps(entry, changes, aspects - absorbed) or (settled if aspects else _FEW_KINDS)
    edit = _steps(entry, changes, aspects)
    if course.is_under_the_mode or not aspects or not aspects <= absorbed:
        return edit or _FEW_KINDS
    if edit == _KEEP_THE_SAME:  # it is an offset or a width, which the program needs to vary
        return _RUN_UNDER_US
    return f"{_RUN_UNDER_US}. Or {edit}" if entry.library else f"{edit}. Or {_RUN_UNDER_US}"


def for_an_argument(topic: Topic, value: Value) -> str:
    """For an argument of a bucketed function that keeps changing."""
    return _IF_BUCKETED[topic.aspect].format(name=topic.subject, whole=topic.argument, value=value)


def _for_a_bucketed_function(entry: Entry, changes: Changes) -> str:
    aspects = {topic.aspect for topic in changes}
    if entry.fallback and entry.falls_back and Aspect.FUNCTION not in aspects:
        return _past(entry.fallback)
    is_cold = entry.compiles - entry.causes[Cause.WARM_UP] > 1
    return _steps(entry, changes, aspects) or entry.cause or _ONCE_PER_BUCKET * is_cold


def _past(obstacle: Fallback) -> str:
    return f"each shape compiles, because of {obstacle}" if obstacle.needs_action else obstacle.fix


def _steps(entry: Entry, changes: Changes, aspects: set[Aspect]) -> str:
    """The edits to the source that would stop these aspects from changing."""
    origin, fixes = entry.origin, _table(entry)
    if Aspect.LENGTH in aspects and (origin.kind == "eager" or entry.library):
        aspects = aspects - (ABSORBED - {Aspect.FUNCTION, Aspect.OBJECT, Aspect.LENGTH})
    if Aspect.COUNT in aspects and origin.kind == "eager":  # the result's length follows from it
        aspects = aspects - {Aspect.LENGTH}
    firsts = {topic.aspect: topic for topic in reversed([*changes])}
    steps = [
        fixes[aspect].format(
            name=firsts[aspect].subject,
            whole=firsts[aspect].argument,
            value=changes[firsts[aspect]],
            function=origin.name + _in_brackets(origin.definition, origin.place),
            decorator=_DECORATORS.get(entry.through, "sb.bucketed"),
            library=entry.library,
        )
        for aspect in Aspect
        if aspect in aspects
    ]
    return "; then ".join(dict.fromkeys(steps))


def _table(entry: Entry) -> Mapping[Aspect, str]:
    kind = entry.origin.kind
    if entry.library:
        return _IN_A_LIBRARY
    if kind == "eager":
        return _FROM_THE_HOST if entry.operations.keys() == {FROM_HOST} else _IF_EAGER
    for_jit = _FOR_EQUINOX if entry.through == "equinox" else _FIXES
    return {"bucketed": _IF_BUCKETED, "pmap": _FOR_PMAP}.get(kind, for_jit)


def _in_brackets(definition: Place, call: Place) -> str:
    if not definition.file:
        return ""
    is_near = definition.file == call.file
    return f" (line {definition.line})" if is_near else f" ({definition.file}:{definition.line})"
