"""Packed forms of the ops that move rows or index them. An index gets its example's offset."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.rules.indexing import NOWHERE, Mode, gather_index
from polyshape.frontend.replay import bind
from polyshape.lowering.dims import Expr, Shape, Size
from polyshape.lowering.types import Array
from polyshape.ragged.frame import Rows, along
from polyshape.ragged.packed import Op, Results, rule
from polyshape.ragged.values import Form, Value, ragged_axes


def _only_axis(*shapes: Sequence[Size]) -> int | None:
    """The axis at which any of these is ragged, if there is just one."""
    found = {axis for shape in shapes for axis in ragged_axes(tuple(shape))}
    return found.pop() if len(found) == 1 else None


def _each(op: Op, rows: Rows, size: Size) -> Array:
    return rows.each(op.frame.value(size)) if isinstance(size, Expr) else np.int32(size)


def _window(op: Op, x: Value, axis: int, count: Size, start: Size, stride: Size = 1) -> Array:
    rows = op.frame.rows(count)
    return x.at_rows(axis, rows, _each(op, rows, start) + _each(op, rows, stride) * rows.position)


@rule("slice")
def slice_(
    op: Op, x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Results:
    strides = strides or (1,) * len(x.shape)
    axis = _only_axis(x.shape, op.shape, start_indices, limit_indices, strides)
    if axis is None:
        return None
    data = _window(op, x, axis, op.shape[axis], start_indices[axis], strides[axis])
    ends: list[list[Any]] = [[*start_indices], [*limit_indices], [*strides]]
    for listed, whole in zip(ends, (0, data.shape[axis], 1), strict=True):
        listed[axis] = whole
    return [op.from_rows(lax.slice(data, *ends), axis)]


@rule("split")
def split(op: Op, x: Value, *, sizes: Shape, axis: int) -> Results:
    if _only_axis(x.shape, *op.shapes) != axis:
        return None
    pieces = zip(op.shapes, itertools.accumulate(sizes, initial=0), strict=False)
    return [op.from_rows(_window(op, x, axis, s[axis], start), axis, s) for s, start in pieces]


@rule("dynamic_slice")
def dynamic_slice(op: Op, x: Value, *starts: Value, slice_sizes: Shape) -> Results:
    axis = _only_axis(x.shape, slice_sizes)
    if axis is None or any(x.shape[i] != n for i, n in enumerate(slice_sizes) if i != axis):
        return None
    last, rows = op.frame.value(x.shape[axis] - slice_sizes[axis]), op.frame.rows(op.shape[axis])
    start = arrays.clamped(arrays.as_index(starts[axis].held(Form.LANES)), last)
    return [op.from_rows(x.at_rows(axis, rows, rows.each(start) + rows.position), axis)]


@rule("rev")
def rev(op: Op, x: Value, *, dimensions: Sequence[int]) -> Results:
    if not x.axes or x.axes[0] not in dimensions:
        return None
    (axis,) = x.axes
    data = _window(op, x, axis, x.shape[axis], x.shape[axis] - 1, -1)
    return [op.result(lax.rev(data, [each for each in dimensions if each != axis]))]


@rule("concatenate")
def concatenate(op: Op, *pieces: Value, dimension: int) -> Results:
    if _only_axis(op.shape, *(x.shape for x in pieces)) != dimension:
        return None
    pieces = tuple(x for x in pieces if x.shape[dimension] != 0)
    rows, sources, first = op.frame.rows(op.shape[dimension]), [], 0
    index = rows.position
    starts = itertools.accumulate((x.shape[dimension] for x in pieces), initial=0)
    for x, start in zip(pieces, starts, strict=False):
        own = op.frame.rows(x.shape[dimension])
        sources.append(x.held(Form.PACKED) if x.axes else x.at_rows(dimension, own, own.position))
        position = rows.position - _each(op, rows, start)
        index = lax.select(position >= 0, first + rows.each(own.starts) + position, index)
        first = first + own.capacity
    data = arrays.take(lax.concatenate(sources, dimension), dimension, arrays.as_index(index))
    return [op.from_rows(data, dimension)]


@rule("pad")
def pad(
    op: Op, x: Value, fill: Value, *, padding_config: Sequence[tuple[Size, Size, Size]]
) -> Results:
    axis = _only_axis(x.shape, op.shape, *zip(*padding_config, strict=True))
    if axis is None or not fill.is_shared or padding_config[axis][2] != 0:
        return None
    rows = op.frame.rows(op.shape[axis])
    position = rows.position - _each(op, rows, padding_config[axis][0])
    data = x.at_rows(axis, rows, position)
    inside = (position >= 0) & (position < _each(op, rows, x.shape[axis]))
    data = arrays.where(along(inside, data, axis), data, fill.data)
    others = {i: amounts for i, amounts in enumerate(padding_config) if i != axis}
    return [op.from_rows(arrays.pad_axes(data, others, fill.data), axis)]


def _with_offsets(
    x: Value, indices: Value, index: Array, indexed: Sequence[int], window: Shape, clamps: bool
) -> Array:
    """Indices into packed rows. One that is out of its own example's bounds is clamped or lost."""
    frame, (axis,), each = x.frame, x.axes, _per_index(indices, index)
    source, parts = frame.rows(x.shape[axis]), []
    for i, into in enumerate(indexed):
        part = lax.slice_in_dim(index, i, i + 1, axis=-1)
        if into == axis:
            last = each(source.counts) - np.int32(1)
            moved = arrays.clamped(part, last) + each(source.starts)
            inside = last >= 0 if clamps else (part >= 0) & (part <= last)
            for j in indices.axes:
                inside &= along(frame.rows(indices.shape[j]).is_real, part, j)
            part = arrays.where(inside, moved, NOWHERE)
        elif clamps:
            part = arrays.clamped(part, np.array(x.shape[into] - window[into], np.int32))
        parts.append(part)
    return lax.concatenate(parts, index.ndim - 1)


