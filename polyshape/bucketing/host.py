"""Pads arguments and crops results outside the executable.

Both happen in NumPy: `jnp.pad` or a `jnp` slice would itself compile once for each new size.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from polyshape.bucketing.arrays import is_key
from polyshape.lowering import compat
from polyshape.lowering.types import Array, DType, Sharding

# Makes the buffer that an argument is copied into. No result depends on what it holds.
blank: Callable[[Sequence[int], DType], Array] = np.zeros
_ALIGNMENT = 64


def aligned(shape: Sequence[int], dtype: DType) -> Array:
    """`blank`, for a large argument. It is not cleared, and XLA takes it without a copy."""
    room = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)


def own_transfers() -> contextlib.AbstractContextManager[object]:
    """Lifts `jax.transfer_guard`: to pad or crop a device array is not the user's transfer."""
    return jax.transfer_guard("allow") if compat.guards_transfers() else contextlib.nullcontext()


def fetch(x: Array) -> Array:
    """An array on the host. One that is spread over processes needs all of them to call this."""
    if getattr(x, "is_fully_addressable", True) or x.is_fully_replicated:
        return np.asarray(x)
    return multihost_utils.process_allgather(x, tiled=True)


@functools.lru_cache(maxsize=4096)
def corner(shape: tuple[int, ...]) -> Any:
    """The index of the leading corner of an array's last axes."""
    return (..., *map(slice, shape))


def short_corner(shape: tuple[int, ...], padded: tuple[int, ...]) -> Any:
    """`corner`, for an array of the shape `padded`, in the form that NumPy reads the fastest."""
    return slice(shape[0]) if shape and shape[1:] == padded[1:] else corner(shape)


def pad(x: Array, shape: Sequence[int], dtype: DType, fill: Array = None) -> Array:
    """`x` in the leading corner of an array of `shape`."""
    if type(x) is not np.ndarray and is_key(dtype):
        words = np.asarray(jax.random.key_data(x))
        padded = pad(words, (*shape, *words.shape[len(shape) :]), words.dtype)
        return jax.random.wrap_key_data(padded, impl=jax.random.key_impl(x))
    out = blank(shape, dtype) if fill is None else np.full(shape, fill, dtype)
    if type(x) is np.ndarray:
        out[corner(x.shape)] = x
        return out
    out[corner(x.shape)] = fetch(x)
    is_plain = not isinstance(x, jax.Array) or not (x.committed or x.weak_type)
    return out if is_plain else _placed_like(out, x)


def crop(x: Array, shape: Sequence[int], on_device: bool) -> Array:
    """The leading corner of `x`, as a `jax.Array` or a NumPy array."""
    if is_key(x.dtype):
        words = jax.random.key_data(x)
        words = crop(words, (*shape, *words.shape[len(shape) :]), True)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
    if on_device and x.shape == tuple(shape):
        return x
    values = fetch(x)[corner(tuple(shape))]
    if not on_device or x.dtype == jax.dtypes.float0:
        return values.copy()  # Writable, contiguous, and it does not keep the bucket alive.
    return _placed_like(values, x)


def sharding_for(x: jax.Array, shape: Sequence[int]) -> Sharding:
    """That of `x`. It is replicated instead if an array of this shape cannot be sharded so."""
    sharding: Sharding = x.sharding
    try:
        sharding.shard_shape(tuple(shape))
    except ValueError:
        return sharding.update(spec=jax.P()) if isinstance(sharding, jax.NamedSharding) else None
    return sharding


def _placed_like(values: Array, x: jax.Array) -> jax.Array:
    """`values` where `x` is, in the same kind of memory."""
    if x.sharding.num_devices == 1 and x.sharding.memory_kind == "device":
        return compat.to_device(values, x.weak_type, x)
    return jax.device_put(values, sharding_for(x, values.shape))  # type: ignore[no-any-return]
