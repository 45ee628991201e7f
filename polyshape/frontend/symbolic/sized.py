"""The twins of NumPy's functions whose results have a size that depends on data.

Each is the original unless that would need the values of a traced array.
"""

from __future__ import annotations

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.frontend.symbolic import selection
from polyshape.frontend.symbolic.selection import is_data
from polyshape.frontend.symbolic.twins import Original
from polyshape.lowering.types import Array, Extent

IN_NUMPY = """
    nonzero unique compress repeat bincount trim_zeros delete setdiff1d union1d setxor1d intersect1d
    arange
""".split()


def _is_unsized(options: Any, *given: Any) -> bool:
    return options.get("size") is None and any(map(is_data, given))


def nonzero(original: Original, a: Array, **options: Any) -> Any:
    return selection.nonzero(a) if _is_unsized(options, a) else original(a, **options)


def unique(
    original: Original,
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    **options: Any,
) -> Any:
    flags = return_index, return_inverse, return_counts
    if not _is_unsized(options, ar):
        return original(ar, *flags, axis, **options)
    return selection.unique(ar, *flags, axis, equal_nan=options.get("equal_nan", True))


def compress(
    original: Original, condition: Array, a: Array, axis: int | None = None, **options: Any
) -> Array:
    if not _is_unsized(options, condition) or condition.ndim != 1 or options.get("out") is not None:
        return original(condition, a, axis, **options)
    a, axis = (jnp.ravel(a), 0) if axis is None else (jnp.asarray(a), axis)
    length = a.shape[axis]
    beyond = condition.astype(bool) & (lax.iota(np.int32, condition.shape[0]) >= length)
    selection.require(~beyond.any(), "The condition of compress is true past the end of the array.")
    return selection.compress(arrays.fit(condition, (length,)), a, axis)


def repeat(
    original: Original, a: Array, repeats: Any, axis: int | None = None, **options: Any
) -> Array:
    if not is_data(repeats) or options.get("total_repeat_length") is not None:
        return original(a, repeats, axis, **options)
    a, axis = (jnp.ravel(a), 0) if axis is None else (a, axis)
    return selection.repeat(a, repeats, None, axis)


def bincount(
    original: Original, x: Array, weights: Array = None, minlength: Extent = 0, **options: Any
) -> Array:
    length = options.get("length")
    if length is None and is_data(x) and x.dtype.kind in "biu":
        highest = arrays.as_index(x.astype(np.uint8) if x.dtype == bool else x).max(initial=0)
        count = jnp.where(jnp.asarray(x.size) > 0, jnp.minimum(highest, 2**30) + 1, 0)
        length, minlength = jnp.maximum(count, minlength), 0
    return original(x, weights, minlength, **options | {"length": as_sizes(length)})


