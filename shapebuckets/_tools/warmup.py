"""`f.warmup`: compiles and runs every executable that a range of sizes can need."""

import contextvars
import dataclasses
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeAlias

import jax
import numpy as np

from .. import _host
from .._errors import SizeError
from .._jax import jit_is_disabled
from .._padded import unpadded
from .._runtime.batching import Member, run_batch
from .._runtime.engine import Engine
from .._runtime.executable import Batch
from .._runtime.plan import AssumptionFailed
from .._runtime.router import Route, Router
from .._runtime.signature import Signature
from .._sizes.ladders import positive
from .._sizes.region import grid, passing
from .._tracing.trace import concrete_trace
from .examples import Examples, has_each
from .mapping import batch_count, compile_batch

Progress: TypeAlias = Callable[[int, int], object]

# In a bucket with more sizes than this, guards are tried near its edges only.
_MOST_POINTS = 2**20


def warm_up(
    engine: Engine,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    max_sizes: Mapping[str, int],
    max_batch: int,
    progress: Progress | bool | None,
) -> int:
    if jit_is_disabled():
        return 0
    router = engine.dispatcher.router
    batches: list[Batch] = []
    if has_each(args, kwargs):
        examples = Examples(engine, args, kwargs)
        if not examples.count:
            raise ValueError("warmup needs one example in each sb.each(...)")
        call = engine.take_apart(*examples.arguments(0))
        counts = {batch_count(count, max_batch) for count in range(2, max_batch + 1)}
        batches = [Batch(count, tuple(examples.own_positions(call))) for count in sorted(counts)]
    else:
        call = engine.take_apart(args, kwargs)
    signature, sizes = router.identify(call)

    ladders = {
        name: _rungs(router, name, max_sizes, list(sizes)) for name in {**sizes, **max_sizes}
    }
    _require_room(router, math.prod(map(len, ladders.values())) * (1 + len(batches)))
    routes = _routes(router, signature, ladders, call.leaves)
    batched = [dataclasses.replace(r, batch=b) for r in routes if r.can_batch for b in batches]
    _require_room(router, len(routes) + len(batched))

    engine.dispatcher.transfers.may_compile = False
    report = _reporter(engine.dispatcher.tally.name, progress)
    # XLA compiles outside the GIL, so the buckets overlap.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "shapebuckets-warmup")
    try:
        jobs = [
            pool.submit(contextvars.copy_context().run, _warm, engine, route, call.leaves)
            for route in (*routes, *batched)
        ]
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            report(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    engine.dispatcher.tally.warmed_at = time.time()
    return len(jobs)


def _rungs(router: Router, name: str, max_sizes: Mapping[str, int], names: list[str]) -> list[int]:
    """The largest size to warm in each bucket."""
    if name not in names or name not in max_sizes:
        raise ValueError(
            f"max_sizes has {list(max_sizes)}, but the dimensions of this call are {names}; "
            "give a largest size for each" + ("" if names else ", and give the function its dims")
        )
    largest = positive(f"max_sizes[{name!r}]", max_sizes[name])
    if not router.ladders.holds(name, largest):
        raise SizeError(
            f"max_sizes has {name}={largest}, past the last bucket, {router.ladders[name].max}; "
            "lower it, or extend `buckets`"
        )
    return [min(rung, largest) for rung in router.ladders.rungs(name, largest)]


def _require_room(router: Router, count: int) -> None:
    if count > router.cache.maxsize:
        raise ValueError(
            f"warming up needs {count} executables, but the cache holds {router.cache.maxsize}; "
            f"pass cache=sb.Cache(maxsize={count}), or use fewer buckets or smaller max_sizes"
        )


def _routes(
    router: Router, signature: Signature, ladders: Mapping[str, list[int]], leaves: Sequence[Any]
) -> list[Route]:
    routes: dict[Hashable, Route] = {}
    errors = []
    spans = (
        [(low + 1, high) for low, high in itertools.pairwise([0, *r])] for r in ladders.values()
    )
    for box in itertools.product(*spans):
        for route in _cover(router, signature, dict(zip(ladders, box, strict=True)), leaves):
            try:
                if route.fallback:  # perhaps only because the function rejects these sizes
                    concrete_trace(signature.function, signature.inputs, route.sizes)
                routes.setdefault(route.key, route)
            except Exception as error:
                errors.append(error)
    if not routes:
        raise errors[-1]
    return list(routes.values())


def _cover(
    router: Router, signature: Signature, box: Mapping[str, tuple[int, int]], leaves: Sequence[Any]
) -> Iterator[Route]:
    """A route for each path that Python takes within one bucket."""
    if not box:
        yield router.route(signature, {}, leaves)
        return
    everything = math.prod(high - low + 1 for low, high in box.values()) <= _MOST_POINTS
    edge = _MOST_POINTS if everything else int(_MOST_POINTS ** (1 / len(box))) // 2
    axes = {
        name: np.union1d(
            np.arange(low, min(low + edge, high + 1)), np.arange(max(high - edge, low), high + 1)
        )
        for name, (low, high) in box.items()
    }
    points = grid(axes)
    while len(points[next(iter(box))]):
        sizes = {name: int(column[0]) for name, column in points.items()}
        route = router.route(signature, sizes, leaves)
        yield route
        variant = signature.known_variant(sizes)
        guards = [
            *(variant.guards if variant else ()),
            *(route.bucket.growth if route.bucket else ()),
        ]
        left = ~passing(guards, points, box)
        points = {name: column[left] for name, column in points.items()}


def _warm(engine: Engine, route: Route, example: Sequence[Any]) -> None:
    """The first run of an executable is slow too."""
    dispatcher, signature = engine.dispatcher, route.signature
    with signature.contexts():
        leaves = [
            _resized(leaf, each.shape_at(route.sizes))
            if i in signature.axes or i in signature.donated
            else leaf
            for i, (leaf, each) in enumerate(zip(example, signature.inputs, strict=True))
        ]
        try:
            if route.batch is None:
                route, executable = dispatcher.prepare(route, example)
                if executable is None:
                    assert route.fallback is not None
                    dispatcher.accept(route.fallback)
                elif compiled := executable.compiled:
                    plan = dispatcher.plan(route, executable, leaves)
                    jax.block_until_ready(plan.run(compiled, executable.constants, leaves))
            elif executable := compile_batch(engine, route):
                own = [leaves[i] for i in route.batch.mapped]
                run_batch(dispatcher, executable, route, leaves, [Member(route, own)], [own])
        except AssumptionFailed:
            pass  # it has compiled and run, though this example's data needs the fallback


def _resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    """A copy of the example, repeated or cut along each axis."""
    source = unpadded(leaf)
    data = _host.raw(source).copy()
    for axis, size in enumerate(shape):
        if not data.shape[axis]:
            data = np.zeros((*data.shape[:axis], 1, *data.shape[axis + 1 :]), data.dtype)
        data = np.take(data, np.arange(size), axis, mode="wrap")
    dtype = jax.typeof(source).dtype
    return _host.as_keys(data, dtype) if _host.is_key(dtype) else data


def _reporter(name: str, progress: Progress | bool | None) -> Progress:
    if callable(progress):
        return progress
    if not (sys.stderr.isatty() if progress is None else progress):
        return lambda _done, _total: None
    return lambda done, total: print(
        f"\rwarming {name}: {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True
    )
