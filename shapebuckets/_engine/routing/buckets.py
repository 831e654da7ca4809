"""The two cases where a call's bucket is not simply each size's rung."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from ..._errors import Fallback
from ..._program.trace import ArrayType
from ..._sizes.expr import Expr, evaluate
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket, Guard
from ..methods import Variant
from ..transfers.padded import Padded
from .signature import Signature

# Small arrays may be padded freely, since that costs next to nothing.
_SMALL_BYTES = 2**20
_MOST_GROWTH = 8
_BYTES_COPIED_PER_SECOND = 1e9

TOO_LARGE = Fallback(
    "large arrays",
    "padding them would cost more than the compile does; install the mode with finer `buckets`",
)
PAST_THE_LADDER = Fallback("ladder", "a length is past the last bucket; extend `buckets`")


def growing(
    signature: Signature,
    ladders: Ladders,
    variant: Variant,
    sizes: Mapping[str, int],
    leaves: Sequence[Any],
) -> Bucket:
    """Give a dimension that grows the rung of its output, so that both fit one buffer."""
    rungs, guards = dict(signature.rungs(ladders, sizes)), []
    for name, grown in variant.growth.items():
        carriers = (i for i, names in signature.axes.items() if name in names)
        # Of the two parts of `n + m`, only the one that stays on the device should grow.
        stays = all(size.variables == {name} for size in grown) or any(
            i in signature.donated or type(leaves[i]) is Padded for i in carriers
        )
        needed = max(evaluate(size, sizes) for size in grown)
        if stays and needed > sizes[name] > 0 and ladders.holds(name, needed):
            rungs[name] = signature.divisible(name, ladders.rung(name, needed))
            guards += [_at_most(size, rungs[name]) for size in grown]
    return Bucket(tuple(rungs.items()), tuple(guards))


def if_it_pays(
    signature: Signature,
    ladders: Ladders,
    variant: Variant,
    sizes: Mapping[str, int],
    compile_seconds: float,
) -> Bucket | Fallback:
    """For the process-wide mode: a call's bucket, unless padding costs more than a compile."""
    if not all(ladders.holds(name, size) for name, size in sizes.items()):
        return PAST_THE_LADDER
    assert variant.trace
    arrays = [x for x in (*signature.inputs, *variant.trace.outputs) if x.varies]
    rungs = dict(signature.rungs(ladders, sizes))
    if _bytes(arrays, rungs) > _SMALL_BYTES:
        # Three colour channels must not become eight, in an image that is large already.
        rungs |= {name: size for name, size in sizes.items() if size < ladders.rung(name, 1)}
        most = min(_MOST_GROWTH * _bytes(arrays, sizes), compile_seconds * _BYTES_COPIED_PER_SECOND)
        if _bytes(arrays, rungs) > max(most, _SMALL_BYTES):
            return TOO_LARGE
    return Bucket(tuple(rungs.items()))


def _bytes(arrays: Iterable[ArrayType], lengths: Mapping[str, int]) -> int:
    return sum(abs(x.bytes_at(lengths)) for x in arrays)


@functools.lru_cache(maxsize=256)
def _at_most(size: Expr, rung: int) -> Guard:
    return Guard(cast(Expr, rung - size), operator.ge)
