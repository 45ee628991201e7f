"""Everything that an export produces, apart from the weights' values."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from polyshape.bucketing.policies import Policy
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Tree
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime.variant import Refusal, Variant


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

    def built_in(self) -> set[str]:
        """The dimensions whose buckets were fixed at export."""
        return {
            name
            for variant in self.variants
            for name, report in variant.reports.items()
            if report.strategy in ("baked", "vouched")
        }

    def buckets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        exact = self.pinned.keys() - self.built_in() if self.pinned else ()
        return {
            name: size
            if name in exact
            else self.policies[name].capped(size, self.signature.dims[name].high)
            for name, size in sizes.items()
        }

    def traced_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that the function sees: a vouched dimension is at its bucket."""
        buckets = self.buckets({name: sizes[name] for name in self.vouched.dims})
        dims = self.signature.dims
        return {**sizes, **{n: size - size % dims[n].multiple_of for n, size in buckets.items()}}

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
