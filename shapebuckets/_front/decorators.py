"""The decorators and their options."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    Any,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

import jax

from .._engine.arguments.call import Names, Numbers, Parameters, SizeNames, listed
from .._engine.arguments.conventions import Convention, Filtered
from .._engine.arguments.layout import DeclaredDims, names_in, parse_tree
from .._engine.arguments.shardings import Shardings
from .._engine.compiling.cache import SHARED, Cache
from .._engine.engine import Engine
from .._engine.methods import Method
from .._engine.methods.exact import Exact
from .._engine.methods.manual import Manual
from .._engine.methods.symbolic import Symbolic
from .._engine.methods.template import Templates
from .._engine.routing.definition import Definition, Returns
from .._engine.routing.inferred import InferredDims
from .._engine.routing.policy import OnMiss, OnUnsupported, Policy
from .._observe import compiles
from .._observe.advice import Advisor
from .._observe.tally import Tally, new_tally
from .._sizes.ladders import DEFAULT, Buckets, Ladders
from .bucketed import Bucketed
from .mode.install import in_this_thread
from .packing import Packing, wrapped_tree

P = ParamSpec("P")
R = TypeVar("R")

_MASKING_METHODS = (Symbolic(), Templates(), Exact())


class Options(TypedDict, total=False):
    buckets: Buckets
    returns: Returns
    on_unsupported: OnUnsupported
    on_miss: OnMiss
    static_argnames: Names
    static_argnums: Numbers
    donate_argnames: Names
    donate_argnums: Numbers
    in_shardings: Any
    out_shardings: Any
    name: str | None
    cache: Cache | None
    compiler_options: Mapping[str, Any] | None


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
        in_shardings, out_shardings, compiler_options: As in `jax.jit`.
        name: The function's label in the metrics.
        cache: The `Cache` that holds its executables. By default all functions share one.
    """
    return decorator(dims, size_argnames, options)


@overload
def filter_bucketed(
    dims: Mapping[str, Any] | None = None,
    *,
    size_argnames: SizeNames = None,
    **options: Unpack[Options],
) -> Callable[[Callable[..., R]], Bucketed[..., R]]: ...
@overload
def filter_bucketed(
    dims: Callable[P, R], *, size_argnames: SizeNames = None, **options: Unpack[Options]
) -> Bucketed[P, R]: ...
def filter_bucketed(
    dims: Any = None, *, size_argnames: Any = None, **options: Unpack[Options]
) -> Any:
    """`bucketed` in place of `eqx.filter_jit`: arrays are traced, and all other leaves are static.

        @sb.filter_bucketed({"x": "n, _"})
        def predict(model, x):
            return jax.vmap(model)(x)

    The result is filtered in the same way. A Python number is static, so pass a number that changes
    as an array. This function does not import Equinox.
    """
    return decorator(dims, size_argnames, options, Filtered())


def decorator(
    dims: Any, size_argnames: SizeNames, options: Options, convention: Convention | None = None
) -> Any:
    """What a decorator returns: the bucketed function if it was used bare, or else a decorator."""
    if callable(dims):
        return _masked(None, size_argnames, options, convention, dims)
    return functools.partial(_masked, dims, size_argnames, options, convention)


def _masked(
    dims: Mapping[str, Any] | None,
    size_argnames: SizeNames,
    options: Options,
    convention: Convention | None,
    function: Callable[P, R],
) -> Any:
    again = decorator(dims, size_argnames, options, convention)
    if isinstance(convention, Filtered) and not jax.tree_util.all_leaves([function]):
        return wrapped_tree(
            function, decorator(dims, size_argnames, _after_self(options), convention)
        )
    engine = _engine(function, _MASKING_METHODS, dims, size_argnames, options, convention)
    if convention is None:
        return Bucketed(function, again, engine)
    return Packing(function, again, engine, convention)


