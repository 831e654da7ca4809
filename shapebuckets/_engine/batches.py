"""Several examples of one bucket in one run, for `f.map`."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._jax import jit_key
from .._tables import remember
from .arguments.examples import Examples, FlatMapCall
from .compiling.executable import Executable
from .engine import Engine, FailedRun
from .plan import Plan
from .routing.route import Batch, Route
from .routing.supervision import Supervisor
from .warm import MOST_SHAPES, WarmBatch, WarmRoute, keep

_MOST_SHARED_ARGUMENTS = 16


def routes(engine: Engine, examples: Examples) -> Iterator[tuple[Route, list[Any]]]:
    """For each example, its route and the leaves of its `sb.each` arguments."""
    shared = examples.shared_key(), jit_key()
    known = engine.example_routes.get(shared)
    if known is None or len(known) > MOST_SHAPES:
        remember(engine.example_routes, shared, known := {}, _MOST_SHARED_ARGUMENTS)
    supervisor = engine.definition.policy.supervisor
    for index, (key, leaves) in enumerate(examples.own_parts()):
        warm = known.get(key)
        route = (warm.route_for(leaves) if warm.padded else warm.route) if warm else None
        if route is None:
            route = engine.router.admit(example := examples.call(index))
            own = {i: index for index, i in enumerate(examples.own_positions(example))}
            known[key] = WarmRoute(route, leaves, own, example.form.roles.sizes)
        elif supervisor:
            supervisor.admit(route.sizes)
        yield route, leaves


def call_warm(engine: Engine, whole: FlatMapCall, max_batch: int) -> Any:
    """Serve a `map` by the plan kept from an earlier single-batch `map`. None if no plan fits."""
    supervisor = engine.definition.policy.supervisor
    try:
        warm = engine.warm_batches.get(_key(whole, max_batch, supervisor))
    except TypeError:  # routing names the static argument that has no hash
        return None
    if not (warm and warm.context == jit_key() and (executable := warm.entry.use())):
        return None
    if not (plan := warm.plan_for(whole.leaves, executable)):
        return None
    for route in plan.examples if supervisor else ():
        supervisor.admit(route.sizes)  # type: ignore[union-attr]
    results = _complete(engine, plan, executable, warm.batched(whole.leaves), is_hit=True)
    warm.look_ahead(executable)
    return results


def call(
    engine: Engine,
    examples: Sequence[Route],
    batch: Batch,
    leaves: list[Any],
    keep_for: tuple[FlatMapCall, int] | None = None,
) -> Any:
    """A result for each example, or None if they must run one by one.

    If the batch is a whole `map`, `keep_for` is its `(whole, max_batch)`. The plan is then kept for
    `call_warm`.
    """
    route = examples[0].batched(batch)
    # An earlier batch may have changed the capacities, and they must hold every example.
    for binding in (
        {each.binding for each in examples} if route.is_for_one_size else [route.binding]
    ):
        route.bucket = engine.router.with_capacities(
            route.signature, route.variant, binding, route.bucket
        )
    return _call_route(engine, route, examples, leaves, keep_for)


def _call_route(
    engine: Engine,
    route: Route,
    examples: Sequence[Route],
    leaves: list[Any],
    keep_for: tuple[FlatMapCall, int] | None = None,
) -> Any:
    compiler, policy = engine.compiler, engine.definition.policy
    route, ready = compiler.ready(route, engine.router.is_warmed)
    executable, on_miss = ready, policy.on_miss
    if ready is None and on_miss == "compile":
        if executable := compiler.compile_batch(route):
            engine.note_compile(route)
    elif ready is None and on_miss == "borrow":
        engine.compile_in_background(route, None)
    if executable is None:
        return None
    engine.definition.advisor.report_lost_update()
    engine.router.keep_guesses(route)
    plan = Plan(route, executable, leaves, engine.transfers, examples)
    can_repeat = not (route.is_for_one_size or route.bucket.capacities or executable.reported)
    if keep_for and can_repeat and (entry := compiler.cache._entry(route.key)):
        key = _key(*keep_for, policy.supervisor)
        keep(engine.warm_batches, key, WarmBatch(plan, entry, keep_for[0]))
    return _complete(engine, plan, executable, leaves, is_hit=ready is not None)


def _complete(
    engine: Engine, plan: Plan, executable: Executable, leaves: list[Any], is_hit: bool
) -> Any:
    """Run a batch, and again if a data size overflowed. After any other `FailedRun`, return None.

    The caller then runs the examples one by one.
    """
    results = engine.serve(plan, executable, leaves, is_hit)
    if type(results) is not FailedRun:
        return results
    wrong = results.wrong_guess
    if (
        wrong
        and wrong.overflowed
        and (larger := engine.router.next_guess(plan.route, wrong, leaves))
    ):
        return _call_route(engine, larger, plan.examples, leaves)
    return None


def _key(whole: FlatMapCall, max_batch: int, supervisor: Supervisor | None) -> tuple[Any, ...]:
    return (*whole.key, max_batch, supervisor is not None and supervisor.wants_numpy)
