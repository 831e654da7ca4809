"""`sb.check`: compares a bucketed function with plain `jit`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._engine.arguments.leaves import copy_if_ref
from .._engine.compiling.executable import Executable, Source
from .._engine.engine import Engine
from .._engine.methods.exact import run_eagerly
from .._engine.plan import Plan
from .._engine.routing.capacities import WrongGuess
from .._engine.routing.route import Key, Route
from .._engine.transfers.padded import unpadded
from .._errors import CannotMask
from .._masking import poison
from .._program.concrete import needs_data
from .._program.data.datasize import JAX_REFUSALS
from .._program.trace import Subject
from .bucketed import Bucketed
from .compare import assert_agree


def check(
    f: Bucketed[..., Any],
    calls: Iterable[Sequence[Any]],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` if `f` and plain `jit` differ on any tuple of arguments in `calls`.

    Each call runs as it normally would, and again with NaN, infinities and huge integers in the
    padding of every value on the way. Trees, shapes, dtypes, weak types and integers must be
    equal. Floats must be close, by default to a tolerance that suits their dtype and device. For
    float32 it is wider on a GPU or TPU, which multiply matrices in fewer bits, except under
    `jax.default_matmul_precision("highest")`. Nothing is donated, cached or counted.
    """
    if not isinstance(f, Bucketed):
        raise TypeError(f"check takes a function made by sb.bucketed, not {f!r}")
    engine = f._engine
    built: dict[Key, dict[str, Executable]] = {}
    for number, args in enumerate(calls):
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"each call must be a tuple of arguments, such as (x,), not a {type(args).__name__}"
            )
        call = f._take_apart(tuple(args), {})
        signature, sizes = engine.router.signatures.identify(call)
        expected = _plain_result(signature.subject, call.leaves, sizes)
        for padding, got in _results(
            engine, engine.router.route_with_data_sizes(call), call.leaves, built
        ).items():
            what = f"call {number}, with sizes {sizes} and {padding} padding,"
            assert_agree(got, expected, what, rtol, atol)


def _plain_result(subject: Subject, leaves: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    try:
        return jax.jit(lambda arrays: subject.function(arrays, sizes))(
            [copy_if_ref(unpadded(x)) for x in leaves]
        )
    except JAX_REFUSALS:
        if not needs_data(subject, sizes):
            raise
    return run_eagerly(subject.function, [*map(copy_if_ref, leaves)], sizes)


def _results(
    engine: Engine, route: Route, leaves: list[Any], built: dict[Key, dict[str, Executable]]
) -> dict[str, Any]:
    """A call's result with each kind of padding; none if it runs with no padding."""
    if route.fallback:
        engine.definition.accept(route.fallback)
    if route.is_exact:
        return {}
    transfers = dataclasses.replace(engine.transfers, returns="jax")
    try:
        if route.key not in built:
            built[route.key] = _executables(engine.compiler.source(route))
        return {
            padding: Plan(route, executable, leaves, transfers).run(
                executable, [*map(copy_if_ref, leaves)]
            )
            for padding, executable in built[route.key].items()
        }
    except CannotMask as error:
        again = engine.router.route_past_unmaskable(route, error, leaves)
    except WrongGuess as wrong:
        if (guess := engine.router.next_guess(route, wrong, leaves)) is None:
            engine.definition.accept(wrong.fallback)
            return {}
        again = guess
    return _results(engine, again, leaves, built)


def _executables(source: Source) -> dict[str, Executable]:
    poisoned = dataclasses.replace(source, is_poisoned=True).compile()
    return {"normal": source.compile()} | {
        name: dataclasses.replace(poisoned, constants=[*poisoned.constants[:-1], np.int32(kind)])
        for kind, name in enumerate(poison.KINDS)
    }
