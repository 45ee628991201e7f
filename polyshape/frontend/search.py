"""Looks for sizes that no trace so far accounts for.

The search tries the sizes at which a condition can change: its roots, the ends of the range, and
one period of its roundings. If it misses some, a call at such sizes is refused, never run wrongly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from polyshape.frontend.symbolic.region import period
from polyshape.inputs.dim import Dim
from polyshape.lowering.dims import Condition, Size, evaluate, substitute
from polyshape.lowering.errors import SpecError

# Each member is a conjunction that the sizes must not meet.
Excluded: TypeAlias = frozenset[frozenset[Condition]]
# Unremarkable and distinct, so that the first trace is the most general one.
TYPICAL = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)


def uncovered(
    dims: Mapping[str, Dim], covered: Iterable[Iterable[Condition]], aims: Sequence[int] = TYPICAL
) -> dict[str, int] | None:
    """Sizes admitted by `dims` that meet none of the conjunctions in `covered`.

    The search starts from `aims`, for one dimension after another.
    """
    listed = list(dims.values())
    dead_ends: set[tuple[int, Excluded]] = set()

    def extend(i: int, excluded: Excluded) -> dict[str, int] | None:
        if frozenset() in excluded or (i, excluded) in dead_ends:
            return None
        if i == len(listed):
            return {}
        dim = listed[i]
        relevant = {c for conjunction in excluded for c in conjunction if dim.name in c.names}
        for size in _candidates(dim, aims[i % len(aims)], sorted(relevant, key=str)):
            rest = extend(i + 1, _assign(excluded, {dim.name: size}))
            if rest is not None:
                return {dim.name: size} | rest
            if not relevant:
                break
        dead_ends.add((i, excluded))
        return None

    return extend(0, _assign(frozenset(map(frozenset, covered)), {}))


def typical(dims: Mapping[str, Dim], constraints: Iterable[Condition]) -> dict[str, int]:
    """Unremarkable sizes that meet the constraints."""
    listed = list(constraints)
    found = uncovered(dims, [[constraint.negated()] for constraint in listed])
    if found is None:
        raise SpecError(f"No sizes meet the constraints {list(map(str, listed))}.")
    return found


def _assign(excluded: Excluded, sizes: Mapping[str, int]) -> Excluded:
    remaining = []
    for conjunction in excluded:
        if any(c.names <= sizes.keys() and not c.holds(sizes) for c in conjunction):
            continue
        try:
            rest = [Condition(substitute(c.size, sizes), c.op) for c in conjunction]
        except ZeroDivisionError:
            continue
        if all(c.names or c.holds({}) for c in rest):
            remaining.append(frozenset(c for c in rest if c.names))
    return frozenset(remaining)


def _candidates(dim: Dim, usual: int, conditions: Sequence[Condition]) -> Iterable[int]:
    if dim.sizes:
        return sorted(dim.sizes, key=lambda size: abs(size - usual))
    step = dim.multiple_of
    start = min(max(usual * step, dim.low), dim.high)
    own = [c for c in conditions if len(c.names) == 1]
    cycle = min(math.lcm(*(period(c.size) for c in conditions)), 4096)
    anchors = [start, *(root for c in own for root in _roots(c.size, dim)), dim.low + 8, dim.high]
    reach = max(cycle, 8 if len(own) < len(conditions) else 1)
    nearby = (
        (anchor // step + sign * distance) * step
        for anchor in anchors
        for distance in range(reach + 1)
        for sign in (1, -1)
    )
    return filter(dim.admits, dict.fromkeys(itertools.chain(nearby, [dim.low])))


def _roots(size: Size, dim: Dim) -> Iterator[int]:
    """Sizes next to which `size` changes sign."""

    def sign(n: int) -> int:
        try:
            value = evaluate(size, {dim.name: n})
        except ZeroDivisionError:
            return 2
        return (value > 0) - (value < 0)

    grid = sorted({dim.low, dim.high, *(n for k in range(31) if dim.low < (n := 2**k) < dim.high)})
    for low, end in itertools.pairwise(grid):
        for _ in range(2):  # Once into zero, and once out of it.
            high = end
            if sign(low) == sign(high):
                break
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if sign(middle) == sign(low) else (low, middle)
            yield high
            low = high
