"""`bucketed` for Flax NNX, where a function may change its modules, optimisers and `Rngs`."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec, TypeVar, Unpack, overload

import jax
from flax import nnx

from ._engine.arguments.call import SizeNames
from ._engine.arguments.conventions import Arguments, Convention
from ._front.bucketed import Bucketed
from ._front.decorators import Options, decorator
from ._jax.forwarding import identity
from ._program.state.walk import ignore

__all__ = ["bucketed"]

P = ParamSpec("P")
R = TypeVar("R")

_TAG = "shapebuckets"

# Each call puts a new context there, which would look like a change in the function's state.
ignore(getattr(inspect.getmodule(nnx.update_context), "GRAPH_CONTEXT", None))


@overload
def bucketed(
    dims: Mapping[str, Any] | None = None,
    *,
    size_argnames: SizeNames = None,
    **options: Unpack[Options],
) -> Callable[[Callable[..., R]], Bucketed[..., R]]: ...
@overload
def bucketed(
    dims: Callable[P, R], *, size_argnames: SizeNames = None, **options: Unpack[Options]
) -> Bucketed[P, R]: ...
def bucketed(dims: Any = None, *, size_argnames: Any = None, **options: Unpack[Options]) -> Any:
    """`sb.bucketed` in place of `nnx.jit`: what the function changes reaches the caller.

        @shapebuckets.nnx.bucketed({"x": "n, _", "y": "n"})
        def train_step(model, optimizer, x, y):
            loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
            optimizer.update(model, grads)
            return loss

    `warmup`, `explain` and `sb.check` change nothing. `map` runs its examples in turn if the
    function changes anything, and in batches if not.
    """
    return decorator(dims, size_argnames, options, _Graphs())


class _Graphs(Convention):
    """Splits objects into structure and state, and merges the new state back into them.

    A call returns a pair: the state of its arguments, or None if that is as it was, and the result.
    """

    def pack(self, tree: Any) -> Any:
        return _to_tree(tree)

    def unpack(self, tree: Any) -> Any:
        return _from_tree(tree)

    def outside(self, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        with nnx.update_context(_TAG):
            returned = run(_to_tree(arguments, ctxtag=_TAG))
            if returned[0] is not None:
                returned = _from_tree(returned, ctxtag=_TAG, is_inner=False)
        return self.result(returned)

    def inside(self, function: Callable[[Arguments], Any], packed: Arguments, donates: bool) -> Any:
        # A context of its own, since a trace may run on another thread, or with no call waiting.
        with nnx.update_context(_TAG):
            arguments = _from_tree(packed, ctxtag=_TAG, is_inner=True)
            objects = _objects(arguments)
            structure: Any
            before, structure = jax.tree.flatten(self.pack(objects))
            result = function(arguments)
            after, new_structure = jax.tree.flatten(self.pack(objects))
            is_same = structure == new_structure and [*map(identity, before)] == [
                *map(identity, after)
            ]
            if is_same and not donates and not _objects(result):
                return None, result
            return _to_tree((objects, result), ctxtag=_TAG)

    def result(self, returned: Any) -> Any:
        return returned[1]

    def state_in(self, tree: Any) -> Collection[int]:
        nodes = jax.tree.leaves(tree.unflatten(range(tree.num_leaves)), is_leaf=_is_state)
        return {*jax.tree.leaves([*filter(_is_state, nodes)])}

    def may_share(self, argument: Any) -> bool:
        return bool(_objects(argument))

    def changes_arguments(self, find_trees: Callable[[], list[Any]]) -> bool:
        no_state = jax.tree.structure(None)
        return any(tree is None or tree.children()[0] != no_state for tree in find_trees())


def _split(context: Any, _path: Any, _prefix: Any, node: Any) -> Any:
    """Into bare values, as `nnx.jit` does. A `State` would hold copies of the caller's refs."""
    return nnx.NodeStates.from_split(*context.flatten(node, with_paths=False))


def _merge(context: Any, _path: Any, _prefix: Any, states: nnx.NodeStates) -> Any:
    return context.unflatten(states.graphdef, *states.states)


_to_tree = functools.partial(nnx.to_tree, split_fn=_split)
_from_tree = functools.partial(nnx.from_tree, merge_fn=_merge)


def _objects(tree: Any) -> list[Any]:
    return [*filter(_is_object, jax.tree.leaves(tree, is_leaf=_is_object))]


def _is_state(node: Any) -> bool:
    return isinstance(node, nnx.NodeStates)


def _is_object(node: Any) -> bool:
    return isinstance(node, nnx.Variable) or nnx.graph.is_graph_node(node)
