"""`Chooser`: the bucket of each call under the process-wide mode, by the prices in `prices.py`.

    x + 1            at 40       4096    padding costs microseconds, so few, wide buckets serve
    a small model    at 130       256    a power of two
    a large model    at 130       144    a finer rung, since 256 would lose too much
    attention        at 4,200    none    one run takes far longer than a compile, so JAX compiles it

A larger bucket that is warm serves a call if it loses little. Once such calls have lost as much as
a tighter bucket takes to compile, that bucket is compiled. A user's own ladder is simply obeyed.
A server cannot wait for such losses, so its warm-up compiles tight buckets from the start.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..._errors import Fallback, SizeError
from ..._observe.forbidding import compiles_are_forbidden
from ..._sizes.expr import variables
from ..._sizes.ladders import DEFAULT, Ladders, PowersOfTwo
from ..._sizes.region import Bucket
from ..._tables import remember
from ..methods import Variant
from ..tuning import tiers
from ..tuning.prices import COST_OF_MASKS, MASKED_COMPILE, Prices, Quote
from ..tuning.tiers import Preparation, Standing, Traffic
from .signature import Signature

Sizes = Mapping[str, int]

_POWERS_OF_TWO = PowersOfTwo(1)
_FINER = (DEFAULT, _POWERS_OF_TWO, *(PowersOfTwo(1, steps=steps) for steps in (2, 4, 8, 16)))
# If a run takes this many compiles, a bucket could save little, and would risk memory.
_LONGEST_RUN = 4
# A call may take this share longer, or this share more memory, or else `_SPARE_BYTES` more.
_TOLERANCE = 1 / 4
_SPARE_BYTES = 2**25
# What widening a bucket may cost each call, as a share of a compile: on the mere chance of larger
# sizes, and where the sizes so far make them likely.
_SMALL_ALLOWANCE, _LARGE_ALLOWANCE = 1 / 16384, 1 / 64
_WIDEST_RUNG = 2**16
_FEWEST_BUCKETS_TO_JUDGE = 8
# In a server, what padding may cost a call beyond `_TOLERANCE`, as a share of a compile.
_SERVERS_ALLOWANCE = 1 / 512
# Past this many buckets, a server's program gets only powers of two.
_MOST_TIGHT_BUCKETS = 24
_MOST_BYTES_OF_A_RESERVE = 2**28
_MOST_SHAPES = 1024

TOO_LARGE = Fallback(
    "large arrays",
    "padding would cost more time than a compile, or too much memory",
    needs_action=False,
)
TOO_VARIED = Fallback(
    "too many lengths",
    "its lengths vary in so many ways that nearly every call would need a bucket of its own; "
    "pad the inputs to a few shapes, or give the function `sb.bucketed` with its dimensions",
)
PAST_THE_LADDER = Fallback("ladder", "a length is past the last bucket; extend `buckets`")


class _Offer(NamedTuple):
    bucket: Bucket
    quote: Quote

    def holds(self, sizes: Sizes) -> bool:
        for name, rung in self.bucket.rungs:
            size = sizes[name]  # 0 has a bucket of its own
            if size != rung and (not 0 < size < rung or name in self.bucket.pinned):
                return False
        return True


@dataclass(slots=True)
class _Warm:
    offer: _Offer
    is_cheap: bool
    """Whether it suits every size that it holds, however small, so no size needs a quote."""
    unreviewed_loss: float = 0.0
    """The seconds that its calls have lost since a tighter bucket was last considered."""


class Choice(Standing):
    """The bucket of one shape, until the `Chooser` has a reason to think again."""

    __slots__ = ("_chooser", "_exact", "bucket", "pinned", "review", "run", "sizes", "warm")

    def __init__(self, chooser: "Chooser", sizes: Sizes) -> None:
        super().__init__(chooser.traffic, chooser.prices.compile)
        self._chooser, self.sizes, self.run = chooser, sizes, chooser.prices.exact_run(sizes)
        self._exact: Quote | None = None
        self.pinned: tuple[str, ...] = ()
        """The dimensions that a new bucket for this shape would leave unpadded."""
        self.bucket: Bucket | Fallback = TOO_LARGE
        self.warm: _Warm | None = None
        self.review = -1
        """The value of `Chooser.reviews` for which the bucket was chosen."""

    @property
    def exact(self) -> Quote:
        self._exact = self._exact or self._chooser.prices.exactly(self.sizes)
        return self._exact

    def take(self, offer: _Offer, review: int) -> None:
        self.bucket, self.review, self.loss = offer.bucket, review, offer.quote.loss(self.run)

    def note_call(self) -> None:
        super().note_call()
        if self.warm:
            self.warm.unreviewed_loss += self.loss

    def update(self) -> None:
        """Choose the bucket again if another has been compiled, or if one may have been earned."""
        chooser, warm = self._chooser, self.warm
        is_due = warm and warm.unreviewed_loss + self.loss > chooser.review_step
        if is_due or self.review != chooser.reviews:
            chooser.review(self)


class Chooser:
    """Chooses the buckets of one variant. With no `ladders`, it chooses the rungs too."""

    def __init__(
        self, signature: Signature, variant: Variant, ladders: Ladders | None, traffic: Traffic
    ) -> None:
        assert variant.trace
        arrays = [*signature.inputs, *variant.trace.arguments, *variant.trace.outputs]
        self.prices = Prices(variant.trace.workload, arrays, signature.platform)
        self.traffic = traffic
        self.reviews = 0
        """It grows with each new bucket, so that the shapes in other buckets may move there."""
        self.review_step = tiers.EARLY * self.prices.compile
        """A tighter bucket is considered each time that a bucket has lost this many seconds."""
        self._signature, self._ladders = signature, ladders
        self._lock = threading.Lock()
        self._warm: list[_Warm] = []
        """The cheapest comes first."""
        self._offers: dict[Hashable, _Offer] = {}
        self._choices: dict[tuple[int, ...], Choice] = {}
        self._savings: defaultdict[Bucket, float] = defaultdict(float)
        """What each bucket that is not compiled would have saved so far."""
        self._heavy_shapes: dict[tuple[int, ...], None] = {}
        self._ranges: dict[str, tuple[float, float]] = {}

    def has_a_bucket_for(self, sizes: Sizes) -> bool:
        return self._cheapest_for(sizes) is not None

    def choose(self, sizes: Sizes) -> Choice:
        if (choice := self._choices.get(key := (*sizes.values(),))) is None:
            remember(self._choices, key, choice := Choice(self, sizes), _MOST_SHAPES)
            self.note_sizes(sizes)
            review, warm = self.reviews, self._cheapest_for(sizes)
            if warm and warm.is_cheap:
                choice.warm = warm
                choice.take(warm.offer, review)
            else:
                choice.pinned = self._of_a_repeated_heavy_argument(choice)
        if compiles_are_forbidden():  # its bucket may be one that is yet to be compiled
            choice.review = -1
        choice.update()
        return choice

    def note_sizes(self, sizes: Sizes) -> None:
        for name, size in sizes.items():
            low, high = self._ranges.get(name, (math.inf, 0))
            if size and not low <= size <= high:
                self._ranges[name] = min(low, size), max(high, size)

    def review(self, choice: Choice) -> None:
        with self._lock:
            choice.warm, found = None, self._best(choice)
            if isinstance(found, _Warm):
                choice.warm, found = found, found.offer
            if isinstance(found, Fallback):
                choice.bucket, choice.review = found, -1
            else:
                choice.take(found, self.reviews)

    def note_compiled(self, bucket: Bucket) -> None:
        with self._lock:
            if all(warm.offer.bucket != bucket for warm in self._warm):
                offer = _Offer(bucket, self.prices.padded(bucket))
                warm = [*self._warm, _Warm(offer, self._is_cheap(offer))]
                self._warm = sorted(warm, key=lambda x: x.offer.quote.run + x.offer.quote.copying)
                self._savings.clear()
                self.reviews += 1

    def reserve(self, bucket: Bucket) -> Bucket | None:
        """For a server, a bucket like this one that holds its longest size in every dimension.

        A length that depends on the data, as after `x[x > 0]`, may be longer than any in a warm-up.
        """
        preparation = self.traffic.preparation
        if not preparation or self._ladders:
            return None
        top = DEFAULT.rung(preparation.longest)
        sizes = {name: rung and max(rung, preparation.longest) for name, rung in bucket.rungs}
        if self.has_a_bucket_for(sizes):
            return None
        offer = self._offer({name: rung and max(rung, top) for name, rung in bucket.rungs})
        return offer.bucket if offer.quote.memory <= _MOST_BYTES_OF_A_RESERVE else None

    def _cheapest_for(self, sizes: Sizes) -> _Warm | None:
        for warm in self._warm:
            if warm.offer.holds(sizes):
                return warm
        return None

    def _is_cheap(self, offer: _Offer) -> bool:
        if self._ladders or self.traffic.preparation or offer.bucket.pinned:
            return False
        # The worst case is a size that takes no time or memory, but for copies of its arrays.
        least = Quote(0, 0, 0, 0, offer.quote.copied_bytes)
        is_light = offer.quote.copying < _LARGE_ALLOWANCE * self.prices.compile
        return is_light and self._is_tolerable(offer, least)

    def _of_a_repeated_heavy_argument(self, choice: Choice) -> tuple[str, ...]:
        """The dimensions of an argument that is most of the copying, if its shape has come before.

        Such an argument is a table or a weight. It has dimensions only since one operation is used
        on several such arrays.
        """
        if choice.exact.copying < _LARGE_ALLOWANCE * self.prices.compile:
            return ()
        for each in self._signature.inputs:
            if each.varies and 2 * each.bytes_at(choice.sizes) > choice.exact.copied_bytes:
                has_come = (shape := each.shape_at(choice.sizes)) in self._heavy_shapes
                remember(self._heavy_shapes, shape, None, _MOST_SHAPES)
                names = {name for length in each.shape for name in variables(length)}
                return tuple(sorted(names)) if has_come else ()
        return ()

    def _best(self, choice: Choice) -> _Warm | _Offer | Fallback:
        exact, prices = choice.exact, self.prices
        warm = self._cheapest_for(choice.sizes)
        if self.traffic.preparation:
            return self._for_a_server(self.traffic.preparation, choice, warm)
        if self._ladders:
            return self._on_the_ladder(self._ladders, choice.sizes)
        if warm and compiles_are_forbidden():
            return warm
        if exact.run > _LONGEST_RUN * prices.compile and not prices.has_a_while:
            return TOO_LARGE
        if (
            warm
            and self._is_tolerable(warm.offer, exact)
            and not _pads_a_weight(warm.offer, choice)
        ):
            return self._earned(choice, warm) or warm
        if len(self._warm) > max(self.traffic.shapes / 2, _FEWEST_BUCKETS_TO_JUDGE):
            return TOO_VARIED
        # Sizes that have ranged over a factor of 10 may well go 10 times further.
        likely = {name: high * high / low for name, (low, high) in self._ranges.copy().items()}
        offers = self._candidates(choice, likely)
        return next((offer for offer in offers if self._is_tolerable(offer, exact)), TOO_LARGE)

    def _for_a_server(
        self, preparation: Preparation, choice: Choice, warm: _Warm | None
    ) -> _Warm | _Offer | Fallback:
        if preparation.is_over:
            if warm is None:
                lengths = ", ".join(map(str, choice.sizes.values()))
                raise SizeError(f"the input leads to a size of {lengths}, past this model's limit")
            return warm
        if self._ladders:
            return self._on_the_ladder(self._ladders, choice.sizes)
        warm = None if warm and _pads_a_weight(warm.offer, choice) else warm
        if warm and self._is_tight(warm.offer, choice.exact):
            return warm
        if len(self._warm) < _MOST_TIGHT_BUCKETS:
            offers = [*self._candidates(choice, {})]
            best = next((x for x in offers if self._is_tight(x, choice.exact)), offers[-1])
        else:
            best = self._offer(_rungs(_POWERS_OF_TWO, choice), choice.pinned)
        return warm if warm and warm.offer.quote.seconds <= best.quote.seconds else best

    def _is_tight(self, offer: _Offer, exact: Quote) -> bool:
        allowance = 0 if self.prices.has_a_while else _SERVERS_ALLOWANCE * self.prices.compile
        is_quick = offer.quote.seconds <= (1 + _TOLERANCE) * exact.seconds + allowance
        return is_quick and offer.quote.memory <= (1 + _TOLERANCE) * exact.memory + _SPARE_BYTES

    def _on_the_ladder(self, ladders: Ladders, sizes: Sizes) -> _Offer | Fallback:
        if not all(ladders.holds(name, size) for name, size in sizes.items()):
            return PAST_THE_LADDER
        offer = self._offer({name: ladders.rung(name, size) for name, size in sizes.items()})
        copying_pays = offer.quote.copying < self.prices.compile
        return offer if copying_pays or compiles_are_forbidden() else TOO_LARGE

    def _earned(self, choice: Choice, warm: _Warm) -> _Offer | None:
        """A tighter bucket that has earned its compile.

        To save time, only the call that completes a `review_step` is priced in the other buckets.
        Its saving is taken as typical of the calls since the last review.
        """
        loss = warm.offer.quote.loss(choice.run)
        if (lost := warm.unreviewed_loss + loss) <= self.review_step:
            return None
        warm.unreviewed_loss = -loss  # the call is yet to be counted
        offers = dict.fromkeys(self._candidates(choice, {}))
        shares = {offer: 1 - offer.quote.loss(choice.run) / loss for offer in offers}
        # A wider bucket serves more sizes, so it is preferred if it saves at least half as much.
        most = max(shares.values())
        best = next(offer for offer, share in shares.items() if share >= most - abs(most) / 2)
        self._savings[best.bucket] += lost * max(shares[best], 0)
        is_earned = tiers.is_hot(self._savings[best.bucket], MASKED_COMPILE * self.prices.compile)
        return best if is_earned else None

    def _candidates(self, choice: Choice, likely: Mapping[str, float]) -> Iterator[_Offer]:
        """The buckets that might be compiled for a call, from the widest to the tightest."""
        for ladder in _FINER:
            rungs = _rungs(ladder, choice)
            if ladder is _FINER[0]:
                yield self._widened(rungs, choice, likely)
            yield self._offer(rungs, choice.pinned)

    def _widened(
        self, rungs: dict[str, int], choice: Choice, likely: Mapping[str, float]
    ) -> _Offer:
        """Double the shortest rung for as long as that costs next to nothing."""
        exact, pinned = choice.exact, choice.pinned
        widest = self._offer(rungs, pinned)
        least_loss = widest.quote.loss(exact.run)
        if self.prices.has_a_while:  # the smallest loss may be repeated any number of times
            return widest
        tops = {name: self._widest_useful(size) for name, size in choice.sizes.items()}
        growing = [n for n, rung in rungs.items() if 0 < rung < tops[n] and n not in pinned]
        while growing:
            name = min(growing, key=rungs.__getitem__)
            wider = self._offer(doubled := rungs | {name: 2 * rungs[name]}, pinned)
            allowance = _LARGE_ALLOWANCE if rungs[name] < likely.get(name, 0) else _SMALL_ALLOWANCE
            is_cheap = wider.quote.loss(exact.run) - least_loss <= allowance * self.prices.compile
            if wider.quote == widest.quote:  # an offset, which is of no use past the longest axis
                is_cheap = rungs[name] < max(self.prices.longest_fixed_axis, *rungs.values())
            if can_grow := is_cheap and self._is_tolerable(wider, exact):
                widest, rungs = wider, doubled
            if not can_grow or rungs[name] >= tops[name]:
                growing.remove(name)
        return widest

    def _widest_useful(self, size: int) -> int:
        """In a server, a size that is within the requests' limit is likely to stay so."""
        preparation = self.traffic.preparation
        if preparation and size <= preparation.longest:
            return min(preparation.longest, _WIDEST_RUNG)
        return _WIDEST_RUNG

    def _is_tolerable(self, offer: _Offer, exact: Quote) -> bool:
        """Whether the call is never much worse off in this bucket than under plain JAX."""
        padded, spared = offer.quote, self.prices.compile
        is_proportionate = padded.run + padded.masks <= (1 + _TOLERANCE + COST_OF_MASKS) * exact.run
        # The true arguments and results are alive beside their padded copies.
        more_memory = padded.memory - exact.memory + min(padded.copied_bytes, exact.copied_bytes)
        return (
            padded.loss(exact.run) <= min(spared / 2 + _TOLERANCE * exact.run, spared)
            and more_memory <= max(_TOLERANCE * exact.memory, _SPARE_BYTES)
            and (is_proportionate or not self.prices.has_a_while)
        )

    def _offer(self, rungs: Sizes, pinned: tuple[str, ...] = ()) -> _Offer:
        if (offer := self._offers.get(key := (pinned, *rungs.values()))) is None:
            whole = tuple([(n, self._signature.divisible(n, rung)) for n, rung in rungs.items()])
            bucket = Bucket(whole, pinned=pinned)
            offer = _Offer(bucket, self.prices.padded(bucket))
            remember(self._offers, key, offer, _MOST_SHAPES)
        return offer


def _rungs(ladder: PowersOfTwo, choice: Choice) -> dict[str, int]:
    return {
        name: ladder.rung(size) if size and name not in choice.pinned else size
        for name, size in choice.sizes.items()
    }


def _pads_a_weight(offer: _Offer, choice: Choice) -> bool:
    """A weight keeps coming, so a bucket that leaves it as it is will soon have paid."""
    return any(rung != choice.sizes[n] for n, rung in offer.bucket.rungs if n in choice.pinned)
