"""Convolution and pooling: the padding of a bucket acts as the operation's own padding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._jax import host_arrays
from .. import conditions
from ..moves import aligned, fit, padded, shifted
from ..operand import Operand, highest, lowest, scalar
from ..size import Dim, Shape, Unmaskable, capacities, capacity, least, most, same, varies
from ..step import Step, require_fixed
from ..table import rule
from .reductions import NEUTRAL_START, neutral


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
    way_out = "use a stride of 1, and index the result with `stride * jnp.arange(count)`"
    require_fixed(strides, "the stride", way_out)
    require_fixed([*base_dilation, *window_dilation], "the dilation")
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
    out = tuple(step.shape[axis] for axis in out_axes[2:])
    window = tuple(rhs.shape[axis] for axis in rhs_axes[2:])

    def lay_out(x: Operand) -> Any:
        names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
        return _lay_out(x, 0, lhs_axes[2:], out, window, *(params[name] for name in names))

    features = Operand(lhs.filled(0, [lhs_axes[1]]), lhs.shape, lhs.zero_padded)
    signal, padding, dilation = lay_out(features)
    kernel = rhs.filled(0, rhs_axes[1:])

    def convolve(signal: jax.Array, kernel: jax.Array, **changed: Any) -> Any:
        return step.bind(signal, kernel, padding=padding, lhs_dilation=dilation, **changed)

    if not jnp.issubdtype(lhs.dtype, np.inexact):
        return convolve(signal, kernel)
    # The zeros in each operand's padding multiply the other operand's data, and 0 * inf is NaN. For
    # the signal's zeros, that NaN is correct if XLA would also have multiplied the kernel by the
    # convolution's own padding there.
    in_kernel = rhs.mask(rhs_axes[1:]) if varies(*window) else None
    in_signal = None
    if _skips_its_padding(params, lhs.dtype) and (lhs.varying_axes(lhs_axes[2:]) or varies(*out)):
        space = tuple(1 if axis in lhs_axes[:2] else dim for axis, dim in enumerate(lhs.shape))
        in_space = lay_out(Operand(jnp.ones(capacities(space), bool), space))[0]
        in_signal = jnp.broadcast_to(in_space, signal.shape)
    if in_kernel is in_signal is None:
        return convolve(signal, kernel)
    if not jnp.iscomplexobj(signal):
        return _sparing_non_finite(convolve, signal, kernel, in_signal, in_kernel)

    # JAX uses Gauss's three real products, which decides where an infinity becomes NaN.
    dtype = params["preferred_element_type"] or lhs.dtype
    part = functools.partial(convolve, preferred_element_type=jnp.finfo(dtype).dtype)
    shared, low, high = (
        _sparing_non_finite(part, *factors, in_signal, in_kernel)
        for factors in (
            (signal.real + signal.imag, kernel.real),
            (signal.imag, kernel.real + kernel.imag),
            (signal.real, kernel.imag - kernel.real),
        )
    )
    return lax.complex(shared - low, shared + high)


def _sparing_non_finite(
    convolve: Callable[..., jax.Array],
    signal: jax.Array,
    kernel: jax.Array,
    in_signal: jax.Array | None,
    in_kernel: jax.Array | None,
) -> jax.Array:
    """Convolve so that the padding of a masked operand never multiplies an inf or a NaN.

    The other operand's infs and NaNs are replaced by their signs. Their products with real data are
    counted separately, and added back.
    """
    wide = signal.dtype if signal.dtype.itemsize > 4 else np.float32
    non_finite_signal, non_finite_kernel = ~jnp.isfinite(signal), ~jnp.isfinite(kernel)

    def sign(x: jax.Array) -> jax.Array:
        return ((x > 0).astype(wide) - (x < 0)).astype(x.dtype)

    def total(a: jax.Array, b: jax.Array) -> jax.Array:
        return convolve(a.astype(wide), b.astype(wide), preferred_element_type=None)

    def sum_of(count: jax.Array, signs: jax.Array) -> jax.Array:
        """Non-finite products sum to an infinity if all are that infinity, and otherwise to NaN."""
        value = jnp.where(abs(signs) > count - 0.5, signs * np.inf, np.nan)
        return jnp.where(count > 0.5, value, 0).astype(result.dtype)

    def corrected() -> jax.Array:
        sums = result
        if in_kernel is not None:
            signs = total(jnp.where(non_finite_signal, sign(signal), 0), sign(kernel))
            sums += sum_of(total(non_finite_signal, in_kernel), signs)
        if in_signal is not None:
            signs = total(sign(signal), jnp.where(non_finite_kernel, sign(kernel), 0))
            sums += sum_of(total(in_signal, non_finite_kernel), signs)
        return sums

    # The main convolution stays outside `lax.cond`, where XLA on a CPU would run it far slower.
    result = convolve(
        signal if in_kernel is None else lax.select(non_finite_signal, sign(signal), signal),
        kernel if in_signal is None else lax.select(non_finite_kernel, sign(kernel), kernel),
    )
    if jax.default_backend() not in host_arrays.HOST_PLATFORMS:  # a branch would wait for the host
        return corrected()
    pairs = (non_finite_signal, in_kernel), (non_finite_kernel, in_signal)
    is_needed = jnp.stack([odd.any() for odd, mask in pairs if mask is not None]).any()
    final: jax.Array = lax.cond(is_needed, corrected, lambda: result)
    return final


def _skips_its_padding(params: Mapping[str, Any], dtype: Any) -> bool:
    """Whether XLA skips the convolution's own padding, and does not multiply by its zeros.

    It does so on a CPU, for the kinds of convolution that it runs as plain loops.
    """
    is_grouped = (params["feature_group_count"], params["batch_group_count"]) != (1, 1)
    dilation = params["lhs_dilation"]
    is_transposed = bool({*dilation} - {1}) and len(dilation) < 3 and not is_grouped
    return _jax.default_platform() == "cpu" and (is_transposed or jnp.finfo(dtype).bits == 64)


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
            raise Unmaskable(
                "a window may vary only if it covers its whole axis",
                "gather each window with `x[starts[:, None] + jnp.arange(width)]`, and reduce that",
            )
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
    count = len(operands) // 2
    initial = [x.array for x in operands[count:]]
    inputs = [aligned(x, operands[0].shape) for x in operands[:count]]
    laid = [_pooled(step, x, v, step.shape) for x, v in zip(inputs, initial, strict=True)]
    return step.bind(*(array for array, _ in laid), *initial, **laid[0][1])


conditions.BY_PRIMITIVE["reduce_window"] = NEUTRAL_START


def _never_selected(select_prim: Any, dtype: Any) -> Any:
    return lowest(dtype) if select_prim is lax.ge_p else highest(dtype)


@rule("select_and_gather_add", limit=_LIMIT)
def pool_tangent(step: Step, tangents: Operand, x: Operand, *, select_prim: Any, **_: Any) -> Any:
    """A NaN loses to whatever follows it, even -inf, so the padding needs a flag of its own."""
    never = _never_selected(select_prim, x.dtype)
    array, changed = _pooled(step, x, never, step.shape)
    moved = _pooled(step, aligned(tangents, x.shape), 0, step.shape)[0]
    is_data = _pooled(step, Operand(jnp.ones(x.array.shape, bool), x.shape), False, step.shape)[0]

    def select(best: Sequence[jax.Array], other: Sequence[jax.Array]) -> list[jax.Array]:
        stays = select_prim.bind(best[0], other[0]) | ~other[2]
        return [lax.select(stays, a, b) for a, b in zip(best, other, strict=True)]

    return lax.reduce_window(
        [array, moved, is_data],
        [np.array(never, x.dtype), np.array(0, x.dtype), np.array(False)],
        select,
        capacities(step.params["window_dimensions"]),
        step.params["window_strides"],
        window_dilation=step.params["window_dilation"],
        **changed,
    )[1]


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
