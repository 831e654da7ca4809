"""The decorators, and `Bucketed`, the function that they return."""

import copy
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

from ._arguments.call import Names, Numbers, Parameters, SizeNames
from ._arguments.examples import Examples
from ._arguments.layout import DeclaredDims, InferredDims, names_in, parse_tree
from ._jax import outside_any_trace
from ._methods import Method
from ._methods.exact import Exact
from ._methods.manual import Manual
from ._methods.symbolic import Symbolic
from ._methods.template import Templates
from ._observe.stats import Stats, snapshot
from ._runtime.cache import SHARED, Cache
from ._runtime.compiler import Compiler, OnMiss, OnUnsupported
from ._runtime.explain import Explanation, explain
from ._runtime.mapping import MAX_BATCH, map_examples
from ._runtime.supervision import current_supervisor
from ._runtime.transfers import Returns
from ._runtime.warmup import Progress, warm_up
from ._sizes.ladders import DEFAULT, Buckets, Ladders, positive

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_MASKING_METHODS = (Symbolic(), Templates(), Exact())


class Bucketed(Generic[P, R]):
    """A function that compiles once per bucket of sizes."""

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    def __init__(self, compiler: Compiler) -> None:
        functools.update_wrapper(self, compiler.function, updated=())
        self._compiler = compiler
        self._receiver: tuple[Any, ...] = ()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (supervisor := current_supervisor()) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
            if supervisor.delegate:
                return supervisor.delegate(self, args, kwargs, None)  # type: ignore[no-any-return]
        return self._compiler.call(self._receiver + args, kwargs, supervisor)  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Calls, hits, compiles and padding so far, in all and per bucket."""
        return snapshot(self._compiler.tally)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The bucket that this call would use, its padding, and the reason for any fallback."""
        return explain(self._compiler, self._compiler.take_apart(self._receiver + args, kwargs))

    def map(self, /, *args: Any, max_batch: int = MAX_BATCH, **kwargs: Any) -> list[R]:
        """The result of one call per example, in order, though they run in batches.

        Mark the arguments that differ with `sb.each`: `f.map(weights, sb.each(xs))`. Examples
        that share a bucket run together, up to `max_batch` at once.
        """
        max_batch = positive("max_batch", max_batch)
        if (supervisor := current_supervisor()) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
            max_batch = min(max_batch, supervisor.max_batch)
            if supervisor.delegate:
                return supervisor.delegate(self, args, kwargs, max_batch)  # type: ignore[no-any-return]
        compiler, args = self._compiler, self._receiver + args
        return map_examples(
            compiler, Examples(compiler.form(args, kwargs), args, kwargs), max_batch
        )

    def warmup(
        self,
        /,
        *args: Any,
        max_sizes: Mapping[str, int],
        max_batch: int = MAX_BATCH,
        progress: Progress | bool | None = None,
        **kwargs: Any,
    ) -> int:
        """Compile and run all that calls like this one need, at sizes from 1 to `max_sizes`.

        With `sb.each` among the arguments it also warms `map`, for batches up to `max_batch`.
        `progress` is a bool or a function of (done, total); by default it shows on a terminal.
        Returns the number of executables.
        """
        arguments = self._receiver + args, kwargs
        return warm_up(
            self._compiler, *arguments, max_sizes, positive("max_batch", max_batch), progress
        )

    def __set_name__(self, _owner: type, _name: str) -> None:
        self._compiler.parameters.mark_as_method()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Bucketed[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Bucketed[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None or self._receiver else self._bound_to(instance)

    def _bound_to(self, instance: object) -> Self:
        bound = object.__new__(type(self))
        bound.__dict__ = self.__dict__ | {
            "_receiver": (instance,),
            "__wrapped__": types.MethodType(self._compiler.function, instance),
        }
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickled by name, as a function or a method is."""
        return (getattr, (*self._receiver, self.__name__)) if self._receiver else self.__qualname__

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._bound_to(*copy.deepcopy(self._receiver, memo)) if self._receiver else self

    def __repr__(self) -> str:
        return f"<bucketed function {self._compiler.tally.name}>"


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

    def decorate(function: Callable[P, R], dims: Any = dims) -> Bucketed[P, R]:
        return Bucketed(_compiler(function, _MASKING_METHODS, dims, size_argnames, options))

    return decorate(dims, None) if callable(dims) else decorate


def pad_to_bucket(
    dims: Mapping[str, Any],
    out: Any = None,
    fill: Any = 0,
    *,
    size_argnames: SizeNames = None,
    **options: Unpack[Options],
) -> Callable[[Callable[P, R]], Bucketed[P, R]]:
    """Pad to a bucket and mask nothing: the function sees concrete, padded shapes.

    It finds the true sizes with `sb.size` and `sb.mask`, and answers for its own padding.

    Args:
        dims: As for `bucketed`.
        out: The spec of the result, or a prefix tree of specs. Named axes are trimmed to their
            true size. Without it the result is left whole.
        fill: The value in the padding, or a dict of values by parameter.
        size_argnames: As for `bucketed`. The function is given the bucket, as an int.
        **options: As for `bucketed`.
    """
    method = Manual(parse_tree(out, "the result"), fill)

    def decorate(function: Callable[P, R]) -> Bucketed[P, R]:
        compiler = _compiler(function, [method], dims, size_argnames, options)
        names = compiler.dims.names
        if unknown := [name for name in names_in(method.out) if name not in names]:
            raise ValueError(f"out names {unknown[0]!r}, but the dimensions are {names}")
        if isinstance(fill, Mapping) and (unknown := sorted(fill.keys() - dims.keys())):
            raise ValueError(f"fill names {unknown[0]!r}, but only {list(dims)} are padded")
        return Bucketed(compiler)

    return decorate


def _compiler(
    function: Callable[..., Any],
    methods: Sequence[Method],
    dims: Mapping[str, Any] | None,
    size_argnames: SizeNames,
    options: Options,
) -> Compiler:
    _check(options)
    parameters = Parameters(
        function,
        size_argnames,
        (options.get("static_argnames"), options.get("static_argnums")),
        (options.get("donate_argnames"), options.get("donate_argnums")),
    )
    is_bare = dims is None and size_argnames is None
    spec = InferredDims() if is_bare else DeclaredDims({} if dims is None else dims, parameters)
    cache = options.get("cache")
    return Compiler(
        function,
        options.get("name") or str(getattr(function, "__qualname__", type(function).__qualname__)),
        parameters,
        spec,
        Ladders(options.get("buckets", DEFAULT), spec.names),
        methods,
        SHARED if cache is None else cache,
        options.get("returns", "jax"),
        options.get("on_miss", "compile"),
        options.get("on_unsupported", "exact"),
    )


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
