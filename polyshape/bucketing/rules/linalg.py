"""Linear systems. A padded matrix `A` becomes the block matrix `diag(A, I)`.

An infinity in `A` makes NaN of the zeros below it. Where elimination could bring that NaN back, as
a pivot or by substituting backwards, the matrix is `diag(I, A)`, so that `I` is done with first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Size
from polyshape.lowering.types import Array


def _block_identity(x: Operand) -> Array:
    rows, columns = (lax.broadcasted_iota(np.int32, x.data.shape, x.ndim - k) for k in (2, 1))
    return x.masked(rows == columns)


def _rolled(x: Array, shift: Array, *axes: int) -> Array:
    for axis in axes:
        extent = x.shape[axis]
        index = (lax.iota(np.int32, extent) - shift) % jnp.asarray(extent, np.int32)
        x = arrays.take(x, axis % x.ndim, index)
    return x


def _padding_of(site: Site, x: Operand) -> Array:
    """How many elements of the last axis are padding."""
    return arrays.as_index(x.data.shape[-1] - site.value(x.shape[-1]))


def unless_padding_is_a_pivot(
    results: Sequence[Array], pivots: Array, size: Array, steps: Array, first: int = 0
) -> list[Array]:
    """`results`, but NaN and no pivoting for a matrix whose first `steps` pivots leave its `size`.

    Zeros are never a pivot, but LAPACK may pick anything among NaN. `first` is its first index.
    """
    step = lax.broadcasted_iota(np.int32, pivots.shape, pivots.ndim - 1)
    sound = ~((pivots - first >= size) & (step < steps)).any(-1)

    def checked(y: Array) -> Array:
        is_index = jnp.issubdtype(y.dtype, jnp.integer)
        other = lax.broadcasted_iota(y.dtype, y.shape, y.ndim - 1) + first if is_index else np.nan
        return arrays.where(lax.broadcast_in_dim(sound, y.shape, range(sound.ndim)), y, other)

    return [checked(y) for y in results]


@rule("cholesky")
def cholesky(site: Site, x: Operand) -> Array:
    return site.bind(_block_identity(x))


@rule("lu")
def lu(site: Site, x: Operand) -> Any:
    if not x.padded_axes([-2]):
        return site.bind(x.masked(0))
    if x.shape[-1] != x.shape[-2]:  # There are no columns for `I`.
        results = site.bind(x.masked(0))
        rows, steps = site.value(x.shape[-2]), site.value(site.shapes[1][-1])
        return unless_padding_is_a_pivot(results, results[1], rows, steps)
    gap = _padding_of(site, x)
    factors, *orders = site.bind(_rolled(_block_identity(x), gap, -2, -1))
    return [_rolled(factors, -gap, -2, -1), *(_rolled(y, -gap, -1) - gap for y in orders)]


@rule("lu_pivots_to_permutation")
def pivots_to_permutation(site: Site, pivots: Operand, *, permutation_size: Size) -> Array:
    stay = lax.broadcasted_iota(pivots.dtype, pivots.data.shape, pivots.ndim - 1)
    size = arrays.at_least(site.capacity(permutation_size), stay.shape[-1])
    return site.bind(pivots.masked(stay), permutation_size=size)


@rule("triangular_solve", limit="the matrix size, in a dtype with no zero")
def triangular_solve(site: Site, a: Operand, b: Operand, **_: object) -> Array:
    if not arrays.holds(a.dtype, 0):
        site.require_unpadded("matrix size, in a dtype with no zero", a.shape[-1])
    # The triangle that is not read may hold anything, and the padding meets only zeros of `b`.
    return site.bind(_block_identity(a), b.masked(0))


@rule("tridiagonal_solve", limit="the matrix size, with `perturb_singular`")
def tridiagonal_solve(
    site: Site, below: Operand, diagonal: Operand, above: Operand, b: Operand, **params: Any
) -> Array:
    size = diagonal.shape[-1]
    if params.get("perturb_singular"):  # By an amount that follows from the largest element.
        site.require_unpadded("matrix size", size)
    if not site.is_padded(size):
        return site.bind(below.masked(0), diagonal.masked(1), above.masked(0), b.masked(0))
    # The first of `below` and the last of `above` lie outside the matrix, next to the padding.
    index = lax.broadcasted_iota(np.int32, above.data.shape, above.ndim - 1)
    bands = (
        arrays.where(index > 0, below.masked(0), 0),
        diagonal.masked(1),
        arrays.where(index < site.value(size - 1), above.masked(0), 0),
    )
    gap = _padding_of(site, diagonal)
    solution = site.bind(*(_rolled(x, gap, -1) for x in bands), _rolled(b.masked(0), gap, -2))
    return _rolled(solution, -gap, -2)
