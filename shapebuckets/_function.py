"""`Bucketed`, the function that the decorators return."""

import functools
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from ._observe.stats import Stats, snapshot
from ._runtime.engine import Engine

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
        self._receiver: tuple[Any, ...] = ()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._engine.call(self._receiver + args, kwargs)  # type: ignore[no-any-return]

    def stats(self) -> Stats:
        """Calls, hits, compiles and padding so far, in all and per bucket."""
        return snapshot(self._engine.dispatcher.tally)

    def __set_name__(self, _owner: type, _name: str) -> None:
        self._engine.parameters.is_method = True

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Bucketed[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Bucketed[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or self._receiver:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = self.__dict__ | {
            "_receiver": (instance,),
            "__wrapped__": types.MethodType(self.__wrapped__, instance),
        }
        return bound

    def __reduce__(self) -> str:
        """Pickled and copied by name, as a function is."""
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<bucketed function {self._engine.dispatcher.tally.name}>"
