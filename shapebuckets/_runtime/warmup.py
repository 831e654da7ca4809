"""`f.warmup`: compiles and runs every executable that a range of sizes can need."""

import contextlib
import contextvars
import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeAlias

import jax
import numpy as np

from .. import _host
from .._arguments.examples import Examples, has_each
from .._errors import SizeError
from .._jax import jit_is_disabled
from .._padded import held_array, host_data
from .._sizes.ladders import positive
from .._sizes.region import grid, passing
from .._tracing.datasize import JAX_REFUSALS
from .cache import Key
from .compiler import Compiler
from .guessing import WrongGuess, resized
from .route import Route
from .signature import Signature
from .slots import most_slots, slots_for

Progress: TypeAlias = Callable[[int, int], object]

# In a bucket with more sizes than this, guards are tried near its edges only.
_MOST_POINTS = 2**20
# A template is traced at every size if there are this few, and else at a few in each bucket.
_MOST_TEMPLATE_SIZES = 1024
_SAMPLED_SIZES = 16
_SMALL_DATA_SIZES = (0, 1, 2, 3)
_MOST_FOR_DATA_SIZES = 32


def warm_up(
    compiler: Compiler,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    max_sizes: Mapping[str, int],
    max_batch: int,
    progress: Progress | bool | None,
) -> int:
    if jit_is_disabled():
        return 0
    counts: set[int] = set()
    mapped: tuple[int, ...] = ()
    if has_each(args, kwargs):
        examples = Examples(compiler.form(args, kwargs), args, kwargs)
        if not examples.count:
            raise ValueError("warmup needs one example in each sb.each(...)")
        call = examples.call(0)
        counts = {slots_for(count, max_batch) for count in range(2, max_batch + 1)}
        mapped = examples.own_positions(call)
    else:
        call = compiler.take_apart(args, kwargs)
    signature, sizes = compiler.identify(call)
    batches = [compiler.batch(signature, count, mapped, call.leaves) for count in sorted(counts)]

    ladders = {
        name: _rungs(compiler, name, max_sizes, list(sizes)) for name in {**sizes, **max_sizes}
    }
    _require_cache_holds(compiler, math.prod(map(len, ladders.values())) * (1 + len(batches)))
    compiler.begin_warming()
    _settle(compiler, signature, sizes, call.leaves)
    # At the largest sizes the example is repeated, which its function may not accept.
    with contextlib.suppress(*JAX_REFUSALS):
        _settle(
            compiler, signature, {name: rungs[-1] for name, rungs in ladders.items()}, call.leaves
        )
    routes = _routes(compiler, signature, ladders, call.leaves)
    routes = _for_other_data(compiler, routes, call.leaves)
    batched = [
        route.batched(batch)
        for route in routes
        for batch in batches
        if route.can_batch and batch.slots <= most_slots(route, max_batch)
    ]
    _require_cache_holds(compiler, len(routes) + len(batched))

    report = _reporter(compiler.tally.name, progress)
    # XLA compiles outside the GIL, so the buckets overlap.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "shapebuckets-warmup")
    try:
        jobs = [
            pool.submit(contextvars.copy_context().run, _warm, compiler, route, call.leaves)
            for route in (*routes, *batched)
        ]
        for done, job in enumerate(as_completed(jobs), 1):
            job.result()
            report(done, len(jobs))
    finally:
        pool.shutdown(cancel_futures=True)
    compiler.end_warming()
    return len(jobs)


def _rungs(
    compiler: Compiler, name: str, max_sizes: Mapping[str, int], names: list[str]
) -> list[int]:
    """The largest size to warm in each bucket."""
    if name not in names or name not in max_sizes:
        raise ValueError(
            f"max_sizes has {list(max_sizes)}, but the dimensions of this call are {names}; "
            "give a largest size for each" + ("" if names else ", and give the function its dims")
        )
    largest = positive(f"max_sizes[{name!r}]", max_sizes[name])
    if not compiler.ladders.holds(name, largest):
        raise SizeError(
            f"max_sizes has {name}={largest}, past the last bucket, {compiler.ladders[name].max}; "
            "lower it, or extend `buckets`"
        )
    return [min(rung, largest) for rung in compiler.ladders.rungs(name, largest)]


def _require_cache_holds(compiler: Compiler, count: int) -> None:
    if count > compiler.cache.maxsize:
        raise ValueError(
            f"warming up needs {count} executables, but the cache holds {compiler.cache.maxsize}; "
            f"pass cache=sb.Cache(maxsize={count}), or use fewer buckets or smaller max_sizes"
        )


def _routes(
    compiler: Compiler,
    signature: Signature,
    ladders: Mapping[str, list[int]],
    leaves: Sequence[Any],
) -> list[Route]:
    routes: dict[Key, Route] = {}
    error = None
    spans = (
        [(low + 1, high) for low, high in itertools.pairwise([0, *r])] for r in ladders.values()
    )
    is_small = math.prod(rungs[-1] for rungs in ladders.values()) <= _MOST_TEMPLATE_SIZES
    for box in itertools.product(*spans):
        ranges = dict(zip(ladders, box, strict=True))
        found = _cover(compiler, signature, ranges, leaves, None if is_small else _SAMPLED_SIZES)
        for each in found:
            if isinstance(each, Route):
                routes.setdefault(each.key, each)
            else:
                error = each
    if error and not routes:
        raise error
    return list(routes.values())


