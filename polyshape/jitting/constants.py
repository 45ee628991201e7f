"""Copies the NumPy arrays that a jaxpr closes over.

A jaxpr refers to such an array and does not own it. `ps.jit` reads the jaxpr again for each new
bucket, when the array may have changed, while numbers that Python derived from it have not.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from polyshape.bucketing.rewriting import Rewriter
from polyshape.compiler.masking import LARGE_CONSTANT
from polyshape.lowering.types import Array, Jaxpr
from polyshape.runtime.arrays.weights import on_device


def with_own_constants(jaxpr: Jaxpr, place: Callable[[Array], Array] = on_device) -> Jaxpr:
    """`jaxpr`, out of reach of later changes to any array. `place` copies the large ones."""
    return _Copier(place).jaxpr(jaxpr)


class _Copier(Rewriter):
    def __init__(self, place: Callable[[Array], Array]) -> None:
        super().__init__()
        self._place = place
        self._copies: dict[int, Array] = {}

    def constant(self, value: Array) -> Array:
        if isinstance(value, np.ndarray) and id(value) not in self._copies:
            is_large = value.size >= LARGE_CONSTANT
            self._copies[id(value)] = self._place(value) if is_large else value.copy()
        return self._copies.get(id(value), value)
