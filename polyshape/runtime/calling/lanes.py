"""Pads the arrays of some lanes, and runs one executable on them. `Launch.crop` gives the results.

A plain call is one lane, of a program with no axis for lanes. `map` fills all lanes of a batch. A
`Generator` fills some, and keeps its state on the device.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from polyshape.bucketing import host
from polyshape.lowering import backend
from polyshape.lowering.compat import is_debugging
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.executables.instance import Instance
from polyshape.runtime.executables.store import Store

# A launch, its arguments at their true shapes, and the lanes that they go to.
Lane: TypeAlias = tuple[Launch, list[Array], range]
ONLY = range(1)


def run(
    instance: Instance,
    store: Store,
    weights: Weights,
    lanes: Sequence[Lane],
    on_device: bool = False,
    kept: Mapping[int, Array] | None = None,
) -> list[Array]:
    """The executable's outputs. It may change the lists of arguments.

    Args:
        on_device: Whether it may return before the executable has read them.
        kept: By position, the arguments that are on the device already, for all lanes.
    """
    real = 0
    for launch, _, place in lanes:
        real += launch.real * len(place)
    executable = store.for_call(instance, real)
    if instance.program.layout.lanes is None:
        launch, arguments, _ = lanes[0]
        before, after = launch.pad(arguments, on_device)
    else:
        (before, arguments), after = _stacked(instance, lanes, kept or {}), []
    inputs = *before, *weights.taken_by(instance.variant, instance.uses_kernels), *arguments, *after
    return backend.run(executable.call, *inputs) if is_debugging() else executable.call(*inputs)


def _stacked(
    instance: Instance, lanes: Sequence[Lane], kept: Mapping[int, Array]
) -> tuple[list[Array], list[Array]]:
    """The vector of true sizes, if there is one, and the arguments, each with an axis of lanes."""
    layout = instance.program.layout
    stacks = [
        kept[i] if i in kept else host.blank(shape, spec.dtype)
        for i, (shape, spec) in enumerate(zip(instance.targets, layout.arguments, strict=True))
    ]
    # An idle lane needs sizes that the program takes, and nothing else.
    vectors = np.tile(lanes[0][0].vector, (instance.capacities[str(layout.lanes)], 1))
    live = np.zeros(len(vectors), bool)
    for launch, arrays, place in lanes:
        rows = slice(place.start, place.stop)
        vectors[rows], live[rows] = launch.vector, True
        for i, x in enumerate([*arrays, *launch.filled]):
            if i not in kept:
                stacks[i][rows][launch.corners[i]] = x
    if instance.program is instance.variant.program("stepping"):
        stacks[-1] = live
    return [vectors] if layout.padded else [], stacks
