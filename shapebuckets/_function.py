"""`Bucketed`, the function that the decorators return."""

import copy
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from ._jax import outside_any_trace
from ._observe.stats import Stats, snapshot
from ._runtime.engine import Engine
from ._runtime.supervision import current_supervisor
from ._sizes.ladders import positive
from ._tools.explain import Explanation, explain
from ._tools.mapping import MAX_BATCH, Mapper
from ._tools.warmup import Progress, warm_up

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")


class Bucketed(Generic[P, R]):
    """A function that compiles once per bucket of sizes."""

    __wrapped__: Callable[P, R]
    __name__: str
    __qualname__: str

    def __init__(self, engine: Engine) -> None:
        functools.update_wrapper(self, engine.function, updated=())
        self._engine = engine
        self._mapper = Mapper(engine)
        self._receiver: tuple[Any, ...] = ()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (supervisor := current_supervisor()) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
        return self._engine.call(self._receiver + args, kwargs)  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Calls, hits, compiles and padding so far, in all and per bucket."""
        return snapshot(self._engine.dispatcher.tally)

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """The bucket that this call would use, its padding, and the reason for any fallback."""
        return explain(
            self._engine.dispatcher, self._engine.take_apart(self._receiver + args, kwargs)
        )

    def map(self, /, *args: Any, max_batch: int = MAX_BATCH, **kwargs: Any) -> list[R]:
        """The result of one call per example, in order, though they run in batches.

        Mark the arguments that differ with `sb.each`: `f.map(weights, sb.each(xs))`. Examples
        that share a bucket run together, up to `max_batch` at once.
        """
        max_batch = positive("max_batch", max_batch)
        if (supervisor := current_supervisor()) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
            max_batch = min(max_batch, supervisor.max_batch)
        return self._mapper(self._receiver + args, kwargs, max_batch)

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
            self._engine, *arguments, max_sizes, positive("max_batch", max_batch), progress
        )

    def __set_name__(self, _owner: type, _name: str) -> None:
        self._engine.parameters.is_method = True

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
            "__wrapped__": types.MethodType(self._engine.function, instance),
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
        return f"<bucketed function {self._engine.dispatcher.tally.name}>"
