"""A call, taken apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._jax.source import standing_for
from .._tracing.trace import FlatFunction
from .form import Form, Static


class Call(NamedTuple):
    form: Form
    tree: Any
    leaves: Any
    static: tuple[Static, ...]
    given_sizes: tuple[int, ...]

    def flat_function(self, function: Callable[..., Any]) -> FlatFunction:
        """`function` as this call calls it, but with any leaves and sizes."""
        form, tree, static = self.form, self.tree, self.static

        def flat(leaves: Sequence[Any], sizes: Mapping[str, Any]) -> Any:
            args, kwargs = form.join(tree.unflatten(leaves), static, sizes)
            return function(*args, **kwargs)

        return standing_for(function, flat)
