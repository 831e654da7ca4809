"""FFTs. Along a varying axis, Bluestein's identity turns one into a fixed-length convolution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._program.symbolic.symbols import is_symbol
from .. import conditions
from ..moves import aligned, fit_axis, take
from ..operand import Operand, positions
from ..size import Dim, Shape, Size, Unmaskable, capacity, length, varies
from ..step import Step
from ..table import rule


@rule("fft")
def fft(step: Step, x: Operand, *, fft_type: lax.FftType, fft_lengths: Shape) -> Any:
    lengths = [*fft_lengths]
    if fft_type == lax.FftType.IRFFT:  # it is given half of its last axis
        lengths[-1] = x.shape[-1] if varies(lengths[-1]) else length(lengths[-1]) // 2 + 1
    x = aligned(x, lengths, range(-len(lengths), 0))
    if not varies(*fft_lengths):
        return step.bind(x.filled(0))  # rows may be transformed in pairs
    inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    array = x.filled(0).astype(np.result_type(x.dtype, np.complex64))
    for axis, size in enumerate(fft_lengths, x.ndim - len(fft_lengths)):
        if fft_type == lax.FftType.IRFFT and axis == x.ndim - 1:
            array = _with_mirrored_half(array, size)
        rows = jnp.moveaxis(array, axis, -1)
        if isinstance(size, Size):
            rows = _bluestein(rows, size, inverse)
        else:
            rows = jnp.fft.ifft(rows) if inverse else jnp.fft.fft(rows)
        array = jnp.moveaxis(rows, -1, axis)
    return array.real if fft_type == lax.FftType.IRFFT else array


conditions.BY_PRIMITIVE["fft"] = conditions.finite(
    lambda equation: any(map(is_symbol, equation.params["fft_lengths"]))
)


def _with_mirrored_half(half: jax.Array, size: Dim) -> jax.Array:
    k, n = positions([capacity(size)], 0), length(size)
    mirrored = k > n // 2
    whole = take(half, -1, jnp.where(mirrored, n - k, k))
    return jnp.where(jnp.broadcast_to(mirrored, whole.shape), whole.conj(), whole)


def _bluestein(rows: jax.Array, size: Size, inverse: bool) -> jax.Array:
    """With jk = (j² + k² - (k - j)²) / 2, a DFT is a convolution between two chirps."""
    room, real = size.capacity, rows.real.dtype
    n = jnp.maximum(size.length, 1)
    angle = _square_mod(room, 2 * n).astype(real) / n.astype(real) * (np.pi if inverse else -np.pi)
    chirp = lax.complex(jnp.cos(angle), jnp.sin(angle))
    inside = positions([room], 0) < n

    span = 1 << (2 * room - 1).bit_length()
    kernel = jnp.where(inside, chirp.conj(), 0)
    kernel = jnp.concatenate([fit_axis(kernel, 0, span - room + 1), kernel[:0:-1]])

    def along_rows(vector: jax.Array) -> jax.Array:
        return lax.expand_dims(vector, range(rows.ndim - 1))

    signal = jnp.where(along_rows(inside), fit_axis(rows, -1, room) * along_rows(chirp), 0)
    spectrum = jnp.fft.fft(signal, span) * along_rows(jnp.fft.fft(kernel))
    result = jnp.fft.ifft(spectrum)[..., :room] * along_rows(chirp)
    return result / n.astype(result.dtype) if inverse else result


def _square_mod(count: int, modulus: jax.Array) -> jax.Array:
    """k² mod `modulus` for k below `count`, exactly. Unreduced, πk²/n would lose its precision."""
    digit_bits = 31 - (2 * count).bit_length()
    if digit_bits < 1:
        raise Unmaskable("the transform is too long")
    k, modulus = lax.iota(np.uint32, count), modulus.astype(np.uint32)
    total = jnp.zeros_like(k)
    for shift in reversed(range(0, count.bit_length(), digit_bits)):
        total = ((total << digit_bits) + k * ((k >> shift) % 2**digit_bits)) % modulus
    return total
