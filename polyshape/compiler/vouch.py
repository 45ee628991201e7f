"""Dimensions whose padding the user vouches for with `pad_values`. Sampled, never proven."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing.policies import Policy
from polyshape.compiler.explore import MAX_TRACED_SIZES
from polyshape.frontend.function import Function
from polyshape.inputs import axes
from polyshape.inputs.dim import Dim
from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import Node, label
from polyshape.lowering.dims import Size, evaluate, names, var
from polyshape.lowering.errors import ExportError, ShapeError, SpecError, Suggestion


def read_fills(pad_values: Mapping[str, Any], call: Node, signature: Signature) -> list[Any]:
    """The padding value of each array argument, or None."""
    fills = dict.fromkeys(signature.arrays)
    for key, value in pad_values.items():
        selected = axes.select(call, (), key)
        paths = [p for path, node in selected for p, _ in node.walk(path) if p in fills]
        if not paths:
            raise SpecError(f"pad_values names {key!r}, which is not an array argument.")
        for path in paths:
            dtype = signature.arrays[path].dtype
            number = isinstance(value, bool | int | float | np.generic)
            with np.errstate(all="ignore"):
                if not number or (dtype.kind in "biu" and np.array(value).astype(dtype) != value):
                    raise SpecError(
                        f"The pad value of {label(path)} must be a {dtype}; got {value!r}."
                    )
            fills[path] = np.array(value).item()
    return list(fills.values())


def vouchable(
    signature: Signature, policies: Mapping[str, Policy], fills: Sequence[Any]
) -> dict[str, Dim]:
    """The dimensions all of whose arrays have a value, each with its buckets as its sizes."""
    found = {}
    for name, dim in signature.dims.items():
        users = [
            f
            for f, s in zip(fills, signature.arrays.values(), strict=True)
            if name in names(*s.shape)
        ]
        if not dim.bounded or any(fill is None for fill in users):
            continue
        buckets = itertools.islice(policies[name].between(dim.low, dim.high), MAX_TRACED_SIZES + 1)
        sizes = {bucket - bucket % dim.multiple_of for bucket in buckets}
        found[name] = dataclasses.replace(dim, sizes=sorted(sizes))
    return found


def samples(
    signature: Signature,
    policies: Mapping[str, Policy],
    vouched: Collection[str],
    example: Mapping[str, int],
) -> Iterator[dict[str, int]]:
    """Sizes at both ends and in the middle of each bucket, one dimension at a time."""
    for name in vouched:
        dim = signature.dims[name]
        first = dim.low
        for bucket in policies[name].between(dim.low, dim.high):
            inside = [size for size in dim.sizes if first <= size <= bucket] if dim.sizes else None
            span = inside or range(first + -first % dim.multiple_of, bucket + 1, dim.multiple_of)
            for size in dict.fromkeys([*span[:1], *span[len(span) // 2 :][:1], *span[-2:]]):
                with contextlib.suppress(ShapeError):
                    yield signature.check({**example, name: size})
            first = bucket + 1


def _formulas(name: str) -> Iterator[Size]:
    """How an output's size commonly follows an input's, up to a constant."""
    n = var(name)
    yield from (k * n for k in range(1, 65))
    yield from ((n + shift) // step for step in range(2, 33) for shift in range(step))
    yield n * n


def infer_crops(
    function: Function, vouched: Collection[str], points: Sequence[Mapping[str, int]]
) -> list[list[Size | None]]:
    """For each output axis that follows a vouched dimension, a formula that fits every sample."""

    def shapes_at(sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        specs = [spec.struct(sizes) for spec in function.specs]
        return [out.shape for out in jax.eval_shape(lambda *arrays: function(arrays)[1], *specs)]

    def formula(sizes: Sequence[int]) -> Size | None:
        if len(set(sizes)) == 1:
            return None
        for candidate in itertools.chain.from_iterable(map(_formulas, vouched)):
            offsets = {size - evaluate(candidate, p) for size, p in zip(sizes, points, strict=True)}
            if len(offsets) == 1:
                return candidate + offsets.pop()
        raise ExportError(
            f"Cannot tell how to crop a result: an axis has the sizes {list(sizes)[:12]} as "
            f"{' and '.join(vouched)} varies.",
            Suggestion("list the sizes with ps.Dim(sizes=...) in place of pad_values."),
        )

    crops = [
        [formula(sizes) for sizes in zip(*shapes, strict=True)]
        for shapes in zip(*map(shapes_at, points), strict=True)
    ]
    # A formula must not stand in for an axis that also follows another dimension.
    for name, dim in function.signature.dims.items():
        other = {**points[0], name: points[0][name] + dim.multiple_of}
        if name in vouched or not dim.admits(other[name]):
            continue
        if not all(constraint.holds(other) for constraint in function.signature.constraints):
            continue
        for crop, shape in zip(crops, shapes_at(other), strict=True):
            if any(
                s is not None and evaluate(s, other) != d for s, d in zip(crop, shape, strict=True)
            ):
                raise ExportError(
                    f"Cannot tell how to crop a result: an axis follows both {name} "
                    "and a vouched dimension.",
                    Suggestion("list the sizes with ps.Dim(sizes=...) in place of pad_values."),
                )
    return crops
