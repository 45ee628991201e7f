"""Finds the sizes of dimensions from equations such as `2*n + 1 == 7` or `batch*seq == 51`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from polyshape.lowering.dims.bounds import Bounds, Ranges
from polyshape.lowering.dims.condition import Condition
from polyshape.lowering.dims.expr import Expr, substitute, var

MAX_STEPS = 20_000


class Undetermined(Exception):
    """More than one assignment fits (`examples` holds two), or the search gave up (none)."""

    def __init__(self, examples: Sequence[dict[str, int]]) -> None:
        super().__init__(examples)
        self.examples = examples


def solve(conditions: Sequence[Condition], ranges: Ranges) -> dict[str, int] | None:
    """The one assignment of `ranges`' names that meets all conditions; None if there is none."""
    found: list[dict[str, int]] = []
    for solution in _solutions(conditions, ranges):
        found.append(solution)
        if len(found) > 1:
            raise Undetermined(found)
    return found[0] if found else None


def _solutions(conditions: Sequence[Condition], ranges: Ranges) -> Iterator[dict[str, int]]:
    """Branch and prune: halves the ranges, dropping boxes in which a condition cannot hold."""
    pending = [dict(ranges)]
    for _ in range(MAX_STEPS):
        if not pending:
            return
        box = pending.pop()
        if not _narrow(conditions, box):
            continue
        open_names = [n for n, (low, high) in box.items() if low < high]
        if not open_names:
            yield {n: low for n, (low, _) in box.items()}
            continue
        name = max(open_names, key=lambda n: (box[n][1] + 1) / (box[n][0] + 1))
        low, high = box[name]
        middle = min(max(int((low * high) ** 0.5), low), high - 1)
        pending += [box | {name: (middle + 1, high)}, box | {name: (low, middle)}]
    raise Undetermined([])


def _narrow(conditions: Sequence[Condition], box: dict[str, tuple[int, int]]) -> bool:
    """Fixes the names that linear equations determine. False if the box holds no solution."""
    progress = True
    while progress:
        progress = False
        fixed = {n: low for n, (low, high) in box.items() if low == high}
        bounds = Bounds(dict(box))
        for condition in conditions:
            try:
                size = substitute(condition.size, fixed)
            except ZeroDivisionError:
                return False
            low, high = bounds.range(size)
            if condition.op == "!=":
                if low == high == 0:
                    return False
            elif high < 0 or (condition.op == "==" and low > 0):
                return False
            if condition.op == "==" and isinstance(size, Expr) and len(size.names) == 1:
                (name,) = size.names
                slope = size.terms.get(next(iter(var(name).terms)), 0)
                offset = size - slope * var(name)
                if isinstance(offset, int):
                    value, rest = divmod(-offset, slope)
                    if rest or not box[name][0] <= value <= box[name][1]:
                        return False
                    box[name], progress = (value, value), True
    return True
