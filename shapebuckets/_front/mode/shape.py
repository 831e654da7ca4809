"""A `Shape`: one function on one set of types, which a bucket's executable is serving."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from ..._engine.compiling.cache import CacheEntry
from ..._engine.compiling.executable import Executable
from ..._engine.plan import Plan
from ..._engine.tuning import tiers
from ..._observe.tally import Tally
from .family import Family

# What it takes a call to reach us through JAX's Python, and to be padded and trimmed.
_DETOUR_SECONDS = 1e-4


@dataclass(eq=False, slots=True)
class Shape:
    """It keeps count of the time that JAX's own executable would have saved."""

    plan: Plan
    entry: CacheEntry
    family: Family
    tally: Tally
    calls: int = 0
    loss_per_call: float = _DETOUR_SECONDS
    may_be_promoted: bool = True

    @property
    def is_hot(self) -> bool:
        lost = self.calls * self.loss_per_call
        return self.may_be_promoted and tiers.is_hot(lost, self.family.compile_seconds)

    def run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        self.calls += 1
        # An executable's first run is slow, and most shapes never have a second.
        if self.calls != 2:
            return self.plan.run(executable, [*arguments])
        jax.block_until_ready(arguments)
        start = time.perf_counter()
        outputs = jax.block_until_ready(self.plan.run(executable, [*arguments]))
        self.loss_per_call += tiers.loss_per_call(self.plan.route, time.perf_counter() - start)
        return outputs
