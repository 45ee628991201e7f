"""All that is decided once per exact shape: the capacities, what to pad, and what to crop."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.lowering import backend
from polyshape.lowering.dims import INT32_MAX, evaluate, names
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes, past_int32
from polyshape.runtime.variant import Layout, Variant


def capacities_at(
    variant: Variant, layout: Layout, sizes: Mapping[str, int], buckets: Mapping[str, int]
) -> dict[str, int]:
    """Each variable's capacity: from its dimension's bucket if it is padded, else its value."""
    return {
        name: variable.at((buckets if name in layout.padded else sizes)[variable.dim])
        for name, variable in variant.variables.items()
    }


def check_int32(variant: Variant, values: Mapping[str, int], sizes: Mapping[str, int]) -> None:
    """Refuses sizes that would wrap around, before anything is allocated."""
    largest = dict(values)
    for name, limit in variant.computed.items():
        largest[name] = evaluate(limit, largest)
    for size in variant.int32_sizes:
        try:
            value = evaluate(size, largest)
        except ZeroDivisionError:
            raise ShapeError(f"The size {size} divides by zero at {format_sizes(sizes)}.") from None
        if abs(value) > INT32_MAX:
            raise past_int32(f"The size {size}", value, sizes, None)


class Plan:
    """How to run calls of one exact shape.

    Args:
        variant: The trace that applies.
        layout: That of the executable.
        sizes: The sizes of the dimensions.
        capacities: Those of the variables.
        shapes: The shapes of the arguments.
        key: Names the executable in the cache.
        fills: For each argument, a value that its padding must hold, or None.
        limits: For some outputs, a shape to crop to further, with None for a whole axis.
        targets: The shapes that the executable takes the arguments in, if not the layout's.
        place: Moves the padded arguments to the executable's devices.

    Attributes:
        real: The elements of the dynamic arguments.
        padded: Their elements with the padding.
        vector: The true sizes, as the executable takes them.
        leading: What it takes before the weights.
        corners: The index of each output's real part, if NumPy alone can crop them all.
    """

    def __init__(
        self,
        variant: Variant,
        layout: Layout,
        sizes: Mapping[str, int],
        capacities: Mapping[str, int],
        shapes: Sequence[tuple[int, ...]],
        key: Any,
        fills: Sequence[Any] = (),
        limits: Mapping[int, Sequence[int | None]] | None = None,
        targets: Sequence[tuple[int, ...]] | None = None,
        place: Callable[[list[Any]], list[Any]] | None = None,
    ) -> None:
        self.variant = variant
        self.key = key
        self.capacities = capacities
        self._place = place
        self._sizes = sizes
        self._limits = limits or {}
        self._values = values = variant.values(sizes)
        check_int32(variant, values, sizes)
        check_int32(
            variant,
            capacities,
            {**sizes, **{f"{n}'s bucket": capacities[n] for n in layout.padded}},
        )
        self.vector = np.array([values[n] for n in layout.padded], np.int32)
        self.leading = [self.vector] * bool(layout.padded)
        self._pads = []
        self.real = self.padded = 0
        specs = layout.inputs[len(layout.inputs) - len(shapes) :]
        self.targets = targets or [spec.at(capacities) for spec in specs]
        for i, (spec, shape, target) in enumerate(zip(specs, shapes, self.targets, strict=True)):
            if target != shape:
                self._pads.append((i, target, spec.dtype, fills[i] if fills else None))
            if target != shape or names(*spec.shape):
                self.real += math.prod(shape)
                self.padded += math.prod(target)
        self._shapes = None if variant.computed else self._true_shapes(values)
        plain = place is None and not any(is_key(spec.dtype) for spec in variant.outputs)
        self.corners = [*map(host.corner, self._shapes)] if plain and self._shapes else None
        self.dynamic = [
            i
            for i, spec in enumerate(variant.outputs)
            if i in self._limits or names(*spec.shape) or spec.shape != layout.outputs[i].shape
        ]

    def _true_shapes(self, values: Mapping[str, int]) -> list[tuple[int, ...]]:
        shapes = [spec.at(values) for spec in self.variant.outputs]
        for i, limit in self._limits.items():
            shapes[i] = tuple(
                d if cut is None else cut for d, cut in zip(shapes[i], limit, strict=True)
            )
        return shapes

    def execute(
        self, executable: Any, weights: Sequence[Any], arrays: list[Any]
    ) -> tuple[list[Any], list[tuple[int, ...]]]:
        """Pads and runs. Returns the outputs at capacity, and their true shapes."""
        for i, shape, dtype, fill in self._pads:
            if arrays[i].shape != shape:
                arrays[i] = host.pad(arrays[i], shape, dtype, fill)
        if self._place is not None:
            arrays = self._place(arrays)
        outputs = backend.run(executable, *self.leading, *weights, *arrays)
        if self._shapes is not None:
            return outputs, self._shapes
        count = len(self.variant.outputs)
        return outputs[:count], self.shapes(outputs[count:])

    def run(
        self, executable: Any, weights: Sequence[Any], arrays: list[Any], on_device: bool
    ) -> list[Any]:
        outputs, shapes = self.execute(executable, weights, arrays)
        if self.corners and not on_device:  # `host.crop`, with its questions answered in advance.
            return [np.asarray(x)[at].copy() for x, at in zip(outputs, self.corners)]  # noqa: B905
        for i in self.dynamic if on_device else range(len(outputs)):
            outputs[i] = host.crop(outputs[i], shapes[i], on_device)
        return outputs

    def shapes(self, counts: Sequence[Any]) -> list[tuple[int, ...]]:
        """The outputs' true shapes, given the value of each data-dependent variable."""
        if self._shapes is not None:
            return self._shapes
        computed = dict(zip(self.variant.computed, map(int, counts), strict=True))
        for guard in self.variant.deferred:
            if not guard.condition.holds({**self._sizes, **computed}):
                found = [computed[name] - 1 for name in computed if name in guard.condition.names]
                raise ShapeError(
                    f"The data gave a selection of {' and '.join(map(str, found))} elements, which "
                    f"an op that follows cannot take (it needs {guard.condition}).",
                    Suggestion("give reductions an initial= value, or select more elements."),
                    location=guard.location,
                )
        return self._true_shapes(self._values | computed)
