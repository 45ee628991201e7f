"""Reductions, cumulative ops and contractions: the padding gets the op's neutral value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.operand import Layout, Operand, common_layout
from polyshape.bucketing.site import Site, rule
from polyshape.bucketing.survey import leaves
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, product
from polyshape.lowering.types import Array, DType, Jaxpr

_AS_LOWERED: dict[str, tuple[Callable[..., Array], float]] = {
    "sum": (lax.add, 0),
    "prod": (lax.mul, 1),
    "max": (lax.max, -np.inf),
    "min": (lax.min, np.inf),
}


def neutral(primitive: str, dtype: DType) -> Array:
    """The value that a reduction ignores, from the ending of its primitive's name."""
    if primitive.endswith(("max", "logsumexp")):
        return arrays.extreme(dtype, -1)
    if primitive.endswith("min"):
        return arrays.extreme(dtype, 1)
    if primitive.endswith("and"):
        return np.array(-1).astype(dtype)
    return 1 if primitive.endswith("prod") else 0


def has_neutral(primitive: str, dtype: DType) -> bool:
    """Whether `neutral` leaves every value as it is.

    Among complex numbers, `(inf + 0j) * (1 + 0j)` has a NaN, and a maximum drops a NaN for whatever
    comes next. A float with no zero has no infinities either, and JAX starts its extremes at NaN.
    """
    return primitive.endswith("sum") if dtype.kind == "c" else arrays.holds(dtype, 0)


def reducer_of(primitive: str) -> Callable[..., Sequence[Array]]:
    op = _AS_LOWERED[primitive.rpartition("_")[2]][0]
    return lambda a, b: [op(a, b)]


def initial_of(primitive: str, dtype: DType) -> Array:
    """What JAX starts from, for a type that has no neutral value."""
    return np.array(_AS_LOWERED[primitive.rpartition("_")[2]][1]).astype(dtype)


def lacks_zero(*operands: Operand) -> bool:
    return not all(arrays.holds(x.dtype, 0) for x in operands)


def in_float32(site: Site, *operands: Operand) -> list[Operand]:
    """A contraction, with a zero to put in the padding. XLA widens such operands too."""

    def widened(a: Array, b: Array) -> Array:
        wide = np.float64 if np.float64 in (a.dtype, b.dtype) else np.float32
        params = site.eqn.params | {"preferred_element_type": np.dtype(wide)}
        result = site.eqn.primitive.bind(a.astype(wide), b.astype(wide), **params)
        return result.astype(site.avals[0].dtype)

    return site.inline(widened, *operands)


@rule(*(f"reduce_{op}" for op in "sum prod max min and or xor".split()), merged=True)
def reduction(site: Site, x: Operand, *, axes: Sequence[int], **_: object) -> Operand:
    layout = [order for axis, order in enumerate(x.layout) if axis not in axes]
    if x.padded_axes(axes) and not has_neutral(site.name, x.dtype):
        combine, initial = reducer_of(site.name), initial_of(site.name, x.dtype)
        return site.result(reduce_real(combine, [x], [initial], axes)[0], layout)
    return site.result(site.bind(x.masked(neutral(site.name, x.dtype), axes)), layout)


@rule("argmax", "argmin")
def arg_extreme(site: Site, x: Operand, *, axes: Sequence[int], index_dtype: DType) -> Array:
    # Ties go to the lowest index, and real elements come first.
    index = site.bind(x.masked(neutral(site.name, x.dtype), axes))
    info = jnp.iinfo(index_dtype)
    if not -INT32_MAX < info.min < 0 or not x.padded_axes(axes):
        return index
    # But the padding's indices may wrap around. They win only if all is tied, where 0 is right.
    fits = site.value(x.shape[axes[0]]) <= int(info.max) + 1
    return arrays.where((index.astype(np.int32) >= 0) | ~jnp.asarray(fits), index, 0)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def cumulative(site: Site, x: Operand, *, axis: int, reverse: bool) -> Array:
    if not reverse or not x.padded_axes([axis]):
        return site.bind(x.data)
    if has_neutral(site.name, x.dtype):
        return site.bind(x.masked(neutral(site.name, x.dtype), [axis]))
    # With the real elements at the far end, the padding is read last.
    extent = x.data.shape[axis]
    index, gap = lax.iota(np.int32, extent), arrays.as_index(extent - site.value(x.shape[axis]))
    return arrays.take(site.bind(arrays.take(x.data, axis, index - gap)), axis, index + gap)


