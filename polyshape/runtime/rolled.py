"""Runs a stack of identical layers as calls of one executable, which holds a single layer.

XLA's CPU runtime loads, sets up and stores each op of an executable separately, so this one is
several times smaller and quicker to load. A loop inside it would copy each layer's weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polyshape.bucketing import host
from polyshape.inputs.signature import ArraySpec

if TYPE_CHECKING:
    from polyshape.runtime.program import Program

STEP_NUMBER = ArraySpec((), np.dtype(np.int32))


@dataclasses.dataclass(frozen=True)
class Rolled:
    """Attributes:
    step: From `(number, *inputs, *carried)` to `(*carried, *outputs)`.
    positions: For each step, which of the whole program's arguments are its inputs.
    """

    step: Program
    positions: Sequence[Sequence[int]]

    def caller(self, step: Callable[..., list[Any]], ports: Sequence[Any]) -> Any:
        """What to call in place of the whole program, given the step and what it takes."""
        carried = [(port.shape, port.dtype) for port in ports[1 + len(self.positions[0]) :]]
        steps = [(np.array(i, np.int32), row) for i, row in enumerate(self.positions)]

        def call(*arguments: Any) -> list[Any]:
            state = [host.blank(*kind) for kind in carried]
            for number, row in steps:
                state = step(number, *[arguments[i] for i in row], *state[: len(carried)])
            return state[len(carried) :]

        return call
