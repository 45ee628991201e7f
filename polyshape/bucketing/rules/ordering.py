"""Sorting and `top_k`: the padding gets a value that ranks last, and loses ties by position."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.reductions import initial_of, reduce_real
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Size
from polyshape.lowering.types import Array, DType


def _sorts_last(dtype: DType) -> Array:
    """XLA sorts in the total order, where the one NaN of a type without -0 is the least value."""
    if dtype.kind == "c":
        return complex(np.nan, np.nan)
    if arrays.holds(dtype, np.nan) and not _is_negative(np.array(np.nan).astype(dtype)):
        return np.nan
    return arrays.extreme(dtype, 1)


def _is_negative(nan: Array) -> bool:
    return bool(jnp.finfo(nan.dtype).min < 0 and nan.reshape(1).view(np.int8)[-1] < 0)


def _lowest_nan(dtype: DType) -> Array:
    """The NaN that comes before all else in the total order, or None if there is none."""
    if not jnp.issubdtype(dtype, jnp.floating) or not arrays.holds(dtype, np.nan):
        return None
    every_bit = np.full(dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(())
    nan = every_bit if np.isnan(every_bit) else np.array(np.nan).astype(dtype)
    return nan if _is_negative(nan) else None


@rule("sort")
def sort(site: Site, *operands: Operand, dimension: int, num_keys: int, **_: object) -> Any:
    if not operands[0].padded_axes([dimension]):
        return site.bind(*(x.data for x in operands))
    keys = [x.masked(_sorts_last(x.dtype), [dimension]) for x in operands[:num_keys]]
    return site.bind(*keys, *(x.data for x in operands[num_keys:]), is_stable=True)


def _top(site: Site, x: Operand, axis: int, k: Size, select: Callable[[Array], Any]) -> Any:
    """`select` of the data with padding that `top_k` takes last, and room for `k` along `axis`."""
    shape = list(x.data.shape)
    shape[axis] = arrays.at_least(shape[axis], site.capacity(k))
    data = arrays.fit(x.data, shape)
    if not site.is_padded(x.shape[axis], k):
        return select(data)
    # True sizes are kept for later ops, so they must not be computed inside a branch.
    size, count = site.value(x.shape[axis]), site.value(k)
    least, nan = arrays.extreme(x.dtype, -1), _lowest_nan(x.dtype)

    def real() -> Any:
        return lax.broadcasted_iota(np.int32, shape, axis) < size

    def in_total_order() -> Any:
        return select(arrays.where(real(), data, least if nan is None else nan))

    def in_any_order() -> Any:
        """XLA's kernel for a GPU compares with `>`, so one NaN spoils a row's results.

        The padding gets one only if it has to come after a real NaN that is among the results.
        """
        bits = lax.bitcast_convert_type(data, np.dtype(f"i{data.dtype.itemsize}"))
        above = (real() & ((data == data) | (bits >= 0))).sum(axis, np.int32, keepdims=True)
        fill = jnp.where(above < count, nan, np.array(least, x.dtype))
        values, indices = select(lax.select(real(), data, jnp.broadcast_to(fill, shape)))
        return [values, lax.min(indices, size - 1)]

    if nan is None:
        return in_total_order()
    return lax.platform_dependent(cpu=in_total_order, default=in_any_order)


@rule("top_k")
def top_k(site: Site, x: Operand, *, k: Size, axis: int, **params: Any) -> Any:
    stable = {"is_stable": True} if "is_stable" in params else {}
    return _top(site, x, axis, k, functools.partial(site.bind, **stable))


def _last_best(x: Operand, axis: int, is_max_k: bool) -> list[Array]:
    """XLA's `approx_top_k` for `k = 1`: it moves on to each element, unless it has a better one."""

    def combine(a: Array, i: Array, b: Array, j: Array) -> list[Array]:
        keep = a > b if is_max_k else a < b
        return [lax.select(keep, a, b), lax.select(keep, i, j)]

    index = x.like(lax.broadcasted_iota(np.int32, x.data.shape, axis))
    initial = initial_of("max" if is_max_k else "min", x.dtype), np.int32(-1)
    return [lax.expand_dims(y, [axis]) for y in reduce_real(combine, [x, index], initial, [axis])]


@rule("approx_top_k", limit="the reduced axis, with `aggregate_to_topk=False`")
def approx_top_k(
    site: Site, x: Operand, *, k: Size, reduction_dimension: int, is_max_k: bool, **params: Any
) -> Any:
    """Only a TPU approximates. But XLA's sort here is not stable, and could prefer the padding."""
    axis = reduction_dimension % x.ndim
    if not params["aggregate_to_topk"]:
        site.require_unpadded("reduced axis", x.shape[axis], k)
    if not site.is_padded(x.shape[axis], k):
        return site.bind(x.data)
    signed = x if arrays.holds(x.dtype, 0) else x.like(x.data.astype(np.float32))
    if k == 1:
        values, indices = _last_best(signed, axis, is_max_k)
        return values.astype(x.dtype), indices
    scores = signed if is_max_k else x.like(-signed.data)
    values, indices = _top(
        site, scores, axis, k, lambda data: list(lax.top_k(data, site.capacity(k), axis=axis))
    )
    values = values if is_max_k else -values
    if not isinstance(k, int):
        pairs = zip(_last_best(signed, axis, is_max_k), (values, indices), strict=True)
        values, indices = (jnp.where(site.value(k) == 1, *pair) for pair in pairs)
    return values.astype(x.dtype), indices
