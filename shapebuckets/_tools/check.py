"""`sb.check`: compares a bucketed function with plain `jit`."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _host
from .._errors import CannotMask
from .._function import Bucketed
from .._jax import flatten
from .._masking import poison
from .._observe.tally import Tally
from .._padded import unpadded
from .._runtime.builder import build, program_for
from .._runtime.dispatcher import Dispatcher
from .._runtime.exact import run_eagerly
from .._runtime.executable import Executable, Program
from .._runtime.plan import AssumptionFailed, Plan
from .._runtime.router import Route
from .._tracing.datasize import NeedsData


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
    equal. Floats must be close, by default to a tolerance that suits their dtype. Nothing is
    donated, cached or counted.
    """
    if not isinstance(f, Bucketed):
        raise TypeError(f"check takes a function made by sb.bucketed, not {f!r}")
    runs = _Runs(f._engine.dispatcher)
    for number, args in enumerate(calls):
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"each call must be a tuple of arguments, such as (x,), not a {type(args).__name__}"
            )
        call = f._engine.take_apart((*f._receiver, *args), {})
        router = f._engine.dispatcher.router
        signature, sizes = router.identify(call)
        expected = _plain_result(Route(signature, sizes), call.leaves)
        for padding, got in runs.each_way(router.route(signature, sizes, call.leaves), call.leaves):
            try:
                _compare(got, expected, rtol, atol)
            except AssertionError as error:
                raise AssertionError(
                    f"call {number}, with sizes {sizes} and {padding} padding, "
                    f"differs from jax.jit: {error}"
                ) from None


def _plain_result(route: Route, leaves: Sequence[Any]) -> Any:
    function, sizes = route.signature.function, route.sizes
    try:
        return jax.jit(lambda arrays: function(arrays, sizes))([*map(unpadded, leaves)])
    except NeedsData:
        return run_eagerly(function, leaves, sizes)


class _Poisoned:
    """A program whose last constant chooses what goes into its padding."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.constants = [*program.constants, jax.device_put(np.int32(0))]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program, name)

    def __call__(self, sizes: Any, constants: Any, leaves: Any, /) -> list[Any]:
        self._program.poison = constants[-1]
        return self._program(sizes, constants[:-1], leaves)


class _Runs:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._tally = Tally("check", dispatcher.tally.occupancy)
        self._built: dict[Hashable, list[Executable]] = {}

    def each_way(self, route: Route, leaves: list[Any]) -> list[tuple[str, Any]]:
        try:
            if route.variant:
                normal, poisoned = self._executables(route)
                ways = [("normal", normal, normal.constants)] + [
                    (name, poisoned, [*poisoned.constants[:-1], np.int32(kind)])
                    for kind, name in enumerate(poison.KINDS)
                ]
                return [(name, self._run(route, e, consts, leaves)) for name, e, consts in ways]
        except CannotMask as error:
            route = dataclasses.replace(route, fallback=error.fallback)
        except AssumptionFailed:
            pass
        if route.fallback:
            self._dispatcher.accept(route.fallback)
        return []

    def _executables(self, route: Route) -> list[Executable]:
        key = route.signature.serial, route.key
        if key not in self._built:
            programs: list[Any] = [program_for(route), _Poisoned(program_for(route))]
            self._built[key] = [build(route, p, self._tally, (), False) for p in programs]
        return self._built[key]

    def _run(self, route: Route, executable: Executable, constants: Any, leaves: list[Any]) -> Any:
        assert executable.compiled is not None
        plan = Plan(executable, route, leaves, (), "jax", self._dispatcher.transfers)
        return plan.run(executable.compiled, constants, leaves)


def _compare(got: Any, expected: Any, rtol: float | None, atol: float | None) -> None:
    trees = [flatten(result)[1] for result in (got, expected)]
    if trees[0] != trees[1]:
        raise AssertionError(f"the result is {trees[0]}, not {trees[1]}")
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        name = f"result{jax.tree_util.keystr(path)}"
        types = [(x.shape, x.dtype, jax.typeof(x).weak_type) for x in (a, b)]
        if types[0] != types[1]:
            raise AssertionError(f"{name} is {jax.typeof(a)!r}, not {jax.typeof(b)!r}")
        if jnp.issubdtype(b.dtype, np.inexact):
            wide = np.complex128 if jnp.issubdtype(b.dtype, np.complexfloating) else np.float64
            tolerance = float(jnp.finfo(b.dtype).eps) ** 0.6
            np.testing.assert_allclose(
                np.asarray(a).astype(wide),
                np.asarray(b).astype(wide),
                rtol=tolerance if rtol is None else rtol,
                atol=tolerance if atol is None else atol,
                err_msg=name,
            )
        elif b.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(_host.raw(a), _host.raw(b), err_msg=name)
