"""Bucketed functions whose arguments and results are packed by a framework's `Convention`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from .._engine.arguments.conventions import Arguments, Convention, Filtered
from .._engine.arguments.examples import Each, Examples
from .._engine.engine import Engine
from .._jax import outside_any_trace
from .batching.mapping import map_examples, result_trees
from .bucketed import Args, Bucketed, Decorator, Kwargs, P, R
from .explain import eval_shape


class Packing(Bucketed[P, R]):
    def __init__(
        self,
        function: Callable[P, R],
        decorator: Decorator,
        engine: Engine,
        convention: Convention,
    ) -> None:
        super().__init__(function, decorator, engine)
        self._convention = convention
        self._serve = functools.partial(_call_packed, convention, engine, engine.call)

    def _call(self, args: Args, kwargs: Kwargs) -> Any:
        return _call_packed(self._convention, self._engine, super()._call, args, kwargs)

    def eval_shape(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        convention, engine, whole = self._convention, self._engine, self._receiver + args
        form = engine.parameters.form(whole, kwargs)

        def run(packed: Arguments) -> Any:
            return eval_shape(engine, form.take_apart(*form.replaced(whole, kwargs, packed)))

        copies = convention.unpack(convention.pack(form.dynamic_arguments(whole, kwargs)))
        return convention.outside(run, copies)

    def _map(self, args: Args, kwargs: Kwargs, max_batch: int) -> list[Any]:
        engine, convention = self._engine, self._convention
        form = engine.parameters.form(self._receiver + args, kwargs)
        examples = Examples(form, self._receiver + args, kwargs)
        if outside_any_trace() and not self._examples_may_share(args, kwargs):
            packed = Examples(form, *self._arguments(args, kwargs))
            if not convention.changes_arguments(lambda: result_trees(engine, packed)):
                results = map_examples(engine, packed, max_batch, super()._call)
                return [*map(convention.result, results)]
        return [self._call(*examples.arguments(i)) for i in range(examples.count)]

    def _arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        pack, whole = self._convention.pack, self._receiver + args
        form = self._engine.parameters.form(whole, kwargs)
        # The examples run one by one, so the first stands for all.
        if self._examples_may_share(args, kwargs):
            whole, kwargs = Examples(form, whole, kwargs).arguments(0)
        shared = form.dynamic_arguments(whole, kwargs)
        own = {name: shared.pop(name) for name in [*shared] if type(shared[name]) is Each}
        packed = {name: Each([*map(pack, each.examples)]) for name, each in own.items()}
        return form.replaced(whole, kwargs, pack(shared) | packed)

    def _examples_may_share(self, args: Args, kwargs: Kwargs) -> bool:
        marked = (each for each in (*args, *kwargs.values()) if type(each) is Each)
        return any(self._convention.may_share(each.examples) for each in marked)

    def _bound_to(self, instance: object) -> Any:
        if jax.tree_util.all_leaves([instance]) or not isinstance(self._convention, Filtered):
            return super()._bound_to(instance)
        return _BoundToTree.tree_unflatten(getattr(self, "_unbound", self), (instance,))


def _call_packed(
    convention: Convention,
    engine: Engine,
    call: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    *more: Any,
) -> Any:
    form = engine.parameters.form(args, kwargs)
    return convention.outside(
        lambda packed: call(*form.replaced(args, kwargs, packed), *more),
        form.dynamic_arguments(args, kwargs),
    )


@jax.tree_util.register_pytree_node_class
class _BoundToTree(Packing[P, R]):
    """A module's bound method, as a pytree, so a model that holds it has its weights as leaves."""

    _unbound: Any

    def tree_flatten(self) -> tuple[Args, Any]:
        return self._receiver, self._unbound

    @classmethod
    def tree_unflatten(cls, unbound: Packing[P, R], receiver: Args) -> Any:
        bound: Any = Bucketed._bound_to(unbound, *receiver)
        bound.__class__, bound._unbound = cls, unbound
        return bound

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _BoundToTree.tree_unflatten, (self._unbound, self._receiver)


def wrapped_tree(module: Callable[..., Any], decorator: Decorator) -> Any:
    """A callable pytree, bucketed as a method of itself so that its arrays are arguments."""
    return decorator(_Caller(module))._bound_to(module)


class _Caller:
    """Calls its first argument. It has the signature of a method, and holds no weights."""

    def __init__(self, module: Callable[..., Any]) -> None:
        self.__name__ = self.__qualname__ = type(module).__qualname__
        own = inspect.signature(module).parameters.values()
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        self.__signature__ = inspect.Signature(
            [first, *(each for each in own if each.name != "self")]
        )

    def __call__(self, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return module(*args, **kwargs)
