"""Removes entries from the one JAX cache that has no bound and that `clear_caches` leaves."""

from collections.abc import Callable
from typing import Any

from jax._src import pjit


def forget_shapes(is_stale: Callable[[Any], bool]) -> None:
    """JAX 0.10 records for ever each input type of each inner `jit`, such as that of `jnp.sum`."""
    seen: Any = getattr(pjit, "_seen_qdds", None)
    # Copies are made in one step each, since other threads may be tracing.
    for by_types in [*seen.data.values()] if seen else ():
        for types in [*by_types]:
            if any(is_stale(size) for aval in types for size in getattr(aval, "shape", ())):
                by_types.pop(types, None)
