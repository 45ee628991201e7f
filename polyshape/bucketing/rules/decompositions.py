"""Matrix decompositions, whose signs must be those that the unpadded matrix would get.

A Householder reflection leaves rows and columns of zeros alone, and is not changed by them. So the
QR factors of a matrix that is padded with zeros hold the real ones in their leading corners.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.linalg import unless_padding_is_a_pivot
from polyshape.bucketing.site import Site, rule
from polyshape.lowering import compat
from polyshape.lowering.types import Array, DType, Equation, Extent

# An SVD whose static side is at most this long gets a branch for each size below that side.
MAX_BRANCHES = 16


def factor_qr(
    a: Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None
) -> list[Array]:
    """The primitive `qr`, without asking which side is longer, as JAX's lowering of it does."""
    *batch, rows, columns = a.shape
    inner = rows if full_matrices else jax.core.min_dim(rows, columns)
    order = []
    if pivoting:
        free = jnp.zeros((*batch, columns), np.int32)
        packed, places, taus = compat.geqp3(a, free, use_magma=use_magma)
        order.append(places - 1)
    else:
        packed, taus = compat.geqrf(a)
    q = lax.linalg.householder_product(arrays.fit(packed, (*batch, rows, inner)), taus)
    return [q, jnp.triu(arrays.fit(packed, (*batch, inner, columns))), *order]


@rule("qr")
def qr(site: Site, x: Operand, **params: Any) -> Any:
    if 0 in x.shape:
        return site.bind(x.data)
    results = factor_qr(x.masked(0), **params)
    return _with_real_pivots(site, x, results, results[2], 0) if params["pivoting"] else results


def _with_real_pivots(
    site: Site, x: Operand, results: list[Array], order: Array, first: int
) -> list[Array]:
    """Pivoting takes the first of equally long columns, so only a NaN makes it take the padding."""
    if not x.padded_axes([-1]):
        return results
    columns = site.value(x.shape[-1])
    return unless_padding_is_a_pivot(results, order, columns, columns, first)


@rule("geqrf", "geqp3")
def reflections(site: Site, x: Operand, *fixed: Operand, **_: object) -> Any:
    *results, taus = site.bind(x.masked(0), *(y.masked(0) for y in fixed))
    if x.padded_axes([-2]) and x.dtype.kind != "c":
        # The last row is not reflected, even if a NaN has spread to the padding below it.
        step = lax.broadcasted_iota(np.int32, taus.shape, taus.ndim - 1)
        taus = arrays.where(step < site.value(x.shape[-2] - 1), taus, 0)
    results.append(taus)
    return _with_real_pivots(site, x, results, results[1], 1) if fixed else results


@rule("householder_product")
def householder_product(site: Site, vectors: Operand, taus: Operand) -> Array:
    *batch, rows, columns = vectors.data.shape
    columns = jax.core.min_dim(rows, columns)
    count = jax.core.min_dim(columns, taus.data.shape[-1])
    return site.bind(
        arrays.fit(vectors.masked(0), (*batch, rows, columns)),
        arrays.fit(taus.masked(0), (*batch, count)),
    )


@rule("ormqr")
def ormqr(site: Site, vectors: Operand, taus: Operand, x: Operand, **_: object) -> Array:
    *batch, rows, columns = vectors.data.shape
    count = jax.core.min_dim(jax.core.min_dim(rows, columns), taus.data.shape[-1])
    return site.bind(vectors.masked(0), arrays.fit(taus.masked(0), (*batch, count)), x.masked(0))


def _crossover(side: int, dtype: DType, algorithm: Any) -> int:
    """The length of the other side from which LAPACK starts with a QR step, which changes signs."""
    if algorithm == lax.linalg.SvdAlgorithm.QR:
        return side * 8 // 5
    return side * 17 // 9 if dtype.kind == "c" else side * 11 // 6


def ask_which_side_is_longer(eqn: Equation) -> bool | None:
    """Called while tracing, where the question becomes a guard, if `svd` will need the answer."""
    rows, columns = sides = eqn.invars[0].aval.shape[-2:]
    static = [side for side in sides if not jax.export.is_symbolic_dim(side)]
    if eqn.params["compute_uv"] and len(static) == 1 and static[0] > MAX_BRANCHES:
        return bool(rows >= columns)
    return None


@rule(
    "svd",
    limit="singular vectors, if both sides are dynamic, or if the dynamic side is the shorter one "
    f"and the other is over {MAX_BRANCHES}: their signs would differ",
)
def svd(
    site: Site,
    x: Operand,
    *,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    **params: Any,
) -> Any:
    padded = x.padded_axes([-2, -1])
    if subset_by_index is not None:
        site.require_unpadded("matrix size", *x.shape[-2:])
    if not padded or not compute_uv:  # Zeros only add singular values of zero, which come last.
        return site.bind(x.masked(0))
    axis, is_rows = padded[0], padded[0] == x.ndim - 2
    size, side = x.shape[axis], x.shape[-1 if is_rows else -2]
    if not isinstance(side, int):
        site.refuse("would give other signs, with both sides dynamic", *x.shape[-2:])
    # From this size on, the padded side is the long one. LAPACK takes a square to be tall.
    long = side if is_rows else side + 1
    least = int(max(site.extents.capacities.bounds.range(size)[0], 0))
    if least < long and side > MAX_BRANCHES:
        site.refuse(f"would give other signs while its dynamic side is below {long}", size)

    # A size runs at the first of these extents that holds it, so LAPACK takes the same path.
    last_direct = _crossover(side, x.dtype, params["algorithm"]) - 1
    extents: list[Extent] = list(range(least, long))
    if last_direct >= max(least, long):
        extents.append(last_direct)
    capacity = x.data.shape[axis]
    if isinstance(capacity, int):
        extents = [extent for extent in extents if extent < capacity]
    index = (np.array(extents, np.int32) < site.value(size)).sum(dtype=np.int32)

    def at(extent: Extent, data: Array) -> list[Array]:
        results = zip(site.bind(arrays.fit_axis(data, axis, extent)), site.shapes, strict=True)
        return [arrays.fit(result, site.extents.shape(shape)) for result, shape in results]

    return lax.switch(index, [functools.partial(at, n) for n in (*extents, capacity)], x.masked(0))


@rule(
    *"cholesky_update hessenberg symmetric_product tridiagonal".split(),
    limit="the matrix size",
)
def over_batch(site: Site, *operands: Operand, **_: object) -> Any:
    batch = operands[0].ndim - 2
    site.require_unpadded("matrix size", *(size for x in operands for size in x.shape[batch:]))
    # Iterative solvers may fail or stall on garbage.
    return site.bind(*(x.masked(0) for x in operands))


rule(
    "eig",
    "eigh",
    "schur",
    limit="the matrix size: padding changes LAPACK's rounding, which decides the vectors' signs",
)(over_batch)
