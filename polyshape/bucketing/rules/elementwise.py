"""Primitives that never read across an axis, so that garbage stays in the padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyshape.bucketing.operand import Layout, Operand, Order, common_layout
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.dims import Size
from polyshape.lowering.types import Array

ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt imag
    integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi
    name ne neg nextafter not one_minus_square or polynomial population_count pow real
    reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi xor zeros_like
    layout_constraint reshard sharding_constraint random_clone size_float
""".split()
# These iterate until every element has converged, which garbage might never do.
ITERATIVE = """
    igamma igammac igamma_grad_a polygamma random_gamma_grad regularized_incomplete_beta zeta
""".split()


@rule(*ELEMENTWISE, merged=True)
def elementwise(site: Site, *operands: Operand, **_: object) -> Operand:
    # An operand may be a scalar, or have axes of size 1, which broadcast.
    layout = [
        common_layout(x.layout[axis] for x in operands if x.ndim and x.shape[axis] == size)
        for axis, size in enumerate(site.shape)
    ]
    return site.result(site.bind(*(x.arranged(layout[: x.ndim]).data for x in operands)), layout)


@rule(*ITERATIVE)
def iterative(site: Site, *operands: Operand, **_: object) -> Any:
    return site.bind(*(x.masked(1) for x in operands))


@rule(
    *"""
    iota empty stack unstack bitcast_convert_type device_put optimization_barrier dce_sink
    threefry2x32 threefry4x32 philox2x32 philox4x32 random_seed random_wrap random_unwrap
    """.split()
)
def at_capacity(site: Site, *operands: Operand, **_: object) -> Any:
    return site.bind(*(x.data for x in operands))


@rule("dim_as_value")
def dim_as_value(site: Site, *, dim: Size) -> Array:
    return site.value(dim, site.avals[0].dtype)


@rule("broadcast_in_dim", merged=True)
def broadcast_in_dim(
    site: Site, x: Operand, *, broadcast_dimensions: Sequence[int], **_: object
) -> Operand:
    layout: list[Layout] = [Order.UNIFORM] * len(site.shape)
    for size, order, axis in zip(x.shape, x.layout, broadcast_dimensions, strict=True):
        if size != 1:
            layout[axis] = order
    return site.result(site.bind(x.data), layout)


@rule("transpose", merged=True)
def transpose(site: Site, x: Operand, *, permutation: Sequence[int]) -> Operand:
    return site.result(site.bind(x.data), [x.layout[axis] for axis in permutation])


@rule("squeeze", merged=True)
def squeeze(site: Site, x: Operand, *, dimensions: Sequence[int]) -> Operand:
    layout = [order for axis, order in enumerate(x.layout) if axis not in dimensions]
    return site.result(site.bind(x.data), layout)
