"""Lets a function take and return what `jit` cannot, by packing it into trees of arrays."""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from ..._program.symbolic.symbols import is_symbol
from ..transfers.padded import Padded
from .call import Parameters, Static

Arguments = dict[str, Any]
"""The arguments that are neither static nor sizes, by name."""

_ARRAYS = (jax.Array, np.ndarray, np.generic, Padded, jax.Ref, jax.ShapeDtypeStruct)


class Convention(abc.ABC):
    """How a framework packs arguments and results for `jit`. Other code sees only packed trees."""

    @abc.abstractmethod
    def pack(self, tree: Any) -> Any: ...

    @abc.abstractmethod
    def unpack(self, tree: Any) -> Any: ...

    def outside(self, run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        """The caller's side of a call. `run` takes packed arguments, and leads to `inside`."""
        return self.result(run(self.pack(arguments)))

    def inside(self, function: Callable[[Arguments], Any], packed: Arguments, donates: bool) -> Any:
        """The traced side of a call."""
        return self.pack(function(self.unpack(packed)))

    def result(self, returned: Any) -> Any:
        """What the caller gets, given what `inside` returned for a call that changes nothing."""
        return self.unpack(returned)

    def may_share(self, argument: Any) -> bool:
        """Whether `argument` may share an object with another, so both must be packed together."""
        return False

    def changes_arguments(self, find_trees: Callable[[], list[Any]]) -> bool:
        """Whether calls change their arguments, and so must run one after another.

        `find_trees` gives the structure of what `inside` returns for each call.
        """
        return False

    def state_in(self, tree: Any) -> Collection[int]:
        """The indices of the result leaves that are stored in objects, and must be JAX arrays."""
        return ()

    def packed_function(
        self, function: Callable[..., Any], parameters: Parameters
    ) -> Callable[..., Any]:
        """Wrap `function` so that it takes packed arguments and returns a packed result."""

        @functools.wraps(function, updated=())
        def packed(*args: Any, **kwargs: Any) -> Any:
            form = parameters.form(args, kwargs)

            def call(arguments: Arguments) -> Any:
                new_args, new_kwargs = form.replaced(args, kwargs, arguments)
                return function(*new_args, **new_kwargs)

            return self.inside(call, form.dynamic_arguments(args, kwargs), bool(parameters.donated))

        return packed

    def packed_size(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function given in `size_argnames` so that it takes packed arguments."""
        return functools.wraps(compute)(lambda **inputs: compute(**self.unpack(inputs)))


@jax.tree_util.register_static
class _StaticLeaf(Static):
    """Takes a leaf's place in a tree, as a part of its structure."""

    __slots__ = ()


class Filtered(Convention):
    """`eqx.filter_jit`'s rule: arrays are traced, and every other leaf, in or out, is static."""

    def pack(self, tree: Any) -> Any:
        return jax.tree.map(_static_unless_array, tree)

    def unpack(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.value if _is_static(x) else x, tree, is_leaf=_is_static)

    def inside(self, function: Callable[[Arguments], Any], packed: Arguments, donates: bool) -> Any:
        for path, leaf in jax.tree.leaves_with_path(packed, is_leaf=_is_static):
            try:
                hash(leaf if _is_static(leaf) else None)
            except TypeError:
                raise ValueError(
                    f"{path[0].key}{jax.tree_util.keystr(path[1:])} is a "
                    f"{type(leaf.value).__name__}, which is neither an array nor hashable; "
                    "pass a tuple, a frozen dataclass or a pytree"
                ) from None
        return super().inside(function, packed, donates)


def _static_unless_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, _ARRAYS) and not is_symbol(leaf) else _StaticLeaf(leaf)


def _is_static(node: Any) -> bool:
    return type(node) is _StaticLeaf
