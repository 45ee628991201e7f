"""A program: code that becomes an executable once each variable has a capacity."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

import jax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import to_jax
from polyshape.ir.layout import Layout
from polyshape.ir.module import Module
from polyshape.lowering.dims import Size
from polyshape.lowering.types import Array, Extent

# padded    It takes padded arrays. There is one, or one for each bucket of the baked variables.
# exact     It takes unpadded arrays.
# batched   The padded one over a ragged batch. If it has `rows` baked, a lane is a row.
# joined    Over a ragged batch whose rows are joined. A capacity bounds a sum of sizes.
# growing   The padded one, in which an axis that grows keeps its capacity.
# stepping  For a decoder's step, both at once. Its last argument says which lanes are live.
Kind: TypeAlias = Literal["padded", "exact", "batched", "joined", "growing", "stepping"]


class Body(Protocol):
    """A jaxpr under the mask transform (`compiler.masking.Masked`), or the `Module` made of it."""

    def __call__(self, capacities: Mapping[str, Extent], *inputs: Array) -> list[Array]:
        """Runs under a JAX trace."""


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Code with a layout.

    Attributes:
        baked: The capacities that it has built in.
        grown: The variables whose axes the function extends, and by how much.
    """

    body: Body
    layout: Layout
    baked: Mapping[str, int] = dataclasses.field(default_factory=dict)
    grown: Mapping[str, Size] = dataclasses.field(default_factory=dict)

    @property
    def module(self) -> Module:
        """The body of a program that has been lowered, as a model's are."""
        assert isinstance(self.body, Module)
        return self.body

    def inline(
        self,
        capacities: Mapping[str, Extent],
        inputs: Sequence[Array],
        shapes: Sequence[Sequence[Extent]],
        fills: Sequence[float | None] = (),
        shardings: Sequence[jax.sharding.Sharding] = (),
        kernels: bool = False,
    ) -> list[Array]:
        """Runs the module as part of a JAX program, whose ops pad the inputs and crop the outputs.

        Args:
            shapes: Those that the first outputs are cut to. The others are left out.
            fills: What to pad the first arguments with, where that matters.
            shardings: Those to give the first arguments, once they are padded.
        """
        each = itertools.chain([None] * self.layout.position(0), fills, itertools.repeat(None))
        padded = [
            arrays.fit(x, [to_jax(size, capacities) for size in spec.shape], next(each))
            for x, spec in zip(inputs, self.layout.inputs, strict=True)
        ]
        for i, sharding in enumerate(shardings, self.layout.position(0)):
            padded[i] = jax.lax.with_sharding_constraint(padded[i], sharding)
        return [*map(arrays.fit, self.module(capacities, *padded, kernels=kernels), shapes)]
