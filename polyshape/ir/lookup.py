"""What a program that serves retraced dimensions has to be told for each of their sizes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from polyshape.inputs.trees import Tree
from polyshape.ir.sizes import Guard
from polyshape.lowering.types import Array
from polyshape.tables import Table

# One size for each retraced dimension.
Point: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Filling:
    """What turns a template into the trace of one point.

    Attributes:
        guards: What the other dimensions must meet.
        values: The value of each free variable: a size that follows no known formula.
        arrays: The constants that differ between sizes. They follow the call's own arguments.
        result: The structure of the result, whose metadata may differ too.
    """

    guards: Sequence[Guard]
    values: Mapping[str, int]
    arrays: Sequence[Array]
    result: Tree

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """The fillings of one template, by point. Under `ps.jit` they come and go.

    Attributes:
        dims: The retraced dimensions.
        ceilings: For the point of a bucket, the capacity of each free variable. It is filled in
            on first use, or by `ps.jit`, which cannot know all fillings. It is not saved.
    """

    dims: tuple[str, ...]
    fillings: Mapping[Point, Sequence[Filling]]
    ceilings: Table[Point, Mapping[str, int]] = dataclasses.field(default_factory=Table)

    def point(self, sizes: Mapping[str, int]) -> Point:
        return tuple(sizes[name] for name in self.dims)

    def listed(self) -> list[tuple[Point, Filling]]:
        return [(point, filling) for point, each in self.fillings.items() for filling in each]

    def find(self, sizes: Mapping[str, int]) -> Filling | None:
        for filling in self.fillings.get(self.point(sizes), ()):
            if all(guard.condition.holds(sizes) for guard in filling.guards):
                return filling
        return None

    def capacities(self, buckets: Mapping[str, int]) -> Mapping[str, int]:
        """For each free variable, its largest value at any size up to the buckets."""
        top = self.point(buckets)
        found = self.ceilings.get(top)
        if found is None:
            largest: dict[str, int] = {}
            for point, filling in self.listed():
                if all(map(operator.le, point, top)):
                    for name, value in filling.values.items():
                        largest[name] = max(value, largest.get(name, value))
            self.ceilings.put(top, found := largest)
        return found
