"""Array helpers for mask rules. Extents may be JAX's symbolic dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.lowering.dims import INT32_MAX
from polyshape.lowering.types import Array, DType, Extent


def is_key(dtype: DType) -> bool:
    return not isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def is_differentiable(dtype: DType) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def at_least(a: Extent, b: Extent) -> Extent:
    return jax.core.max_dim(a, b)


def on_words(fn: Callable[..., Array], x: Array, *others: Array) -> Array:
    """Applies `fn` to arrays, or to the words of PRNG keys (which adds a last axis)."""
    if not is_key(x.dtype):
        return fn(x, *others)
    words = (None if a is None else jax.random.key_data(a) for a in (x, *others))
    return jax.random.wrap_key_data(fn(*words), impl=jax.random.key_impl(x))


def zeros(shape: Sequence[Extent], dtype: DType) -> Array:
    return jnp.zeros(tuple(shape), dtype)


def pad_axes(
    x: Array, config: dict[int, tuple[Extent, Extent, Extent]], fill: Array = None
) -> Array:
    """`lax.pad` along some axes. `fill` is a scalar, zero by default."""
    if all(amounts == (0, 0, 0) for amounts in config.values()):
        return x
    if is_key(x.dtype) and fill is not None:
        inside = pad_axes(lax.full(x.shape, True), config)
        return where(inside, pad_axes(x, config), fill)

    def pad(array: Array) -> Array:
        value = jnp.asarray(0 if fill is None else fill, array.dtype)
        return lax.pad(array, value, [config.get(i, (0, 0, 0)) for i in range(array.ndim)])

    return on_words(pad, x)


def fit(x: Array, shape: Sequence[Extent], fill: Array = None) -> Array:
    """Pads or cuts the end of each axis."""
    pairs = enumerate(zip(np.shape(x), shape, strict=True))
    config = {i: (0, want - have, 0) for i, (have, want) in pairs if have != want}
    return pad_axes(x, config, fill) if config else x


def fit_axis(x: Array, axis: int, extent: Extent) -> Array:
    return fit(x, (*x.shape[:axis], extent, *x.shape[axis + 1 :]))


def where(keep: Array, x: Array, other: Array) -> Array:
    """`lax.select`, with `other` a scalar or an array. Never a multiplication: garbage is NaN."""
    if not is_key(x.dtype):
        other = jnp.asarray(other, x.dtype)
    return lax.select(keep, x, other if other.shape == x.shape else lax.broadcast(other, x.shape))


def take(x: Array, axis: int, index: Array) -> Array:
    """`x` at a vector of positions along `axis`, clamped."""
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(i for i in range(x.ndim) if i != axis),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
    )
    sizes = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return lax.gather(x, lax.expand_dims(index, (1,)), numbers, sizes, mode="clip")


def as_index(index: Array) -> Array:
    """An index of any integer type as int32. One that is out of bounds stays so."""
    info = jnp.iinfo(index.dtype)
    if info.max > INT32_MAX:
        low, high = (np.array(v, index.dtype) for v in (max(info.min, -1), INT32_MAX))
        index = lax.clamp(low, index, high)
    return lax.convert_element_type(index, np.int32)


def clamped(index: Array, last: Array) -> Array:
    """From 0 to `last`. `lax.clamp` cannot be batched where only its upper end has lanes."""
    return lax.min(lax.max(index, np.int32(0)), last)


@functools.cache
def holds(dtype: DType, value: float) -> bool:
    """Whether a type has this value. Small floats may lack infinities, NaN, or even zero."""
    with np.errstate(invalid="ignore"):
        stored = np.array(value).astype(dtype).astype(np.complex128)
    return bool(np.array_equal(stored, value, equal_nan=True))


def extreme(dtype: DType, sign: int) -> Array:
    """The greatest (`sign` 1) or least (-1) value of a type."""
    if dtype == np.bool_:
        return sign > 0
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max if sign > 0 else jnp.iinfo(dtype).min, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return complex(sign * np.inf, sign * np.inf)
    if holds(dtype, np.inf):
        return sign * np.inf
    return jnp.finfo(dtype).max if sign > 0 else jnp.finfo(dtype).min
