"""Finds a route for each path that Python takes, in each bucket of a range of sizes."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..._engine.routing.capacities import WrongGuess, resized
from ..._engine.routing.route import Key, Route
from ..._engine.routing.router import Router
from ..._engine.routing.signature import Signature
from ..._jax.interrupts import reraise_if_from_a_signal
from ..._program.concrete import needs_data
from ..._program.data.datasize import JAX_REFUSALS
from ..._sizes.columns import Columns
from ..._sizes.expr import Expr
from ..._sizes.region import between, grid, passing

# In a bucket with more sizes than this, guards are tried near its edges only.
_MOST_POINTS = 2**20
# A template is traced at every size if there are this few, and else at a few in each bucket.
_MOST_TEMPLATE_SIZES = 1024
_SAMPLED_SIZES = 16
_SMALL_DATA_SIZES = (0, 1, 2, 3)
_MOST_FOR_DATA_SIZES = 32


def routes_for(
    router: Router,
    signature: Signature,
    tops: Mapping[str, list[int]],
    leaves: Sequence[Any],
    formulas: Mapping[str, Expr] | None = None,
    on_found: Callable[[Route], None] = lambda _route: None,
) -> list[Route]:
    """`tops` has each bucket's largest size. A dimension in `formulas` follows from the others."""
    spans = [[(low + 1, high) for low, high in itertools.pairwise([0, *r])] for r in tops.values()]
    boxes = [dict(zip(tops, box, strict=True)) for box in itertools.product(*spans)]
    is_small = math.prod(each[-1] for each in tops.values()) <= _MOST_TEMPLATE_SIZES
    samples = None if is_small else _SAMPLED_SIZES
    while True:
        found = []
        for box in boxes:
            for each in _cover(router, signature, box, leaves, samples, formulas or {}):
                found.append(each)
                if isinstance(each, Route):
                    on_found(each)
        # Templates are fitted on the way. Only the last fit is worth compiling, in every bucket.
        if not signature.drop_refitted():
            break
    routes: dict[Key, Route] = {}
    for each in found:
        if isinstance(each, Route):
            routes.setdefault(each.key, each)
    if found and not routes and isinstance(error := found[-1], Exception):
        raise error
    return _for_other_data(router, [*routes.values()], leaves)


def _cover(
    router: Router,
    signature: Signature,
    box: Mapping[str, tuple[int, int]],
    leaves: Sequence[Any],
    most_samples: int | None,
    formulas: Mapping[str, Expr],
) -> Iterator[Route | Exception]:
    """A route for each path that Python takes in one bucket, or the error that it raises there."""
    points, box = _points(box, signature.shards), dict(box)
    for name, formula in formulas.items():
        points[name] = Columns(points, box).values(formula).astype(int)
        box[name] = int(points[name].min()), int(points[name].max())
    if not box:
        yield _checked(router.route(signature, {}, leaves))
    while box and len(points[next(iter(box))]):
        route = router.route(signature, _sizes_at(points, 0, signature), leaves)
        spans = {name: router.ladders.span(name, route.sizes[name]) for name in formulas}
        alike = passing([*route.guards, *between(spans)], points, box)
        yield (first := _checked(route))
        # Guards say nothing of a template's sizes, so those are tried one by one.
        if route.is_for_one_size or isinstance(first, Exception):
            (indices,) = np.nonzero(alike)
            count = min(most_samples or len(indices), len(indices))
            for i in indices[np.linspace(0, len(indices) - 1, count).astype(int)][1:].tolist():
                other = _checked(router.route(signature, _sizes_at(points, i, signature), leaves))
                yield other
                if isinstance(other, Route) and other.fallback:
                    break
        points = {name: column[~alike] for name, column in points.items()}


def _points(box: Mapping[str, tuple[int, int]], shards: Mapping[str, int]) -> dict[str, np.ndarray]:
    """The sizes to try in a bucket: those that divide by their shard count, as a call's must."""
    everything = math.prod(high - low + 1 for low, high in box.values()) <= _MOST_POINTS
    edge = _MOST_POINTS if everything else int(_MOST_POINTS ** (1 / len(box))) // 2
    axes = {
        name: np.union1d(
            np.arange(low, min(low + edge, high + 1)), np.arange(max(high - edge, low), high + 1)
        )
        for name, (low, high) in box.items()
    }
    return grid({name: sizes[sizes % shards.get(name, 1) == 0] for name, sizes in axes.items()})


def _sizes_at(points: Mapping[str, np.ndarray], index: int, signature: Signature) -> dict[str, int]:
    """One point's sizes, in a real call's order, since the order is part of a bucket's key."""
    return {name: int(points[name][index]) for name in signature.latest_sizes or points}


def _checked(route: Route) -> Route | Exception:
    """The route, or the function's error if the fallback is because it rejects these sizes."""
    try:
        if route.fallback:
            needs_data(route.signature.subject, route.sizes)  # raises the function's own error
    except Exception as error:  # the function's own, and so of any type
        reraise_if_from_a_signal(error)
        return error
    return route


def _for_other_data(router: Router, routes: list[Route], leaves: Sequence[Any]) -> list[Route]:
    """The routes, plus the routes that other values of their data-dependent sizes would take."""
    found = {route.key: route for route in routes}
    while routes:
        routes = [
            found.setdefault(other.key, other)
            for route in routes
            for other in _small_data_sizes(router, route, leaves)
            if other.key not in found
        ]
    every = (each for route in found.values() for each in _capacities(router, route, len(found)))
    return [*{route.key: route for route in every}.values()]


def _small_data_sizes(router: Router, route: Route, leaves: Sequence[Any]) -> Iterator[Route]:
    """The routes for small data sizes, which take other paths: a trace assumes large ones."""
    for guard, value in itertools.product(route.variant.assumptions, _SMALL_DATA_SIZES):
        known = {**route.all_sizes, **route.data_sizes}
        unknown = dict.fromkeys(guard.expr.variables - known.keys(), value)
        if len(unknown) == 1 and not guard.holds(known | unknown):
            with contextlib.suppress(*JAX_REFUSALS):  # then a call raises it too, with no compile
                other = router.next_guess(route, WrongGuess(unexpected=unknown), leaves)
                yield from [other] if other else []


def _capacities(router: Router, route: Route, route_count: int) -> Iterator[Route]:
    """A route at the largest capacities, and at each smaller one if that makes only a few."""
    names = [name for name, has_ceiling in route.variant.learned.items() if not has_ceiling]
    if not names:
        yield route
        return
    ladders = router.ladders
    largest = ladders[names[0]].max or max(route.signature.capacities.latest(names), default=1)
    rungs = ladders.rungs(names[0], largest)
    for rung in rungs if len(rungs) * route_count <= _MOST_FOR_DATA_SIZES else rungs[-1:]:
        bucket = resized(route.variant, route.bucket, dict.fromkeys(names, rung), ladders)
        yield dataclasses.replace(route, bucket=bucket)
