"""A padded array, its true shape, and where along each axis its real elements lie."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import Extents
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Array, DType


class Order(enum.Enum):
    LEADING = "the real elements come first"
    UNIFORM = "all elements are equal, padding included, so any order describes the axis"


# A shape in place of an order marks a *merged* axis: the flattening of padded axes of these sizes,
# with their padding left in between. Ops that ignore the order of an axis run on it as it is, so
# `(b, s, h) -> (b*s, h) -> dense -> (b, s, h')` moves no data.
Layout: TypeAlias = Order | Shape


class Operand:
    """A padded array, as a mask rule sees it.

    Attributes:
        data: The array, at capacity. What is not real is garbage.
        shape: The true shape.
        layout: One entry per axis.
        is_mask: Whether its elements are converted booleans.
        core: If it is another operand with equally many zeros before and after, that one.
    """

    __slots__ = ("_derived", "core", "data", "extents", "is_mask", "layout", "shape")

    def __init__(
        self, extents: Extents, data: Array, shape: Shape, layout: Sequence[Layout] | None = None
    ) -> None:
        self.extents = extents
        self.data = data
        self.shape = shape
        self.layout = (Order.LEADING,) * len(shape) if layout is None else tuple(layout)
        self.is_mask = False
        self.core: Operand | None = None
        self._derived: dict[Hashable, Array] = {}

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def like(self, data: Array) -> Operand:
        return Operand(self.extents, data, self.shape)

    def padded_axes(self, axes: Iterable[int] | None = None) -> list[int]:
        chosen = range(self.ndim) if axes is None else sorted(int(a) % self.ndim for a in axes)
        return [axis for axis in chosen if self.extents.is_padded(self.shape[axis])]

    def real(self, axes: Iterable[int] | None = None) -> Array:
        """True where the position along all of `axes` is real."""
        shape = self.data.shape
        masks = [
            lax.broadcast_in_dim(self._real_along(axis), shape, (axis,))
            for axis in self.padded_axes(axes)
        ]
        mask = masks[0] if masks else lax.full(shape, True)
        for other in masks[1:]:
            mask = lax.bitwise_and(mask, other)
        return mask

    def masked(self, fill: Array, axes: Iterable[int] | None = None) -> Array:
        """The data, with `fill` in the padding along `axes` (default: all)."""
        padded = self.padded_axes(axes)
        if not padded:
            return self.data
        if not isinstance(fill, int | float):
            return arrays.where(self.real(padded), self.data, fill)
        key = (fill, *padded)
        if key not in self._derived:
            self._derived[key] = arrays.where(self.real(padded), self.data, fill)
        return self._derived[key]

    def arranged(self, layout: Sequence[Layout]) -> Operand:
        """The same array in another layout: its own, or leading where it is not uniform."""
        layout = tuple(layout)
        if layout == self.layout:
            return self
        if layout not in self._derived:
            data = self.data
            for axis, (have, want) in enumerate(zip(self.layout, layout, strict=True)):
                if isinstance(have, tuple) and have != want:
                    data = regroup(self.extents, data, axis, have, (self.shape[axis],))
            self._derived[layout] = Operand(self.extents, data, self.shape, layout)
        arranged: Operand = self._derived[layout]
        return arranged

    def leading(self) -> Operand:
        """The same array with no merged axis."""
        return self.arranged([Order.LEADING if isinstance(o, tuple) else o for o in self.layout])

    def _real_along(self, axis: int) -> Array:
        layout = self.layout[axis]
        factors = layout if isinstance(layout, tuple) else (self.shape[axis],)
        grid = self.extents.shape(factors)
        mask = None
        for i, size in enumerate(factors):
            if self.extents.is_padded(size):
                real = lax.lt(lax.broadcasted_iota(np.int32, grid, i), self.extents.value(size))
                mask = real if mask is None else lax.bitwise_and(mask, real)
        assert mask is not None
        return lax.reshape(mask, (self.data.shape[axis],))


def common_layout(layouts: Iterable[Layout]) -> Layout:
    """The layout in which axes that an op pairs up can meet."""
    distinct = set(layouts) - {Order.UNIFORM}
    return distinct.pop() if len(distinct) == 1 else Order.LEADING if distinct else Order.UNIFORM


def flat_positions(extents: Extents, shape: Shape, dtype: DType = np.int32) -> Array:
    """For each element of a padded array, its row-major position in the true shape."""
    grid = extents.shape(shape)
    position = lax.broadcasted_iota(dtype, grid, 0)
    for axis, size in enumerate(shape[1:], 1):
        stride = lax.convert_element_type(extents.value(size), dtype)
        position = position * stride + lax.broadcasted_iota(dtype, grid, axis)
    return position


def regroup(extents: Extents, data: Array, axis: int, have: Shape, want: Shape) -> Array:
    """Reshapes an axis that flattens padded axes of sizes `have` to one that flattens `want`."""
    extent = math.prod(extents.shape(want))
    if not extents.is_padded(*have[1:], *want[1:]):  # The real elements come first in both.
        return arrays.fit_axis(data, axis, extent)
    rest = lax.reshape(flat_positions(extents, want or (1,)), (extent,))
    index: Array = 0
    stride = 1
    inner: Sequence[Size] = have[:0:-1] if extents.is_padded(*have[1:]) else ()
    for size in inner:
        divisor = lax.max(extents.value(size), np.int32(1))
        index, rest = index + lax.rem(rest, divisor) * stride, lax.div(rest, divisor)
        stride = stride * extents.capacity(size)
    return arrays.take(data, axis, index + rest * stride)
