"""The order and the types of an executable's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from polyshape.inputs.signature import ArraySpec
from polyshape.lowering.dims import var

IS_LIVE = ArraySpec((), np.dtype(bool))
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Layout:
    """What an executable takes and returns. A padded variable's name stands for its capacity.

    It takes one int32 vector of true sizes, if any variable is padded, then the weights, then
    the arguments.

    Attributes:
        padded: The variables whose true sizes are in the vector.
        weights: The closed-over constants, then the arrays of `params`.
        arguments: The arrays of the call.
        outputs: The results, the code of any checks, and the value of each data-dependent variable.
        lanes: In a ragged batch, the variable that counts its lanes. The vector, the arguments
            and the outputs then have a leading axis of that size.
    """

    padded: tuple[str, ...]
    weights: tuple[ArraySpec, ...]
    arguments: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    lanes: str | None = None

    @property
    def vector(self) -> tuple[ArraySpec, ...]:
        """The vector of true sizes, or nothing."""
        if not self.padded:
            return ()
        lanes = () if self.lanes is None else (var(self.lanes),)
        return (ArraySpec((*lanes, len(self.padded)), np.dtype(np.int32)),)

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        return (*self.vector, *self.weights, *self.arguments)

    def split(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """One item for each input, as the vector, the weights and the arguments."""
        first, second = len(self.vector), len(self.vector) + len(self.weights)
        return inputs[:first], inputs[first:second], inputs[second:]

    def position(self, argument: int) -> int:
        """Where an argument is among the inputs."""
        return len(self.vector) + len(self.weights) + argument

    def batched(self, lanes: str) -> Layout:
        """The layout under `vmap`. All lanes share the weights."""

        def stacked(specs: Sequence[ArraySpec]) -> tuple[ArraySpec, ...]:
            return tuple(dataclasses.replace(s, shape=(var(lanes), *s.shape)) for s in specs)

        return Layout(
            self.padded, self.weights, stacked(self.arguments), stacked(self.outputs), lanes
        )
