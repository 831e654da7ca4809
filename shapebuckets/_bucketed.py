"""`Bucketed`, the function that the decorators return."""

import copy
import functools
import pkgutil
import types
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Self, SupportsIndex, TypeVar, overload

import jax

from ._arguments.call import Call
from ._arguments.conventions import Arguments, Convention
from ._arguments.examples import Each, Examples
from ._jax import outside_any_trace
from ._observe.stats import Stats, snapshot
from ._runtime.compiler import Compiler
from ._runtime.explain import Explanation, eval_shape, explain, lower
from ._runtime.mapping import map_examples, result_trees
from ._runtime.slots import MAX_BATCH
from ._runtime.supervision import current_supervisor
from ._runtime.warmup import Progress, warm_up
from ._sizes.ladders import positive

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

    def __init__(self, function: Callable[P, R], decorator: Decorator, compiler: Compiler) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._decorator = decorator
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
        return explain(self._compiler, self._take_apart(args, kwargs))

    def lower(self, /, *args: P.args, **kwargs: P.kwargs) -> jax.stages.Lowered:
        """The program of this call's bucket. It takes the true sizes, then flat padded arrays."""
        return lower(self._compiler, self._take_apart(args, kwargs))

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """The result's true shapes and its dtypes, found without running anything."""
        return eval_shape(self._compiler, self._take_apart(args, kwargs))

    def clear_cache(self) -> None:
        """Drop this function's traces and executables. Its counts stay."""
        self._compiler.clear()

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
        return self._map(args, kwargs, max_batch)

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
        arguments = self._arguments(args, kwargs)
        return warm_up(
            self._compiler, *arguments, max_sizes, positive("max_batch", max_batch), progress
        )

    def _map(self, args: Args, kwargs: Kwargs, max_batch: int) -> list[Any]:
        compiler, args = self._compiler, self._receiver + args
        examples = Examples(compiler.form(args, kwargs), args, kwargs)
        return map_examples(compiler, examples, max_batch)

    def _arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Those of a call or a `map`, as the `Compiler` takes them."""
        return self._receiver + args, kwargs

    def _take_apart(self, args: Args, kwargs: Kwargs) -> Call:
        return self._compiler.take_apart(*self._arguments(args, kwargs))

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
            "__wrapped__": types.MethodType(self._function, instance),
        }
        return bound

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """By name if another process can import it, and otherwise as the means to make it anew."""
        if self._receiver:
            return getattr, (*self._receiver, self.__name__)
        # Before protocol 4, a dotted name such as the recipe's would lead back here.
        if self._has_its_name() and (self.__module__ != "__main__" or int(protocol) < 4):
            return self.__qualname__
        return (
            object.__new__,
            (type(self),),
            self._recipe if self._has_its_name() else self._parts(),
        )

    def __setstate__(self, state: Any) -> None:
        source, function, decorator, is_method = state() if callable(state) else state
        if source is self:  # and not one that was found by its name
            source = decorator(function)
            source._compiler.parameters.is_method = is_method
        self.__dict__ = source.__dict__.copy()

    def _has_its_name(self) -> bool:
        try:
            return pkgutil.resolve_name(f"{self.__module__}:{self.__qualname__}") is self
        except (AttributeError, ImportError, ValueError):
            return False

    def _parts(self) -> tuple[Any, ...]:
        return self, self._function, self._decorator, self._compiler.parameters.is_method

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
        return f"<bucketed function {self._compiler.tally.name}>"


class Packing(Bucketed[P, R]):
    """A bucketed function whose arguments and results cross by a framework's `Convention`."""

    def __init__(
        self,
        function: Callable[P, R],
        decorator: Decorator,
        compiler: Compiler,
        convention: Convention,
    ) -> None:
        super().__init__(function, decorator, compiler)
        self._convention = convention

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if (supervisor := current_supervisor()) and outside_any_trace():
            supervisor.before_call(self, args, kwargs)
            if supervisor.delegate:
                return supervisor.delegate(self, args, kwargs, None)  # type: ignore[no-any-return]
        return self._call(self._receiver + args, kwargs)  # type: ignore[no-any-return]

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        compiler, supervisor = self._compiler, current_supervisor()
        form = compiler.form(args, kwargs)
        return self._convention.outside(
            lambda packed: compiler.call(*form.replaced(args, kwargs, packed), supervisor),
            form.dynamic_arguments(args, kwargs),
        )

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        convention, compiler = self._convention, self._compiler
        whole = self._receiver + args
        form = compiler.form(whole, kwargs)

        def run(packed: Arguments) -> Any:
            return eval_shape(compiler, compiler.take_apart(*form.replaced(whole, kwargs, packed)))

        copies = convention.unpack(convention.pack(form.dynamic_arguments(whole, kwargs)))
        return convention.outside(run, copies)

    def _map(self, args: Args, kwargs: Kwargs, max_batch: int) -> list[Any]:
        compiler, convention = self._compiler, self._convention
        form = compiler.form(self._receiver + args, kwargs)
        examples = Examples(form, self._receiver + args, kwargs)
        if outside_any_trace() and not self._examples_may_share(args, kwargs):
            packed = Examples(form, *self._arguments(args, kwargs))
            if not convention.changes_arguments(lambda: result_trees(compiler, packed)):
                return [*map(convention.result, map_examples(compiler, packed, max_batch))]
        return [self._call(*examples.arguments(i)) for i in range(examples.count)]

    def _arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        pack, whole = self._convention.pack, self._receiver + args
        form = self._compiler.form(whole, kwargs)
        if self._examples_may_share(args, kwargs):  # they run in turn, so one stands for all
            whole, kwargs = Examples(form, whole, kwargs).arguments(0)
        shared = form.dynamic_arguments(whole, kwargs)
        own = {name: shared.pop(name) for name in [*shared] if type(shared[name]) is Each}
        packed = {name: Each([*map(pack, each.examples)]) for name, each in own.items()}
        return form.replaced(whole, kwargs, pack(shared) | packed)

    def _examples_may_share(self, args: Args, kwargs: Kwargs) -> bool:
        marked = (each for each in (*args, *kwargs.values()) if type(each) is Each)
        return any(self._convention.may_share(each.examples) for each in marked)
