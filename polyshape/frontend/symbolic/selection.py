"""Ops whose result has a size that depends on data.

The size is a fresh dimension, possibly 0, whose limit is the input's size. Outside a trace,
on concrete arrays, they are their `jnp` counterparts.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.rules.computed import UNBOUNDED, define_size_p, require_p
from polyshape.frontend.symbolic import observer
from polyshape.frontend.symbolic.observer import Observer
from polyshape.inputs.statics import static_key
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.errors import ExportError, ShapeError, Suggestion
from polyshape.lowering.types import Array, Extent

# Part of the key of `jax.jit`'s caches: a nested one that makes a size must serve no other trace.
_cache_key = jax.make_user_context()
_generation = 0


def own_caches(*, apart: bool) -> Any:
    """A context in which `jax.jit` has nothing cached that holds a data-dependent size.

    If it is `apart`, it shares nothing with any other.
    """
    return _cache_key(object() if apart else _generation)


def forget_nested_traces() -> None:
    """Has later traces find nothing in the caches of `jax.jit`."""
    global _generation
    _generation += 1


def trace_afresh(watching: Observer) -> None:
    """Has the rest of this run find nothing in the caches of `jax.jit`."""
    watching.until_done.enter_context(own_caches(apart=True))


def is_data(x: Array) -> bool:
    """Whether its values are unknown, in a trace that can have data-dependent sizes."""
    is_traced = isinstance(x, jax.core.Tracer) and observer.current.get() is not None
    return is_traced and x.to_concrete_value() is None


def is_integer(x: Array) -> bool:
    """Whether it is a traced integer that may be used as a size."""
    watching = observer.current.get()
    if watching is None or not watching.takes_integers or not is_data(x):
        return False
    return not x.ndim and bool(jnp.issubdtype(x.dtype, np.integer))


def _define(watching: Observer, value: Array, limit: Extent, **params: bool) -> Extent:
    variable = watching.new_variable(limit)
    forget_nested_traces()
    trace_afresh(watching)  # Each call of a nested `jax.jit` makes a size of its own.
    define_size_p.bind(value, variable=variable, **params)
    return variable - 1


def size_from(watching: Observer, value: Array, limit: Extent, is_tied: bool = False) -> Extent:
    """A new size, for an int32 from 0 to `limit`."""
    size = _define(watching, value + np.int32(1), limit)
    if is_tied:
        watching.tied.add(str(size + 1))
    return size


def size_of(value: Array) -> Extent:
    """A traced integer as a size: 0 if it is negative. One array gives one size."""
    watching = observer.current.get()
    assert watching is not None
    if (key := (id(value), "size")) not in watching.counts:
        count = jnp.clip(arrays.as_index(value), 0, INT32_MAX - 1)
        watching.counts[key] = value, size_from(watching, count, UNBOUNDED)
    return watching.counts[key][1]


def room(watching: Observer) -> Extent:
    """A size that is as large as the call has made room for."""
    return _define(watching, np.int32(INT32_MAX), UNBOUNDED, is_room=True)


def require(holds: Array, reason: str) -> None:
    """Makes the call fail with a `ShapeError` unless a traced bool holds."""
    watching = observer.current.get()
    assert watching is not None
    watching.make_ready()
    require_p.bind(holds, reason=reason)


class StaticSizeError(ExportError):
    """A data-dependent size under a transformation that needs static ones."""


def _concrete(x: Array) -> Array:
    try:
        return jax.extend.core.concrete_or_error(None, x)
    except jax.errors.ConcretizationTypeError:
        raise StaticSizeError(
            "jax.jit and jax.vmap cannot express a size that depends on data.",
            Suggestion("use ps.jit or ps.export around the whole function."),
        ) from None


def _positions(mask: Array) -> Array:
    """Where an array of booleans is true, as positions among all its elements."""
    trace = observer.current.get()
    if trace is None or not isinstance(mask, jax.core.Tracer):
        return np.flatnonzero(_concrete(mask))
    if any(type(size) is int and size == 0 for size in mask.shape):
        return np.zeros(0, np.int32)
    # One mask gives one size, so that what it selects from different arrays can be combined.
    if id(mask) not in trace.counts:
        trace.counts[id(mask)] = mask, size_from(trace, mask.sum(dtype=np.int32), mask.size)
    # Axis by axis, since to flatten padded axes would move all their elements.
    before: Array = np.int32(0)
    position: Array = np.int32(0)
    for axis, size in enumerate(mask.shape):
        counts = mask.sum(range(axis + 1, mask.ndim), np.int32, keepdims=True)
        before = before + (lax.cumsum(counts, axis) - counts)
        position = position * jnp.asarray(size, np.int32) + lax.broadcasted_iota(
            np.int32, counts.shape, axis
        )
    slots = lax.expand_dims(jnp.where(mask, before, INT32_MAX), (mask.ndim,))
    blank = jnp.zeros(trace.counts[id(mask)][1], np.int32)
    return lax.scatter(
        blank, slots, position, lax.ScatterDimensionNumbers((), (0,), (0,)), mode="drop"
    )


def take(x: Array, positions: Array, axis: int) -> Array:
    # One spare row keeps the gather valid when the source may be empty.
    return arrays.take(arrays.pad_axes(x, {axis: (0, 1, 0)}), axis, jnp.asarray(positions))


def _as_mask(mask: Array) -> Array:
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    return mask if mask.dtype == np.bool_ else mask != 0


def compress(mask: Array, x: Any, axis: int = 0) -> Any:
    """The elements of `x` where `mask` is true: `x[mask]`, along `axis`.

    `mask` has the shape of as many axes of `x`, from `axis` on, and they become one. `x` may be a
    pytree of arrays.
    """
    mask = _as_mask(mask)
    positions = _positions(mask if mask.ndim else mask.reshape(1))

    def select(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        start = axis + leaf.ndim if axis < 0 else axis
        covered = leaf.shape[start : start + mask.ndim]
        if start < 0 or covered != mask.shape:
            # As for `x[mask]`. In a trace, sizes that merely look different then get a guard.
            raise IndexError(
                f"compress got a mask of shape {mask.shape} for axis {axis} of shape {leaf.shape}."
            )
        flat = leaf.reshape(*leaf.shape[:start], mask.size, *leaf.shape[start + mask.ndim :])
        return take(flat, positions, start)

    return jax.tree.map(select, x)


def nonzero(x: Array) -> tuple[jax.Array, ...]:
    """As `jnp.nonzero`: for each axis, the indices of the elements that are not zero."""
    mask = _as_mask(x)
    if not mask.ndim:
        raise ShapeError("nonzero needs an array with at least one axis.")
    rest = jnp.asarray(_positions(mask), int)
    found = []
    for size in mask.shape[:0:-1]:
        divisor = jnp.maximum(jnp.asarray(size, rest.dtype), 1)
        found.append(lax.rem(rest, divisor))
        rest = lax.div(rest, divisor)
    return rest, *found[::-1]


def repeat(x: Array, counts: Array, max_total: Extent | None = None, axis: int = 0) -> jax.Array:
    """As `jnp.repeat(x, counts, axis)`, for counts that depend on data.

    Args:
        x: An array.
        counts: How often to repeat each element along `axis`, or one number for all.
        max_total: The most that they may add up to, which may be made from sizes. A call in which
            they add up to more, or one is negative, is refused. `ps.vmap` needs it.
        axis: The axis that grows.
    """
    x, trace = jnp.asarray(x), observer.current.get()
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"repeat got axis {axis} for an array of shape {x.shape}.")
    if isinstance(counts, list | tuple):
        counts = jnp.asarray(counts)
    elif isinstance(counts, np.ndarray):
        counts = counts.copy()  # JAX keeps a reference, and the caller may change it.
    if not jnp.issubdtype(jnp.result_type(counts), np.integer):
        raise ShapeError(f"repeat needs integer counts; got {jnp.result_type(counts)}.")
    length, axis = x.shape[axis], axis % x.ndim
    bound = "that fits in int32" if max_total is None else "of at most max_total"
    bad_counts = f"The counts of repeat must be 0 or more, with a sum {bound}."
    if trace is None:
        counts = np.broadcast_to(_concrete(counts), (length,))
        if counts.min(initial=0) < 0 or (max_total is not None and counts.sum() > max_total):
            raise ShapeError(bad_counts)
        return jnp.repeat(x, counts.astype(np.int32), axis)
    each = jnp.broadcast_to(arrays.as_index(jnp.asarray(counts)), (length,))
    # The same counts give the same size.
    identity = static_key(counts) if isinstance(counts, np.ndarray) else id(counts)
    if (key := (identity, str(length), str(max_total))) not in trace.counts:
        ends, most = jnp.cumsum(each), INT32_MAX - 1 if max_total is None else max_total
        # A sum that wraps around turns negative first.
        is_valid = ((each >= 0) & (ends >= 0) & (ends <= jnp.asarray(most))).all()
        require(is_valid, bad_counts)
        total = jnp.where(is_valid, each.sum(), 0).astype(np.int32)
        trace.counts[key] = (
            counts,
            size_from(trace, total, UNBOUNDED if max_total is None else most),
        )
    blank, numbers = (
        jnp.zeros(trace.counts[key][1], np.int32),
        lax.ScatterDimensionNumbers((), (0,), (0,)),
    )
    steps = lax.scatter_add(
        blank, jnp.cumsum(each)[:, None], jnp.ones_like(each), numbers, mode="drop"
    )
    return take(x, jnp.cumsum(steps), axis)  # type: ignore[no-any-return]


def differs_from_last(x: Array, equal_nan: bool = True) -> Array:
    """For each row, whether it is the first, or differs from the one before."""
    before = arrays.pad_axes(x, {0: (1, -1, 0)})
    differs = (x != before) & ~(jnp.isnan(x) & jnp.isnan(before) & equal_nan)
    return differs.any(range(1, x.ndim)) | (lax.iota(np.int32, x.shape[0]) == 0)


def unique(
    x: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """As `jnp.unique`: the sorted distinct values or slices, by default with one NaN."""
    x = jnp.asarray(x)
    flat = x.reshape(x.size) if axis is None else jnp.moveaxis(x, axis, 0)
    if jnp.iscomplexobj(x):  # As in JAX: NaNs with other parts would not sort side by side.
        flat = jnp.where(jnp.isnan(flat), jnp.asarray(np.nan, x.dtype), flat)
    keys = flat.reshape(flat.shape[0], math.prod(flat.shape[1:]))
    order = jnp.lexsort([keys[:, i] for i in reversed(range(keys.shape[1]))] or [keys.sum(1)])
    ordered = take(flat, order, 0)
    first = differs_from_last(ordered, equal_nan)
    starts = jnp.asarray(_positions(first), order.dtype)
    results = [jnp.moveaxis(take(ordered, starts, 0), 0, axis or 0)]
    if return_index:
        results.append(take(order, starts, 0))
    if return_inverse:
        groups = jnp.cumsum(first, dtype=order.dtype) - 1
        results.append(
            take(groups, jnp.argsort(order), 0).reshape(x.shape if axis is None else order.shape)
        )
    if return_counts:
        total = jnp.asarray(flat.shape[0], starts.dtype)
        results.append(arrays.pad_axes(starts, {0: (-1, 1, 0)}, total) - starts)
    return results[0] if len(results) == 1 else tuple(results)
