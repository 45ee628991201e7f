"""Ops that make or rearrange tensors. They also carry shape tensors and index ramps along."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyshape.lowering.dims import Size
from polyshape.lowering.program import Ramp, Value
from polyshape.lowering.rules.elementwise import ramp_of
from polyshape.lowering.rules.integers import foldable
from polyshape.lowering.site import OpSite, rule


def _numbers(value: Value) -> Any:
    """The shape of a `foldable` value, which holds only ints."""
    return value.dims


@rule("constant")
def constant(site: OpSite) -> list[Value]:
    (result,) = site.emit()
    if foldable(result):
        literal = site.attribute("value")
        elements = [int(literal[i]) for i in range(len(literal))]
        result.known = np.array(elements, object).reshape(_numbers(result))
    return [result]


def note_iota(site: OpSite, result: Value) -> list[Value]:
    axis, rank = site.scalar("iota_dimension"), len(result.dims)
    if result.element in ("i32", "i64"):
        result.ramps = (Ramp(0, tuple(int(i == axis) for i in range(rank))),)
        if foldable(result):
            result.known = np.indices(_numbers(result))[axis].astype(object)
    return [result]


def note_broadcast(x: Value, result: Value, axes: Sequence[int]) -> list[Value]:
    if x.known is not None and foldable(result):
        shape = [x.known.shape[axes.index(i)] if i in axes else 1 for i in range(len(result.dims))]
        aligned = x.known.transpose(np.argsort(axes).astype(int)).reshape(shape)
        result.known = np.broadcast_to(aligned, _numbers(result))
    ramp = ramp_of(x)
    # A symbolic axis of the operand may turn out to be 1 and be stretched, unless it is the same.
    if ramp is not None and all(
        d in (1, result.dims[a]) for d, a in zip(x.dims, axes, strict=True)
    ):
        steps: list[Size] = [0] * len(result.dims)
        for size, step, axis in zip(x.dims, ramp.steps, axes, strict=True):
            steps[axis] = 0 if size == 1 else step
        result.ramps = (Ramp(ramp.start, tuple(steps)),)
    return [result]


def note_reshape(x: Value, result: Value) -> list[Value]:
    if x.known is not None and foldable(result):
        result.known = x.known.reshape(_numbers(result))
    elif (ramp := ramp_of(x)) is not None:
        moving = [(d, step) for d, step in zip(x.dims, ramp.steps, strict=True) if d != 1]
        if [d for d, _ in moving] == [d for d in result.dims if d != 1]:
            steps = (step for _, step in moving)
            result.ramps = (
                Ramp(ramp.start, tuple(0 if d == 1 else next(steps) for d in result.dims)),
            )
    return [result]


@rule("iota")
def iota(site: OpSite) -> list[Value]:
    return note_iota(site, site.emit()[0])


@rule("broadcast_in_dim")
def broadcast_in_dim(site: OpSite, x: Value) -> list[Value]:
    axes = site.ints("broadcast_dimensions")
    rank = len(site.lifter.declared(site.op.result.type).shape or ())
    # Only a bounded axis may be dynamic here, and it comes from the operand.
    shape = [x.dims[axes.index(i)] if i in axes else -1 for i in range(rank)]
    return note_broadcast(x, site.emit([shape])[0], axes)


@rule("reshape")
def reshape(site: OpSite, x: Value) -> list[Value]:
    declared = site.lifter.declared(site.outputs[0].type)
    if not declared.dynamic:
        return note_reshape(x, site.emit(results=[Value(declared.shape, declared.element)])[0])
    # As for a broadcast: one bounded axis at most, which keeps its size.
    source = site.lifter.declared(site.op.operands[0].type).shape or ()
    carried = x.dims[source.index(-1)] if -1 in source else -1
    return note_reshape(x, site.emit([[carried] * len(declared.shape or ())])[0])


@rule("concatenate")
def concatenate(site: OpSite, *pieces: Value) -> list[Value]:
    axis = site.scalar("dimension")
    shape = list(pieces[0].dims)
    shape[axis] = sum(piece.dims[axis] for piece in pieces)
    (result,) = site.emit([shape])
    known = [piece.known for piece in pieces if piece.known is not None]
    if len(known) == len(pieces):
        result.known = np.concatenate(known, axis) if foldable(result) else None
    if axis == len(shape) - 1 and axis and all(piece.dims[axis] == 1 for piece in pieces):
        ramps = tuple(ramp for piece in pieces if (ramp := ramp_of(piece)) is not None)
        result.ramps = ramps if len(ramps) == len(pieces) else None
    return [result]


@rule("slice")
def slice_(site: OpSite, x: Value) -> list[Value]:
    windows = list(map(slice, *map(site.ints, ("start_indices", "limit_indices", "strides"))))
    (result,) = site.emit([[len(range(w.start, w.stop, w.step)) for w in windows]])
    if x.known is not None:
        index: Any = (*windows, ...)
        result.known = x.known[index]
    return [result]


@rule("reverse")
def reverse(site: OpSite, x: Value) -> list[Value]:
    (result,) = site.emit([x.dims])
    if (ramp := ramp_of(x)) is not None:
        start, steps = ramp.start, list(ramp.steps)
        for axis in site.ints("dimensions"):
            start, steps[axis] = start + steps[axis] * (x.dims[axis] - 1), -steps[axis]
        result.ramps = (Ramp(start, tuple(steps)),)
    return [result]


def padded_shape(site: OpSite, x: Value, *config: Sequence[Size]) -> list[Size]:
    return [
        size + low + high + interior * site.lifter.bounds.max(size - 1, 0)
        for size, low, high, interior in zip(x.dims, *config, strict=True)
    ]


PAD_ATTRIBUTES = ("edge_padding_low", "edge_padding_high", "interior_padding")


@rule("pad")
def pad(site: OpSite, x: Value, _: Value) -> list[Value]:
    return site.emit([padded_shape(site, x, *map(site.ints, PAD_ATTRIBUTES))])
