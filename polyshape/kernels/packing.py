"""Lays weights out in the order in which the product reads them.

A packed array has the shape of the plain one, with each matrix's elements in another order: panels
of 16 columns, each stored row after row, and then a narrower panel of the columns that are left.
The order is the same for every instruction set.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from polyshape.lowering.types import Array

PANEL = 16


class Form(NamedTuple):
    """How an array is read: as consecutive matrices of `depth` x `columns`.

    Each is stored in the shape `sizes`, and is read with those axes in the `order`.
    """

    depth: int
    columns: int
    sizes: tuple[int, ...]
    order: tuple[int, ...]


def pack(plain: Array, form: Form) -> Array:
    packed = np.empty(plain.shape, plain.dtype)
    for source, target in _pieces(_matrices(_bits(plain), form), _bits(packed)):
        target[...] = source
    return packed


def pack_traced(plain: Array, form: Form) -> Array:
    """`pack`, in JAX's ops."""
    pieces = [x.reshape(len(x), -1) for x in _split(_matrices(plain, form)) if x.size]
    return jnp.concatenate(pieces, 1).reshape(plain.shape)


def unpack(packed: Array, form: Form) -> Array:
    plain = np.empty(packed.shape, packed.dtype)
    target = _as_read(_bits(plain), form)
    matrices = np.empty((len(target), form.depth, form.columns), target.dtype)
    for piece, source in _pieces(matrices, _bits(packed)):
        piece[...] = source
    target[...] = matrices.reshape(target.shape)
    return plain


def _bits(x: Array) -> Array:
    """NumPy moves the elements of its own types faster."""
    return x.view(f"u{x.itemsize}")


def _as_read(plain: Array, form: Form) -> Array:
    return plain.reshape(-1, *form.sizes).transpose(0, *(1 + axis for axis in form.order))


def _matrices(plain: Array, form: Form) -> Array:
    return _as_read(plain, form).reshape(-1, form.depth, form.columns)


def _split(matrices: Array) -> tuple[Array, Array]:
    """For each matrix, its whole panels and the rest, with their axes in the packed order."""
    count, depth, columns = matrices.shape
    whole = columns - columns % PANEL
    panels = matrices[..., :whole].reshape(count, depth, whole // PANEL, PANEL)
    return panels.swapaxes(1, 2), matrices[..., whole:]


def _pieces(matrices: Array, packed: Array) -> list[Any]:
    """Views of the same elements in both arrays."""
    panels, rest = _split(matrices)
    flat = packed.reshape(len(panels), -1)
    return [
        (panels, flat[:, : panels[0].size].reshape(panels.shape)),
        (rest, flat[:, panels[0].size :].reshape(rest.shape)),
    ]
