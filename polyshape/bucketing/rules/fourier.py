"""FFTs. Along a padded axis, Bluestein's method makes one a convolution, of any longer length.

Since `2jk = j² + k² - (k - j)²`, with the chirp `c[k] = exp(-iπk²/n)` the transform is

    X[k] = c[k] * sum(x[j] * c[j] * conj(c[k - j]) for j in range(n))

Only the chirp depends on the true length `n`. The sum takes three FFTs of twice the capacity.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import FftType

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape
from polyshape.lowering.fourier import fft_p
from polyshape.lowering.types import Array, DType, Extent


def _product_mod(a: Array, b: Array, modulus: Array) -> Array:
    """`a * b % modulus` in uint32, for `a < modulus <= 2**31` and `b <= 2**15`.

    The quotient is estimated in floats, and is at most one too low. The products may wrap around.
    """
    estimate = a.astype(np.float32) * b.astype(np.float32) / modulus.astype(np.float32)
    quotient = jnp.maximum(estimate - 0.5, 0).astype(np.uint32)
    return (a * b - quotient * modulus) % modulus


def chirp(k: Array, n: Array, dtype: DType) -> Array:
    """`exp(-iπk²/n)` for `0 <= k < n`. The angle is reduced in integers, where that is exact."""
    k, period = k.astype(np.uint32), 2 * n.astype(np.uint32)
    high = _product_mod(_product_mod(k, k >> 15, period), np.uint32(2**15), period)
    square = ((high + _product_mod(k, k % 2**15, period)) % period).astype(np.int32)
    real = jnp.finfo(dtype).dtype
    angle = jnp.where(square > n, square - 2 * n, square).astype(real) / n.astype(real) * -np.pi
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _plain(x: Array, inverse: bool = False) -> Array:
    kind = FftType.IFFT if inverse else FftType.FFT
    return fft_p.bind(x, fft_type=kind, fft_lengths=x.shape[-1:])


def _bluestein(x: Array, n: Array, inverse: bool) -> Array:
    """Transforms the first `n` elements of the last axis. The others must be zero."""
    extent = x.shape[-1]
    index = lax.iota(np.int32, 2 * extent)
    distance = jnp.minimum(index, 2 * extent - index)
    wave = jnp.where(distance < n, chirp(distance, jnp.maximum(n, 1), x.dtype), 0)
    if inverse:
        wave = wave.conj()
    wave = lax.expand_dims(wave, range(x.ndim - 1))
    head = arrays.fit_axis(wave, x.ndim - 1, extent)
    spectrum = _plain(arrays.fit_axis(x * head, x.ndim - 1, 2 * extent)) * _plain(wave.conj())
    result = arrays.fit_axis(_plain(spectrum, inverse=True), x.ndim - 1, extent) * head
    return result / n.astype(x.dtype) if inverse else result


def _mirrored(x: Array, axis: int, n: Array, extent: Extent) -> Array:
    """`x[-k % n]` for each `k` below `extent`."""
    index = lax.iota(np.int32, extent)
    return arrays.take(x, axis, jnp.where(index == 0, 0, n - index))


def _symmetric(spectrum: Array, signal: Array, lengths: dict[int, Array]) -> Array:
    """Makes the spectrum of a real signal exactly Hermitian, and not just up to rounding.

    Else rounding would pick between a peak and its mirror image, and between phases of π and -π.
    """
    image = spectrum
    for axis, n in lengths.items():
        image = _mirrored(image, axis, n, image.shape[axis])
    is_real = (signal.imag == 0).all(tuple(lengths), keepdims=True)
    mean = lax.complex((spectrum.real + image.real) / 2, (spectrum.imag - image.imag) / 2)
    return jnp.where(is_real, mean, spectrum)


def _both_halves(half: Array, n: Array, extent: Extent) -> Array:
    """The Hermitian spectrum of length `n` that starts with `half`, and then zeros."""
    axis = half.ndim - 1
    index = lax.expand_dims(lax.iota(np.int32, extent), range(axis))
    rest = jnp.where(index < n, _mirrored(half, axis, n, extent).conj(), 0)
    return jnp.where(index <= n // 2, arrays.fit_axis(half, axis, extent), rest)


def _headroom(x: Array, axes: Sequence[int]) -> Array:
    """For each signal, a power of two by which to scale it, away from the ends of its type's range.

    The convolution's sums are far larger than its results, and its terms far smaller.
    """
    largest = jnp.maximum(abs(x.real), abs(x.imag)).max(axes, keepdims=True, initial=0)
    step = np.array(2.0 ** (jnp.finfo(x.dtype).maxexp // 2), largest.dtype)
    return jnp.where(largest > step, 1 / step, jnp.where(largest < 1 / step, step, 1))


def _times(x: Array, scale: Array) -> Array:
    return lax.complex(x.real * scale, x.imag * scale)


@rule("fft", fft_p.name)
def fft(site: Site, x: Operand, *, fft_type: FftType, fft_lengths: Shape) -> Array:
    data = x.masked(0)
    sizes = dict(enumerate(fft_lengths, x.ndim - len(fft_lengths)))
    if not site.is_padded(*fft_lengths):
        return fft_p.bind(data, fft_type=fft_type, fft_lengths=site.extents.shape(fft_lengths))
    lengths = {axis: jnp.asarray(site.value(size)) for axis, size in sizes.items()}
    inverse = fft_type in (FftType.IFFT, FftType.IRFFT)
    if fft_type == FftType.RFFT:
        data = data.astype(site.avals[0].dtype)
    scale = _headroom(data, tuple(sizes))
    signal = data = _times(data, scale)
    for axis, size in sizes.items():
        if fft_type == FftType.IRFFT and axis == x.ndim - 1:
            data = _both_halves(data, lengths[axis], site.capacity(size))
        data = jnp.moveaxis(data, axis, -1)
        if site.is_padded(size):
            data = _bluestein(data, lengths[axis], inverse)
        else:
            data = _plain(data, inverse)
        data = jnp.moveaxis(data, -1, axis)
    if fft_type == FftType.IRFFT:
        return data.real / scale
    return _times(_symmetric(data, signal, lengths), 1 / scale)
