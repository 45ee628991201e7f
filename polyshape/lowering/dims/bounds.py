"""Lower and upper bounds of sizes, as numbers or as expressions."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias, cast

from polyshape.lowering.dims.condition import Condition
from polyshape.lowering.dims.elimination import Elimination, Facts, facts_about
from polyshape.lowering.dims.expr import (
    Atom,
    Expr,
    Monomial,
    Size,
    Terms,
    apply,
    atoms,
    fold,
    maximum,
    minimum,
    names,
    product,
    terms_of,
    var,
)

Ranges: TypeAlias = Mapping[str, tuple[int, int]]
Interval: TypeAlias = tuple[Size, Size]

# A linear relaxation that gives away more than this is worse than plain interval arithmetic.
_MAX_SLACK = 1024
_MAX_REMAINDERS = 12
_MAX_BRANCHES = 6
_SMALL = 256
# No simpler form multiplies a size by more than this, since programs compute sizes in int32.
_MAX_FACTOR = 16
_OTHER = {"max": "min", "min": "max"}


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


def _verdict(condition: Condition, low: int, high: int) -> bool | None:
    """Whether a condition holds, if the range of its size settles that."""
    if condition.op == ">=":
        return True if low >= 0 else False if high < 0 else None
    is_zero = True if low == high == 0 else False if low > 0 or high < 0 else None
    return None if is_zero is None else is_zero == (condition.op == "==")


def _is_monotonic(size: Expr) -> bool:
    """Whether no two terms pull against each other."""
    parts = collections.defaultdict[str, Terms](dict)
    for monomial, k in size.terms.items():
        for name in (name for atom in monomial for name in atom.names):
            parts[name][monomial] = k
    return all(direction(Expr(terms), name) is not None for name, terms in parts.items())


def _branches(size: Size, op: str) -> Iterator[Size]:
    """Sizes whose `op` is `size`: for "max" and `max(n, 3) - 1`, they are `n - 1` and 2."""
    terms = terms_of(size)
    found = [
        m for m, k in terms.items() if len(m) == 1 and m[0].op == (op if k > 0 else _OTHER[op])
    ]
    if not found:
        yield size
        return
    outermost = max(found, key=lambda monomial: len(monomial[0].text))
    rest = size - Expr({outermost: terms[outermost]})
    for arg in outermost[0].args:
        yield from _branches(rest + terms[outermost] * arg, op)


def _as_one_quotient(size: Size) -> Iterator[Size]:
    """As `floordiv(2*x + 2, 3)` for `x - floordiv(x, 3)`, which holds a long `x` twice."""
    for monomial, k in terms_of(size).items():
        match monomial:
            case (Atom(op="floordiv", args=(x, int(divisor))),) if abs(k) == 1:
                if divisor <= _MAX_FACTOR and any(atom.args for atom in atoms(x)):
                    yield k * ((k * divisor * (size - Expr({monomial: k})) + x) // divisor)


def _length(size: Size) -> int:
    return sum(atom.length for monomial in terms_of(size) for atom in monomial)


def is_zero(size: Size) -> bool:
    """Whether it cancels out once each remainder is written with a quotient."""

    def call(op: str, *args: Size) -> Size:
        return args[0] - args[1] * (args[0] // args[1]) if op == "mod" else apply(op, *args)

    # That doubles what is under a remainder, so deep ones are left alone.
    if sum(atom.op == "mod" for atom in set(atoms(size))) > _MAX_REMAINDERS:
        return False
    return bool(fold(size, {name: var(name) for name in names(size)}, call) == 0)


class Bounds:
    """Bounds of sizes whose names lie in `ranges`, and the simplest forms that follow from them.

    `ends` optionally gives names symbolic limits, which `interval` then uses in place of the
    numbers; `ranges` must hold for the names in those limits too. `facts` are never negative.
    """

    def __init__(
        self,
        ranges: Ranges,
        ends: Mapping[str, Interval] | None = None,
        facts: Sequence[Size] = (),
    ) -> None:
        self._ends: Mapping[str, Interval] = ranges if ends is None else ends
        self._numeric: Bounds = self if ends is None else Bounds(ranges, facts=facts)
        self._intervals: dict[Size, Interval] = {}
        self._products: dict[Monomial, Interval] = {}
        self._lines: dict[Size, _Line | None] = {}
        self._simplified: dict[Size, Size] = {}
        self._large: dict[str, Bounds] = {}
        self._about: dict[Atom, Facts] = {}
        self._given = [terms_of(fact) for fact in facts]
        if facts:
            inner = dict.fromkeys(atom for fact in facts for atom in atoms(fact))
            self._given += [f for atom in inner for f in facts_about(atom, Bounds(ranges).range)]

    def range(self, size: Size) -> tuple[int, int]:
        """Numbers between which `size` lies."""
        low, high = self._numeric.interval(size)
        assert isinstance(low, int) and isinstance(high, int)
        return low, high

    def decide(self, condition: Condition) -> bool | None:
        """Whether the condition holds, if that is the same throughout the ranges."""
        verdict = _verdict(condition, *self.range(condition.size))
        if verdict is not None or len(condition.names) != 1:
            return verdict
        # Clamps and roundings matter most at small sizes, so those are tried one by one.
        (name,) = condition.names
        low, high = self.range(var(name))
        start = min(low + _SMALL, high)
        if name not in self._large:
            self._large[name] = Bounds({name: (start, high)})
        large = self._large[name]
        try:
            verdict = _verdict(condition, *large.range(large.simplified(condition.size)))
        except ZeroDivisionError:
            return None
        claim = condition if verdict else condition.negated()
        is_proven = verdict is not None and all(claim.holds({name: n}) for n in range(low, start))
        return verdict if is_proven else None

    def interval(self, size: Size) -> Interval:
        """Sizes between which `size` lies."""
        if not isinstance(size, Expr):
            return size, size
        if size not in self._intervals:
            if self._numeric is not self:
                self._intervals[size] = self._interval(size)
            elif constant := size.terms.get(()):
                low, high = self.interval(size - constant)
                self._intervals[size] = low + constant, high + constant
            else:
                self._intervals[size] = self._sum(size)  # A fact may lead back to this size.
                self._intervals[size] = self._eliminated(size)
        return self._intervals[size]

    def max(self, a: Size, b: Size) -> Size:
        """`maximum`, resolved where the ranges decide it."""
        low, high = self.range(a - b)
        return a if low >= 0 else b if high <= 0 else self._extreme("max", a, b)

    def min(self, a: Size, b: Size) -> Size:
        low, high = self.range(a - b)
        return b if low >= 0 else a if high <= 0 else self._extreme("min", a, b)

    def simplified(self, size: Size) -> Size:
        """`size` without the `max` and `min` that the ranges decide, or that others make needless.

        After any number of strided windows, an axis has the size `max(floordiv(n + a, b) - c, 0)`.
        """
        if not isinstance(size, Expr):
            return size
        if size not in self._simplified:
            terms = size.terms.items()
            found = sum(k * product(map(self._simplified_atom, m)) for m, k in terms)
            if sum(map(bool, terms_of(found))) > 1:  # As `n - max(n - 5, 0)` is `min(n, 5)`.
                found = min(found, self._without_remainders(found), key=_length)
                forms = [self._by_branch(found, op) for op in _OTHER]
                found = min(found, *forms, *_as_one_quotient(found), key=_length)
            self._simplified[size] = found
        return self._simplified[size]

    def _simplified_atom(self, atom: Atom) -> Size:
        alone = Expr({(atom,): 1})
        if atom.args and alone not in self._simplified:
            args = [self.simplified(arg) for arg in atom.args]
            if atom.op in _OTHER:
                found = (self.max if atom.op == "max" else self.min)(*args)
            elif atom.op == "floordiv" and isinstance(args[1], int) and args[1] > 0:
                found = self._quotient(args[0], args[1])
            else:
                found = apply(atom.op, *args)
            low, high = self.range(found)
            self._simplified[alone] = low if low == high else found
        return self._simplified[alone] if atom.args else alone

    def _without_remainders(self, size: Size) -> Size:
        """As `n + mod(-n, 8)` is `8*floordiv(n + 7, 8)`."""
        for monomial, k in terms_of(size).items():
            match monomial:
                case (Atom(op="mod", args=(x, int(divisor))),):
                    rest = x - divisor * self.simplified(x // divisor)
                    size = size - Expr({monomial: k}) + k * rest
        return size

    def _quotient(self, size: Size, divisor: int) -> Size:
        """Dividing each branch of a `max` or a `min` lets one stride merge with the last."""
        plain = size // divisor
        forms = (self._by_branch(size, op, lambda x: x // divisor) for op in _OTHER)
        return min([*(form for form in forms if form != plain), plain], key=_length)

    def _extreme(self, op: str, a: Size, b: Size) -> Size:
        plain = apply(op, a, b)
        found = min(self._by_branch(plain, op), plain, key=_length)
        a, b = (b, a) if isinstance(a, int) else (a, b)
        if isinstance(b, int):  # One clamp merges with the last.
            clamped = self._by_branch(a, _OTHER[op], lambda x: self._by_branch(apply(op, x, b), op))
            found = min(found, clamped, key=_length)
        return found

    def _by_branch(self, size: Size, op: str, fn: Callable[[Size], Size] = lambda x: x) -> Size:
        """`fn(size)`, for an `fn` that never falls, as the `op` of the branches that matter."""
        branches = list(itertools.islice(_branches(size, op), _MAX_BRANCHES + 1))
        if not 1 < len(branches) <= _MAX_BRANCHES:
            return fn(size)
        sign = 1 if op == "max" else -1
        kept = sorted(set(map(fn, branches)), key=lambda x: (-_length(x), str(x)))
        for branch in list(kept):
            if any(self.range(sign * (x - branch))[0] >= 0 for x in kept if x is not branch):
                kept.remove(branch)
        return functools.reduce(functools.partial(apply, op), kept)

    def _sum(self, size: Expr) -> Interval:
        """Plain interval arithmetic."""
        low: Size = 0
        high: Size = 0
        for monomial, k in size.terms.items():
            a, b = self._product(monomial)
            low, high = (low + k * a, high + k * b) if k > 0 else (low + k * b, high + k * a)
        return low, high

    def _eliminated(self, size: Expr) -> Interval:
        if not self._given and (len(size.terms) == 1 or _is_monotonic(size)):
            return self._intervals[size]

        def facts(atom: Atom) -> Facts:
            if atom not in self._about:
                self._about[atom] = facts_about(atom, self.range)
            return self._about[atom]

        def span(monomial: Monomial) -> tuple[int, int]:
            if self._given and monomial:  # Facts may narrow the range of a name.
                return self.range(Expr({monomial: 1}))
            return cast("tuple[int, int]", self._product(monomial))

        low, high = (
            Elimination(span, facts).least(terms_of(x), self._given) for x in (size, -size)
        )
        return low, -high

    def _interval(self, size: Expr) -> Interval:
        if all(self._ends[n] == (var(n), var(n)) for n in size.names):
            return size, size
        low, high = self._sum(size)
        if _is_monotonic(size):
            return low, high
        # Terms pull against each other, as in `8*floordiv(n, 8) - n`: let them cancel first.
        line = self._numeric.line(size)
        if line is None:
            return low, high
        a, b = self._span(line) if line.slopes else self.range(size)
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

    def _product(self, monomial: Monomial) -> Interval:
        if monomial in self._products:
            return self._products[monomial]
        low, high = self._atom(monomial[0]) if len(monomial) == 1 else (1, 1)
        for atom in monomial if len(monomial) > 1 else ():
            a, b = self.interval(Expr({(atom,): 1}))
            if self.range(low)[0] >= 0 and self.range(a)[0] >= 0:
                low, high = low * a, high * b
            else:
                low, high = self._hull([low * a, low * b, high * a, high * b])
        self._products[monomial] = low, high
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
