"""Calls whose rows are independent of each other, and so can be run a few rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from polyshape.bucketing import arrays, host
from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.dims import names
from polyshape.lowering.types import Array
from polyshape.runtime.calling.accounts import Bucket


def row_axis(spec: ArraySpec, name: str | None) -> int | None:
    return next((i for i, size in enumerate(spec.shape) if name in names(size)), None)


def rows_of(x: Array, axis: int | None, rows: range) -> Array:
    return x if axis is None else x[(*[slice(None)] * axis, slice(rows.start, rows.stop))]


# On a device, the first row is a run-time value, so that a few programs serve any number of pieces.
_take = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=(2, 3))
_put = jax.jit(jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _with_room(x: Array, count: int, axis: int) -> Array:
    return compat.with_weak_type(arrays.fit_axis(x, axis, count), jax.typeof(x).weak_type)


def _rows_on_device(x: Array, axis: int | None, rows: range) -> Array:
    if not isinstance(x, jax.Array):
        return rows_of(x, axis, rows)
    with compat.no_mesh():  # Each piece's call may donate its arguments.
        return (
            jax.device_put(x, may_alias=False)
            if axis is None
            else _take(x, rows.start, len(rows), axis)
        )


def _concatenate(pieces: Sequence[Array], axis: int) -> Array:
    if not isinstance(pieces[0], jax.Array):
        return np.concatenate(pieces, axis)
    ends = np.cumsum([x.shape[axis] for x in pieces]).tolist()
    with compat.no_mesh():
        whole = _with_room(pieces[0], ends[-1], axis)
        for x, start in zip(pieces[1:], ends, strict=False):
            whole = _put(whole, x, start, axis)
    return whole


def joined(variant: Variant, parts: Sequence[Sequence[Array]]) -> list[Array]:
    """The results of a call, from those of its consecutive rows."""
    results = []
    for spec, pieces in zip(variant.outputs, zip(*parts, strict=True), strict=True):
        axis = row_axis(spec, variant.rows) if len(pieces) > 1 else None
        results.append(pieces[0] if axis is None else _concatenate(pieces, axis))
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
        self, package: Package, given: Sequence[Array], on_device: bool
    ) -> Iterator[tuple[dict[str, int], list[Array]]]:
        """The sizes and the arrays of each piece."""
        dim, take = self.variant.row_dim, _rows_on_device if on_device else rows_of
        axes = [row_axis(spec, dim) for spec in package.signature.arrays.values()]
        if not on_device:
            given = [host.fetch(x) if hasattr(x, "shape") else x for x in given]
        for start in range(0, self.sizes[dim], self.step):
            rows = range(self.sizes[dim])[start : start + self.step]
            some = [take(x, axis, rows) for x, axis in zip(given, axes, strict=True)]
            yield {**self.sizes, dim: len(rows)}, some
