"""Convolution and pooling: the padding of a bucket acts as the operation's own padding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..moves import aligned, fit, padded, shifted
from ..operand import Operand, highest, lowest, scalar
from ..size import Dim, Shape, Unmaskable, capacities, capacity, least, most, same, varies
from ..table import Step, require_fixed, rule
from .reductions import neutral


def _lay_out(
    x: Operand,
    value: Any,
    axes: Sequence[int],
    out: Shape,
    window: Shape,
    strides: Shape,
    padding: Sequence[tuple[Dim, Dim]],
    base_dilation: Shape,
    window_dilation: Shape,
) -> tuple[jax.Array, tuple[tuple[int, int], ...], tuple[int, ...]]:
    """An input, fixed padding and dilation that put every true window where it belongs."""
    require_fixed([*strides, *base_dilation, *window_dilation], "strides and dilation")
    mixing = [a for i, a in enumerate(axes) if window[i] != 1 or tuple(padding[i]) != (0, 0)]
    array = x.filled(value, [*mixing, *(a for i, a in enumerate(axes) if base_dilation[i] != 1)])
    fixed_padding, fixed_dilation = [], []
    for i, axis in enumerate(axes):
        (low, high), dilation = padding[i], capacity(base_dilation[i])
        if varies(x.shape[axis], out[i], window[i], low, high):
            reach = (capacity(window[i]) - 1) * capacity(window_dilation[i]) + 1
            needed = max((capacity(out[i]) - 1) * capacity(strides[i]) + reach, 0)
            high = needed - most(low) - ((array.shape[axis] - 1) * dilation + 1)
            if varies(low) or least(low) < 0 or not array.shape[axis]:
                fill = value if isinstance(value, jax.Array) else scalar(value, x.dtype)
                array = padded(array, axis, x.shape[axis], low, dilation - 1, needed, fill)
                low, high, dilation = 0, 0, 1
            high = max(high, 0)
        fixed_padding.append((most(low), most(high)))
        fixed_dilation.append(dilation)
    return array, tuple(fixed_padding), tuple(fixed_dilation)


@rule("conv_general_dilated", limit="a varying stride, dilation or number of features per group")
def convolution(step: Step, lhs: Operand, rhs: Operand, **params: Any) -> Any:
    lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
    for count, lhs_axis in (("feature_group_count", 1), ("batch_group_count", 0)):
        groups = params[count]
        for dim in (lhs.shape[lhs_axes[lhs_axis]], rhs.shape[rhs_axes[0]]):
            per_group = capacity(dim) // max(capacity(groups), 1)
            fits = capacity(dim) == capacity(groups) * per_group
            if groups != 1 and not (fits and same(dim, groups * per_group)):
                raise Unmaskable("the size of a group must not vary")
    inputs, groups = lhs.shape[lhs_axes[1]], params["feature_group_count"]
    rhs = aligned(
        rhs, [inputs if groups == 1 else capacity(inputs) // capacity(groups)], [rhs_axes[1]]
    )
    features = Operand(lhs.filled(0, [lhs_axes[1]]), lhs.shape, lhs.zero_padded)
    array, padding, dilation = _lay_out(
        features,
        0,
        lhs_axes[2:],
        tuple(step.shape[axis] for axis in out_axes[2:]),
        tuple(rhs.shape[axis] for axis in rhs_axes[2:]),
        *(params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
    )

    def convolve(signal: jax.Array, kernel: jax.Array) -> Any:
        return step.bind(signal, kernel, padding=padding, lhs_dilation=dilation)

    kernel = rhs.filled(0, rhs_axes[1:])
    if rhs.varying_axes(rhs_axes[2:]) and jnp.issubdtype(lhs.dtype, np.inexact):
        return _sparing_non_finite(convolve, array, kernel, rhs.mask(rhs_axes[2:]))
    return convolve(array, kernel)


def _sparing_non_finite(
    convolve: Callable[..., jax.Array], signal: jax.Array, kernel: jax.Array, is_data: jax.Array
) -> Any:
    """A padded kernel's zeros meet real data, and 0 * inf must not reach a result."""

    def carefully() -> jax.Array:
        finite = convolve(jnp.where(jnp.isfinite(signal), signal, 0), kernel)

        def meets(in_signal: jax.Array, in_kernel: jax.Array) -> jax.Array:
            flags = in_signal.astype(signal.dtype), (in_kernel & is_data).astype(kernel.dtype)
            return convolve(*flags).real > 0.5

        is_real = not jnp.iscomplexobj(signal)  # a complex infinity has no sign, so counts as NaN
        up, down = (is_real & (signal == infinity) for infinity in (np.inf, -np.inf))
        positive, negative = kernel.real > 0, kernel.real < 0
        rises = meets(up, positive) | meets(down, negative)
        falls = meets(up, negative) | meets(down, positive)
        other = ~(jnp.isfinite(signal) | up | down)
        undefined = meets(other, is_data) | meets(up | down, kernel == 0)
        for flag, value in ((rises, np.inf), (falls, -np.inf), (undefined, np.nan)):
            finite += jnp.where(flag, scalar(value, finite.dtype), 0)
        return finite

    return lax.cond(jnp.isfinite(signal).all(), lambda: convolve(signal, kernel), carefully)


