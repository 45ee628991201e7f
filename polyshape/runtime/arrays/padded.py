"""`ps.Padded`: an array that stays on the device at its bucket's size."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import arrays, host
from polyshape.inputs.arguments import type_of
from polyshape.inputs.trees import Path, label
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array, Aval, DType
from polyshape.runtime.arrays import resizing
from polyshape.runtime.arrays.weights import on_device

# For the crops that belong to no model.
_TRIPS = resizing.Trips(may_compile=True)


class Padded:
    """An array whose real elements are the leading corner of `data`. The rest is garbage.

    `model.padded` returns these, and any model takes them. `np.asarray` gives the real elements.
    An index that only shortens axes, such as `cache[:, :-k]`, gives another that shares `data`.

    Args:
        data: The padded array.
        shape: The true size of each axis.
    """

    __slots__ = ("data", "shape")

    def __init__(self, data: Array, shape: Sequence[int]) -> None:
        if not isinstance(data, jax.Array | np.ndarray) or isinstance(data, jax.core.Tracer):
            raise ShapeError(f"Padded wraps a NumPy or JAX array; got a {type(data).__name__}.")
        try:
            self.shape = tuple(map(operator.index, shape))
        except TypeError:
            raise ShapeError(f"The true shape must be a tuple of ints; got {shape!r}.") from None
        if len(self.shape) != data.ndim or not all(
            0 <= size <= extent for size, extent in zip(self.shape, data.shape, strict=True)
        ):
            raise ShapeError(
                f"The true shape {self.shape} does not fit in the padded shape {data.shape}.",
                Suggestion("give one size per axis, each at most the padded one."),
            )
        self.data = data if isinstance(data, jax.Array) else on_device(data)

    @property
    def dtype(self) -> DType:
        """That of `data`."""
        return self.data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def capacity(self) -> tuple[int, ...]:
        """The padded shape."""
        return self.data.shape

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A Padded with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return iter(np.asarray(self))

    def __reversed__(self) -> Iterator[Array]:
        return reversed(np.asarray(self))

    def __contains__(self, value: object) -> bool:
        return value in np.asarray(self)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __complex__(self) -> complex:
        return complex(np.asarray(self))

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A Padded's real elements cannot be had without a copy.")
        return np.asarray(host.crop(self.data, self.shape, False), dtype)

    def __getitem__(self, index: Any) -> Any:
        """A `Padded` if the index only shortens axes; otherwise what NumPy gives."""
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        before, after = parts[:at], parts[at + 1 :]
        parts = [*before, *[slice(None)] * (self.ndim - len(before) - len(after)), *after]
        if len(parts) == self.ndim and all(isinstance(part, slice) for part in parts):
            kept = [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]
            if all(span == range(len(span)) for span in kept):
                return Padded(self.data, [*map(len, kept)])
        return np.asarray(self)[index]

    def __eq__(self, other: object) -> Array:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Array:
        return np.asarray(self) != other

    def block_until_ready(self) -> Padded:
        """Waits until `data` has been computed."""
        self.data.block_until_ready()
        return self

    def __repr__(self) -> str:
        return f"Padded({self.dtype}{list(self.shape)}, capacity={list(self.capacity)})"


def aval_of(x: Array, path: Path) -> Aval:
    """`type_of`, with a `Padded` at its true shape."""
    if not isinstance(x, Padded):
        return type_of(x, path)
    aval = type_of(x.data, path)
    return jax.core.ShapedArray(x.shape, aval.dtype, aval.weak_type)


def cropped(x: Array, trips: resizing.Trips = _TRIPS) -> Array:
    """A `Padded`'s real elements as a `jax.Array`; anything else as it is."""
    if not isinstance(x, Padded):
        return x
    with compat.top_level(), host.own_transfers():
        return trips.crop(x.data, x.shape)


def own_copy(x: Array, path: Path) -> Array:
    """An argument as it is now. A request may wait while its caller changes or donates an array."""
    if isinstance(x, Padded):
        return Padded(own_copy(x.data, path), x.shape)
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return x.copy() if isinstance(x, np.ndarray) else x
    if x.is_deleted():
        raise ShapeError(
            f"The argument {label(path)} has been deleted.",
            Suggestion("pass an array that has not been donated to another call."),
        )
    # JAX copies in the background, and `x` may share the memory of a NumPy array.
    with host.own_transfers():
        return jax.device_put(x, may_alias=False).block_until_ready()


def at_capacity(x: Array, shape: tuple[int, ...]) -> Array:
    """A `Padded`'s data in another bucket, without leaving the device."""
    if not isinstance(x, Padded):
        return x
    if x.capacity == shape:
        return x.data
    if x.data.sharding.num_devices > 1 or resizing.is_remote(x.data) or arrays.is_key(x.dtype):
        return resizing.resized(x.data, shape)
    # NumPy reaches a CPU's memory, and needs no compile.
    moved = host.pad(np.asarray(x.data)[host.corner(x.shape)], shape, x.dtype)
    return compat.to_device(moved, jax.typeof(x.data).weak_type, x.data)
