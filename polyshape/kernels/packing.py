"""Lays weights out in the order in which the product reads them.

A packed array has the shape of the plain one, with each matrix's elements in another order: panels
of 16 columns, each stored row after row, and then a narrower panel of the columns that are left.
The order is the same for every instruction set.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from polyshape.lowering.types import Array

PANEL = 16


class Form(NamedTuple):
    """How an array is read: as consecutive `depth` x `columns` matrices, or as their transposes."""

    depth: int
    columns: int
    is_transposed: bool


def pack(plain: Array, form: Form) -> Array:
    packed = np.empty(plain.shape, plain.dtype)
    for source, target in _pieces(plain, packed, form):
        target[...] = source
    return packed


def pack_traced(plain: Array, form: Form) -> Array:
    """`pack`, in JAX's ops."""
    pieces = [piece.reshape(len(piece), -1) for piece in _split(plain, form) if piece.size]
    return jnp.concatenate(pieces, 1).reshape(plain.shape)


def unpack(packed: Array, form: Form) -> Array:
    plain = np.empty(packed.shape, packed.dtype)
    for target, source in _pieces(plain, packed, form):
        target[...] = source
    return plain


def _split(plain: Array, form: Form) -> tuple[Array, Array]:
    """For each matrix, its whole panels and the rest, with their axes in the packed order."""
    depth, columns, is_transposed = form
    if is_transposed:
        matrices = plain.reshape(-1, columns, depth).swapaxes(1, 2)
    else:
        matrices = plain.reshape(-1, depth, columns)
    whole = columns - columns % PANEL
    panels = matrices[..., :whole].reshape(len(matrices), depth, whole // PANEL, PANEL)
    return panels.swapaxes(1, 2), matrices[..., whole:]


def _pieces(plain: Array, packed: Array, form: Form) -> Iterator[tuple[Array, Array]]:
    """Views of the same elements in both arrays."""
    panels, rest = _split(plain, form)
    flat = packed.reshape(len(panels), -1)
    yield panels, flat[:, : panels[0].size].reshape(panels.shape)
    yield rest, flat[:, panels[0].size :].reshape(rest.shape)