def skipping_padding(
    combine: Callable[..., Sequence[Array]],
) -> Callable[[Sequence[Array], Sequence[Array]], tuple[Array, ...]]:
    """A reducer over `(is_real, *values)` that passes over what is not real."""

    def reducer(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        both = combine(*a[1:], *b[1:])
        picked = (
            lax.select(a[0], lax.select(b[0], z, x), y)
            for x, y, z in zip(a[1:], b[1:], both, strict=True)
        )
        return (a[0] | b[0], *picked)

    return reducer


def as_reducer(site: Site, jaxpr: Jaxpr) -> Callable[..., Sequence[Array]]:
    inner = [e.params for e in compat.open_jaxpr(jaxpr)[0].eqns]
    if any(isinstance(leaf, compat.DimExpr) for leaf in leaves(inner)):
        site.refuse("uses a size inside its reducer")
    return lambda *args: site.interpreter.call_nested(jaxpr, *args)


def reduce_real(
    combine: Callable[..., Sequence[Array]],
    operands: Sequence[Operand],
    initial: Sequence[Array],
    axes: Sequence[int],
) -> list[Array]:
    columns = (operands[0].real(axes), *(x.data for x in operands))
    # XLA turns the reduction of one element into a reshape, which leaves out the initial value.
    several = operands[0].extents.value(product(operands[0].shape[axis] for axis in axes)) != 1
    return list(lax.reduce(columns, (several, *initial), skipping_padding(combine), axes)[1:])


@rule("reduce")
def reduce(
    site: Site, *operands: Operand, jaxpr: Jaxpr, dimensions: Sequence[int], **_: object
) -> Any:
    count = len(operands) // 2
    combine = as_reducer(site, jaxpr)
    if not operands[0].padded_axes(dimensions):
        return site.bind(*(x.data for x in operands))
    return reduce_real(combine, operands[:count], [x.data for x in operands[count:]], dimensions)


@rule("dot_general", merged=True)
def dot_general(
    site: Site, a: Operand, b: Operand, *, dimension_numbers: lax.DotDimensionNumbers, **_: object
) -> Array:
    if lacks_zero(a, b):
        return in_float32(site, a, b)
    (sum_a, sum_b), (batch_a, batch_b) = dimension_numbers
    left, right = list(a.layout), list(b.layout)
    for i, j in zip((*sum_a, *batch_a), (*sum_b, *batch_b), strict=True):
        left[i] = right[j] = common_layout((left[i], right[j]))
    # Both sides: zero times garbage may be NaN.
    data = site.bind(_factor(a, left, sum_a), _factor(b, right, sum_b))
    layout = [left[i] for i in batch_a]
    layout += [order for i, order in enumerate(left) if i not in (*sum_a, *batch_a)]
    layout += [order for j, order in enumerate(right) if j not in (*sum_b, *batch_b)]
    return site.result(data, layout)


def _factor(x: Operand, layout: Sequence[Layout], summed: Sequence[int]) -> Array:
    """`x` in `layout`, with zeros in the padding that is summed.

    XLA turns some products with converted booleans into selections, which drop the NaNs under
    False. It does so only if the conversion comes last.
    """
    data = x.arranged(layout).masked(0, summed)
    return data.astype(bool).astype(x.dtype) if x.is_mask and x.padded_axes(summed) else data


@rule("ragged_dot_general")
def ragged_dot(
    site: Site,
    a: Operand,
    b: Operand,
    groups: Operand,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    **_: object,
) -> Array:
    (sum_a, sum_b), _batch = ragged_dot_dimension_numbers.dot_dimension_numbers
    across = (*sum_b, *ragged_dot_dimension_numbers.rhs_group_dimensions)
    return site.bind(a.masked(0, sum_a), b.masked(0, across), groups.masked(0))
