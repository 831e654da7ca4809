"""Compiles, and runs once, each executable that a range of sizes can need."""

import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from ..._engine import processes
from ..._engine.arguments.examples import Examples, has_each
from ..._engine.arguments.leaves import copy_if_ref
from ..._engine.engine import Engine
from ..._engine.routing.capacities import WrongGuess
from ..._engine.routing.route import Route
from ..._engine.routing.signature import Signature
from ..._engine.transfers import shards
from ..._engine.transfers.padded import held_array, host_data
from ..._errors import CannotMask, SizeError
from ..._jax import host_arrays
from ..._jax.meshes import is_spread
from ..._observe import ledger
from ..._program.data.datasize import JAX_REFUSALS
from ..._sizes.ladders import Ladders, positive
from ..batching.slots import batch_for, most_slots, slots_for
from ..threads import run_together
from ..transforms.derived import Derived
from .coverage import routes_for
from .head_start import HeadStart

Progress: TypeAlias = Callable[[int, int], object]
Job: TypeAlias = Callable[[], object]

_MOST_THREADS = 8


def jobs_for_call(
    engine: Engine,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    max_sizes: Mapping[str, int],
    max_batch: int,
) -> list[Job]:
    """A job for each executable that calls like this one need, or that a `map` like it needs."""
    router = engine.router
    counts: set[int] = set()
    mapped: tuple[int, ...] = ()
    if has_each(args, kwargs):
        examples = Examples(engine.parameters.form(args, kwargs), args, kwargs)
        if not examples.count:
            raise ValueError("warmup needs one example in each sb.each(...)")
        call = examples.call(0)
        counts = {slots_for(count, max_batch) for count in range(2, max_batch + 1)}
        mapped = examples.own_positions(call)
    else:
        call = engine.parameters.take_apart(args, kwargs)
    signature, sizes = router.signatures.identify(call)
    returns, leaves = engine.definition.returns, call.leaves
    batches = [batch_for(signature, n, mapped, leaves, returns) for n in sorted(counts)]
    tops = {n: _tops(router.ladders, n, max_sizes, [*sizes]) for n in {**sizes, **max_sizes}}
    _require_cache_holds(engine, math.prod(map(len, tops.values())) * (1 + len(batches)))

    router.begin_warming()
    _learn_data_capacities(engine, signature, sizes, leaves)
    # At the largest sizes the example is repeated, which its function may not accept.
    with contextlib.suppress(*JAX_REFUSALS):
        largest = {n: each[-1] + -each[-1] % signature.shards.get(n, 1) for n, each in tops.items()}
        _learn_data_capacities(engine, signature, largest, leaves)
    head_start = HeadStart()

    def on_found(route: Route) -> None:
        if _threads() > 1 and _is_final(route):
            head_start.offer(route.key, functools.partial(_warm_early, engine, route, leaves))

    def finish(route: Route) -> None:
        if not head_start.has_done(route.key):
            _warm(engine, route, leaves)

    with head_start.running():
        routes = routes_for(router, signature, tops, leaves, on_found=on_found)
    routes += [
        route.batched(batch)
        for route in routes
        for batch in batches
        if route.can_batch and batch.slots <= most_slots(route, max_batch)
    ]
    return [functools.partial(finish, route) for route in routes]


def jobs_for_derived(derived: Derived, max_sizes: Mapping[str, int]) -> list[Job]:
    """A job for each executable of a transformed function, for each signature that it has had."""
    router, jobs = derived.engine.router, []
    for signature in router.signatures:
        if (sizes := signature.latest_sizes) is not None:
            limits = {**sizes, **max_sizes}
            names = [name for name in sizes if name not in derived.formulas]
            tops = {name: _tops(router.ladders, name, limits, names) for name in names}
            leaves = [each.struct_at(sizes) for each in signature.inputs]
            router.begin_warming()
            routes = routes_for(router, signature, tops, leaves, derived.formulas)
            jobs += [functools.partial(derived.engine.prepare, route, leaves) for route in routes]
    return [*jobs]


def require_dimensions(engine: Engine, max_sizes: Mapping[str, int]) -> None:
    """Check that `max_sizes` names each dimension. `vmap` adds "batch", which is optional."""
    names = [*engine.definition.dims.names]
    for name in {*names, *max_sizes} - {"batch"} if names else ():
        _tops(engine.router.ladders, name, max_sizes, names)