def trim_zeros(original: Original, filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    if not is_data(filt) or not {*trim.lower()} & {*"fb"}:
        return original(filt, trim, axis)
    every = range(filt.ndim)
    index = [slice(None)] * filt.ndim
    for each in every if axis is None else (every[a] for a in np.atleast_1d(axis)):
        kept = filt.any([other for other in every if other != each])
        position = lax.iota(np.int32, filt.shape[each])
        start = position.min(where=kept, initial=2**31 - 1) if "f" in trim.lower() else 0
        stop = position.max(where=kept, initial=-1) + 1 if "b" in trim.lower() else None
        index[each] = slice(start, stop)
    return filt[tuple(index)]


def delete(
    original: Original, arr: Array, obj: Any, axis: int | None = None, **options: Any
) -> Array:
    if not is_data(obj) or options.get("assume_unique_indices"):
        return original(arr, obj, axis, **options)
    arr, axis = (jnp.ravel(arr), 0) if axis is None else (jnp.asarray(arr), axis)
    if obj.dtype != bool:
        length = jnp.asarray(arr.shape[axis])
        is_inside = (arrays.as_index(obj) < length) & (obj.astype(np.int32) >= -length)
        selection.require(is_inside.all(), "An index of delete is out of bounds.")
        obj = jnp.zeros(arr.shape[axis], bool).at[obj].set(True)
    return selection.compress(~obj, arr, axis)


def _distinct(x: Array, assume_unique: bool) -> Array:
    return jnp.ravel(x) if assume_unique else jnp.unique(x)


def _is_in(x: Array, others: Array) -> Array:
    """By a binary search, where `jnp.isin` compares all pairs. NaN is in nothing."""
    dtype = jnp.result_type(x, others)
    ordered = jnp.sort(jnp.ravel(others).astype(dtype))
    at = jnp.searchsorted(ordered, x.astype(dtype))
    found = selection.take(ordered, at, 0)
    return (at < jnp.asarray(ordered.shape[0])) & (found == x)


def setdiff1d(
    original: Original, ar1: Array, ar2: Array, assume_unique: bool = False, **options: Any
) -> Array:
    if not _is_unsized(options, ar1, ar2):
        return original(ar1, ar2, assume_unique, **options)
    first = _distinct(ar1, assume_unique)
    return selection.compress(~_is_in(first, ar2), first)


def union1d(original: Original, ar1: Array, ar2: Array, **options: Any) -> Array:
    if not _is_unsized(options, ar1, ar2):
        return original(ar1, ar2, **options)
    return selection.unique(jnp.concatenate([jnp.ravel(ar1), jnp.ravel(ar2)]))


def setxor1d(
    original: Original, ar1: Array, ar2: Array, assume_unique: bool = False, **options: Any
) -> Array:
    if not _is_unsized(options, ar1, ar2):
        return original(ar1, ar2, assume_unique, **options)
    both = jnp.sort(jnp.concatenate([_distinct(x, assume_unique) for x in (ar1, ar2)]))
    is_new = selection.differs_from_last(both, equal_nan=False)
    return selection.compress(is_new & arrays.pad_axes(is_new, {0: (-1, 1, 0)}, True), both)


def intersect1d(
    original: Original,
    ar1: Array,
    ar2: Array,
    assume_unique: bool = False,
    return_indices: bool = False,
    **options: Any,
) -> Any:
    if not _is_unsized(options, ar1, ar2):
        return original(ar1, ar2, assume_unique, return_indices, **options)
    first, second = (jnp.ravel(x).astype(jnp.result_type(ar1, ar2)) for x in (ar1, ar2))
    order = jnp.argsort(first, stable=True)
    ordered = selection.take(first, order, 0)
    is_shared = selection.differs_from_last(ordered) & _is_in(ordered, second)
    values, in_first = selection.compress(is_shared, (ordered, order))
    if not return_indices:
        return values
    order = jnp.argsort(second, stable=True)
    at = jnp.searchsorted(selection.take(second, order, 0), values)
    return values, in_first, selection.take(order, at, 0)


def as_sizes(given: Any, may_be_negative: bool = False) -> Any:
    """A size or a shape, with a data-dependent size for each traced integer in it."""
    if isinstance(given, tuple | list):
        return (
            type(given)(as_sizes(x, may_be_negative) for x in given)
            if _has_integer(given)
            else given
        )
    if not selection.is_integer(given):
        return given
    if not may_be_negative:
        selection.require(given >= 0, "A traced integer that is used as a size is negative.")
    return selection.size_of(given)


def _has_integer(given: Any) -> bool:
    return (
        any(map(_has_integer, given))
        if isinstance(given, tuple | list)
        else selection.is_integer(given)
    )


def arange(
    original: Original, start: Any, stop: Any = None, step: Any = None, *args: Any, **options: Any
) -> Array:
    ends = (0, start) if stop is None else (start, stop)
    given = *ends, 1 if step is None else step
    if not _has_integer(given) or not all(
        jnp.issubdtype(jnp.result_type(x), np.integer) for x in given
    ):
        return original(start, stop, step, *args, **options)
    first, last, stride = map(_widest, given)
    selection.require(stride != 0, "The step of arange is 0.")
    is_plain = stop is None and step is None
    count = as_sizes(start if is_plain else _steps(first, last, stride), may_be_negative=True)
    dtype = (args[0] if args else options.get("dtype")) or jnp.result_type(*given)
    values = first + stride * lax.iota(first.dtype, count)
    return values.astype(jax.dtypes.canonicalize_dtype(dtype))


def _widest(x: Array) -> Array:
    wide = jnp.asarray(x).astype(int)
    if jnp.result_type(x) == jax.dtypes.canonicalize_dtype(np.uint64):
        selection.require(wide >= 0, f"An argument of arange does not fit in {wide.dtype}.")
    return wide


def _steps(first: Array, last: Array, stride: Array) -> Array:
    """The length of a range. The distance between its ends may fit only an unsigned type."""
    unsigned = jax.dtypes.canonicalize_dtype(np.uint64)
    low, high = jnp.where(stride > 0, first, last), jnp.where(stride > 0, last, first)
    count = (high - low - 1).astype(unsigned) // abs(stride).astype(unsigned) + 1
    return jnp.where(low < high, count, 0)


def segments(
    original: Original,
    data: Array,
    segment_ids: Array,
    num_segments: Any = None,
    *args: Any,
    **options: Any,
) -> Array:
    if num_segments is None and is_data(segment_ids):
        num_segments = segment_ids.max().astype(np.int32) + 1
    return original(data, segment_ids, as_sizes(num_segments), *args, **options)


# By module and function, the parameters that take a size or a shape.
TAKE_SIZES = {
    jnp: {
        **dict.fromkeys("zeros ones empty full broadcast_to".split(), "shape"),
        **dict.fromkeys(("eye", "tri"), "N M"),
        "identity": "n",
        "linspace": "num",
        "tile": "reps",
        "pad": "pad_width",
    },
    lax: {"top_k": "k", "iota": "size"},
    jax.nn: {"one_hot": "num_classes"},
    jax.random: dict.fromkeys("normal uniform bernoulli randint".split(), "shape"),
}


def taking_sizes(parameters: str, original: Original, *args: Any, **options: Any) -> Any:
    if not _has_integer((*args, *options.values())):
        return original(*args, **options)
    call = inspect.signature(original).bind(*args, **options)
    for name in call.arguments.keys() & parameters.split():
        call.arguments[name] = as_sizes(call.arguments[name])
    return original(*call.args, **call.kwargs)
