"""`Bucketed`, the function that the decorators return."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, SupportsIndex, TypeVar, overload

import jax

from .._engine.arguments.call import Call
from .._engine.arguments.examples import Examples
from .._engine.engine import Engine
from .._engine.routing.policy import warming
from .._engine.routing.supervision import Supervisor, current_supervisor
from .._jax import jit_is_disabled, outside_any_trace
from .._jax.caches import OnClear
from .._observe.stats import Stats, snapshot
from .._observe.warm_up import warming_up
from .._sizes.ladders import positive
from .batching.mapping import map_examples
from .batching.slots import MAX_BATCH
from .explain import Explanation, eval_shape, explain, lower
from .transforms.transformed import Transformed
from .warming.warmup import Progress, jobs_for_call, jobs_for_derived, require_dimensions, run_jobs

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]
Decorator = Callable[[Callable[..., Any]], "Bucketed[..., Any]"]


class Bucketed(Generic[P, R]):
    """A function that compiles once per bucket of sizes."""

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[P, R], decorator: Decorator, engine: Engine) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._decorator = decorator
        self._engine = engine
        self._transformed = transformed = Transformed(engine)
        self._on_clear = OnClear(transformed.clear)
        self._serve = engine.call
        self._receiver: tuple[Any, ...] = ()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if not outside_any_trace():
            return self._call(self._receiver + args, kwargs)  # type: ignore[no-any-return]
        if supervisor := current_supervisor() or Supervisor.default:
            supervisor.before_call(self, args, kwargs)
            if supervisor.delegate:
                return supervisor.delegate(self, args, kwargs, None)  # type: ignore[no-any-return]
        return self._serve(self._receiver + args, kwargs, supervisor)  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Calls, hits, compiles and padding so far, in all and per bucket."""
        return snapshot(self._engine.tally)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The bucket that this call would use, its padding, and the reason for any fallback."""
        return explain(self._engine, self._take_apart(args, kwargs))

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """The program of this call's bucket. It takes the true sizes, then flat padded arrays."""
        return lower(self._engine, self._take_apart(args, kwargs))

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The result's true shapes and its dtypes, found without running anything."""
        return eval_shape(self._engine, self._take_apart(args, kwargs))

    def clear_cache(self) -> None:
        """Drop this function's traces and executables. Its counts stay."""
        self._transformed.clear()

    def map(self, /, *args: Any, max_batch: int = MAX_BATCH, **kwargs: Any) -> list[R]:
        """The result of one call per example, in order, though they run in batches.

        Mark the arguments that differ with `sb.each`: `f.map(weights, sb.each(xs))`. Examples
        that share a bucket run together, up to `max_batch` at once.
        """
        max_batch = positive("max_batch", max_batch)
        if (supervisor := current_supervisor() or Supervisor.default) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
            max_batch = min(max_batch, supervisor.max_batch)
            if supervisor.delegate:
                return supervisor.delegate(self, args, kwargs, max_batch)  # type: ignore[no-any-return]
        return self._map(args, kwargs, max_batch)

    def warmup(
        self,
        /,
        *args: Any,
        max_sizes: Mapping[str, int],
        max_batch: int = MAX_BATCH,
        progress: Progress | bool | None = None,
        under: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None,
        **kwargs: Any,
    ) -> int:
        """Compile and run all that calls like this one need, at sizes from 1 to `max_sizes`.

        With `sb.each` among the arguments it also warms `map`, for batches up to `max_batch`.
        With a transformation for `under`, such as `jax.grad`, it warms `under(f)(*args)` instead.
        `progress` is a bool or a function of (done, total); by default it shows on a terminal.
        Returns the number of programs.
        """
        if jit_is_disabled():
            return 0
        jobs, max_batch = [], positive("max_batch", max_batch)
        with warming_up():
            if under is None:
                arguments = self._arguments(args, kwargs)
                jobs += jobs_for_call(self._engine, *arguments, max_sizes, max_batch)
            else:
                require_dimensions(self._engine, max_sizes)
                token = warming.set(max_sizes)
                try:  # one call shows which programs the transformation needs
                    under(self)(*args, **kwargs)
                finally:
                    warming.reset(token)
            for derived in self._transformed.derived():
                jobs += jobs_for_derived(derived, max_sizes)
            run_jobs(self._engine, jobs, progress)
        return len(jobs)

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        """Make a call under whatever trace is current, without the supervisor's `before_call`."""
        if outside_any_trace():
            return self._engine.call(args, kwargs, current_supervisor())
        return self._transformed(self._engine.parameters.take_apart(args, kwargs))

    def _map(self, args: Args, kwargs: Kwargs, max_batch: int) -> list[Any]:
        args = self._receiver + args
        examples = Examples(self._engine.parameters.form(args, kwargs), args, kwargs)
        return map_examples(self._engine, examples, max_batch, self._call)

    def _arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments of a call or a `map`, as the `Engine` takes them."""
        return self._receiver + args, kwargs

    def _take_apart(self, args: Args, kwargs: Kwargs) -> Call:
        return self._engine.parameters.take_apart(*self._arguments(args, kwargs))

    def __set_name__(self, _owner: type, _name: str) -> None:
        self._engine.parameters.mark_as_method()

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
            "__wrapped__": types.MethodType(self._function, instance),
        }
        return bound

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle by name if another process can import it, and otherwise as parts to rebuild it."""
        if self._receiver:
            return getattr, (*self._receiver, self.__name__)
        # `torch.save` uses protocol 2, which would pickle the recipe's dotted name through `self`.
        if self._has_its_name() and (self.__module__ != "__main__" or int(protocol) < 4):
            return self.__qualname__
        return (
            object.__new__,
            (type(self),),
            self._recipe if self._has_its_name() else self._parts(),
        )

    def __setstate__(self, state: Any) -> None:
        source, function, decorator, is_method = state() if callable(state) else state
        if source is self:  # false if unpickling found an existing function by its name
            source = decorator(function)
            source._engine.parameters.is_method = is_method
        self.__dict__ = source.__dict__.copy()

    def _has_its_name(self) -> bool:
        try:
            return pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self
        except (AttributeError, ImportError, ValueError):
            return False

    def _parts(self) -> tuple[Any, ...]:
        return self, self._function, self._decorator, self._engine.parameters.is_method

    @functools.cached_property
    def _recipe(self) -> Callable[[], tuple[Any, ...]]:
        """A function of `__main__`, which `pickle` sends by name and `cloudpickle` by value."""
        parts = self._parts()

        def recipe() -> tuple[Any, ...]:
            return parts

        recipe.__module__, recipe.__qualname__ = "__main__", f"{self.__qualname__}._recipe"
        return recipe

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._bound_to(*copy.deepcopy(self._receiver, memo)) if self._receiver else self

    def __repr__(self) -> str:
        return f"<bucketed function {self._engine.tally.name}>"
