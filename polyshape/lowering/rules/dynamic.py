"""Ops that take a shape as an operand, replaced by their static twins."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polyshape.lowering.dims import Size
from polyshape.lowering.program import Value, array_attribute
from polyshape.lowering.rules import equality, layout
from polyshape.lowering.site import OpSite, rule


@rule("get_dimension_size")
def get_dimension_size(site: OpSite, x: Value) -> list[Value]:
    size = x.dims[site.scalar("dimension")]
    return [site.constant(Value((), "i32", np.array(size, object)), size)]


@rule("set_dimension_size")
def set_dimension_size(site: OpSite, x: Value, size: Value) -> list[Value]:
    shape = list(x.dims)
    (shape[site.scalar("dimension")],) = site.sizes(size, "size")
    (result,) = site.results([shape])
    return [static_slice(site, x, result, [0] * len(shape), shape, [1] * len(shape))]


@rule("dynamic_broadcast_in_dim")
def dynamic_broadcast_in_dim(site: OpSite, x: Value, shape: Value) -> list[Value]:
    (result,) = site.emit(
        [site.sizes(shape, "output shape")],
        name="stablehlo.broadcast_in_dim",
        operands=[x],
        attributes={"known_expanding_dimensions": None, "known_nonexpanding_dimensions": None},
    )
    return layout.note_broadcast(x, result, site.ints("broadcast_dimensions"))


@rule("dynamic_reshape")
def dynamic_reshape(site: OpSite, x: Value, shape: Value) -> list[Value]:
    shapes = [site.sizes(shape, "output shape")]
    return layout.note_reshape(x, site.emit(shapes, name="stablehlo.reshape", operands=[x])[0])


@rule("dynamic_iota")
def dynamic_iota(site: OpSite, shape: Value) -> list[Value]:
    shapes = [site.sizes(shape, "output shape")]
    return layout.note_iota(site, site.emit(shapes, name="stablehlo.iota", operands=[])[0])


@rule("dynamic_pad")
def dynamic_pad(site: OpSite, x: Value, fill: Value, *amounts: Value) -> list[Value]:
    config = [site.sizes(amount, "padding") for amount in amounts]
    if all(size == 0 for sizes in config for size in sizes):
        return [x]
    attributes = dict(zip(layout.PAD_ATTRIBUTES, map(array_attribute, config), strict=True))
    shapes = [layout.padded_shape(site, x, *config)]
    return site.emit(shapes, name="stablehlo.pad", operands=[x, fill], attributes=attributes)


def static_slice(site: OpSite, x: Value, result: Value, *window: Sequence[Size]) -> Value:
    """Emits `x[starts:limits:strides]` into `result`."""
    starts, limits, strides = map(array_attribute, window)
    return site.build(
        "slice", [x], result, start_indices=starts, limit_indices=limits, strides=strides
    )


def _added_to_start(site: OpSite) -> Value:
    """For a slice whose limit is its start plus something, that something."""
    start, adder = site.op.operands[1], equality.producer(site.op.operands[2])
    if adder is not None and adder.name == "stablehlo.add":
        for i in (0, 1):
            if equality.are_equal(start, adder.operands[i], site.lifter.symbols):
                return site.env[adder.operands[1 - i]]
    raise site.error("its limit is neither a size nor its start plus a size")


@rule("real_dynamic_slice")
def real_dynamic_slice(
    site: OpSite, x: Value, start: Value, limit: Value, step: Value
) -> list[Value]:
    strides = list(site.sizes(step, "strides"))
    if start.known is not None and limit.known is not None:
        starts, limits = list(start.known.flat), list(limit.known.flat)
        shape = [(b - a + s - 1) // s for a, b, s in zip(starts, limits, strides, strict=True)]
        return [static_slice(site, x, site.results([shape])[0], starts, limits, strides)]

    width = _added_to_start(site)
    if any(stride != 1 for stride in strides):
        raise site.error("a start that is known only at run time needs strides of 1")
    sizes = site.sizes(width, "slice size")
    indices = []
    for axis in range(len(sizes)):
        entry = static_slice(site, start, Value((1,), start.element), [axis], [axis + 1], [1])
        indices.append(site.build("reshape", [entry], Value((), start.element)))
    return site.emit(
        [sizes],
        name="stablehlo.dynamic_slice",
        operands=[x, *indices],
        attributes={"slice_sizes": array_attribute(sizes)},
    )
