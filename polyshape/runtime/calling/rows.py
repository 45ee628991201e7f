"""Calls whose rows are independent of each other, and so can be run a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyshape.bucketing import host
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import names
from polyshape.lowering.types import Array
from polyshape.runtime.calling.accounts import Bucket


def row_axis(spec: ArraySpec, name: str | None) -> int | None:
    return next((i for i, size in enumerate(spec.shape) if name in names(size)), None)


def rows_of(x: Array, axis: int | None, rows: range) -> Array:
    return x if axis is None else x[(*[slice(None)] * axis, slice(rows.start, rows.stop))]


def joined(variant: Variant, parts: Sequence[Sequence[Array]]) -> list[Array]:
    """The results of a call, from those of its consecutive rows."""
    results = []
    for spec, pieces in zip(variant.outputs, zip(*parts, strict=True), strict=True):
        axis = row_axis(spec, variant.rows) if len(pieces) > 1 else None
        results.append(pieces[0] if axis is None else np.concatenate(pieces, axis))
    return results


class Split(NamedTuple):
    """The decision to run a call `step` rows at a time: in `bucket`, or each piece in its own."""

    variant: Variant
    sizes: Mapping[str, int]
    step: int
    bucket: Bucket | None = None

    @property
    def result(self) -> Tree:
        return self.variant.result_at(self.sizes)

    @property
    def bytes(self) -> int:
        return 0

    def pieces(
        self, package: Package, arrays: Sequence[Array]
    ) -> Iterator[tuple[dict[str, int], list[Array]]]:
        """The sizes and the arrays of each piece."""
        dim = self.variant.row_dim
        axes = [row_axis(spec, dim) for spec in package.signature.arrays.values()]
        fetched = [host.fetch(x) if hasattr(x, "shape") else x for x in arrays]
        for start in range(0, self.sizes[dim], self.step):
            rows = range(self.sizes[dim])[start : start + self.step]
            some = [rows_of(x, axis, rows) for x, axis in zip(fetched, axes, strict=True)]
            yield {**self.sizes, dim: len(rows)}, some
