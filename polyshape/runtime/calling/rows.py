"""Calls whose rows are independent of each other, and so can be run a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.policies import NoBucket
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import names
from polyshape.runtime.executables.instance import Instance


def row_axis(spec: ArraySpec, name: str | None) -> int | None:
    return next((i for i, size in enumerate(spec.shape) if name in names(size)), None)


def rows_of(x: Any, axis: int | None, rows: range) -> Any:
    return x if axis is None else x[(*[slice(None)] * axis, slice(rows.start, rows.stop))]


def most_rows(package: Package, variant: Variant, sizes: Mapping[str, int]) -> int:
    """How many rows, fewer than those in `sizes`, a bucket can hold at the other sizes."""
    if variant.rows is None:
        return 0
    fits, fails = 0, sizes[variant.row_dim]
    while fails - fits > 1:
        middle = (fits + fails) // 2
        try:
            package.buckets({**sizes, variant.row_dim: middle})
            fits = middle
        except NoBucket:
            fails = middle
    return fits


def joined(variant: Variant, parts: Sequence[Sequence[Any]]) -> list[Any]:
    """The results of a call, from those of its consecutive rows."""
    results = []
    for spec, pieces in zip(variant.outputs, zip(*parts, strict=True), strict=True):
        axis = row_axis(spec, variant.rows) if len(pieces) > 1 else None
        results.append(pieces[0] if axis is None else np.concatenate(pieces, axis))
    return results


class Split(NamedTuple):
    """The decision to run a call `step` rows at a time: on `instance`, or in their own buckets."""

    variant: Variant
    sizes: Mapping[str, int]
    step: int
    instance: Instance | None = None

    @property
    def result(self) -> Tree:
        return self.variant.result_at(self.sizes)

    @property
    def bytes(self) -> int:
        return 0

    def pieces(
        self, package: Package, arrays: Sequence[Any]
    ) -> Iterator[tuple[dict[str, int], list[Any]]]:
        """The sizes and the arrays of each piece."""
        dim = self.variant.row_dim
        axes = [row_axis(spec, dim) for spec in package.signature.arrays.values()]
        fetched = [host.fetch(x) if hasattr(x, "shape") else x for x in arrays]
        for start in range(0, self.sizes[dim], self.step):
            rows = range(self.sizes[dim])[start : start + self.step]
            some = [rows_of(x, axis, rows) for x, axis in zip(fetched, axes, strict=True)]
            yield {**self.sizes, dim: len(rows)}, some
