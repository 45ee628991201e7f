"""Lays weights out in the order in which the product reads them.

A packed array has the shape of the plain one, with each matrix's elements in another order: panels
of 16 columns, each stored row after row, and then a narrower panel of the columns that are left.
The order is the same for every instruction set.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

PANEL = 16


class Form(NamedTuple):
    """How an array is read: as consecutive `depth` x `columns` matrices, or as their transposes."""

    depth: int
    columns: int
    is_transposed: bool


def pack(plain: Any, form: Form) -> Any:
    packed = np.empty(plain.shape, plain.dtype)
    for source, target in _pieces(plain, packed, form):
        target[...] = source
    return packed


def unpack(packed: Any, form: Form) -> Any:
    plain = np.empty(packed.shape, packed.dtype)
    for target, source in _pieces(plain, packed, form):
        target[...] = source
    return plain


def _pieces(plain: Any, packed: Any, form: Form) -> Iterator[tuple[Any, Any]]:
    """Views of the same elements in both arrays: the whole panels, then the rest."""
    depth, columns, is_transposed = form
    if is_transposed:
        matrices = plain.reshape(-1, columns, depth).swapaxes(1, 2)
    else:
        matrices = plain.reshape(-1, depth, columns)
    count, flat = len(matrices), packed.reshape(len(matrices), -1)
    panels, rest = divmod(columns, PANEL)
    whole = panels * PANEL
    yield (
        matrices[..., :whole].reshape(count, depth, panels, PANEL).swapaxes(1, 2),
        flat[:, : depth * whole].reshape(count, panels, depth, PANEL),
    )
    yield matrices[..., whole:], flat[:, depth * whole :].reshape(count, depth, rest)
