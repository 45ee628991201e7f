"""Convolution over padded batch, feature and spatial axes, of the input and of the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules import taps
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

    def with_counts() -> Array:
        return taps.with_counts(convolve, data, weights, kernel.real([inputs, *k_axes]))

    def with_marks() -> Array:
        sweeps = [
            taps.Sweep(
                lax.iota(np.int32, data.shape[x_axes[i]]) * dilations[i] + pads[i][0],
                site.capacity(window_strides[i]),
                site.capacity(rhs_dilation[i]),
                site.value(kernel.shape[axis]),
                site.is_padded(kernel.shape[axis]),
            )
            for i, axis in enumerate(k_axes)
        ]
        groups = site.capacity(feature_group_count), site.capacity(batch_group_count)
        return taps.with_marks(convolve, data, weights, sweeps, dimension_numbers, groups)

    if not kernel.padded_axes(k_axes) or not jnp.issubdtype(data.dtype, jnp.inexact):
        out = convolve(data, weights)
    elif site.is_padded(*(site.shape[axis] for axis in out_axes)):
        out = with_counts()
    else:
        out = lax.platform_dependent(cpu=with_counts, default=with_marks)
    for axis, start, extent in surplus:
        out = lax.dynamic_slice_in_dim(
            out, arrays.as_index(start), extent, axis, allow_negative_indices=False
        )
    return out
