"""What to do about the time that a line loses to traces, padding and transfers."""

from .._errors import NOTHING_TO_DO, Fallback
from .._program import idioms
from . import retracing
from .ledger import Entry

# The first traces of a function are for learning its program, and each power of two checks it.
_FEWEST_TRACES = 4
# Less is not worth an edit, since one compile takes about as long.
NOTABLE_SECONDS = 0.05
# No ladder removes the masks, the copies or all of the padding.
_TOLERATED_SHARE = 1 / 2

_FINER = "pad less, with finer buckets: `buckets=sb.PowersOfTwo(min=1, steps=4)`, or more steps"
_NO_LADDER = (
    "pad less: give the mode finer `buckets`, or none, so that it chooses them by their cost"
)
_KEEP_PADDING = (
    'copy less: pass `returns="padded"` and give the results straight to the next bucketed call, '
    "or make one bucketed function of the calls"
)
_PAD_ONCE = (
    "copy less: if an array is passed more than once, wrap it in `sb.Padded` and pass that; if "
    "not, its one copy cannot be saved"
)
_FEWER_CALLS = "make fewer calls: jit the function around this line"
_PROMOTED = (
    f"{NOTHING_TO_DO}: the mode compiles a tighter bucket, or the exact shape, once that would pay"
)


def _reason(entry: Entry) -> Fallback | None:
    for why, count in entry.why_traced.most_common(1):
        # JAX's own functions often have a static value, such as an axis, that takes a few values.
        is_normal = entry.origin.kind == "eager" and why is retracing.NEW_FUNCTION
        if count >= _FEWEST_TRACES and not is_normal:
            return why
    return None


def why_traced(entry: Entry) -> str:
    """Empty unless the line is traced at each size."""
    if (why := _reason(entry)) is None:
        return ""
    where = f" at {why.source}" if why.source else ""
    cause = f"of {why.reason}" if why.reason in idioms.REWRITES else why.reason
    return f"at each size, because {cause}{where}"


def for_traces(entry: Entry) -> str:
    if (why := _reason(entry)) is None:
        return ""
    if why.library and why.reason == retracing.OUTPUT.reason:
        return f"avoid what makes {why.library} warn or log there, such as a deprecated call"
    # SciPy takes no traced array, so what it was given is known before the call.
    if why.library == "scipy" and not entry.library:
        return "call SciPy outside the function, and pass the result as an argument"
    # A library's `jit` may run the user's own function.
    is_theirs = entry.origin.kind == "eager" or (entry.library and not why.source)
    if why.library or (is_theirs and why not in retracing.OF_THE_CALLER):
        owner = why.library or entry.library or "JAX"
        return f"{NOTHING_TO_DO}: only a change in {owner} would save the traces"
    return why.fix


def for_padding(entry: Entry) -> str:
    losses = entry.losses
    if losses.padding_seconds < NOTABLE_SECONDS:
        return ""
    if losses.padding_seconds < _TOLERATED_SHARE * losses.useful_seconds:
        return f"{NOTHING_TO_DO}: padding and masks add little to the time of these calls"
    return _less_padding(entry)


def _less_padding(entry: Entry) -> str:
    if entry.origin.kind == "bucketed":
        return _FINER
    return _NO_LADDER if entry.has_a_ladder else _PROMOTED


def for_transfers(entry: Entry) -> str:
    losses, kind = entry.losses, entry.origin.kind
    if losses.transfer_seconds < NOTABLE_SECONDS:
        return ""
    if kind == "eager" and not entry.library:
        return _FEWER_CALLS
    if losses.transfer_seconds < _TOLERATED_SHARE * losses.useful_seconds:
        return f"{NOTHING_TO_DO}: copies add little to the time of these calls"
    # With this much padding, most of what is copied is padding too.
    if losses.padding_seconds > max(losses.useful_seconds, losses.transfer_seconds / 10):
        return _less_padding(entry)
    if kind != "bucketed":
        return _PROMOTED
    return _KEEP_PADDING if 3 * losses.repadding_seconds > losses.transfer_seconds else _PAD_ONCE
