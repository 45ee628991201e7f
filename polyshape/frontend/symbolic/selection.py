"""Ops whose result has a size that depends on data.

The size is a fresh dimension, possibly 0, whose capacity is that of the input. Outside a trace,
on concrete arrays, they are their `jnp` counterparts.
"""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.rules.computed import define_size_p
from polyshape.frontend.symbolic import observer
from polyshape.inputs.statics import static_key
from polyshape.lowering.dims import Condition, var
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


def _define(variable: Extent, value: Array) -> None:
    forget_nested_traces()
    define_size_p.bind(value, variable=variable)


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
    """Where a vector of booleans is true."""
    trace = observer.current.get()
    if trace is None or not isinstance(mask, jax.core.Tracer):
        return np.flatnonzero(_concrete(mask))
    length = mask.shape[0]
    if type(length) is int and length == 0:
        return np.zeros(0, np.int32)
    # One mask gives one size, so that what it selects from different arrays can be combined.
    if id(mask) not in trace.counts:
        variable = trace.new_variable(length)
        _define(variable, mask.sum(dtype=np.int32) + 1)
        trace.counts[id(mask)] = mask, variable - 1
    slots = jnp.where(mask, jnp.cumsum(mask, dtype=np.int32) - 1, length)
    blank = jnp.zeros(trace.counts[id(mask)][1], np.int32)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    return lax.scatter(blank, slots[:, None], lax.iota(np.int32, length), numbers, mode="drop")


def _take(x: Array, positions: Array, axis: int) -> Array:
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
    positions = _positions(mask if mask.ndim == 1 else mask.reshape(mask.size))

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
        return _take(flat, positions, start)

    return jax.tree.map(select, x)


def nonzero(x: Array) -> tuple[jax.Array, ...]:
    """As `jnp.nonzero`: for each axis, the indices of the elements that are not zero."""
    mask = _as_mask(x)
    if not mask.ndim:
        raise ShapeError("nonzero needs an array with at least one axis.")
    grids = (lax.broadcasted_iota(int, mask.shape, axis) for axis in range(mask.ndim))
    return tuple(compress(mask, list(grids)))


def repeat(x: Array, counts: Array, max_total: Extent, axis: int = 0) -> jax.Array:
    """As `jnp.repeat(x, counts, axis)`, for counts that depend on data.

    Args:
        x: An array.
        counts: How often to repeat each element along `axis`, or one number for all.
        max_total: The most that they may add up to, which may be made from sizes. A call in which
            they add up to more, or one is negative, is refused.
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
    if trace is None:
        counts = np.broadcast_to(_concrete(counts), (length,))
        if counts.min(initial=0) < 0 or counts.sum() > max_total:
            raise ShapeError(
                f"The counts of repeat must be 0 or more, and add up to at most {max_total}."
            )
        return jnp.repeat(x, counts.astype(np.int32), axis)
    each = jnp.broadcast_to(arrays.as_index(jnp.asarray(counts)), (length,))
    # The same counts give the same size.
    identity = static_key(counts) if isinstance(counts, np.ndarray) else id(counts)
    if (key := (identity, str(length), str(max_total))) not in trace.counts:
        variable = trace.new_variable(max_total)
        ends = jnp.cumsum(each)
        # A sum that wraps around turns negative first. The value 0 is one that no size has.
        is_valid = ((each >= 0) & (ends >= 0) & (ends <= jnp.asarray(max_total))).all()
        _define(variable, jnp.where(is_valid, each.sum() + 1, 0).astype(np.int32))
        trace.require(Condition.of(var(str(variable)), ">=", 1), sys._getframe(1))
        trace.counts[key] = counts, variable - 1
    blank, numbers = (
        jnp.zeros(trace.counts[key][1], np.int32),
        lax.ScatterDimensionNumbers((), (0,), (0,)),
    )
    steps = lax.scatter_add(
        blank, jnp.cumsum(each)[:, None], jnp.ones_like(each), numbers, mode="drop"
    )
    return _take(x, jnp.cumsum(steps), axis)  # type: ignore[no-any-return]


def unique(
    x: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """As `jnp.unique` over all elements: the sorted distinct values, by default with one NaN."""
    x = jnp.asarray(x)
    flat = x.reshape(x.size)
    order = jnp.argsort(flat, stable=True)
    ordered = _take(flat, order, 0)
    before = arrays.pad_axes(ordered, {0: (1, -1, 0)})
    differs = (ordered != before) & ~(jnp.isnan(ordered) & jnp.isnan(before) & equal_nan)
    first = differs | (lax.iota(np.int32, flat.shape[0]) == 0)
    starts = jnp.asarray(_positions(first), order.dtype)
    results = [_take(ordered, starts, 0)]
    if return_index:
        results.append(_take(order, starts, 0))
    if return_inverse:
        groups = jnp.cumsum(first, dtype=order.dtype) - 1
        results.append(_take(groups, jnp.argsort(order), 0).reshape(x.shape))
    if return_counts:
        total = jnp.asarray(flat.shape[0], starts.dtype)
        results.append(arrays.pad_axes(starts, {0: (-1, 1, 0)}, total) - starts)
    return results[0] if len(results) == 1 else tuple(results)
