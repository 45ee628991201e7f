"""Linear algebra and FFTs. A padded matrix `A` becomes the block matrix `diag(A, I)`."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Shape, Size


def _block_identity(x: Operand) -> Any:
    rows, columns = (lax.broadcasted_iota(np.int32, x.data.shape, x.ndim - k) for k in (2, 1))
    return x.masked(rows == columns)


@rule("cholesky")
def cholesky(site: Site, x: Operand) -> Any:
    return site.bind(_block_identity(x))


@rule("lu")
def lu(site: Site, x: Operand) -> Any:
    # Off the square, a 1 would be picked as a pivot in place of a real row. A zero never is.
    return site.bind(_block_identity(x) if x.shape[-1] == x.shape[-2] else x.masked(0))


@rule("lu_pivots_to_permutation")
def pivots_to_permutation(site: Site, pivots: Operand, *, permutation_size: Size) -> Any:
    stay = lax.broadcasted_iota(pivots.dtype, pivots.data.shape, pivots.ndim - 1)
    size = arrays.at_least(site.capacity(permutation_size), stay.shape[-1])
    return site.bind(pivots.masked(stay), permutation_size=size)


@rule("triangular_solve")
def triangular_solve(site: Site, a: Operand, b: Operand, **_: Any) -> Any:
    # The triangle that is not read may hold anything, and the padding meets only zeros of `b`.
    return site.bind(_block_identity(a), b.masked(0))


def _over_batch(site: Site, operands: tuple[Operand, ...], batch_axes: int, what: str) -> Any:
    site.require_unpadded(what, *(size for x in operands for size in x.shape[batch_axes:]))
    # Iterative solvers may fail or stall on garbage.
    return site.bind(*(x.masked(0) for x in operands))


@rule(
    *"""
    eig eigh geqp3 geqrf hessenberg householder_product ormqr qr schur svd symmetric_product
    tridiagonal cholesky_update
    """.split(),
    limit="the matrix size",
)
def decomposition(site: Site, *operands: Operand, **_: Any) -> Any:
    return _over_batch(site, operands, operands[0].ndim - 2, "matrix size")


@rule("tridiagonal_solve", limit="the matrix size")
def tridiagonal_solve(site: Site, *operands: Operand, **_: Any) -> Any:
    return _over_batch(site, operands, operands[0].ndim - 1, "matrix size")


@rule("fft", limit="the transformed axes")
def fft(site: Site, x: Operand, *, fft_lengths: Shape, **_: Any) -> Any:
    if site.is_padded(*fft_lengths):
        site.refuse("needs a concrete length", *fft_lengths, strategy="traced")
    return _over_batch(site, (x,), x.ndim - len(fft_lengths), "transformed axes")
