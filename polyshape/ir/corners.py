"""Holds many arrays in little memory, where some are equal and some are corners of others.

`np.arange(5)` is a corner of `np.arange(8)`: it is its leading part along every axis.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Hashable

import numpy as np

from polyshape.bucketing import host
from polyshape.lowering.types import Array


def _bytes(x: Array) -> Array:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def same(a: Array, b: Array) -> bool:
    """Whether two arrays of one dtype are equal bit for bit, so that NaN is NaN and 0 is not -0."""
    if a is b or a.shape != b.shape:
        return a is b
    a, b = host.fetch(a), host.fetch(b)
    return a.tobytes() == b.tobytes() if a.size < 4096 else np.array_equal(_bytes(a), _bytes(b))


class Corners:
    """Owns copies of arrays. Given the largest first, it copies the least.

    Attributes:
        bytes: How much it has copied in all.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self._by_content: weakref.WeakValueDictionary[Hashable, Array]
        self._by_content = weakref.WeakValueDictionary()

    def holder(self, x: Array, likely: Array = None) -> Array:
        """An owned array of which `x` is a corner: `likely`, an equal one, or a new copy."""
        fits = likely is not None and all(map(int.__le__, x.shape, likely.shape))
        if fits and same(x, corner_of(likely, x.shape)):
            return likely
        key = x.dtype, x.shape, zlib.crc32(_bytes(x).data)
        found = self._by_content.get(key)
        if found is None or not same(x, found):
            self._by_content[key] = found = np.array(x)
            self.bytes += found.nbytes
        return found


def corner_of(holder: Array, shape: tuple[int, ...]) -> Array:
    return holder if holder.shape == shape else holder[host.corner(shape)]