def pad_to_bucket(
    dims: Mapping[str, Any],
    out: Any = None,
    fill: Any = 0,
    *,
    size_argnames: SizeNames = None,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Bucketed[P, R]]:
    """Pad to a bucket and mask nothing: the function sees concrete, padded shapes.

    The function finds the true sizes with `sb.size` and `sb.mask`, and must itself keep the padding
    out of its results.

    Args:
        dims: As for `bucketed`.
        out: The spec of the result, or a prefix tree of specs. Named axes are trimmed to their
            true size. Without it the result is left whole.
        fill: The value in the padding, or a dict of values by parameter.
        size_argnames: As for `bucketed`. The function is given the bucket, as an int.
        **options: As for `bucketed`.
    """
    method = Manual(parse_tree(out, "the result"), fill)
    return functools.partial(_padded, dims, size_argnames, options, method)


def _padded(
    dims: Mapping[str, Any],
    size_argnames: SizeNames,
    options: Options,
    method: Manual,
    function: Callable[P, R],
) -> Bucketed[P, R]:
    engine = _engine(function, [method], dims, size_argnames, options)
    names = engine.definition.dims.names
    if unknown := [name for name in names_in(method.out) if name not in names]:
        raise ValueError(f"out names {unknown[0]!r}, but the dimensions are {names}")
    if isinstance(method.fill, Mapping) and (unknown := sorted(method.fill.keys() - dims.keys())):
        raise ValueError(f"fill names {unknown[0]!r}, but only {list(dims)} are padded")
    again = functools.partial(_padded, dims, size_argnames, options, method)
    return Bucketed(function, again, engine)


def _engine(
    function: Callable[..., Any],
    methods: Sequence[Method],
    dims: Mapping[str, Any] | None,
    size_argnames: SizeNames,
    options: Options,
    convention: Convention | None = None,
) -> Engine:
    _check(options)
    if convention and isinstance(size_argnames, Mapping):
        size_argnames = {n: f and convention.packed_size(f) for n, f in size_argnames.items()}
    parameters = Parameters(
        function,
        size_argnames,
        (options.get("static_argnames"), options.get("static_argnums")),
        (options.get("donate_argnames"), options.get("donate_argnums")),
        Shardings(options.get("in_shardings"), options.get("out_shardings")),
    )
    is_bare = dims is None and size_argnames is None
    spec = InferredDims() if is_bare else DeclaredDims({} if dims is None else dims, parameters)
    cache = SHARED if (given := options.get("cache")) is None else given
    name = options.get("name") or str(
        getattr(function, "__qualname__", type(function).__qualname__)
    )
    tally = new_tally(name, cache._occupancy)
    tally.ladders = Ladders(options.get("buckets", DEFAULT), spec.names)
    tally.dimensions = spec.names
    definition = Definition(
        convention.packed_function(function, parameters) if convention else function,
        name.rpartition("<locals>.")[2],
        parameters,
        spec,
        tally.ladders,
        methods,
        options.get("returns", "jax"),
        Policy(options.get("on_miss", "compile"), options.get("on_unsupported", "exact")),
        tally,
        Advisor(tally),
        options.get("compiler_options"),
        (convention or Filtered()).state_in,
        functools.partial(_eagerly, tally),
    )
    return Engine(definition, cache)


@contextlib.contextmanager
def _eagerly(tally: Tally) -> Iterator[None]:
    with compiles.falling_back(tally), in_this_thread():
        yield


def _after_self(options: Options) -> Options:
    """The same options, for a function that has one more parameter in front."""
    shifted: Any = dict(options)
    for option in {"static_argnums", "donate_argnums"} & options.keys():
        shifted[option] = [number + (number >= 0) for number in listed(shifted[option])]
    return shifted  # type: ignore[no-any-return]


def _check(options: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in Options.__annotations__:
            raise TypeError(f"{option!r} is not an option; they are {[*Options.__annotations__]}")
        if option in _CHOICES and value not in get_args(_CHOICES[option]):
            raise ValueError(f"{option} must be one of {get_args(_CHOICES[option])}, not {value!r}")
    if not isinstance(options.get("cache"), Cache | None):
        raise TypeError(f"cache must be an sb.Cache, not {options['cache']!r}")
    if not isinstance(given := options.get("compiler_options"), Mapping | None):
        raise TypeError(f"compiler_options must be a dict, not {given!r}")
    if not isinstance(options.get("name"), str | None):
        raise TypeError(f"name must be a string, not {options['name']!r}")
