"""Guesses a formula for each size from its values in a few traces.

A guess only makes a program cheaper. It is checked against each trace before it is used for it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from polyshape.lowering.dims import Size, var
from polyshape.lowering.types import Array

# Formulas are tried in terms of the dimensions and of this many of the latest free variables.
_RECENT = 4


class Free(NamedTuple):
    """A variable for a size that fits no formula. It is `sign * size + shift`, which is positive.

    Attributes:
        slot: The position of a number that is that size.
    """

    slot: int
    sign: int
    shift: int

    def value(self, numbers: Array) -> int:
        return self.sign * int(numbers[self.slot]) + self.shift


class Fit:
    """Formulas for the columns of a matrix that has a row for each trace.

    Args:
        dims: The value in each trace of each dimension that varies.
        is_extent: For each column, whether it is the size of an axis.
        prefix: Starts the name of each free variable.

    Attributes:
        formulas: The distinct ones.
        choices: For each column, its position among them.
        free: The free variables.
    """

    def __init__(
        self, matrix: Array, dims: Mapping[str, Array], is_extent: Array, prefix: str
    ) -> None:
        self.free: dict[str, Free] = {}
        self._prefix = prefix
        self._dims = {var(name): values for name, values in dims.items()}
        self._recent: list[tuple[Size, Array]] = []
        known: dict[bytes, Size] = {}
        chosen: dict[int, Size] = {}
        # Axes come first, so that an offset is told in terms of them and not the reverse.
        for slot in np.argsort(~is_extent, kind="stable").tolist():
            column = matrix[:, slot]
            key = column.tobytes()
            if key in known and not isinstance(known[key], int) and not is_extent[slot]:
                # Two offsets that take only two values may well agree by chance.
                is_chance = len(set(column.tolist())) < 3 and known[key] not in self._dims
                chosen[slot] = self._variable(slot, column) if is_chance else known[key]
                continue
            if key not in known:
                formula = self._formula(column)
                known[key] = self._variable(slot, column) if formula is None else formula
            chosen[slot] = known[key]
        positions = {size: i for i, size in enumerate(dict.fromkeys(chosen.values()))}
        self.formulas = list(positions)
        self.choices = np.array([positions[chosen[slot]] for slot in range(len(chosen))], np.intp)

    def _candidates(self) -> Iterator[tuple[Size, Array]]:
        basis: list[tuple[Size, Array]] = [*self._dims.items(), *self._recent[-_RECENT:]]
        yield from basis
        for (a, x), (b, y) in itertools.combinations_with_replacement(basis, 2):
            yield a * b, x * y
        for (a, x), (b, y) in itertools.combinations(self._dims.items(), 2):
            yield a + b, x + y
            yield a - b, x - y

    def _formula(self, column: Array) -> Size | None:
        if column.min() == column.max():
            return int(column[0])
        for size, values in self._candidates():
            line = _line(values, column)
            if line is not None:
                slope, start = line
                return (
                    slope.numerator * size + int(start * slope.denominator)
                ) // slope.denominator
        return None

    def _variable(self, slot: int, column: Array) -> Size:
        low, high = int(column.min()), int(column.max())
        if low >= 0:
            free = Free(slot, 1, 0 if low > 1 else 1)
        else:
            free = Free(slot, -1, 1) if high <= 0 else Free(slot, 1, 1 - 2 * low)
        name = f"{self._prefix}{len(self.free)}"
        self.free[name] = free
        size = free.sign * (var(name) - free.shift)
        if low > 1:
            self._recent.append((size, column))
        return size


def _line(x: Sequence[int], y: Array) -> tuple[Fraction, Fraction] | None:
    """The slope and the start of `y` over `x`, if it is a line and chance is unlikely to do it."""
    i, j = int(np.argmin(x)), int(np.argmax(x))
    if x[i] == x[j]:
        return None
    slope = Fraction(int(y[j] - y[i]), int(x[j] - x[i]))
    start = int(y[i]) - slope * int(x[i])
    if not slope or np.any((y - y[i]) * slope.denominator != (x - x[i]) * slope.numerator):  # type: ignore[operator]
        return None
    is_multiple = start == 0 and 1 in (slope.numerator, slope.denominator)
    return (slope, start) if is_multiple or len(np.unique(y)) >= 3 else None
