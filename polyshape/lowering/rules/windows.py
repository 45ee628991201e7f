"""Convolutions and windowed reductions."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering.dims import Size
from polyshape.lowering.program import (
    Value,
    array_attribute,
    padding_attribute,
)
from polyshape.lowering.site import OpSite, rule

_WINDOW = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")


def _pairs(flat: Sequence[Size]) -> list[tuple[Size, Size]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _window_counts(
    site: OpSite,
    shape: Sequence[Size],
    padding: Sequence[tuple[Size, Size]],
    *window: Sequence[Size],
) -> list[Size]:
    """How many windows fit along each axis; `window` is in the order of `_WINDOW`."""
    bounds = site.lifter.bounds
    counts = []
    for n, (low, high), size, stride, base, spread in zip(shape, padding, *window, strict=True):
        extent = bounds.max((n - 1) * base + 1, 0) + low + high
        span = bounds.max((size - 1) * spread + 1, 0)
        counts.append(bounds.max(bounds.simplified((extent - span) // stride) + 1, 0))
    return counts


@rule("convolution", "dynamic_conv")
def convolution(site: OpSite, x: Value, kernel: Value, amounts: Value | None = None) -> list[Value]:
    numbers = stablehlo.ConvDimensionNumbers(site.attribute("dimension_numbers"))
    ones = [1] * len(numbers.input_spatial_dimensions)
    padding = _pairs(
        site.ints("padding", [0, 0] * len(ones))
        if amounts is None
        else site.sizes(amounts, "padding")
    )
    counts = _window_counts(
        site,
        [x.dims[axis] for axis in numbers.input_spatial_dimensions],
        padding,
        [kernel.dims[axis] for axis in numbers.kernel_spatial_dimensions],
        *(site.ints(name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation")),
    )
    sizes = dict(zip(numbers.output_spatial_dimensions, counts, strict=True))
    groups = site.scalar("batch_group_count")
    sizes[numbers.output_batch_dimension] = x.dims[numbers.input_batch_dimension] // groups
    sizes[numbers.output_feature_dimension] = kernel.dims[numbers.kernel_output_feature_dimension]
    shapes = [[sizes[axis] for axis in sorted(sizes)]]
    if 0 in kernel.dims or 0 in x.dims:
        return [site.zeros(site.results(shapes)[0])]
    attributes = {"padding": padding_attribute(padding)}
    return site.emit(
        shapes, name="stablehlo.convolution", operands=[x, kernel], attributes=attributes
    )


@rule("reduce_window")
def reduce_window(site: OpSite, *operands: Value) -> list[Value]:
    shape = operands[0].dims
    padding = _pairs(site.ints("padding", [0, 0] * len(shape)))
    window = [site.ints(name, [1] * len(shape)) for name in _WINDOW]
    return site.emit([_window_counts(site, shape, padding, *window)] * (len(operands) // 2))


@rule("@stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(site: OpSite, *operands: Value) -> list[Value]:
    data, count = operands[:-5], (len(operands) - 5) // 2
    window = [site.sizes(value, "window") for value in operands[-5:-1]]
    padding = _pairs(site.sizes(operands[-1], "padding"))
    shapes = [_window_counts(site, data[0].dims, padding, *window)] * count
    reducer = site.lifter.symbols[site.attribute("called_computations")[0].value]
    source = reducer.regions[0].blocks[0]
    body = site.lifter.block(source, site.static_arguments(source), {})
    body.nodes[-1].name = "stablehlo.return"
    attributes = dict(zip(_WINDOW, map(array_attribute, window), strict=True))
    attributes["padding"] = padding_attribute(padding)
    name = "stablehlo.reduce_window"
    return site.emit(
        shapes, name=name, operands=data, regions=[body], attributes=attributes, inherits=False
    )
