"""Ops for variable and data-dependent sizes. All work on static shapes too."""

from polyshape.frontend.symbolic.selection import compress, nonzero, repeat, unique
from polyshape.ops.shapes import dimension_size, dynamic_shape, is_dynamic, top_k_mask
from polyshape.ops.twins import (
    associative_scan,
    convolve,
    digitize,
    interp,
    linspace,
    permutation,
    searchsorted,
)

__all__ = [
    "associative_scan",
    "compress",
    "convolve",
    "digitize",
    "dimension_size",
    "dynamic_shape",
    "interp",
    "is_dynamic",
    "linspace",
    "nonzero",
    "permutation",
    "repeat",
    "searchsorted",
    "top_k_mask",
    "unique",
]
