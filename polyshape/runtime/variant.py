"""One trace of a function, as a call sees it: when it applies, and what goes in and comes out."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from polyshape.inputs.signature import ArraySpec
from polyshape.inputs.trees import Tree
from polyshape.lowering.dims import Size
from polyshape.tracing.region import Guard, Variable

if TYPE_CHECKING:
    from polyshape.runtime.program import Program
    from polyshape.tracing.trace import Report


@dataclasses.dataclass(frozen=True)
class Layout:
    """What an executable takes and returns. A padded variable's name stands for its capacity.

    Attributes:
        padded: The variables whose true sizes are passed, as one int32 vector before `inputs`.
        inputs: The closed-over constants, the weights, and the arguments.
        outputs: The results, and then the value of each data-dependent variable.
    """

    padded: tuple[str, ...]
    inputs: Sequence[ArraySpec]
    outputs: Sequence[ArraySpec]

    @property
    def arguments(self) -> list[ArraySpec]:
        sizes = ArraySpec((len(self.padded),), np.dtype(np.int32))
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
