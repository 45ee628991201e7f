"""Pad, run and crop. Every call of a model or of a `ps.jit` function goes through here."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.ir.package import Package
from polyshape.lowering import backend
from polyshape.lowering.compat import is_debugging
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.runtime.instance import Executable, Instance
from polyshape.runtime.padded import Padded


class Launch:
    """All that is decided once for calls of one exact shape. It never changes.

    Args:
        instance: What runs them.
        sizes: The true size of each dimension.

    Attributes:
        vector: The true sizes, as the executable takes them.
        real: The number of elements in the dynamic arguments.
        padded: That number with the padding.
    """

    def __init__(self, package: Package, instance: Instance, sizes: Mapping[str, int]) -> None:
        self.instance = instance
        self.variant = variant = instance.variant
        self.sizes = sizes
        self._vouched = package.vouched
        layout, capacities = instance.program.layout, instance.capacities
        self._values = values = variant.values(package.traced_sizes(sizes))
        variant.check_int32(values, sizes)
        buckets = {f"{name}'s bucket": capacities[name] for name in layout.padded}
        variant.check_int32(capacities, {**sizes, **buckets})
        self.vector = np.array([values[name] for name in layout.padded], np.int32)
        self._leading = instance.constants
        if layout.padded:
            self._leading = (instance.place_vector(self.vector), *instance.constants)
        self._is_placed = instance.is_placed

        shapes = [spec.at(sizes) for spec in package.signature.arrays.values()]
        self._corners = [*map(host.corner, shapes)]
        self._pads = []
        self.real = self.padded = 0
        for i, (spec, target) in enumerate(zip(layout.arguments, instance.targets, strict=True)):
            if target != shapes[i]:
                fill = self._vouched.fills[i] if self._vouched.fills else None
                corner = host.short_corner(shapes[i], target)
                self._pads.append((i, target, spec.dtype, fill, corner))
            if target != shapes[i] or names(*spec.shape):
                self.real += math.prod(shapes[i])
                self.padded += math.prod(target)

        self._shapes = None if variant.computed else self._true_shapes(values)
        self._dynamic = [
            i
            for i, spec in enumerate(variant.outputs)
            if self._vouched.crops or names(*spec.shape) or spec.shape != layout.outputs[i].shape
        ]
        # Where NumPy alone can crop every result, the index for each.
        self._crops = None
        if (
            self._shapes
            and not package.partition
            and not any(is_key(s.dtype) for s in variant.outputs)
        ):
            returned = (spec.at(capacities) for spec in layout.outputs)
            self._crops = [*enumerate(map(host.short_corner, self._shapes, returned))]

    def run(
        self,
        executable: Executable,
        weights: Sequence[Any],
        arrays: list[Any],
        on_device: bool,
        keep_padding: bool = False,
    ) -> list[Any]:
        """Pads `arrays` in place, runs, and returns the results at their true shapes.

        They are `jax.Array`s if `on_device`, and else NumPy arrays. With `keep_padding`, those
        with a dynamic axis are `Padded`. Tiny calls spend their time here, hence few helpers.
        """
        for i, target, dtype, fill, corner in self._pads:
            x = arrays[i]
            if type(x) is np.ndarray and fill is None:
                arrays[i] = buffer = host.blank(target, dtype)
                buffer[corner] = x
            elif x.shape != target:
                arrays[i] = host.pad(x, target, dtype, fill)
        if on_device or self._is_placed:
            arrays = self.instance.place(arrays)
        call = (
            functools.partial(backend.run, executable.call) if is_debugging() else executable.call
        )
        outputs = call(*self._leading, *weights, *arrays)
        if self._crops and not on_device:
            for i, corner in self._crops:
                outputs[i] = np.asarray(outputs[i])[corner].copy()
            return outputs
        if not keep_padding:
            return self.crop(outputs, on_device)
        outputs, shapes = self._measured(outputs)
        for i in self._dynamic:
            outputs[i] = Padded(outputs[i], shapes[i])
        return outputs

    def pad_into(self, buffers: Sequence[Any], arrays: Sequence[Any]) -> None:
        """Pads into lanes of a ragged batch. Each buffer has a leading axis of lanes."""
        for buffer, corner, x in zip(buffers, self._corners, arrays, strict=True):
            buffer[corner] = x

    def crop(self, outputs: list[Any], on_device: bool) -> list[Any]:
        """The real part of an executable's outputs. NumPy ones may have a leading axis of lanes."""
        outputs, shapes = self._measured(outputs)
        for i in self._dynamic if on_device else range(len(outputs)):
            outputs[i] = host.crop(outputs[i], shapes[i], on_device)
        return outputs

    def _true_shapes(self, values: Mapping[str, int]) -> list[tuple[int, ...]]:
        return self._vouched.crop((spec.at(values) for spec in self.variant.outputs), self.sizes)

    def _measured(self, outputs: list[Any]) -> tuple[list[Any], list[tuple[int, ...]]]:
        """The results among the outputs, and their true shapes. The rest are computed sizes."""
        if self._shapes is not None:
            return outputs, self._shapes
        count = len(self.variant.outputs)
        counts = (np.asarray(x).item() for x in outputs[count:])
        computed = dict(zip(self.variant.computed, counts, strict=True))
        for guard in self.variant.deferred:
            if not guard.condition.holds({**self.sizes, **computed}):
                found = [computed[name] - 1 for name in computed if name in guard.condition.names]
                raise ShapeError(
                    f"The data gave a selection of {' and '.join(map(str, found))} elements, which "
                    f"an op that follows cannot take (it needs {guard.condition}).",
                    Suggestion("give reductions an initial= value, or select more elements."),
                    location=guard.location,
                )
        return outputs[:count], self._true_shapes(self._values | computed)


def run_lanes(
    executable: Executable, vectors: Any, weights: Sequence[Any], stacks: Sequence[Any]
) -> list[Any]:
    """Runs a ragged batch, given each lane's `vector`. The outputs are for `Launch.crop`."""
    leading = [vectors] if vectors.size else []
    return [*map(np.asarray, backend.run(executable.call, *leading, *weights, *stacks))]
