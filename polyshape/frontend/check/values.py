"""The values of a trace, in a form that does not show how their elements were moved about.

JAX spells one movement in several ways, and takes shortcuts at a size of 1. So a reshape, a slice
or a broadcast is no op here: it only changes how the elements of another value are read.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from polyshape.lowering.types import Array

# A constant of up to this many elements is kept as numbers, and can be computed with.
SMALL = 4096


class Strided(NamedTuple):
    """Elements of the value whose number is `base`, read as NumPy reads a buffer."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def whole(base: int, shape: Sequence[int]) -> Strided:
        strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return Strided(base, tuple(shape), strides)

    @property
    def steps(self) -> tuple[tuple[int, int], ...]:
        """The size and the stride of each axis, but for those of size 1."""
        return tuple(pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1)

    def transposed(self, order: Sequence[int]) -> Strided:
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return Strided(self.base, shape, strides, self.offset)

    def broadcast(self, shape: Sequence[int], axes: Iterable[int]) -> Strided:
        strides = [0] * len(shape)
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = 0 if size == 1 else stride
        return Strided(self.base, tuple(shape), tuple(strides), self.offset)

    def sliced(self, windows: Sequence[range]) -> Strided:
        pairs = list(zip(windows, self.strides, strict=True))
        offset = self.offset + sum(window.start * stride for window, stride in pairs)
        strides = tuple(window.step * stride for window, stride in pairs)
        return Strided(self.base, tuple(map(len, windows)), strides, offset)

    def reshaped(self, shape: Sequence[int]) -> Strided | None:
        """None if that takes a copy."""
        steps, wide = self.steps, [axis for axis, size in enumerate(shape) if size != 1]
        if [size for size, _ in steps] == [shape[axis] for axis in wide]:
            strides = dict(zip(wide, (stride for _, stride in steps), strict=True))
            spread = tuple(strides.get(axis, 0) for axis in range(len(shape)))
            return Strided(self.base, tuple(shape), spread, self.offset)
        if not any(stride for _, stride in steps):
            return Strided(self.base, tuple(shape), (0,) * len(shape), self.offset)
        if steps == Strided.whole(self.base, self.shape).steps:
            return Strided.whole(self.base, shape)._replace(offset=self.offset)
        return None


class Known(NamedTuple):
    """A small value that does not depend on the arguments.

    It is not `exact` if it is a float that has been rounded to fewer bits than Python's. Python
    could then make another integer of it, so none is made.
    """

    array: Array
    exact: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape  # type: ignore[no-any-return]

    def transposed(self, order: Sequence[int]) -> Known:
        return Known(self.array.transpose(order), self.exact)

    def broadcast(self, shape: Sequence[int], axes: Iterable[int]) -> Known:
        sizes = dict(zip(axes, self.shape, strict=True))
        spread = self.array.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
        return Known(np.broadcast_to(spread, shape), self.exact)

    def sliced(self, windows: Sequence[range]) -> Known:
        return Known(self.array[np.ix_(*windows)] if windows else self.array, self.exact)

    def reshaped(self, shape: Sequence[int]) -> Known:
        return Known(self.array.reshape(shape), self.exact)


Value: TypeAlias = Strided | Known
