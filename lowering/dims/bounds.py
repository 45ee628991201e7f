"""Lower and upper bounds of sizes, as numbers or as expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from polyshape.lowering.dims.expr import (
    Atom,
    Expr,
    Size,
    apply,
    fold,
    maximum,
    minimum,
    names,
    terms_of,
    var,
)

Ranges: TypeAlias = Mapping[str, tuple[int, int]]
Interval: TypeAlias = tuple[Size, Size]

# A linear relaxation that gives away more than this is worse than plain interval arithmetic.
_MAX_SLACK = 1024


class _Line(NamedTuple):
    """The size lies in `sum(slopes[name] * name) + [low, high]`."""

    slopes: dict[str, Fraction]
    low: Fraction
    high: Fraction

    def plus(self, other: _Line, k: Fraction | int = 1) -> _Line:
        slopes = dict(self.slopes)
        for name, slope in other.slopes.items():
            slopes[name] = slopes.get(name, Fraction()) + k * slope
        low, high = sorted((k * other.low, k * other.high))
        return _Line({n: s for n, s in slopes.items() if s}, self.low + low, self.high + high)


def _flat(low: Fraction | int, high: Fraction | int) -> _Line:
    return _Line({}, Fraction(low), Fraction(high))


def direction(size: Size, name: str) -> int | None:
    """1 if `size` never falls as `name` grows, -1 if it never rises, 0 if constant, else None."""
    found = set()
    for monomial, k in terms_of(size).items():
        for atom in monomial:
            if name not in atom.names:
                continue
            inner: set[int | None] = {1}
            if atom.args:
                ordered = atom.op in ("max", "min") or (
                    atom.op == "floordiv" and isinstance(atom.args[1], int)
                )
                inner = {direction(a, name) for a in atom.args} if ordered else {None}
            if len(monomial) > 1 and any(a.args for a in monomial):
                return None  # The other factors' signs are unknown.
            found |= {d if d is None or k > 0 else -d for d in inner if d != 0}
    return None if len(found) > 1 else next(iter(found), 0)


class Bounds:
    """Bounds of sizes whose names lie in `ranges`.

    `ends` optionally gives names symbolic limits, which `interval` then uses in place of the
    numbers; `ranges` must hold for the names in those limits too.
    """

    def __init__(self, ranges: Ranges, ends: Mapping[str, Interval] | None = None) -> None:
        self._ranges = ranges
        self._ends: Mapping[str, Interval] = ranges if ends is None else ends
        self._numeric: Bounds = self if ends is None else Bounds(ranges)
        self._intervals: dict[Size, Interval] = {}
        self._lines: dict[Size, _Line | None] = {}

    def range(self, size: Size) -> tuple[int, int]:
        """Numbers between which `size` lies."""
        low, high = self._numeric.interval(size)
        assert isinstance(low, int) and isinstance(high, int)
        return low, high

    def interval(self, size: Size) -> Interval:
        """Sizes between which `size` lies."""
        if not isinstance(size, Expr):
            return size, size
        if size not in self._intervals:
            self._intervals[size] = self._interval(size)
        return self._intervals[size]

    def max(self, a: Size, b: Size) -> Size:
        """`maximum`, resolved where the ranges decide it."""
        low, high = self.range(a - b)
        return a if low >= 0 else b if high <= 0 else maximum(a, b)

    def min(self, a: Size, b: Size) -> Size:
        low, high = self.range(a - b)
        return b if low >= 0 else a if high <= 0 else minimum(a, b)

    def simplified(self, size: Size) -> Size:
        """`size` without the `max` and `min` that the ranges decide."""

        def call(op: str, *args: Size) -> Size:
            return (
                {"max": self.max, "min": self.min}[op](*args)
                if op in ("max", "min")
                else apply(op, *args)
            )

        result: Size = fold(size, {name: var(name) for name in names(size)}, call)
        return result

    def _interval(self, size: Expr) -> Interval:
        if all(self._ends[n] == (var(n), var(n)) for n in size.names):
            return size, size
        low: Size = 0
        high: Size = 0
        for monomial, k in size.terms.items():
            a, b = self._product(monomial)
            low, high = (low + k * a, high + k * b) if k > 0 else (low + k * b, high + k * a)
        if all(direction(size, n) is not None for n in size.names):
            return low, high
        # Terms pull against each other, as in `8*floordiv(n, 8) - n`: let them cancel first.
        line = self._numeric.line(size)
        if line is None:
            return low, high
        a, b = self._span(line)
        if all(isinstance(x, int) for x in (a, b, low, high)):
            return maximum(a, low), minimum(b, high)
        return low if isinstance(low, int) else a, high if isinstance(high, int) else b

    def _span(self, line: _Line) -> Interval:
        scale = math.lcm(*(x.denominator for x in (*line.slopes.values(), line.low, line.high)))
        low: Size = int(line.low * scale)
        high: Size = int(line.high * scale)
        for name, slope in line.slopes.items():
            a, b = self._ends[name][:: 1 if slope > 0 else -1]
            low, high = low + int(slope * scale) * a, high + int(slope * scale) * b
        return (low + scale - 1) // scale, high // scale

    def _hull(self, corners: list[Size]) -> Interval:
        return functools.reduce(self.min, corners), functools.reduce(self.max, corners)

    def _product(self, monomial: tuple[Atom, ...]) -> Interval:
        low: Size = 1
        high: Size = 1
        for i, atom in enumerate(monomial):
            a, b = self._atom(atom)
            if i == 0 or (self.range(low)[0] >= 0 and self.range(a)[0] >= 0):
                low, high = low * a, high * b
            else:
                low, high = self._hull([low * a, low * b, high * a, high * b])
        return low, high

    def _atom(self, atom: Atom) -> Interval:
        if not atom.args:
            return self._ends[atom.op]
        if atom.op in ("nonneg", "iszero"):
            return 0, 1
        (a, b), (c, d) = map(self.interval, atom.args)
        if atom.op in ("max", "min"):
            pick = self.max if atom.op == "max" else self.min
            return pick(a, c), pick(b, d)
        natural = self.range(atom.args[0])[0] >= 0
        if self.range(atom.args[1])[0] >= 0:  # A divisor of zero has no value to bound.
            c, d = self.max(c, 1), self.max(d, 1)
            if atom.op == "mod" or (atom.op == "rem" and natural):
                return 0, self.min(b, d - 1) if natural else d - 1
            if atom.op == "floordiv" or (atom.op == "div" and natural):
                if natural or c == d:
                    return (self.max(a, 0) if natural else a) // d, b // c
                return self._hull([a // c, a // d, b // c, b // d])
        largest = self.max(-c, d) if atom.op in ("mod", "rem") else self.max(-a, b)
        return -largest, largest

    def line(self, size: Size) -> _Line | None:
        if size not in self._lines:
            self._lines[size] = self._relax(size)
        return self._lines[size]

    def _relax(self, size: Size) -> _Line | None:
        total = _flat(0, 0)
        for monomial, k in terms_of(size).items():
            if len(monomial) > 1:
                return None
            line = self._relax_atom(monomial[0]) if monomial else _flat(1, 1)
            if line is None:
                return None
            total = total.plus(line, k)
        return total

    def _relax_atom(self, atom: Atom) -> _Line | None:
        match atom.op, atom.args:
            case name, ():
                return _Line({name: Fraction(1)}, Fraction(), Fraction())
            case "mod", (_, int(divisor)):
                return _flat(0, divisor - 1)
            case "floordiv", (x, int(divisor)) if (line := self.line(x)) is not None:
                return _flat(Fraction(1 - divisor, divisor), 0).plus(line, Fraction(1, divisor))
            case (("max" | "min") as op, (x, y)):
                # max(x, y) is x + max(y - x, 0); take the side that leaves the least slack.
                options = []
                for base, other in ((x, y), (y, x)):
                    low, high = (apply(op, end, 0) for end in self.range(other - base))
                    assert isinstance(low, int) and isinstance(high, int)
                    if high - low <= _MAX_SLACK and (line := self.line(base)) is not None:
                        options.append(line.plus(_flat(low, high)))
                return min(options, key=lambda line: line.high - line.low, default=None)
        return None
