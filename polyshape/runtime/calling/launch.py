"""What is decided once for each exact shape: how to pad its arguments, and crop its results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.ir.checks import STOPPED, raise_for
from polyshape.ir.package import Package
from polyshape.ir.sizes import Guard
from polyshape.ir.wording import shown
from polyshape.lowering.dims import Condition, names
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.arrays.resizing import Resizer, Trips
from polyshape.runtime.calling.accounts import Bucket
from polyshape.runtime.executables.instance import Instance

# The kernels never read the padding of an argument this large, so clearing it would be a waste.
_LARGE = 1 << 15


class Miscounted(ShapeError):
    """A run's results are void: a count has failed `guard`, or is past its room if that is None.

    `counts` has those of the data-dependent variables that can be trusted.
    """

    counts: Mapping[str, int]
    guard: Guard | None

    @staticmethod
    def of(counts: Mapping[str, int], guard: Guard | None) -> Miscounted:
        if guard is None:
            made = Miscounted("A data-dependent size is past its room.")
        else:
            found = (
                str(value - 1) for name, value in counts.items() if name in guard.condition.names
            )
            made = Miscounted(
                f"The data gave a selection of {' and '.join(found)} elements, but this line was "
                f"traced for {Condition(shown(guard.condition.size, {}), guard.condition.op)}.",
                Suggestion(
                    "move any print or other effect after the selection, so that it may run again."
                ),
                location=guard.location,
            )
        made.counts, made.guard = counts, guard
        return made


class Launch:
    """Calls of one exact shape, in one bucket. Its answers never change.

    Args:
        instance: What runs them.
        sizes: The true size of each dimension.

    Attributes:
        vector: The true sizes, as the executable takes them.
        filled: The constants that a template takes for these sizes.
        result: The structure of the result.
        shapes: Those of the results, unless they depend on data.
        real: The number of elements in the dynamic arguments.
        corners: Where each argument and each of `filled` goes in its padded array.
    """

    def __init__(
        self, package: Package, instance: Instance, sizes: Mapping[str, int], trips: Trips
    ) -> None:
        self._resizer = Resizer(trips)
        self.instance = instance
        self.variant = variant = instance.variant
        self.sizes = sizes
        self.bucket = Bucket.of(instance.program, instance.capacities)
        self._vouched = package.vouched
        layout, capacities = instance.program.layout, instance.capacities
        self._traced_sizes = package.traced_sizes(sizes)
        self._values = values = variant.values(self._traced_sizes)
        variant.check_int32(values, sizes)
        padded = ((variant.variables[name], capacities[name]) for name in layout.padded)
        buckets = {f"{v.dim}'s bucket": v.size(capacity) for v, capacity in padded}
        variant.check_int32(capacities, {**sizes, **buckets}, are_true=False)
        self.vector = np.array([values[name] for name in layout.padded], np.int32)
        self.result = variant.result_at(self._traced_sizes)
        self.filled = variant.filling(sizes).arrays
        self._ends: tuple[list[Array], list[Array]] | None = None
        self._is_placed = instance.is_placed

        shapes = [spec.at(sizes) for spec in package.signature.arrays.values()]
        self.corners = [*map(host.corner, (*shapes, *(x.shape for x in self.filled)))]
        self._pads = []
        self._full = []  # The dynamic arguments that need no padding.
        self.real = sum(math.prod(shapes[i]) for i in package.signature.dynamic_positions)
        for i, (spec, target) in enumerate(
            zip(layout.arguments[: len(shapes)], instance.targets, strict=False)
        ):
            if target != shapes[i]:
                fill = self._vouched.fills[i] if self._vouched.fills else None
                corner = host.short_corner(shapes[i], target)
                is_large = instance.uses_kernels and math.prod(target) >= _LARGE
                self._pads.append((i, target, spec.dtype, fill, corner, is_large))
            elif names(*spec.shape):
                self._full.append(i)

        self._rooms = variant.largest(capacities)
        self.shapes = None if variant.computed else self._true_shapes(values)
        self._dynamic = [
            i
            for i, spec in enumerate(variant.outputs)
            if self._vouched.crops or names(*spec.shape) or spec.shape != layout.outputs[i].shape
        ]
        # Where NumPy alone can crop every result, the index for each.
        self._crops = None
        if (
            self.shapes
            and not package.partition
            and not variant.checks
            and not any(is_key(s.dtype) for s in variant.outputs)
        ):
            returned = (spec.at(capacities) for spec in layout.outputs)
            self._crops = [*enumerate(map(host.short_corner, self.shapes, returned))]

    def pad(self, arrays: list[Array], on_device: bool) -> tuple[list[Array], list[Array]]:
        """Pads the list in place, and returns the inputs before the weights and after the list."""
        for i, target, dtype, fill, corner, is_large in self._pads:
            x = arrays[i]
            if type(x) is np.ndarray and fill is None:
                arrays[i] = buffer = (host.aligned if is_large else host.blank)(target, dtype)
                buffer[corner] = x
            elif x.shape != target:
                arrays[i] = self._resizer.pad(x, target, dtype, fill)
        if on_device or self._is_placed:
            for i in self._full:  # XLA may read it after the caller has filled it again.
                if isinstance(arrays[i], np.ndarray):
                    arrays[i] = arrays[i].copy()
            arrays[:] = self.instance.place(arrays)
        return self._ends or self._place_own_inputs()

    def _place_own_inputs(self) -> tuple[list[Array], list[Array]]:
        """They are the same each time."""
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

    def crop(
        self, outputs: list[Array], on_device: bool, keep_padding: bool = False
    ) -> list[Array]:
        """The results among an executable's outputs, at their true shapes.

        They are `jax.Array`s if `on_device`, and else NumPy arrays. With `keep_padding`, those
        with a dynamic axis are `Padded`.
        """
        if self._crops and not on_device:
            for i, corner in self._crops:
                outputs[i] = np.asarray(outputs[i])[corner].copy()
            return outputs
        if not on_device:
            return self.crop_on_host(outputs)
        outputs, shapes = self._measured(outputs)
        for i in self._dynamic:
            outputs[i] = (Padded if keep_padding else self._resizer.crop)(outputs[i], shapes[i])
        return outputs

    def crop_on_host(self, outputs: list[Array]) -> list[Array]:
        """`crop` to NumPy arrays, for outputs that may have a leading axis of lanes."""
        outputs, shapes = self._measured(outputs)
        return [host.crop(x, shape, False) for x, shape in zip(outputs, shapes, strict=True)]

    def check(self, more: Sequence[Array]) -> None:
        """Raises what a call would, given the outputs that follow its results."""
        if more:
            self._measured([*[None] * len(self.variant.outputs), *more])

    def _true_shapes(self, values: Mapping[str, int]) -> list[tuple[int, ...]]:
        return self._vouched.crop((spec.at(values) for spec in self.variant.outputs), self.sizes)

    def counts(self, outputs: Sequence[Array]) -> dict[str, int]:
        """The value of each data-dependent variable, from an executable's outputs."""
        computed = self.variant.computed
        given = outputs[len(outputs) - len(computed) :]
        return {name: np.asarray(x).item() for name, x in zip(computed, given, strict=True)}

    def _measured(self, outputs: list[Array]) -> tuple[list[Array], list[tuple[int, ...]]]:
        """The results among the outputs, and their true shapes. It raises for a failed check."""
        variant, count, counts = self.variant, len(self.variant.outputs), self.counts(outputs)
        code = int(np.asarray(outputs[count]).max()) if variant.checks else STOPPED
        if code not in (0, STOPPED):  # It came first, so nothing before it was miscounted.
            raise_for(variant.checks, code)
        known: dict[str, int] = {}
        for name, value in counts.items():  # A count is right if all before it are.
            if value > self._rooms[name]:
                raise Miscounted.of(counts, None)
            known[name] = value
            for guard in variant.deferred:
                is_last = (
                    name in guard.condition.names
                    and guard.condition.names & counts.keys() <= known.keys()
                )
                if is_last and not guard.condition.holds({**self.sizes, **known}):
                    raise Miscounted.of(known, guard)
        if counts and (variant.intermediates or variant.deferred):
            variant.check_counts(self._traced_sizes, counts)
        return outputs[:count], self.shapes or self._true_shapes(self._values | counts)