def _per_index(indices: Value, index: Array) -> Callable[[Array], Array]:
    """From a vector over the examples to an entry for each index."""
    shape = (*index.shape[:-1], 1)
    if not indices.axes:
        return functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=(0,))
    rows = indices.frame.rows(indices.shape[indices.axes[0]])
    return lambda vector: lax.broadcast_in_dim(rows.each(vector), shape, indices.axes)


def _form_of(indices: Value) -> Form:
    return Form.PACKED if indices.axes else Form.LANES


def _shifted(axes: Sequence[int], indices: Value) -> tuple[int, ...]:
    """Indices in lanes have the examples as one more leading axis, and so do their results."""
    return tuple(axis + (not indices.axes) for axis in axes)


@rule("gather")
def gather(
    op: Op,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Results:
    numbers = dimension_numbers
    if not x.axes or x.axes[0] not in numbers.start_index_map or slice_sizes[x.axes[0]] != 1:
        return None
    if ragged_axes(slice_sizes):
        return None
    index = arrays.as_index(gather_index(indices.held(_form_of(indices)), mode))
    fills = mode == Mode.FILL_OR_DROP
    index = _with_offsets(x, indices, index, numbers.start_index_map, slice_sizes, not fills)
    changed = {
        "dimension_numbers": numbers._replace(
            offset_dims=_shifted(numbers.offset_dims, indices),
            start_indices_batching_dims=_shifted(numbers.start_indices_batching_dims, indices),
        ),
        "slice_sizes": slice_sizes,
        "mode": mode if fills else Mode.CLIP,
        "unique_indices": False,
        "indices_are_sorted": False,
    }
    return [*map(op.result, bind(op.eqn, [x.held(Form.PACKED), index], op.eqn.params | changed))]


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def scatter(
    op: Op,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Results:
    numbers = dimension_numbers
    indexed = numbers.scatter_dims_to_operand_dims
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    widths = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in absent else next(widths) for axis in range(len(x.shape)))
    if not x.axes or x.axes[0] not in indexed or window[x.axes[0]] != 1 or ragged_axes(window):
        return None
    form = _form_of(indices)
    index = arrays.as_index(indices.held(form))
    index = _with_offsets(x, indices, index, indexed, window, mode == Mode.CLIP)
    changed = {
        "dimension_numbers": numbers._replace(
            update_window_dims=_shifted(numbers.update_window_dims, indices),
            scatter_indices_batching_dims=_shifted(numbers.scatter_indices_batching_dims, indices),
        ),
        "mode": Mode.FILL_OR_DROP,
        "unique_indices": False,
        "indices_are_sorted": False,
    }
    operands = [x.held(Form.PACKED), index, updates.held(form)]
    return [*map(op.result, bind(op.eqn, operands, op.eqn.params | changed))]
