"""Gather and scatter. What is out of bounds is decided by the true sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.slicing import room_for
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import INT32_MAX, Shape, Size
from polyshape.lowering.types import Array

Mode = lax.GatherScatterMode
# Out of bounds for any window, with room to add an offset.
NOWHERE = np.int32(-(2**30))


def _last_starts(site: Site, index: Array, lasts: Sequence[Size]) -> Array:
    """The last valid start of each component, in the shape of `index`."""
    vector = jnp.stack([site.value(last) for last in lasts]) if lasts else np.zeros(0, np.int32)
    return lax.broadcast_in_dim(vector, index.shape, (index.ndim - 1,))


def _in_bounds(index: Array, last: Array) -> Array:
    return lax.reduce_and((index >= 0) & (index <= last), (index.ndim - 1,))


def gather_index(index: Array, mode: lax.GatherScatterMode) -> Array:
    """In one mode, JAX drops an index's upper half, unless the array's shape is symbolic."""
    is_cut = mode == Mode.FILL_OR_DROP and index.dtype == np.int64
    return index.astype(np.int32) if is_cut else index


@rule("gather")
def gather(
    site: Site,
    x: Operand,
    indices: Operand,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: Array,
    indices_are_sorted: bool,
    **_: object,
) -> Array:
    indexed = dimension_numbers.start_index_map
    batching = dimension_numbers.operand_batching_dims
    window = tuple(x.shape[i] if i in batching else size for i, size in enumerate(slice_sizes))
    data = room_for(site, x, window, indexed)
    indices = indices.like(gather_index(indices.data, mode))
    unknown: dict[str, Any] = {"unique_indices": False, "indices_are_sorted": False}
    if not site.is_padded(
        *(x.shape[i] - window[i] for i in indexed), *(window[i] for i in indexed)
    ):
        return site.bind(data, indices.data, **(unknown if indices.padded_axes() else {}))

    index = arrays.as_index(indices.data)
    last = _last_starts(site, index, [x.shape[i] - window[i] for i in indexed])
    # Clamping makes equal indices, and keeps the order of those with one component.
    if len(indexed) == 1 and not indices.padded_axes():
        unknown["indices_are_sorted"] = indices_are_sorted
    # Even in `promise_in_bounds` mode, XLA clamps.
    out = site.bind(data, arrays.clamped(index, last), mode=Mode.CLIP, **unknown)
    if mode != Mode.FILL_OR_DROP:
        return out
    batch = [axis for axis in range(out.ndim) if axis not in dimension_numbers.offset_dims]
    inside = lax.broadcast_in_dim(_in_bounds(index, last), out.shape, batch)
    return lax.select(inside, out, lax.full_like(out, fill_value))


def _has_padding_last(indices: Operand, numbers: lax.ScatterDimensionNumbers) -> bool:
    """Whether each lane's indices have one component, and all real ones come before the others."""
    batching = numbers.scatter_indices_batching_dims
    own = [axis for axis in range(indices.ndim) if axis not in batching]
    return indices.shape[-1] == 1 and not indices.padded_axes(own[1:])


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def scatter(
    site: Site,
    x: Operand,
    indices: Operand,
    updates: Operand,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    indices_are_sorted: bool,
    **_: object,
) -> Array:
    """`unique_indices` always holds on, since an update that is dropped meets no element."""
    numbers = dimension_numbers
    squeezed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spanned = [axis for axis in range(x.ndim) if axis not in squeezed]
    sources = dict(zip(spanned, numbers.update_window_dims, strict=True))
    window = [updates.shape[sources[i]] if i in sources else 1 for i in range(x.ndim)]
    indexed = list(numbers.scatter_dims_to_operand_dims)
    if not indexed:
        site.require_unpadded("updates, as it has no index", *indices.shape)

    # A padded window's garbage would land on real elements, unless the window is the whole axis.
    partial = [i for i in spanned if site.is_padded(window[i]) and window[i] != x.shape[i]]
    room = [
        arrays.at_least(extent, site.capacity(width))
        if site.is_padded(size) and i not in partial
        else extent
        for i, (extent, size, width) in enumerate(zip(x.data.shape, x.shape, window, strict=True))
    ]
    if not partial and not site.is_padded(*indices.shape, *(x.shape[i] for i in indexed)):
        return site.bind(arrays.fit(x.data, room), indices.data, updates.data)

    index = arrays.as_index(indices.data)
    last = _last_starts(site, index, [x.shape[i] - window[i] for i in indexed])
    if mode == Mode.CLIP:
        index = arrays.clamped(index, last)
    # A window that is partly out of bounds is dropped whole, and so is every padded update.
    is_sorted = indices_are_sorted and not partial and _has_padding_last(indices, numbers)
    if is_sorted:
        index = arrays.where((index <= last) & indices.real(), index, INT32_MAX)
    else:
        inside = lax.broadcast_in_dim(_in_bounds(index, last), index.shape, range(index.ndim - 1))
        index = arrays.where(inside & indices.real(), index, NOWHERE)

    # A partial window becomes one more axis of the indices, whose padding is dropped.
    for axis in partial:
        if axis not in indexed:
            index = arrays.pad_axes(index, {index.ndim - 1: (0, 1, 0)})
            indexed.append(axis)
        rank = index.ndim
        grid = (*index.shape[:-1], site.capacity(window[axis]), len(indexed))
        offset = lax.broadcasted_iota(np.int32, grid, rank - 1)
        component = lax.broadcasted_iota(np.int32, grid, rank) == indexed.index(axis)
        index = lax.broadcast_in_dim(index, grid, (*range(rank - 1), rank))
        index = index + arrays.where(component, offset, 0)
        index = arrays.where(offset < site.value(window[axis]), index, NOWHERE)
    values = updates.data
    if partial:
        kept = [sources[i] for i in spanned if i not in partial]
        order = [axis for axis in range(updates.ndim) if axis not in sources.values()]
        values = lax.transpose(values, (*order, *(sources[i] for i in partial), *kept))
        numbers = numbers._replace(
            update_window_dims=tuple(range(updates.ndim - len(kept), updates.ndim)),
            inserted_window_dims=tuple(sorted((*numbers.inserted_window_dims, *partial))),
            scatter_dims_to_operand_dims=tuple(indexed),
        )
    return site.bind(
        arrays.fit(x.data, room),
        index,
        values,
        dimension_numbers=numbers,
        mode=Mode.FILL_OR_DROP,
        indices_are_sorted=is_sorted,
    )
