"""Pad, run and crop. Every call of a model or of a `ps.jit` function goes through here."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.ir.checks import raise_for
from polyshape.ir.package import Package
from polyshape.lowering import backend, compat
from polyshape.lowering.compat import is_debugging
from polyshape.lowering.dims import names
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.arrays.resizing import Resizer
from polyshape.runtime.executables.instance import Executable, Instance


class Launch:
    """All that is decided once for calls of one exact shape. Its answers never change.

    Args:
        instance: What runs them.
        sizes: The true size of each dimension.
        may_compile: Whether padding and cropping on an accelerator may.

    Attributes:
        vector: The true sizes, as the executable takes them.
        filled: The constants that a template takes for these sizes.
        result: The structure of the result.
        real: The number of elements in the dynamic arguments.
        padded: That number with the padding.
    """

    def __init__(
        self,
        package: Package,
        instance: Instance,
        sizes: Mapping[str, int],
        may_compile: bool = False,
    ) -> None:
        self._resizer = Resizer(may_compile)
        self.instance = instance
        self.variant = variant = instance.variant
        self.sizes = sizes
        self._vouched = package.vouched
        layout, capacities = instance.program.layout, instance.capacities
        self._values = values = variant.values(package.traced_sizes(sizes))
        variant.check_int32(values, sizes)
        buckets = {f"{name}'s bucket": capacities[name] for name in layout.padded}
        variant.check_int32(capacities, {**sizes, **buckets}, are_true=False)
        self.vector = np.array([values[name] for name in layout.padded], np.int32)
        self.result = variant.result_at(package.traced_sizes(sizes))
        self.filled = variant.filling(sizes).arrays
        self._ends: tuple[list[Any], list[Any]] | None = None
        self._is_placed = instance.is_placed

        shapes = [spec.at(sizes) for spec in package.signature.arrays.values()]
        self._corners = [*map(host.corner, (*shapes, *(x.shape for x in self.filled)))]
        self._pads = []
        self._full = []  # The dynamic arguments that need no padding.
        self.real = self.padded = 0
        for i, (spec, target) in enumerate(
            zip(layout.arguments[: len(shapes)], instance.targets, strict=False)
        ):
            if target != shapes[i]:
                fill = self._vouched.fills[i] if self._vouched.fills else None
                corner = host.short_corner(shapes[i], target)
                self._pads.append((i, target, spec.dtype, fill, corner))
            elif names(*spec.shape):
                self._full.append(i)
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
            and not variant.checks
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
        if on_device and compat.guards_transfers():
            with host.own_transfers():
                return self.run(executable, weights, arrays, on_device, keep_padding)
        for i, target, dtype, fill, corner in self._pads:
            x = arrays[i]
            if type(x) is np.ndarray and fill is None:
                arrays[i] = buffer = host.blank(target, dtype)
                buffer[corner] = x
            elif x.shape != target:
                arrays[i] = self._resizer.pad(x, target, dtype, fill)
        if on_device or self._is_placed:
            for i in self._full:  # XLA may read it after the caller has filled it again.
                if isinstance(arrays[i], np.ndarray):
                    arrays[i] = arrays[i].copy()
            arrays = self.instance.place(arrays)
        call = (
            functools.partial(backend.run, executable.call) if is_debugging() else executable.call
        )
        before, after = self._ends or self._place_own_inputs()
        outputs = call(*before, *weights, *arrays, *after)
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

    def _place_own_inputs(self) -> tuple[list[Any], list[Any]]:
        """The inputs before the weights and after the arguments, which are the same each time."""
        instance = self.instance
        vector = [instance.place_own(self.vector)] if instance.program.layout.padded else []
        targets = instance.targets[len(instance.targets) - len(self.filled) :]
        pairs = zip(self.filled, targets, strict=True)
        filled = [instance.place_own(host.pad(x, target, x.dtype)) for x, target in pairs]
        self._ends = [*vector, *instance.constants], filled
        return self._ends

    @property
    def bytes(self) -> int:
        """How much its own inputs hold."""
        pairs = zip(reversed(self.filled), reversed(self.instance.targets), strict=False)
        return sum(x.nbytes + x.itemsize * math.prod(target) for x, target in pairs)

    def pad_into(self, buffers: Sequence[Any], arrays: Sequence[Any]) -> None:
        """Pads into lanes of a ragged batch. Each buffer has a leading axis of lanes."""
        for buffer, corner, x in zip(buffers, self._corners, arrays, strict=True):
            buffer[corner] = x

    def crop(self, outputs: list[Any], on_device: bool) -> list[Any]:
        """The real part of an executable's outputs. NumPy ones may have a leading axis of lanes."""
        outputs, shapes = self._measured(outputs)
        if not on_device:
            return [host.crop(x, shape, False) for x, shape in zip(outputs, shapes, strict=True)]
        for i in self._dynamic:
            outputs[i] = self._resizer.crop(outputs[i], shapes[i])
        return outputs

    def check(self, more: Sequence[Any]) -> None:
        """Raises what a call would, given the outputs that follow its results."""
        if more:
            self._measured([*[None] * len(self.variant.outputs), *more])

    def _true_shapes(self, values: Mapping[str, int]) -> list[tuple[int, ...]]:
        return self._vouched.crop((spec.at(values) for spec in self.variant.outputs), self.sizes)

    def _measured(self, outputs: list[Any]) -> tuple[list[Any], list[tuple[int, ...]]]:
        """The results among the outputs, and their true shapes. It raises for a failed check."""
        count = len(self.variant.outputs)
        if self.variant.checks:
            raise_for(self.variant.checks, outputs[count])
            outputs = [*outputs[:count], *outputs[count + 1 :]]
        if self._shapes is not None:
            return outputs, self._shapes
        counts = (np.asarray(x).item() for x in outputs[count:])
        computed = dict(zip(self.variant.computed, counts, strict=True))
        for guard in self.variant.deferred:
            if not guard.condition.holds({**self.sizes, **computed}):
                found = [computed[name] - 1 for name in computed if name in guard.condition.names]
                if -1 in found:
                    raise ShapeError(
                        "The counts of repeat must be 0 or more, with a sum of at most max_total.",
                        Suggestion("give it a larger max_total, or clip the counts."),
                        location=guard.location,
                    )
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
