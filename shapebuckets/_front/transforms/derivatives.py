"""The derivatives of a function of a list of arrays, with JAX's own zeros left out.

JAX knows which results do not depend on an argument, and gives them no tangent. Zeros would not do
in their place, since 0 * inf is NaN. Here None stands for such a value.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax import transforms
from ..._program.trace import ArrayType

Positions = tuple[int, ...]
Function = Callable[[Sequence[Any]], Any]


def partial(
    function: Function, leaves: Sequence[Any], wrt: Positions
) -> tuple[Callable[..., Any], list[Any]]:
    """`split_by_dependence` as a function of only the arguments `wrt`, and their values."""

    def of_some(*chosen: Any) -> Any:
        changed = dict(zip(wrt, chosen, strict=True))
        return split_by_dependence(function([changed.get(i, x) for i, x in enumerate(leaves)]))

    return of_some, [leaves[i] for i in wrt]


def split_by_dependence(result: Any) -> tuple[list[Any], list[Any]]:
    """The results that the current transformation reaches, and those that it does not."""
    results = [*map(jnp.asarray, jax.tree.leaves(result))]
    reached = [tag is not None for tag in transforms.Transformation().unwrap(results)[1]]
    return _kept(results, reached), _kept(results, [not each for each in reached])


def pulled_back(
    function: Function,
    leaves: Sequence[Any],
    wrt: Positions,
    given: Positions,
    cotangents: Sequence[Any],
) -> tuple[Any, list[Any]]:
    """The two lists of results, and a cotangent for each of `wrt`, from the `given` results'."""
    of_some, primals = partial(function, leaves, wrt)
    reached: list[bool] = []

    def pick(*xs: Any) -> Any:
        moved, fixed = of_some(*_noting_cotangents(reached)(xs))
        return [moved[i] for i in given], (moved, fixed)

    picked, pull, pair = jax.vjp(pick, *primals, has_aux=True)
    pulled = pull([*map(_cut_like, picked, cotangents)]) if given else ()
    return pair, _kept(pulled, reached) if reached else [None] * len(wrt)


def present(values: Sequence[Any]) -> Positions:
    return tuple([i for i, value in enumerate(values) if value is not None])


def with_gaps(positions: Positions, values: Sequence[Any], count: int) -> list[Any]:
    """The inverse of `present`: a list with `values` at `positions`, and None elsewhere."""
    return [*map(dict(zip(positions, values, strict=True)).get, range(count))]


def merged(pair: tuple[list[Any], list[Any]]) -> list[Any]:
    return [b if a is None else a for a, b in zip(*pair, strict=True)]


def _kept(values: Iterable[Any], keep: Iterable[bool]) -> list[Any]:
    return [value if is_kept else None for value, is_kept in zip(values, keep, strict=True)]


def _cut_like(result: Any, cotangent: Any) -> Any:
    """Slice a cotangent to its result's shape, to show a symbolic trace that the two match."""
    if result is None:
        return None
    is_same = ArrayType.of(jax.typeof(result)).shape == ArrayType.of(jax.typeof(cotangent)).shape
    return cotangent if is_same else lax.slice(cotangent, (0,) * result.ndim, result.shape)


def _noting_cotangents(reached: list[bool]) -> Callable[[Any], Any]:
    """The identity, whose derivative notes in `reached` which cotangents are not known zeros."""

    def backward(_residuals: None, cotangents: Sequence[Any]) -> Any:
        reached[:] = [not isinstance(c, jax.custom_derivatives.SymbolicZero) for c in cotangents]
        return (tuple(cotangents),)

    identity = jax.custom_vjp(lambda xs: xs)
    identity.defvjp(lambda xs: (tuple(x.value for x in xs), None), backward, symbolic_zeros=True)
    return identity
