"""`bucketed`: checks its options, and puts the parts together."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, Unpack, get_args, overload

from ._arguments.form import Names, Numbers, Parameters, SizeNames
from ._arguments.inference import InferredDims
from ._arguments.layout import DeclaredDims
from ._function import Bucketed
from ._observe.tally import new_tally
from ._runtime.builder import Builder
from ._runtime.cache import SHARED, Cache
from ._runtime.dispatcher import Dispatcher, OnMiss, OnUnsupported
from ._runtime.engine import Engine
from ._runtime.plan import Returns
from ._runtime.router import Router
from ._runtime.signature import Signature
from ._sizes.ladders import DEFAULT, Buckets, Ladders

P = ParamSpec("P")
R = TypeVar("R")


class Options(TypedDict, total=False):
    buckets: Buckets
    returns: Returns
    on_unsupported: OnUnsupported
    on_miss: OnMiss
    static_argnames: Names
    static_argnums: Numbers
    donate_argnames: Names
    donate_argnums: Numbers
    name: str | None
    cache: Cache | None


_CHOICES = {"returns": Returns, "on_unsupported": OnUnsupported, "on_miss": OnMiss}


@overload
def bucketed(  # type: ignore[overload-overlap]  # a computed size may be left out of a call
    dims: Mapping[str, Any] | None = None,
    *,
    size_argnames: Mapping[str, Callable[..., Any] | None],
    **options: Unpack[Options],
) -> Callable[[Callable[..., R]], Bucketed[..., R]]: ...
@overload
def bucketed(
    dims: Mapping[str, Any] | None = None,
    *,
    size_argnames: Names = None,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Bucketed[P, R]]: ...
@overload
def bucketed(
    dims: Callable[P, R], *, size_argnames: SizeNames = None, **options: Unpack[Options]
) -> Bucketed[P, R]: ...
def bucketed(dims: Any = None, *, size_argnames: Any = None, **options: Unpack[Options]) -> Any:
    """Like `jax.jit`, but compiling once per bucket of sizes, with the padding masked for you.

        @sb.bucketed({"x": "n, _", "y": "n"})
        def loss(weights, x, y):
            return jnp.mean((x @ weights - y) ** 2)

    Args:
        dims: A shape spec for each parameter that varies: a name for each varying axis, `_` for
            a fixed one, and at most one `...`. A spec covers every leaf of a pytree, or give a
            prefix tree of specs. With no `dims` and no `size_argnames`, the spec is inferred.
        size_argnames: Int parameters that are used as sizes. In a dict, each has a function
            that computes it on the host from the arguments that the function names.
        buckets: `PowersOfTwo()`, `Multiples(step)`, `Adaptive()`, a list of ints, or a dict of
            those by dimension.
        returns: `"jax"`, `"numpy"`, or `"padded"` to keep varying outputs as `Padded`.
        on_unsupported: `"exact"` runs at the exact shape and warns once; or `"raise"`.
        on_miss: `"compile"`, `"borrow"` a larger warm bucket meanwhile, or `"raise"`.
        static_argnames, static_argnums, donate_argnames, donate_argnums: As in `jax.jit`.
        name: The function's label in the metrics.
        cache: The `Cache` that holds its executables. By default all functions share one.
    """
    if callable(dims):
        return assemble(dims, None, size_argnames, options)
    return lambda function: assemble(function, dims, size_argnames, options)


def assemble(
    function: Callable[P, R],
    dims: Mapping[str, Any] | None,
    size_argnames: SizeNames,
    options: Options,
    signature_type: Callable[..., Signature] = Signature,
) -> Bucketed[P, R]:
    _check(options)
    parameters = Parameters(
        function,
        size_argnames,
        (options.get("static_argnames"), options.get("static_argnums")),
        (options.get("donate_argnames"), options.get("donate_argnums")),
    )
    is_bare = dims is None and size_argnames is None
    spec = InferredDims() if is_bare else DeclaredDims({} if dims is None else dims, parameters)
    ladders = Ladders(options.get("buckets", DEFAULT), spec.names)
    cache = options.get("cache")
    cache = SHARED if cache is None else cache
    returns = options.get("returns", "jax")
    name = options.get("name") or getattr(function, "__qualname__", type(function).__qualname__)
    tally = new_tally(str(name), cache._occupancy)
    dispatcher = Dispatcher(
        Router(function, parameters, spec, ladders, cache, returns == "padded", signature_type),
        Builder(cache, tally, returns == "padded"),
        tally,
        returns,
        options.get("on_miss", "compile"),
        options.get("on_unsupported", "exact"),
    )
    return Bucketed(Engine(function, parameters, dispatcher))


def _check(options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in Options.__annotations__:
            raise TypeError(f"{option!r} is not an option; they are {[*Options.__annotations__]}")
        if option in _CHOICES and value not in get_args(_CHOICES[option]):
            raise ValueError(f"{option} must be one of {get_args(_CHOICES[option])}, not {value!r}")
    if not isinstance(options.get("cache"), Cache | None):
        raise TypeError(f"cache must be an sb.Cache, not {options['cache']!r}")
    if not isinstance(options.get("name"), str | None):
        raise TypeError(f"name must be a string, not {options['name']!r}")
