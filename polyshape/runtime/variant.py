"""One trace of a function, as a call sees it: when it applies, and what goes in and comes out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.lowering.dims import Size, var
from polyshape.tracing.region import Guard, Variable

if TYPE_CHECKING:
    from polyshape.runtime.program import Program
    from polyshape.tracing.trace import Report


# For each leading axis of an array, the mesh axes that it is split over.
Spec: TypeAlias = tuple[tuple[str, ...], ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """What an executable takes and returns. A padded variable's name stands for its capacity.

    Attributes:
        padded: The variables whose true sizes are passed, as one int32 vector before `inputs`.
        inputs: The closed-over constants, the weights, and the arguments.
        outputs: The results, and then the value of each data-dependent variable.
        lanes: In a ragged batch, the variable that counts its requests. The sizes, the arguments
            and the outputs then have a leading axis of that size.
    """

    padded: tuple[str, ...]
    inputs: Sequence[ArraySpec]
    outputs: Sequence[ArraySpec]
    lanes: str | None = None

    def batched(self, lanes: str, shared: int) -> Layout:
        """The layout under `vmap`, where the first `shared` inputs are the same for all lanes."""

        def stacked(specs: Sequence[ArraySpec]) -> list[ArraySpec]:
            return [dataclasses.replace(s, shape=(var(lanes), *s.shape)) for s in specs]

        inputs = [*self.inputs[:shared], *stacked(self.inputs[shared:])]
        return Layout(self.padded, inputs, stacked(self.outputs), lanes)

    @property
    def arguments(self) -> list[ArraySpec]:
        lanes = () if self.lanes is None else (var(self.lanes),)
        sizes = ArraySpec((*lanes, len(self.padded)), np.dtype(np.int32))
        return [sizes] * bool(self.padded) + list(self.inputs)


@dataclasses.dataclass(eq=False)
class Variant:
    """Attributes:
    guards: The sizes of the dimensions at which it applies.
    outputs: The results' true shapes, in terms of `variables` and `computed`.
    computed: The data-dependent variables and their upper limits.
    deferred: Guards on those.
    int32_sizes: Sizes that must fit in an int32.
    reports: The dimensions that fell back.
    constants: The closed-over arrays that it takes, as positions in the model's list.
    padded: The programs that take padded arrays: one, or one per bucket of the baked variables.
    exact: The program that takes unpadded arrays, or why there is none.
        batched: The padded program over a ragged batch. If it has `rows` baked, a lane is a row.
        growing: The padded program in which an axis that grows keeps its capacity.
        rows: A variable whose rows are proven to be independent of each other.
        shardings: How each output is laid out on the mesh, where that was asked for.
    """

    guards: Sequence[Guard]
    variables: Mapping[str, Variable]
    result: Tree
    outputs: Sequence[ArraySpec]
    computed: Mapping[str, Size] = dataclasses.field(default_factory=dict)
    deferred: Sequence[Guard] = ()
    int32_sizes: Sequence[Size] = ()
    reports: dict[str, Report] = dataclasses.field(default_factory=dict)
    constants: Sequence[int] = ()
    padded: Sequence[Program] = ()
    exact: Program | str = ""
    batched: Program | None = None
    growing: Program | None = None
    rows: str | None = None
    shardings: Sequence[Spec | None] = ()

    def programs(self) -> list[Program]:
        listed = (*self.padded, self.exact, self.batched, self.growing)
        return [program for program in listed if not isinstance(program, str | None)]

    def applies(self, sizes: Mapping[str, int]) -> bool:
        return all(guard.condition.holds(sizes) for guard in self.guards)

    def values(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: variable.at(sizes[variable.dim]) for name, variable in self.variables.items()}


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Sizes at which the function itself fails."""

    guards: Sequence[Guard]
    reason: str
    location: str | None
