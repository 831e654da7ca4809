"""The two primitives of a scan, with their lowering, derivatives and batching.

`combine_pairs` takes constants and then leaves. Its `combine` is a function of those constants and
two elements of each leaf. Its derivative is another `combine_pairs`, of values and their tangents.

`combine_pairs_transpose` takes the same operands, and then cotangents. It returns the cotangents
of the `linear` operands. Its own derivative is found by unrolling it, at one exact length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching

from ... import _jax
from ..._jax import scans
from .trees import TOTAL, Arrays, Flags, Pullback, Tree, chosen, placed, union

Transform = Callable[[_jax.Jaxpr, Flags, Flags], tuple[_jax.Jaxpr, list[bool]]]


def run_combine(tree: Tree, operands: Arrays, *, combine: _jax.Jaxpr, **_: Any) -> Arrays:
    count = len(combine.out_avals)
    return tree.combine(combine, operands[:-count], operands[-count:])


def run_transpose(
    tree: Tree, operands: Arrays, *, known: _jax.Jaxpr, pullbacks: Any, linear: Flags, **_: Any
) -> Arrays:
    start, end = first_leaf(linear=linear, known=known, pullbacks=pullbacks), len(linear)
    consts, leaves = (
        (chosen(operands[part], linear[part], False), chosen(operands[part], linear[part]))
        for part in (slice(start), slice(start, end))
    )
    return tree.transpose(known, pullbacks, consts, leaves, operands[end:])


def first_leaf(**params: Any) -> int:
    """How many constants come first among the operands of either primitive."""
    if combine := params.get("combine"):
        return len(combine.in_avals) - 2 * len(combine.out_avals)
    leaf_count = len(params["known"].out_avals) + len(params["pullbacks"][0].takes)
    return len(params["linear"]) - leaf_count


def _unrolled(run: Callable[..., Arrays], *operands: Any, kind: str, axis: int, **rest: Any) -> Any:
    return run(Tree(kind, axis, _evaluate), [*operands], **rest)


def _evaluate(jaxpr: _jax.Jaxpr, inputs: Sequence[Any]) -> Arrays:
    return [*jex.jaxpr_as_fun(jaxpr)(*inputs)]


combine_p: Any = scans.Unrollable("combine_pairs", functools.partial(_unrolled, run_combine))
transpose_p: Any = scans.Unrollable(
    "combine_pairs_transpose", functools.partial(_unrolled, run_transpose)
)
SCAN_PRIMITIVES = (combine_p, transpose_p)


def _traced(function: Callable[[list[Any]], Any], types: Sequence[_jax.Aval]) -> _jax.Jaxpr:
    return jax.make_jaxpr(lambda *inputs: function([*inputs]))(*types)


def _transform_until_stable(
    transform: Transform, combine: _jax.Jaxpr, flags: Sequence[bool]
) -> tuple[_jax.Jaxpr, Flags]:
    """Apply `transform` to `combine`, and return the result with the final operand flags.

    The results of `combine` become its inputs again, so a flagged result flags its leaf too. This
    repeats until the flags stop changing.
    """
    start = first_leaf(combine=combine)
    consts, leaves = tuple(flags[:start]), tuple(flags[start:])
    while True:
        jaxpr, results = transform(combine, (*consts, *leaves, *leaves), leaves)
        if tuple(results) == leaves:
            return jaxpr, (*consts, *leaves)
        leaves = union(leaves, results)


def _result_types(*operands: _jax.Aval, kind: str, axis: int, combine: _jax.Jaxpr) -> Any:
    leaves = [x.update(weak_type=False) for x in operands[first_leaf(combine=combine) :]]
    if kind != TOTAL:
        return leaves
    return [x.update(shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :])) for x in leaves]


# Derivatives


def _combine_jvp(primals: Any, tangents: Any, *, combine: _jax.Jaxpr, **params: Any) -> Any:
    start, count = first_leaf(combine=combine), len(combine.out_avals)
    dual, moving = _transform_until_stable(
        scans.jvp_of, combine, [type(t) is not ad.Zero for t in tangents]
    )
    # JAX puts all tangents last. Here each group (constants, early leaves, late leaves) is followed
    # by its own tangents.
    groups = [range(start), range(start, start + count), range(start + count, start + 2 * count)]
    has_tangent = (*moving, *moving[start:])
    places = placed(range(len(has_tangent), len(dual.in_avals)), has_tangent)
    order = [i for g in groups for i in (*g, *(places[j] for j in g if has_tangent[j]))]
    reordered = _traced(
        lambda inputs: _evaluate(dual, [inputs[order.index(i)] for i in range(len(order))]),
        [dual.in_avals[i] for i in order],
    )
    operands = [
        x
        for part in (slice(start), slice(start, None))
        for x in (*primals[part], *map(ad.instantiate_zeros, chosen(tangents[part], moving[part])))
    ]
    # The values get an equation of their own, since a gradient needs them before any tangent.
    results = combine_p.bind(*primals, combine=combine, **params)
    found = placed(combine_p.bind(*operands, combine=reordered, **params)[count:], moving[start:])
    pairs = zip(results, found, strict=True)
    return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t for y, t in pairs]


def _known_part(combine: _jax.Jaxpr, is_unknown: Sequence[bool]) -> tuple[_jax.Jaxpr, Flags]:
    """The part of `combine` that depends on no unknown operand, and which operands are unknown."""
    known, unknown = _transform_until_stable(scans.known_part_of, combine, is_unknown)
    count = unknown[first_leaf(combine=combine) :].count(False)
    return _traced(lambda inputs: _evaluate(known, inputs)[:count], known.in_avals), unknown


def _known_results(operands: Any, *, combine: _jax.Jaxpr, **params: Any) -> list[Any]:
    """The results that need only known operands. A custom rule may scan tangents with values."""
    known, unknown = _known_part(combine, [each is None for each in operands])
    given = chosen(operands, unknown, False)
    results = combine_p.bind(*given, combine=known, **params) if known.out_avals else ()
    return placed(results, [not flag for flag in unknown[first_leaf(combine=combine) :]])


def _combine_transpose(cotangents: Any, *operands: Any, combine: _jax.Jaxpr, **params: Any) -> Any:
    start, undefined = first_leaf(combine=combine), [*map(ad.is_undefined_primal, operands)]
    known, linear = _known_part(combine, undefined)
    cotangents = chosen(cotangents, linear[start:])
    given = tuple(type(each) is not ad.Zero for each in cotangents)
    if not any(given):
        return [None] * len(operands)
    results = transpose_p.bind(
        *(ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in operands),
        *chosen(cotangents, given),
        known=known,
        pullbacks=_pullbacks(combine, linear, given),
        linear=linear,
        **params,
    )
    return placed(chosen(placed(results, linear), undefined), undefined)


def _pullbacks(combine: _jax.Jaxpr, linear: Flags, given: Flags) -> tuple[Pullback, ...]:
    """A pullback for the `given` cotangents, and one more each time they spread to more leaves."""
    found = [_pullback(combine, linear, given)]
    while True:
        takes, gives, _ = found[-1]
        early, late = gives[-2 * len(takes) : -len(takes)], gives[-len(takes) :]
        # Going back, the prefixes are reached first, and those are only ever early halves.
        wider = [each for each in (union(takes, early), union(takes, late)) if each != takes]
        if not wider:
            return tuple(found)
        found.append(_pullback(combine, linear, wider[0]))


def _pullback(combine: _jax.Jaxpr, linear: Flags, takes: Flags) -> Pullback:
    leaves = linear[first_leaf(combine=combine) :]
    is_linear = (*linear, *leaves)
    known_types = chosen(combine.in_avals, is_linear, False)

    def pull(inputs: Arrays) -> Any:
        def push(*tangents: jax.Array) -> Arrays:
            sources = iter(inputs), iter(tangents)
            results = _evaluate(combine, [next(sources[flag]) for flag in is_linear])
            return chosen(chosen(results, leaves), takes)

        transposed = jax.linear_transpose(push, *chosen(combine.in_avals, is_linear))
        return transposed(inputs[len(known_types) :])

    whole = _traced(pull, [*known_types, *chosen(chosen(combine.out_avals, leaves), takes)])
    gives = _nonzero_outputs(whole)
    jaxpr = _traced(lambda inputs: chosen(_evaluate(whole, inputs), gives), whole.in_avals)
    return Pullback(takes, gives, jaxpr)


def _nonzero_outputs(closed: _jax.Jaxpr) -> Flags:
    """False for the zeros that JAX writes out where an input has no cotangent."""
    jaxpr = _jax.open_jaxpr(closed)[0]
    fills = {e.outvars[0]: e.invars[0] for e in jaxpr.eqns if e.primitive is lax.broadcast_in_dim_p}
    atoms = (x if type(x) is jex.Literal else fills.get(x) for x in jaxpr.outvars)
    return tuple(type(x) is not jex.Literal or bool(x.val) for x in atoms)


def _transpose_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    moving = [type(each) is not ad.Zero for each in tangents]
    run = _unrolled_transpose(primals, moving, params)
    return jax.jvp(run, chosen(primals, moving), chosen(tangents, moving))


def _transpose_transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
    undefined = [*map(ad.is_undefined_primal, operands)]
    run = _unrolled_transpose(operands, undefined, params)
    transposed = jax.linear_transpose(run, *(x.aval for x in chosen(operands, undefined)))
    return placed(transposed([*map(ad.instantiate_zeros, cotangents)]), undefined)


def _unrolled_transpose(operands: Any, flags: Sequence[bool], params: Any) -> Callable[..., Any]:
    """As a function of the operands that are flagged."""

    def run(*given: jax.Array) -> Any:
        pairs = zip(placed(given, flags), operands, strict=True)
        return _unrolled(run_transpose, *(old if x is None else x for x, old in pairs), **params)

    return run


# Batching. Every leaf gains a first axis, which has length 1 if the leaf is not batched.


def _combine_vmap(
    axis_data: Any, operands: Any, dims: Any, *, combine: _jax.Jaxpr, axis: int, kind: str
) -> Any:
    start = first_leaf(combine=combine)
    jaxpr, batched = _vmap_of_combine(axis_data, combine, [dim is not None for dim in dims])
    operands = _batches_first(axis_data.size, operands, dims, batched, start)
    results = combine_p.bind(*operands, combine=jaxpr, axis=axis + 1, kind=kind)
    pairs = [*zip(results, batched[start:], strict=True)]
    return [y if flag else y[0] for y, flag in pairs], [0 if flag else None for _, flag in pairs]


def _transpose_vmap(
    axis_data: Any, operands: Any, dims: Any, *, known: Any, pullbacks: Any, **params: Any
) -> Any:
    linear, given = params["linear"], [dim is not None for dim in dims]
    if not any(given):
        results = transpose_p.bind(*operands, known=known, pullbacks=pullbacks, **params)
        return results, [None] * len(results)
    start = first_leaf(linear=linear, known=known, pullbacks=pullbacks)
    const_count = first_leaf(combine=known)
    known, batched = _vmap_of_combine(axis_data, known, chosen(given[: len(linear)], linear, False))

    def batch(pullback: Pullback) -> Pullback:
        inputs = (*batched, *batched[const_count:], *[True] * sum(pullback.takes))
        outputs = [True] * sum(pullback.gives)
        jaxpr = scans.vmap_of(pullback.jaxpr, axis_data, inputs, outputs)[0]
        return pullback._replace(jaxpr=_with_first_axes(jaxpr, const_count, inputs, outputs))

    rest = iter(batched)
    flags = [flag or next(rest) for flag in linear] + [True] * (len(operands) - len(linear))
    results = transpose_p.bind(
        *_batches_first(axis_data.size, operands, dims, flags, start),
        **{**params, "axis": params["axis"] + 1},
        known=known,
        pullbacks=tuple(map(batch, pullbacks)),
    )
    return results, [0] * len(results)


def _vmap_of_combine(
    axis_data: Any, combine: _jax.Jaxpr, given: Sequence[bool]
) -> tuple[_jax.Jaxpr, Flags]:
    start = first_leaf(combine=combine)
    jaxpr, batched = _transform_until_stable(
        lambda f, *flags: scans.vmap_of(f, axis_data, *flags), combine, given
    )
    return _with_first_axes(jaxpr, start, (*batched, *batched[start:]), batched[start:]), batched


def _with_first_axes(
    jaxpr: _jax.Jaxpr, const_count: int, inputs: Sequence[bool], outputs: Sequence[bool]
) -> _jax.Jaxpr:
    """`jaxpr`, with a first axis of length 1 on each element that is not flagged as batched."""
    inputs = [*[True] * const_count, *inputs[const_count:]]

    def run(arrays: Arrays) -> Arrays:
        results = _evaluate(jaxpr, [x if f else x[0] for x, f in zip(arrays, inputs, strict=True)])
        return [y if flag else y[None] for y, flag in zip(results, outputs, strict=True)]

    pairs = zip(jaxpr.in_avals, inputs, strict=True)
    return _traced(run, [x if flag else x.update(shape=(1, *x.shape)) for x, flag in pairs])


def _batches_first(size: Any, operands: Any, dims: Any, flags: Any, const_count: int) -> Arrays:
    def move(position: int, x: jax.Array, dim: int | None, is_batch: bool) -> jax.Array:
        if dim is not None:
            return jnp.moveaxis(x, dim, 0)
        return (
            lax.broadcast(x, [size if is_batch else 1])
            if is_batch or position >= const_count
            else x
        )

    return [*map(move, range(len(operands)), operands, dims, flags)]


combine_p.def_abstract_eval(_result_types)
transpose_p.def_abstract_eval(lambda *xs, linear, **_: chosen(xs[: len(linear)], linear))
scans.split_when_partly_known(combine_p, _known_results)
ad.primitive_jvps.update({combine_p: _combine_jvp, transpose_p: _transpose_jvp})
ad.primitive_transposes.update({combine_p: _combine_transpose, transpose_p: _transpose_transpose})
batching.fancy_primitive_batchers.update({combine_p: _combine_vmap, transpose_p: _transpose_vmap})
