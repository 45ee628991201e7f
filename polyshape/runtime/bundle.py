"""Everything that an export produces, apart from the weights' values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from polyshape.bucketing.policies import Policy, choose
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Tree
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime.variant import Refusal, Spec, Variant


@dataclasses.dataclass(frozen=True)
class Vouched:
    """Dimensions that are traced per bucket and padded with values that the user vouches for.

    Attributes:
        fills: The value for each array argument, or None.
        crops: For each output, the size of each axis that follows these dimensions, or None.
    """

    dims: Sequence[str] = ()
    fills: Sequence[Any] = ()
    crops: Sequence[Sequence[Size | None]] = ()


@dataclasses.dataclass(frozen=True)
class Partition:
    """The size of each axis of a mesh, and how the weights and the arguments are split over it."""

    axes: Mapping[str, int]
    params: Sequence[Spec]
    arguments: Sequence[Spec]

    def pieces(self, spec: Spec) -> list[int]:
        return [math.prod(self.axes[name] for name in names) for names in spec]


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Attributes:
    call: The structure of the arguments, keyed by name.
    positional: How many of them the function was given by position.
    optional: Static arguments that were at their defaults, and so may be left out.
    weak_matters: For each array argument, whether its weak type can change a result.
    donated: Positions among the array arguments.
    pinned: Dimensions that `specialize` has bound.
    """

    name: str
    parameters: Parameters
    call: Node
    positional: int
    signature: Signature
    policies: Mapping[str, Policy]
    variants: Sequence[Variant]
    x64: bool
    weak_matters: Sequence[bool]
    refusals: Sequence[Refusal] = ()
    optional: Sequence[str] = ()
    donated: Sequence[int] = ()
    params: Tree | None = None
    weights: Sequence[ArraySpec] = ()
    vouched: Vouched = dataclasses.field(default_factory=Vouched)
    pinned: Mapping[str, int] = dataclasses.field(default_factory=dict)
    partition: Partition | None = None

    @property
    def platforms(self) -> tuple[str, ...]:
        return self.variants[0].programs()[0].platforms

    def built_in(self) -> set[str]:
        """The dimensions whose buckets were fixed at export."""
        return {
            name
            for variant in self.variants
            for name, report in variant.reports.items()
            if report.strategy in ("baked", "vouched")
        }

    def buckets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        highs = {name: dim.high for name, dim in self.signature.dims.items()}
        chosen = choose(self.policies, highs, sizes)
        if self.pinned or self.partition:
            for name in sizes.keys() - self.built_in():
                if name in self.pinned:
                    chosen[name] = sizes[name]
                elif self.policies[name].kind != "exact":
                    chosen[name] = min(
                        chosen[name] + -chosen[name] % self._pieces(name), highs[name]
                    )
        return chosen

    def _pieces(self, name: str) -> int:
        """A number that each mesh axis over which a dimension is split divides."""
        if self.partition is None:
            return 1
        arrays = zip(self.signature.arrays.values(), self.partition.arguments, strict=True)
        return math.lcm(
            *(
                count
                for array, spec in arrays
                for size, count in zip(array.shape, self.partition.pieces(spec), strict=False)
                if str(size) == name
            )
        )

    def traced_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that the function sees: a vouched dimension is at its bucket."""
        traced = dict(sizes)
        for name in self.vouched.dims:
            bucket = self.buckets(sizes)[name]
            traced[name] = bucket - bucket % self.signature.dims[name].multiple_of
        return traced

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        for variant in self.variants:
            if variant.applies(sizes):
                return variant
        for refusal in self.refusals:
            if all(guard.condition.holds(sizes) for guard in refusal.guards):
                involved = [n for n in sizes if any(n in g.condition.names for g in refusal.guards)]
                raise ShapeError(
                    f"The function cannot take {format_sizes(sizes)}"
                    f"{''.join(map(self.signature.origin, involved))}. Where "
                    f"{' and '.join(str(g.condition) for g in refusal.guards)}, it fails with "
                    f"{refusal.reason}",
                    location=refusal.location,
                )
        served = " or ".join(f"[{', '.join(map(str, v.guards))}]" for v in self.variants[:8])
        raise ShapeError(
            f"No trace of the function covers {format_sizes(sizes)}; they cover {served}.",
            Suggestion("export with example arguments of these sizes."),
        )
