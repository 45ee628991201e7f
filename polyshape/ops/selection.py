"""Ops whose result has a size that depends on data.

The size is a fresh dimension, possibly 0, whose capacity is that of the input. Outside a trace,
on concrete arrays, they are their `jnp` counterparts.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.rules.computed import define_size_p
from polyshape.frontend.symbolic import observer
from polyshape.lowering.errors import ExportError, ShapeError, Suggestion


class StaticSizeError(ExportError):
    """A data-dependent size under a transformation that needs static ones."""


def _positions(mask: Any) -> Any:
    """Where a vector of booleans is true."""
    trace = observer.current.get()
    if not isinstance(mask, jax.core.Tracer):
        return np.flatnonzero(mask)
    if trace is None:
        try:
            return np.flatnonzero(jax.extend.core.concrete_or_error(None, mask))
        except jax.errors.ConcretizationTypeError:
            raise StaticSizeError(
                "jax.jit and jax.vmap cannot express a size that depends on data.",
                Suggestion("use ps.jit or ps.export around the whole function."),
            ) from None
    length = mask.shape[0]
    # One mask gives one size, so that what it selects from different arrays can be combined.
    if id(mask) not in trace.counts:
        variable = trace.new_variable(length)
        define_size_p.bind(mask.sum(dtype=np.int32) + 1, variable=variable)
        trace.counts[id(mask)] = mask, variable - 1
    slots = jnp.where(mask, jnp.cumsum(mask, dtype=np.int32) - 1, length)
    blank = jnp.zeros(trace.counts[id(mask)][1], np.int32)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    return lax.scatter(blank, slots[:, None], lax.iota(np.int32, length), numbers, mode="drop")


def _take(x: Any, positions: Any, axis: int) -> Any:
    # One spare row keeps the gather valid when the source may be empty.
    return arrays.take(arrays.pad_axes(x, {axis: (0, 1, 0)}), axis, jnp.asarray(positions))


def _as_mask(mask: Any) -> Any:
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    return mask if mask.dtype == np.bool_ else mask != 0


def compress(mask: Any, x: Any, axis: int = 0) -> Any:
    """The elements of `x` where `mask` is true: `x[mask]`, along `axis`.

    `mask` has the shape of as many axes of `x`, from `axis` on, and they become one. `x` may be a
    pytree of arrays.
    """
    mask = _as_mask(mask)
    positions = _positions(mask if mask.ndim == 1 else mask.reshape(mask.size))

    def select(leaf: Any) -> Any:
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


def nonzero(x: Any) -> tuple[jax.Array, ...]:
    """As `jnp.nonzero`: for each axis, the indices of the elements that are not zero."""
    mask = _as_mask(x)
    if not mask.ndim:
        raise ShapeError("nonzero needs an array with at least one axis.")
    grids = (lax.broadcasted_iota(int, mask.shape, axis) for axis in range(mask.ndim))
    return tuple(compress(mask, list(grids)))


def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """As `jnp.unique` over all elements: the sorted distinct values, with NaNs as one."""
    x = jnp.asarray(x)
    flat = x.reshape(x.size)
    order = jnp.argsort(flat, stable=True)
    ordered = _take(flat, order, 0)
    before = arrays.pad_axes(ordered, {0: (1, -1, 0)})
    differs = (ordered != before) & ~(jnp.isnan(ordered) & jnp.isnan(before))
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
