"""Convolution over padded batch, feature and spatial axes, of the input and of the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.reductions import in_float32, lacks_zero
from polyshape.bucketing.rules.slicing import spread
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Array


@rule("conv_general_dilated", limit="strides, dilations and the size of a group")
def convolution(
    site: Site,
    x: Operand,
    kernel: Operand,
    *,
    window_strides: Shape,
    padding: Sequence[tuple[Size, Size]],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: Size,
    batch_group_count: Size,
    **_: object,
) -> Array:
    if lacks_zero(x, kernel):
        return in_float32(site, x, kernel)
    (batch, feature, *x_axes), (outputs, inputs, *k_axes), (_b, _f, *out_axes) = dimension_numbers
    site.require_unpadded("strides or dilations", *window_strides, *lhs_dilation, *rhs_dilation)
    for groups, axis in ((feature_group_count, feature), (batch_group_count, batch)):
        if groups != 1:  # Groups lie one after the other, so only their number may be padded.
            site.require_unpadded(
                "groups", x.shape[axis] // groups, kernel.shape[outputs] // groups
            )

    # Even a window that never reaches the padding is masked: FFT and Winograd kernels spread NaN.
    data = x.masked(0, [feature, *x_axes])
    weights = kernel.masked(0, [inputs, *k_axes])
    pads, dilations, surplus = [], list(map(site.capacity, lhs_dilation)), []
    for i, (low, high) in enumerate(padding):
        axis, count = x_axes[i], site.shape[out_axes[i]]
        if not site.is_padded(x.shape[axis], kernel.shape[k_axes[i]], low, high):
            pads.append((site.capacity(low), site.capacity(high)))
            continue
        stride = site.capacity(window_strides[i])
        span = (weights.shape[k_axes[i]] - 1) * site.capacity(rhs_dilation[i]) + 1
        extent = (site.capacity(count) - 1) * stride + span
        least, most = site.extents.interval(low)
        if least != most and stride == 1 and dilations[i] != 1:
            # Pad by the most, and drop the extra outputs: the convolution stays a transposed one.
            extent = extent + arrays.at_least(most - least, 0)
            surplus.append((out_axes[i], most - site.value(low), site.capacity(count)))
        elif least != most:  # As with SAME and a stride: the true size decides where windows start.
            data = site.shift(
                spread(site, data, axis, lhs_dilation[i] - 1, None), axis, low, extent
            )
            most, dilations[i] = 0, 1
        dilated = arrays.at_least((data.shape[axis] - 1) * dilations[i] + 1, 0)
        pads.append((most, extent - dilated - most))

    def convolve(a: Array, b: Array, **overrides: Any) -> Array:
        return site.bind(a, b, padding=tuple(pads), lhs_dilation=tuple(dilations), **overrides)

    if kernel.padded_axes(k_axes) and jnp.issubdtype(data.dtype, jnp.inexact):
        out = _with_padded_taps(convolve, data, weights, kernel.real([inputs, *k_axes]))
    else:
        out = convolve(data, weights)
    for axis, start, extent in surplus:
        out = lax.dynamic_slice_in_dim(
            out, arrays.as_index(start), extent, axis, allow_negative_indices=False
        )
    return out


def _with_padded_taps(
    convolve: Callable[..., Array], x: Array, kernel: Array, real: Array
) -> Array:
    """Keeps the kernel's padding from turning real infinities and NaNs of `x` into extra NaNs.

    The finite part is convolved alone. Only if there is another part, two more convolutions count
    each output's non-finite terms and their signs.
    """

    def count(a: Array, b: Array) -> Array:
        highest = (lax.Precision.HIGHEST,) * 2
        a, b = a.astype(np.float32), b.astype(np.float32)
        return jnp.round(convolve(a, b, preferred_element_type=None, precision=highest))

    def tame(a: Array) -> Array:
        """An infinity leaves its sign, since a zero would make NaN of an infinite tap."""
        return lax.select(jnp.isfinite(a), a, lax.sign(arrays.where(a == a, a, 0)))

    def wild(a: Array, b: Array) -> Array:
        """The sum of the terms in which `a` is not finite, or zero."""
        terms = count(~jnp.isfinite(a), real)
        signs = count(arrays.where(jnp.isinf(a), lax.sign(a), 0), lax.sign(b))
        return jnp.where(terms > 0, jnp.where(abs(signs) == terms, signs * np.inf, np.nan), 0)

    def restore(out: Array) -> Array:
        if x.dtype.kind == "c":
            extra = lax.complex(
                wild(x.real, kernel.real) - wild(x.imag, kernel.imag),
                wild(x.real, kernel.imag) + wild(x.imag, kernel.real),
            )
        else:
            extra = wild(x, kernel)
        return lax.select(extra == 0, out, out + extra.astype(out.dtype))

    tamed = lax.complex(tame(x.real), tame(x.imag)) if x.dtype.kind == "c" else tame(x)
    return lax.cond(jnp.isfinite(x).all(), lambda out: out, restore, convolve(tamed, kernel))
