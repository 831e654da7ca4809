"""The bucket of a `Padded` that grows, which is not simply each size's rung."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..._sizes.expr import Expr, evaluate
from ..._sizes.ladders import Ladders
from ..._sizes.region import Bucket, Guard
from ..methods import Variant
from ..transfers.padded import Padded
from .signature import Signature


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


@functools.lru_cache(maxsize=256)
def _at_most(size: Expr, rung: int) -> Guard:
    return Guard(cast(Expr, rung - size), operator.ge)
