"""Ops that move data by an amount that depends on where an axis ends."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Array, Extent


@rule("rev")
def rev(site: Site, x: Operand, *, dimensions: Sequence[int]) -> Array:
    data = lax.rev(x.data, dimensions)
    for axis in x.padded_axes(dimensions):
        extent = data.shape[axis]
        start = arrays.as_index(extent - site.value(x.shape[axis]))
        wide = arrays.fit_axis(data, axis, 2 * extent)
        data = lax.dynamic_slice_in_dim(wide, start, extent, axis, allow_negative_indices=False)
    return data


@rule("concatenate")
def concatenate(site: Site, *pieces: Operand, dimension: int) -> Array:
    sizes = [piece.shape[dimension] for piece in pieces]
    # Up to the first padded piece, everything is already in its place.
    count = next((i + 1 for i, size in enumerate(sizes) if site.is_padded(size)), len(sizes))
    data = lax.concatenate([piece.data for piece in pieces[:count]], dimension)
    # An axis that grows has room for the new pieces already, so XLA can write them in place.
    grown, total = site.extents.capacities.grown, site.shape[dimension]
    if grown.get(sizes[0]) != grown.get(total, total):
        data = arrays.fit_axis(data, dimension, sum(map(site.capacity, sizes)))
    starts = itertools.accumulate(map(site.value, [sum(sizes[:count]), *sizes[count:]]))
    for piece, start in zip(pieces[count:], starts, strict=False):
        # Each piece overwrites the padding of the one before.
        data = lax.dynamic_update_slice_in_dim(
            data, piece.data, start, dimension, allow_negative_indices=False
        )
    return data


def spread(site: Site, data: Array, axis: int, interior: Size, fill: Array) -> Array:
    """Puts `interior` copies of `fill` between neighbours."""
    site.require_unpadded("interior padding or dilation", interior)
    return arrays.pad_axes(data, {axis: (0, 0, site.capacity(interior))}, fill)


def padded_axis(
    site: Site, data: Array, axis: int, low: Size, interior: Size, extent: Extent, fill: Array
) -> Array:
    """Spreads `data` out and moves it up by `low`, in a window of `extent`; `fill` comes in."""
    if not site.is_padded(interior):
        return site.shift(spread(site, data, axis, interior, fill), axis, low, extent, fill)
    step = lax.max(site.value(interior + 1), np.int32(1))
    source, rest = jnp.divmod(lax.iota(np.int32, extent) - site.value(low), step)
    hit = (rest == 0) & (source >= 0) & (source < data.shape[axis])
    moved = arrays.take(data, axis, source)
    return arrays.where(lax.broadcast_in_dim(hit, moved.shape, (axis,)), moved, fill)


@rule("pad")
def pad(
    site: Site, x: Operand, fill: Operand, *, padding_config: Sequence[tuple[Size, Size, Size]]
) -> Array:
    bounds = site.extents.capacities.bounds
    # The end of the real data is read as padding if anything is added after it.
    exposed = [i for i, (_, high, _) in enumerate(padding_config) if bounds.range(high)[1] > 0]
    data = x.masked(fill.data, exposed)
    for axis, (low, _, interior) in enumerate(padding_config):
        extent = site.capacity(site.shape[axis])
        data = padded_axis(site, data, axis, low, interior, extent, fill.data)
    return data


def _window(
    site: Site, data: Array, axis: int, start: Size, count: Size, stride: Size = 1
) -> Array:
    extent = site.capacity(count)
    if site.is_padded(stride):
        index = site.value(start) + site.value(stride) * lax.iota(np.int32, extent)
        return arrays.take(data, axis, index)
    step = site.capacity(stride)
    data = site.shift(data, axis, -start, extent * step)
    return data if step == 1 else lax.slice_in_dim(data, 0, extent * step, step, axis)


@rule("slice")
def slice_(
    site: Site, x: Operand, *, start_indices: Shape, strides: Shape | None, **_: object
) -> Array:
    data = x.data
    for axis, window in enumerate(
        zip(start_indices, site.shape, strides or [1] * x.ndim, strict=True)
    ):
        data = _window(site, data, axis, *window)
    return data


@rule("split")
def split(site: Site, x: Operand, *, sizes: Shape, axis: int) -> list[Array]:
    if not site.is_padded(x.shape[axis], *sizes):
        return list(site.bind(x.data))
    starts = itertools.accumulate(sizes, initial=0)
    return [
        _window(site, x.data, axis, start, size) for start, size in zip(starts, sizes, strict=False)
    ]


def room_for(site: Site, x: Operand, window: Shape, axes: Sequence[int]) -> Array:
    """`x`'s data, extended so that a window at capacity fits at each valid start along `axes`.

    XLA would otherwise clamp the start by the capacities, and move the window.
    """
    extents = []
    for axis, (size, width) in enumerate(zip(x.shape, window, strict=True)):
        last = site.extents.interval(size - width)[1] if axis in axes else 0
        needed = arrays.at_least(last, 0) + site.capacity(width)
        extents.append(needed if site.is_padded(size, width) else x.data.shape[axis])
    return arrays.fit(x.data, extents)


def _clamped(site: Site, x: Operand, window: Shape, starts: Sequence[Operand]) -> list[Array]:
    return [
        np.int32(0)
        if size == width
        else arrays.clamped(arrays.as_index(start.data), site.value(size - width))
        for start, size, width in zip(starts, x.shape, window, strict=True)
    ]


@rule("dynamic_slice")
def dynamic_slice(site: Site, x: Operand, *starts: Operand, slice_sizes: Shape) -> Array:
    data = room_for(site, x, slice_sizes, range(x.ndim))
    return site.bind(data, *_clamped(site, x, slice_sizes, starts))


@rule("dynamic_update_slice")
def dynamic_update_slice(site: Site, x: Operand, update: Operand, *starts: Operand) -> Array:
    partial = [axis for axis in update.padded_axes() if update.shape[axis] != x.shape[axis]]
    data = room_for(site, x, update.shape, range(x.ndim))
    index = _clamped(site, x, update.shape, starts)
    new = update.data
    if partial:  # The update's padding would land on real elements: write those back.
        old = lax.dynamic_slice(data, index, new.shape, allow_negative_indices=False)
        new = update.masked(old, partial)
    return site.bind(data, new, *index)