def _pooled(step: Step, x: Operand, value: Any, out: Shape) -> tuple[jax.Array, dict[str, Any]]:
    params = step.params
    window, padding = params["window_dimensions"], params["padding"]
    ones = (1,) * x.ndim
    strides = params["window_strides"]
    dilations = [params.get(name, ones) for name in ("base_dilation", "window_dilation")]
    for axis in (axis for axis in range(x.ndim) if varies(window[axis])):
        is_plain = tuple(padding[axis]) == (0, 0) and all(each[axis] == 1 for each in dilations)
        is_whole = same(x.shape[axis], window[axis]) or out[axis] == strides[axis] == 1
        if not (is_plain and is_whole):
            raise Unmaskable("a window may vary only if it covers its whole axis")
    array, padding, dilation = _lay_out(
        x, value, range(x.ndim), out, window, strides, padding, *dilations
    )
    return array, {"padding": padding} | (
        {"base_dilation": dilation} if "base_dilation" in params else {}
    )


_LIMIT = "a window that varies, unless it covers its whole axis"


@rule("reduce_window_max reduce_window_min reduce_window_sum", limit=_LIMIT)
def pool(step: Step, x: Operand, **_: Any) -> Any:
    array, changed = _pooled(step, x, neutral(step, x.dtype), step.shape)
    return step.bind(array, **changed)


@rule("reduce_window", limit=_LIMIT)
def custom_pool(step: Step, *operands: Operand, **_: Any) -> Any:
    """XLA requires the initial values to be neutral."""
    count = len(operands) // 2
    initial = [x.array for x in operands[count:]]
    inputs = [aligned(x, operands[0].shape) for x in operands[:count]]
    laid = [_pooled(step, x, v, step.shape) for x, v in zip(inputs, initial, strict=True)]
    return step.bind(*(array for array, _ in laid), *initial, **laid[0][1])


def _never_selected(select_prim: Any, dtype: Any) -> Any:
    return lowest(dtype) if select_prim is lax.ge_p else highest(dtype)


@rule("select_and_gather_add", limit=_LIMIT)
def pool_tangent(step: Step, tangents: Operand, x: Operand, *, select_prim: Any, **_: Any) -> Any:
    array, changed = _pooled(step, x, _never_selected(select_prim, x.dtype), step.shape)
    return step.bind(_pooled(step, aligned(tangents, x.shape), 0, step.shape)[0], array, **changed)


@rule("select_and_scatter_add", limit=_LIMIT)
def pool_gradient(
    step: Step, source: Operand, x: Operand, *, select_prim: Any, **params: Any
) -> Any:
    array, changed = _pooled(step, x, _never_selected(select_prim, x.dtype), source.shape)
    spans = zip(
        array.shape, changed["padding"], capacities(params["window_dimensions"]), strict=True
    )
    counts = [
        max((size + low + high - window) // stride + 1, 0)
        for (size, (low, high), window), stride in zip(spans, params["window_strides"], strict=True)
    ]
    result = step.bind(fit(source.filled(0), counts), array, **changed)
    for axis, ((low, _), (kept, _)) in enumerate(
        zip(params["padding"], changed["padding"], strict=True)
    ):
        if low != kept:  # the input was shifted, so shift its gradient back
            result = shifted(result, axis, 0 - low, x.array.shape[axis], scalar(0, result.dtype))
    return result
