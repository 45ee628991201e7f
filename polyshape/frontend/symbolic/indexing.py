"""The twins of indexing.

Slices and single positions give the ops that they give with ints. A mask or a slice that depends on
data, and a size among arrays of positions, become such arrays.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing.extents import from_jax
from polyshape.frontend.symbolic import observer, selection
from polyshape.frontend.symbolic.observer import Observer, Question, variables_of
from polyshape.frontend.symbolic.twins import Original, is_symbolic, stands_in
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.types import Array, Extent


def take(original: Original, x: Array, index: Any, **options: Any) -> Array:
    """`x[index]`. With ints, JAX makes slices where it can; with symbolic sizes, only gathers."""
    if any(map(_has_traced_end, index if isinstance(index, tuple) else [index])):
        return _cut(original, x, index if isinstance(index, tuple) else (index,), options)
    slices = (i for i in (index if isinstance(index, tuple) else [index]) if isinstance(i, slice))
    if (steps := [i.step for i in slices if i.step is not None]) and stands_in("step", *steps):
        return original(x, index, **options | {"strategy": compat.indexing_strategy("GATHER")})
    plain, watching = _plain_indices(x, index, options), observer.current.get()
    if plain is None or watching is None:
        return original(x, index, **options)
    along = [i for i in plain if i is not None]
    ends = (end for i in along for end in ((i.start, i.stop) if isinstance(i, slice) else (i,)))
    has_symbols = is_symbolic(*x.shape, *ends)
    if not has_symbols and not watching.mirrored:
        return original(x, index, **options)
    windows = [_window(i, size, watching) for i, size in zip(along, x.shape, strict=True)]
    picked = [axis for axis, i in enumerate(along) if not isinstance(i, slice)]
    if strided := [count for _, step, count in windows if abs(step) != 1]:
        if any(_is_traced(along[a]) or _misses(along[a], x.shape[a]) for a in picked):
            return original(x, index, **options)  # That is a gather with ints too.
        # If it may be empty, `lax.slice` gives its size in a form that hides that it is `n // 2`.
        may_vanish = any(is_symbolic(jax.core.min_dim(count, 1)) for count in strided)
        call = *x.shape, *(number for window in windows for number in window)
        if stands_in("strided", *call, if_symbolic=may_vanish):
            return original(x, index, **options | {"strategy": compat.indexing_strategy("GATHER")})
    return _sliced(x, plain, windows, picked) if has_symbols else original(x, index, **options)


def _has_traced_end(index: Any) -> bool:
    return isinstance(index, slice) and any(map(selection.is_integer, (index.start, index.stop)))


def _axes(indices: Sequence[Any], rank: int) -> Iterator[int]:
    """The first axis that each index takes."""
    axis = 0
    for index in indices:
        yield axis
        skipped = rank - sum(map(_axes_taken, indices)) if index is Ellipsis else 0
        axis += _axes_taken(index) + skipped


def _positions(index: slice, size: Extent) -> Array:
    """Those of a slice with a traced end, by Python's rules. Equal slices get one size."""
    watching, step = observer.current.get(), 1 if index.step is None else operator.index(index.step)
    assert watching is not None
    if step == 0:
        raise ValueError("slice step cannot be zero")
    length = jnp.asarray(size, np.int32)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def end(given: Any, default: Array) -> Array:
        if given is None:
            return default
        given = jnp.asarray(given)
        if jnp.iinfo(given.dtype).max > INT32_MAX:
            given = jnp.clip(given, -INT32_MAX if given.dtype.kind == "i" else 0, INT32_MAX)
        given = given.astype(np.int32)
        return jnp.clip(jnp.where(given < 0, given + length, given), low, high)

    first, last = (low, high) if step > 0 else (high, low)
    first, last = end(index.start, first), end(index.stop, last)
    ends = (id(x) if selection.is_data(x) else str(x) for x in (index.start, index.stop))
    if (key := (*ends, step, from_jax(size))) not in watching.counts:
        count = jnp.maximum(-((first - last) // step), 0).astype(np.int32)
        watching.counts[key] = index, selection.size_from(watching, count, -(-size // abs(step)))
    return first + step * lax.iota(np.int32, watching.counts[key][1])


def _cut(original: Original, x: Array, indices: Sequence[Any], options: Any) -> Array:
    """`x[indices]`, with each slice that has a traced end taken first."""
    for index, axis in zip(indices, [*_axes(indices, x.ndim)], strict=True):
        if _has_traced_end(index) and axis < x.ndim:
            x = selection.take(x, _positions(index, x.shape[axis]), axis)
    rest = tuple(slice(None) if _has_traced_end(index) else index for index in indices)
    return take(original, x, rest, **options)


def _as_grid(indices: Sequence[Any], shape: Sequence[Extent]) -> list[Any]:
    """For `x.at[indices]`: the slices from the first traced one to the last, as crossed arrays."""
    kinds = (slice, int, np.integer, compat.DimExpr)
    is_basic = (i is Ellipsis or isinstance(i, kinds) or selection.is_integer(i) for i in indices)
    picking = [
        k
        for k, i in enumerate(indices)
        if _has_traced_end(i) or not (isinstance(i, slice) or i is Ellipsis)
    ]
    span = range(picking[0], picking[-1] + 1)
    if not all(is_basic) or any(indices[k] is Ellipsis for k in span):
        return list(indices)
    changed, axes = list(indices), [*_axes(indices, len(shape))]
    sliced = [k for k in span if isinstance(indices[k], slice)]
    for place, k in enumerate(sliced):
        index, size = indices[k], shape[axes[k]]
        along = (
            _positions(index, size) if _has_traced_end(index) else lax.iota(np.int32, size)[index]
        )
        changed[k] = lax.expand_dims(along, [i for i in range(len(sliced)) if i != place])
    return changed


def _is_traced(index: Any) -> bool:
    return isinstance(index, jax.Array | np.ndarray)


def _is_size(x: Array) -> bool:
    return type(x) is int or isinstance(x, compat.DimExpr)


def _plain_indices(x: Array, index: Any, options: Mapping[str, Any]) -> list[Any] | None:
    """A slice or one position for each axis, and None for each new one, if that is all."""
    is_default = options.get("mode") in (None, "clip", "promise_in_bounds")
    is_default = is_default and options.get("normalize_indices", True)
    is_default = is_default and getattr(options.get("strategy"), "name", "AUTO") == "AUTO"
    is_sharded = isinstance(x, compat.ArrayImpl) and len(x.sharding.device_set) > 1
    if not is_default or is_sharded or options.get("out_sharding") is not None:
        return None

    def number(i: Any) -> Any:
        return int(i) if isinstance(i, np.integer) else i

    def is_plain(i: Any) -> bool:
        if isinstance(i, slice):
            is_step = i.step is None or (type(i.step) is int and i.step != 0)
            return is_step and all(end is None or _is_size(end) for end in (i.start, i.stop))
        if _is_traced(i):
            return not i.ndim and bool(jnp.issubdtype(i.dtype, np.integer))
        return i is None or i is Ellipsis or _is_size(i)

    given = [
        slice(*map(number, (i.start, i.stop, i.step))) if isinstance(i, slice) else number(i)
        for i in (index if isinstance(index, tuple) else (index,))
    ]
    dots = [position for position, i in enumerate(given) if i is Ellipsis]
    left = x.ndim - sum(i is not None and i is not Ellipsis for i in given)
    if not all(map(is_plain, given)) or len(dots) > 1 or left < 0:
        return None
    at = dots[0] if dots else len(given)
    return [*given[:at], *[slice(None)] * left, *given[at + 1 :]]


def _misses(index: Any, size: Extent) -> bool:
    return not -size <= index < size


def _window(index: Any, size: Extent, watching: Observer) -> tuple[Extent, int, Extent]:
    """The first position, the step and the count. A position that is out of range is clamped."""
    if isinstance(index, slice):
        first, step, count = compat.slice_window(index, size)
        return first, step, watching.scope.shortened(count, size - first) if step == 1 else count
    if not variables_of(size).isdisjoint(watching.computed):  # The program checks that it has one.
        return jnp.asarray(index), 1, 1
    if not size > 0:
        raise IndexError("index is out of bounds for an axis with size 0")
    if _is_traced(index):
        return index, 1, 1
    # With ints, an index that is out of range makes a dynamic slice, and under `vmap` a gather.
    beyond = Question(size, "<", -index) if index < 0 else Question(size, "<=", index)
    is_beyond = watching.ask(beyond, sys._getframe())
    if is_beyond is None:
        watching.note_shortcut(beyond)
    elif is_beyond:
        return jnp.asarray(index), 1, 1
    first = jax.core.max_dim(index + size, 0) if index < 0 else jax.core.min_dim(index, size - 1)
    return first, 1, 1


def _sliced(x: Array, plain: Sequence[Any], windows: Sequence[Any], picked: Sequence[int]) -> Array:
    firsts, steps, counts = zip(*windows, strict=True)
    pairs = zip(steps, counts, strict=True)
    spans = [0 if count == 0 else (count - 1) * abs(step) + 1 for step, count in pairs]
    backwards = [axis for axis, step in enumerate(steps) if step < 0]
    starts = [s - spans[axis] + 1 if axis in backwards else s for axis, s in enumerate(firsts)]
    if any(map(_is_traced, starts)):
        if len(starts) > 1:
            starts = [compat.cast_index(jnp.asarray(start), np.int32) for start in starts]
        x = lax.dynamic_slice(x, starts, counts)
    elif any(abs(step) != 1 for step in steps) or list(counts) != list(x.shape):
        limits = [start + span for start, span in zip(starts, spans, strict=True)]
        strides = None if all(abs(step) == 1 for step in steps) else [*map(abs, steps)]
        x = lax.slice(x, starts, limits, strides)
    if backwards:
        x = lax.rev(x, backwards)
    kept = [i for i in plain if i is None or isinstance(i, slice)]
    return lax.expand_dims(lax.squeeze(x, picked), [a for a, i in enumerate(kept) if i is None])


def _is_mask(x: Array) -> bool:
    return selection.is_data(x) and x.dtype == np.bool_ and x.ndim > 0


def _axes_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    return int(index.ndim) if getattr(index, "dtype", None) == np.bool_ else 1


def parse_indices(original: Original, indices: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX's own takes neither a size nor a traced mask. Both become arrays of positions."""
    if any(map(_has_traced_end, indices)):
        indices = tuple(_as_grid(indices, shape))
    if not any(isinstance(x, compat.DimExpr) or _is_mask(x) for x in indices):
        return original(indices, shape, *args, **kwargs)
    changed: list[Any] = []
    for index, axis in zip(indices, _axes(indices, len(shape)), strict=True):
        if _is_mask(index):
            if index.shape != shape[axis : axis + index.ndim]:
                raise IndexError(
                    f"A mask of shape {index.shape} does not fit axis {axis} of {shape}."
                )
            changed += selection.nonzero(index)
        else:
            changed.append(jnp.asarray(index) if isinstance(index, compat.DimExpr) else index)
    return original(tuple(changed), shape, *args, **kwargs)