def _cover(
    compiler: Compiler,
    signature: Signature,
    box: Mapping[str, tuple[int, int]],
    leaves: Sequence[Any],
    most_samples: int | None,
) -> Iterator[Route | Exception]:
    """A route for each path that Python takes in one bucket, or the error that it raises there."""
    points = _points(box)
    if not box:
        yield _checked(compiler.route(signature, {}, leaves))
    while box and len(points[next(iter(box))]):
        route = compiler.route(signature, _sizes_at(points, 0), leaves)
        alike = passing(route.guards, points, box)
        yield (first := _checked(route))
        # Guards say nothing of a template's sizes, so those are tried one by one.
        if route.instance or isinstance(first, Exception):
            (indices,) = np.nonzero(alike)
            count = min(most_samples or len(indices), len(indices))
            for i in indices[np.linspace(0, len(indices) - 1, count).astype(int)][1:].tolist():
                other = _checked(compiler.route(signature, _sizes_at(points, i), leaves))
                yield other
                if isinstance(other, Route) and other.fallback:
                    break
        points = {name: column[~alike] for name, column in points.items()}


def _points(box: Mapping[str, tuple[int, int]]) -> dict[str, np.ndarray]:
    everything = math.prod(high - low + 1 for low, high in box.values()) <= _MOST_POINTS
    edge = _MOST_POINTS if everything else int(_MOST_POINTS ** (1 / len(box))) // 2
    axes = {
        name: np.union1d(
            np.arange(low, min(low + edge, high + 1)), np.arange(max(high - edge, low), high + 1)
        )
        for name, (low, high) in box.items()
    }
    return grid(axes)


def _sizes_at(points: Mapping[str, np.ndarray], index: int) -> dict[str, int]:
    return {name: int(column[index]) for name, column in points.items()}


def _checked(route: Route) -> Route | Exception:
    """A route may fall back only because the function rejects its sizes."""
    try:
        if route.fallback:
            route.signature.subject.needs_data(route.sizes)  # raises the function's own error
    except Exception as error:  # the function's own, and so of any type
        return error
    return route


def _settle(
    compiler: Compiler, signature: Signature, sizes: Mapping[str, int], example: Sequence[Any]
) -> None:
    """A size with no ceiling is warmed as far as the example takes it."""
    route = compiler.route(signature, sizes, example)
    if route.variant.learned or route.variant.assumptions or not sizes:
        compiler.settle(route, _at_sizes(signature, example, sizes))


def _for_other_data(compiler: Compiler, routes: list[Route], leaves: Sequence[Any]) -> list[Route]:
    """The routes, with those that other values of their data sizes would lead to."""
    found = {route.key: route for route in routes}
    while routes:
        routes = [
            found.setdefault(other.key, other)
            for route in routes
            for other in _small_data_sizes(compiler, route, leaves)
            if other.key not in found
        ]
    every = (each for route in found.values() for each in _capacities(compiler, route, len(found)))
    return [*{route.key: route for route in every}.values()]


def _small_data_sizes(compiler: Compiler, route: Route, leaves: Sequence[Any]) -> Iterator[Route]:
    """A trace assumes that its data sizes are large, so it is small ones that take other paths."""
    for guard, value in itertools.product(route.variant.assumptions, _SMALL_DATA_SIZES):
        known = {**route.all_sizes, **route.data_sizes}
        unknown = dict.fromkeys(guard.expr.variables - known.keys(), value)
        if len(unknown) == 1 and not guard.holds(known | unknown):
            with contextlib.suppress(*JAX_REFUSALS):  # then a call raises it too, with no compile
                other = compiler.next_guess(route, WrongGuess(unexpected=unknown), leaves)
                yield from [other] if other else []


def _capacities(compiler: Compiler, route: Route, route_count: int) -> Iterator[Route]:
    """A route at the largest capacities, and at each smaller one if that makes only a few."""
    names = [name for name, has_ceiling in route.variant.learned.items() if not has_ceiling]
    if not names:
        yield route
        return
    ladders = compiler.ladders
    largest = ladders[names[0]].max or max(route.signature.capacities.latest(names), default=1)
    rungs = ladders.rungs(names[0], largest)
    for rung in rungs if len(rungs) * route_count <= _MOST_FOR_DATA_SIZES else rungs[-1:]:
        bucket = resized(route.variant, route.bucket, dict.fromkeys(names, rung), ladders)
        yield dataclasses.replace(route, bucket=bucket)


def _at_sizes(signature: Signature, example: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
    return [
        _resized(leaf, each.shape_at(sizes))
        if i in signature.axes or i in signature.donated
        else leaf
        for i, (leaf, each) in enumerate(zip(example, signature.inputs, strict=True))
    ]


def _warm(compiler: Compiler, route: Route, example: Sequence[Any]) -> None:
    with route.signature.contexts():
        leaves = _at_sizes(route.signature, example, route.sizes)
        for i in route.batch.mapped if route.batch else ():
            leaves[i] = [leaves[i]]
        compiler.warm(route, example, leaves)


def _resized(leaf: Any, shape: tuple[int, ...]) -> Any:
    """A copy of the example, repeated or cut along each axis."""
    data = host_data(leaf).copy()
    for axis, size in enumerate(shape):
        if not data.shape[axis]:
            data = np.zeros((*data.shape[:axis], 1, *data.shape[axis + 1 :]), data.dtype)
        data = np.take(data, np.arange(size), axis, mode="wrap")
    dtype = jax.typeof(held_array(leaf)).dtype
    return _host.as_keys(data, dtype) if _host.is_key(dtype) else data


def _reporter(name: str, progress: Progress | bool | None) -> Progress:
    if callable(progress):
        return progress
    if not (sys.stderr.isatty() if progress is None else progress):
        return lambda _done, _total: None
    return lambda done, total: print(
        f"\rwarming {name}: {done}/{total}", end="\n" * (done == total), file=sys.stderr, flush=True
    )
