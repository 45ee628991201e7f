"""What a trace knows about its sizes.

A *dimension* is a size that the user named. JAX traces *variables* in their place, because its
symbols start at 1 and know no multiples: a dimension that is a multiple of 8 becomes `8*k`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from polyshape.lowering.dims import Bounds, Condition, Size, names, substitute, var
from polyshape.lowering.types import Extent

# From the best to the worst.
STRATEGIES = ("padded", "retraced", "baked", "vouched", "exact", "traced")
# A data-dependent size with no larger a limit than this gets room for all of it. Any other starts
# with the least.
SMALL_ROOM = 512
LEAST_ROOM = 64


class Report(NamedTuple):
    """How a dimension is served, and what decided it."""

    strategy: str
    reason: str
    location: str | None = None


BY_POLICY = Report("exact", "its bucket policy is exact()")
BY_REQUEST = Report("retraced", 'trace="concrete" was asked for')


def retraced(reports: Mapping[str, Report]) -> list[str]:
    return [name for name, report in reports.items() if report.strategy == "retraced"]


@dataclasses.dataclass(frozen=True)
class Guard:
    """A condition on the sizes, and the user's line that gave rise to it."""

    condition: Condition
    location: str | None = None

    def __str__(self) -> str:
        return f"{self.condition}" + (f" ({self.location})" if self.location else "")


@dataclasses.dataclass(frozen=True)
class Variable:
    """A variable of a trace, from `low` to `high`. Its dimension is `step * variable + offset`.

    A template's free variable has no dimension, and names itself as one.
    """

    dim: str
    step: int
    offset: int
    low: int
    high: int

    def value(self, size: Extent) -> Extent:
        """Its value where the dimension has `size`, which may be a number or an expression."""
        return (size - self.offset) // self.step

    def size(self, value: Extent) -> Extent:
        """The dimension's size where the variable has `value`."""
        return self.step * value + self.offset

    def at(self, size: int) -> int:
        """The greatest value at which the dimension is at most `size`."""
        return min(int(self.value(size)), self.high)


def capacities_at(
    variables: Mapping[str, Variable],
    sizes: Mapping[str, int],
    padded: Collection[str],
    buckets: Mapping[str, int],
) -> dict[str, int]:
    """Each variable's capacity: from its dimension's bucket if it is padded, else its value."""
    return {n: v.at((buckets if n in padded else sizes)[v.dim]) for n, v in variables.items()}


def with_rooms(
    computed: Mapping[str, Size],
    sized: Collection[str],
    capacities: Mapping[str, int],
    wanted: Mapping[str, int],
) -> dict[str, int]:
    """`capacities`, and one for each `sized` variable: as `wanted`, up to what it can need."""
    found = dict(capacities)
    for name, limit in computed.items() if sized else ():
        ends = {n: (1, found[n]) for n in names(limit)}
        most = max(Bounds(ends).range(limit)[1], 1)
        is_whole = name not in sized or most <= SMALL_ROOM + 1
        found[name] = most if is_whole else min(max(wanted.get(name, 0), LEAST_ROOM + 1), most)
    return {name: n for name, n in found.items() if name in sized or name not in computed}


def in_dimensions(size: Size, variables: Mapping[str, Variable]) -> Size:
    """A size over variables, in terms of the user's dimensions."""
    renamed = (name for name in names(size) if name in variables and variables[name].dim != name)
    return substitute(size, {n: variables[n].value(var(variables[n].dim)) for n in renamed})


@dataclasses.dataclass(frozen=True)
class Symbols:
    """What JAX is told about the sizes before a trace.

    Attributes:
        variables: By name.
        sizes: Each dimension in terms of the variables.
        relations: Conditions on several variables.
    """

    variables: Mapping[str, Variable]
    sizes: Mapping[str, Size]
    relations: Sequence[Condition]

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        return {name: (v.low, v.high) for name, v in self.variables.items()}