def run_jobs(engine: Engine, jobs: Sequence[Job], progress: Progress | bool | None) -> None:
    _require_cache_holds(engine, len(jobs))
    report, lock = _reporter(engine.tally.name, progress), threading.Lock()
    done = itertools.count(1)
    ledger.note_use(engine.tally)

    def run(job: Job) -> None:
        job()
        with lock:
            report(next(done), len(jobs))

    run_together([functools.partial(run, job) for job in jobs], _threads(), "shapebuckets-warmup")
    engine.tally.warmed_at = time.time()


def _threads() -> int:
    """XLA compiles outside the GIL. But processes must run the programs they share in one order."""
    return 1 if processes.are_several() else min(os.cpu_count() or 1, _MOST_THREADS)


def _tops(ladders: Ladders, name: str, max_sizes: Mapping[str, int], names: list[str]) -> list[int]:
    """The largest size to warm in each bucket."""
    if name not in names or name not in max_sizes:
        raise ValueError(
            f"max_sizes has {list(max_sizes)}, but the dimensions of this call are {names}; "
            "give a largest size for each" + ("" if names else ", and give the function its dims")
        )
    largest = positive(f"max_sizes[{name!r}]", max_sizes[name])
    if not ladders.holds(name, largest):
        raise SizeError(
            f"max_sizes has {name}={largest}, past the last bucket, {ladders[name].max}; "
            "lower it, or extend `buckets`"
        )
    return [min(rung, largest) for rung in ladders.rungs(name, largest)]


def _require_cache_holds(engine: Engine, count: int) -> None:
    if count > (room := engine.compiler.cache.maxsize):
        raise ValueError(
            f"warming up needs {count} executables, but the cache holds {room}; "
            f"pass cache=sb.Cache(maxsize={count}), or use fewer buckets or smaller max_sizes"
        )


def _learn_data_capacities(
    engine: Engine, signature: Signature, sizes: Mapping[str, int], example: Sequence[Any]
) -> None:
    """Run the example until the capacities of its data-dependent sizes are large enough.

    A data size with no ceiling is warmed only up to the capacity found here.
    """
    router = engine.router
    route: Route | None = router.route(signature, sizes, example)
    if not (route and (route.variant.learned or route.variant.assumptions or not sizes)):
        return
    while route:
        leaves = _at_sizes(signature, example, sizes)
        route, executable = engine.prepare(route, leaves)
        if not (executable and executable.reported):
            return
        router.keep_guesses(route)
        try:
            engine.run_uncounted(route, executable, leaves)
        except WrongGuess as wrong:
            route = router.next_guess(route, wrong, leaves)
        else:
            return


def _is_final(route: Route) -> bool:
    """Whether no later trace can replace the route, and warming it runs no user code."""
    variant = route.variant
    is_symbolic = variant.patterns and variant.trace and not variant.trace.has_effects
    return bool(is_symbolic) and not (variant.learned or variant.assumptions)


def _warm_early(engine: Engine, route: Route, example: Sequence[Any]) -> bool:
    try:
        engine.compiler.compile(route)
    except CannotMask:  # finding another route would trace while the main search is tracing
        return False
    _warm(engine, route, example)
    return True


def _warm(engine: Engine, route: Route, example: Sequence[Any]) -> None:
    route.agree_with_peers(engine.definition.name)
    leaves = _at_sizes(route.signature, example, route.sizes)
    if route.batch:
        executable = engine.compiler.compile_batch(route)
        leaves = [[x] if i in route.batch.mapped else x for i, x in enumerate(leaves)]
    else:
        route, executable = engine.prepare(route, example)
    if executable:
        with contextlib.suppress(WrongGuess):
            engine.run_uncounted(route, executable, leaves)
    elif route.fallback:
        engine.definition.accept(route.fallback)


def _at_sizes(signature: Signature, example: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
    """Arguments like the example's. Those that a run would change are copies."""
    return [
        _resized(leaf, each.shape_at(sizes))
        if i in signature.axes or i in signature.donated
        else copy_if_ref(leaf)
        for i, (leaf, each) in enumerate(zip(example, signature.inputs, strict=True))
    ]


def _resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    """A copy of the example, repeated or cut along each axis."""
    if is_spread(held_array(leaf)):
        return shards.repeated(held_array(leaf), shape)
    data = host_arrays.repeated(host_data(leaf), shape)
    dtype = jax.typeof(held_array(leaf)).dtype
    return host_arrays.as_keys(data, dtype) if host_arrays.is_key(dtype) else data


def _reporter(name: str, progress: Progress | bool | None) -> Progress:
    if callable(progress):
        return progress
    if not (sys.stderr.isatty() if progress is None else progress):
        return lambda _done, _total: None
    return lambda done, total: print(
        f"\rwarming {name}: {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True
    )
