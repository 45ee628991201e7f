"""All that is decided once per exact shape: the capacities, what to pad, and what to crop."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import host
from polyshape.lowering.dims import INT32_MAX, evaluate, names
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes, past_int32
from polyshape.runtime.cache import Executables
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
        build: Makes the executable.
        fills: For each argument, a value that its padding must hold, or None.
        limits: For some outputs, a shape to crop to further, with None for a whole axis.
    """

    def __init__(
        self,
        variant: Variant,
        layout: Layout,
        sizes: Mapping[str, int],
        capacities: Mapping[str, int],
        shapes: Sequence[tuple[int, ...]],
        key: Any,
        build: Callable[[], Any],
        fills: Sequence[Any] = (),
        limits: Mapping[int, Sequence[int | None]] | None = None,
    ) -> None:
        self.variant = variant
        self.key = key
        self.build = build
        self._sizes = sizes
        self._limits = limits or {}
        self._values = values = variant.values(sizes)
        check_int32(variant, values, sizes)
        check_int32(
            variant,
            capacities,
            {**sizes, **{f"{n}'s bucket": capacities[n] for n in layout.padded}},
        )
        self._leading = [np.array([values[n] for n in layout.padded], np.int32)] * bool(
            layout.padded
        )
        self._pads = []
        self._real = self._padded = 0
        specs = layout.inputs[len(layout.inputs) - len(shapes) :]
        for i, (spec, shape) in enumerate(zip(specs, shapes, strict=True)):
            target = spec.at(capacities)
            if target != shape:
                self._pads.append((i, target, spec.dtype, fills[i] if fills else None))
            if target != shape or names(*spec.shape):
                self._real += math.prod(shape)
                self._padded += math.prod(target)
        self._shapes = None if variant.computed else self._true_shapes(values)
        self._dynamic = [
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

    def run(
        self, cache: Executables, weights: Sequence[Any], arrays: list[Any], on_device: bool
    ) -> list[Any]:
        executable = cache.for_call(self.key, self.build, self._real, self._padded)
        for i, shape, dtype, fill in self._pads:
            arrays[i] = host.pad(arrays[i], shape, dtype, fill)
        outputs = list(executable(*self._leading, *weights, *arrays))
        shapes = self._shapes
        if shapes is None:
            shapes = self._computed_shapes(outputs[len(self.variant.outputs) :])
            del outputs[len(shapes) :]
        for i in self._dynamic if on_device else range(len(outputs)):
            outputs[i] = host.crop(outputs[i], shapes[i], on_device)
        return outputs

    def _computed_shapes(self, counts: Sequence[jax.Array]) -> list[tuple[int, ...]]:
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
