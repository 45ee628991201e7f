"""Everything that an export produces, apart from the weights' values."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from polyshape.bucketing.policies import Policy, choose
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.inputs.trees import Node, Tree
from polyshape.ir.module import Module
from polyshape.ir.variant import Refusal, Spec, Variant
from polyshape.ir.wording import shown
from polyshape.lowering.dims import Condition, Size, evaluate
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Extent


@dataclasses.dataclass(frozen=True)
class Vouched:
    """Dimensions that are traced per bucket and padded with values that the user vouches for.

    Attributes:
        fills: The value for each array argument, or None.
        crops: For each output, the size of each axis that follows these dimensions, or None.
    """

    dims: Sequence[str] = ()
    fills: Sequence[bool | int | float | None] = ()
    crops: Sequence[Sequence[Size | None]] = ()

    def crop(
        self, shapes: Iterable[Sequence[Extent]], sizes: Mapping[str, int]
    ) -> list[tuple[Extent, ...]]:
        """The outputs' true shapes, from those that the padded function gives."""
        found = [tuple(shape) for shape in shapes]
        for i, crop in enumerate(self.crops):
            pairs = zip(found[i], crop, strict=True)
            found[i] = tuple(d if size is None else evaluate(size, sizes) for d, size in pairs)
        return found


@dataclasses.dataclass(frozen=True)
class Partition:
    """The size of each axis of a mesh, and how the weights and the arguments are split over it."""

    axes: Mapping[str, int]
    params: Sequence[Spec]
    arguments: Sequence[Spec]


def pieces(spec: Spec, axes: Mapping[str, int]) -> list[int]:
    """Into how many shards each leading axis of an array is split, on a mesh with these axes."""
    return [math.prod(axes[name] for name in names) for names in spec]


def shard_counts(signature: Signature, split: Iterable[Sequence[int]]) -> dict[str, int]:
    """For each dimension, a number that must divide its buckets, given each argument's `pieces`."""
    counts = dict.fromkeys(signature.dims, 1)
    for array, each in zip(signature.arrays.values(), split, strict=True):
        for size, count in zip(map(str, array.shape), each, strict=False):
            if size in counts:
                counts[size] = math.lcm(counts[size], count)
    return counts


@dataclasses.dataclass(frozen=True)
class Package:
    """A function's signature and variants: what is saved.

    Attributes:
        call: The structure of the arguments, keyed by name.
        positional: How many of them the function was given by position.
        x64: Whether JAX was in x64 mode.
        weak_matters: For each array argument, whether its weak type can change a result.
        donated: Positions among the array arguments.
        params: The structure of `params`, and `weights` its arrays.
        pinned: Dimensions that `specialize` has bound.
        defaults: The dimensions whose buckets the user left to us. `policies` has theirs for a
            CPU without the kernels.
        coarse: Those of them whose buckets are coarse if the kernels run.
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
    donated: Sequence[int] = ()
    params: Tree | None = None
    weights: Sequence[ArraySpec] = ()
    vouched: Vouched = dataclasses.field(default_factory=Vouched)
    pinned: Mapping[str, int] = dataclasses.field(default_factory=dict)
    partition: Partition | None = None
    defaults: frozenset[str] = frozenset()
    coarse: frozenset[str] = frozenset()

    def modules(self) -> list[Module]:
        return [p.module for v in self.variants for each in v.programs.values() for p in each]

    @property
    def platforms(self) -> tuple[str, ...]:
        return self.modules()[0].platforms if self.variants else ()

    @functools.cached_property
    def built_in(self) -> frozenset[str]:
        """The dimensions whose buckets were fixed at export."""
        return frozenset(
            name
            for variant in self.variants
            for name, report in variant.reports.items()
            if report.strategy in ("baked", "vouched")
        )

    def traced_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that the function sees: a vouched dimension is at its bucket."""
        traced, dims = dict(sizes), self.signature.dims
        for name in self.vouched.dims:
            bucket = choose(self.policies, {n: dim.high for n, dim in dims.items()}, sizes)[name]
            traced[name] = bucket - bucket % dims[name].multiple_of
        return traced

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        """The first that applies to a call of these sizes."""
        sizes = self.traced_sizes(sizes)
        for variant in self.variants:
            if variant.applies(sizes):
                return variant
        if error := self.refusal(sizes):
            raise error
        served = " or ".join(f"[{', '.join(map(str, v.guards))}]" for v in self.variants[:8])
        raise ShapeError(
            f"No trace of the function covers {format_sizes(sizes)}; they cover {served}.",
            Suggestion("export with example arguments of these sizes."),
        )

    def refusal(self, known: Mapping[str, int]) -> ShapeError | None:
        """The function's own failure at these sizes and counts, if it is known to fail."""
        dims = self.signature.dims
        for refusal in self.refusals:
            conditions = [guard.condition for guard in refusal.guards]
            if all(c.names <= known.keys() and c.holds(known) for c in conditions):
                involved = [n for n in known if any(n in c.names for c in conditions)]
                counts = [str(known[name] - 1) for name in involved if name not in dims]
                given = format_sizes({name: known[name] for name in dims})
                given = f"a selection of {' and '.join(counts)} elements" if counts else given
                where = " and ".join(str(Condition(shown(c.size, {}), c.op)) for c in conditions)
                return ShapeError(
                    f"The function cannot take {given}"
                    f"{''.join(map(self.signature.origin, involved))}. Where {where}, it "
                    f"fails with {refusal.reason}",
                    location=refusal.location,
                )
        return None

    def check_pinned(self, sizes: dict[str, int]) -> dict[str, int]:
        for name, size in self.pinned.items():
            if sizes.get(name, size) != size:
                raise ShapeError(
                    f"The model is specialised to {name}={size}, but {name} is {sizes[name]}"
                    f"{self.signature.origin(name)}."
                )
        return sizes

    def read_sizes(self, sizes: Mapping[str, int], *, complete: bool) -> dict[str, int]:
        """Checks sizes that a user has given by name, and adds the pinned ones."""
        signature = self.signature
        chosen = {**self.pinned, **self.check_pinned(dict(sizes))}
        names = signature.dims.keys()
        if chosen.keys() - names or (complete and names - chosen.keys()):
            raise ShapeError(
                f"Expected sizes for {', '.join(names) or 'no dimension'}; "
                f"got {format_sizes(sizes) or 'none'}."
            )
        for name, size in chosen.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer):
                raise ShapeError(f"The size of {name} must be an integer; got {size!r}.")
            chosen[name] = int(size)
            signature.check_size(name, chosen[name])
        return signature.check(chosen) if len(chosen) == len(names) else chosen
