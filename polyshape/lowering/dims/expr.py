"""Integer polynomials over named dimensions, kept in a canonical form.

A `Size` is an `int` or an `Expr`; arithmetic gives an `int` whenever the result is constant.
`==` is structural, so unequal expressions may still agree at some sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

INT32_MAX = 2**31 - 1
# Divisors are not multiplied beyond this, since programs compute sizes in int32.
_MAX_STRIDE = 2**24


def _truncated_div(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# The last four exist to follow StableHLO's integer ops, and are not in the parser's grammar.
FUNCTIONS: dict[str, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
    "div": _truncated_div,
    "rem": lambda a, b: a - b * _truncated_div(a, b),
    "nonneg": lambda a: int(a >= 0),
    "iszero": lambda a: int(a == 0),
}


class Atom:
    """A dimension name (no `args`), or one of `FUNCTIONS` applied to sizes."""

    __slots__ = ("args", "length", "names", "op", "text")

    def __init__(self, op: str, args: tuple[Size, ...] = ()) -> None:
        self.op = op
        self.args = args
        self.text = f"{op}({', '.join(map(str, args))})" if args else op
        self.names = names(*args) if args else frozenset([op])
        # How many atoms it is written with, itself included.
        self.length: int = 1 + sum(a.length for arg in args for m in terms_of(arg) for a in m)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A sum of integer multiples of products of atoms; never a constant."""

    __slots__ = ("names", "terms", "text")

    def __init__(self, terms: Terms) -> None:
        order = sorted(terms, key=lambda m: (-len(m), *[a.text for a in m]))
        self.terms = {m: terms[m] for m in order}
        self.names: frozenset[str] = frozenset().union(*[a.names for m in order for a in m])
        text = ""
        for monomial, k in self.terms.items():
            factors = [a.text for a in monomial]
            if abs(k) != 1 or not factors:
                factors.insert(0, str(abs(k)))
            if text:
                text += " - " if k < 0 else " + "
            elif k < 0:
                text = "-"
            text += "*".join(factors)
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is symbolic and has no truth value")

    def __add__(self, other: Size) -> Size:
        return _sum(1, self, 1, _checked(other))

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Expr):
            return _sum(operator.index(other), self, 0, 0)
        terms: Terms = {}
        for left, j in self.terms.items():
            for right, k in other.terms.items():
                monomial = tuple(sorted(left + right, key=operator.attrgetter("text")))
                terms[monomial] = terms.get(monomial, 0) + j * k
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return _sum(1, self, -1, _checked(other))

    def __rsub__(self, other: Size) -> Size:
        return _sum(-1, self, 1, _checked(other))

    def __floordiv__(self, other: Size) -> Size:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return apply("floordiv", other, self)

    def __mod__(self, other: Size) -> Size:
        return apply("mod", self, other)

    def __rmod__(self, other: Size) -> Size:
        return apply("mod", other, self)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Expr) else {(): operator.index(size)}


def combined(j: int, a: Terms, k: int, b: Terms) -> Terms:
    """`j*a + k*b`."""
    terms = dict(a) if j == 1 else {monomial: j * count for monomial, count in a.items()}
    for monomial, count in b.items():
        terms[monomial] = terms.get(monomial, 0) + k * count
        if not terms[monomial]:
            del terms[monomial]
    return terms


def _checked(size: Size) -> Size:
    return size if isinstance(size, Expr) else operator.index(size)


@functools.lru_cache(maxsize=4096)
def _sum(j: int, a: Size, k: int, b: Size) -> Size:
    """A module works out the same shapes again for each op, so most sums have been made before."""
    return from_terms(combined(j, terms_of(a), k, terms_of(b)))


def from_terms(terms: Terms) -> Size:
    terms = {m: k for m, k in terms.items() if k}
    return Expr(terms) if any(terms) else terms.get((), 0)


@functools.lru_cache(maxsize=4096)
def var(name: str) -> Expr:
    return Expr({(Atom(name),): 1})


def names(*sizes: Size) -> frozenset[str]:
    """The dimension names that the sizes mention."""
    return frozenset().union(*(s.names for s in sizes if isinstance(s, Expr)))


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of `size`, nested ones included."""
    for monomial in terms_of(size):
        for atom in monomial:
            yield atom
            for arg in atom.args:
                yield from atoms(arg)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def maximum(a: Size, b: Size) -> Size:
    return apply("max", a, b)


def minimum(a: Size, b: Size) -> Size:
    return apply("min", a, b)


def apply(op: str, *args: Size) -> Size:
    """One of `FUNCTIONS`, simplified by rules that hold at all sizes."""
    args = tuple(map(_checked, args))
    if not any(isinstance(a, Expr) for a in args):
        return FUNCTIONS[op](*args)
    if op in ("max", "min"):
        gap = args[0] - args[1]
        if isinstance(gap, int):
            return args[(gap < 0) == (op == "max")]
        args = tuple(sorted(args, key=lambda a: (isinstance(a, int), str(a))))
    elif op in ("floordiv", "mod"):
        return _divide(op, *args)
    return _opaque(op, *args)


def _opaque(op: str, *args: Size) -> Expr:
    return Expr({(Atom(op, args),): 1})


def _divide(op: str, a: Size, b: Size) -> Size:
    if b == 0:
        raise ZeroDivisionError(f"{op}({a}, 0)")
    if isinstance(b, Expr):
        exact = _exact_quotient(a, b)
        if exact is None:
            return _opaque(op, a, b)
        return exact if op == "floordiv" else 0
    if b < 0:
        return apply(op, -a, -b) * (1 if op == "floordiv" else -1)
    whole = from_terms({m: k // b for m, k in terms_of(a).items() if not m or k % b == 0})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole if op == "floordiv" else rest
    if op == "mod":
        for monomial, k in rest.terms.items():
            match monomial:
                # An inner remainder changes nothing: `mod(n + mod(-n, 8), 8)` is 0.
                case (Atom(op="mod", args=(x, int(c))),) if c % b == 0:
                    return (rest - Expr({monomial: k}) + k * x) % b
        return _opaque(op, rest, b)
    if all(k < 0 for m, k in rest.terms.items() if m):  # One form for `-(-n // 2)`.
        return whole - (b - 1 - rest) // b
    common = math.gcd(b, *(k for m, k in rest.terms.items() if m))
    if common > 1:
        return whole + from_terms({m: k // common for m, k in rest.terms.items()}) // (b // common)
    match [(m, k) for m, k in rest.terms.items() if m]:
        # Strides compose: floordiv(floordiv(x, c) + r, b) is floordiv(x + r*c, b*c).
        case [((Atom(op="floordiv", args=(x, int(c))),), 1)] if b * c <= _MAX_STRIDE:
            return whole + (x + rest.terms.get((), 0) * c) // (b * c)
    return whole + _opaque(op, rest, b)


def _exact_quotient(a: Size, b: Expr) -> Size | None:
    """`a / b` where `b` divides `a` as a polynomial, found by long division."""
    quotient: Size = 0
    lead, j = next(iter(b.terms.items()))
    while a != 0:
        monomial, k = next(iter(terms_of(a).items()))
        left = list(monomial)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        if k % j:
            return None
        step = from_terms({tuple(left): k // j})
        quotient, a = quotient + step, a - step * b
    return quotient


def fold(size: Size, env: Mapping[str, Any], call: Callable[..., Any]) -> Any:
    """Computes `size` in any number system: names from `env`, functions by `call(op, *args)`."""
    if not isinstance(size, Expr):
        return size
    total = None
    for monomial, k in size.terms.items():
        factors = [
            call(a.op, *(fold(x, env, call) for x in a.args)) if a.args else env[a.op]
            for a in monomial
        ]
        term = functools.reduce(operator.mul, factors if k == 1 and factors else [*factors, k])
        total = term if total is None else total + term
    return total


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    """The value of `size`, in unbounded integers."""
    if not isinstance(size, Expr):
        return size
    total = 0
    for monomial, term in size.terms.items():
        for a in monomial:
            term *= (
                FUNCTIONS[a.op](*[evaluate(x, sizes) for x in a.args]) if a.args else sizes[a.op]
            )
        total += term
    return total


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """`size` with some names replaced; the others stay symbolic."""
    if names(size).isdisjoint(sizes):
        return size
    result: Size = fold(size, {n: sizes[n] if n in sizes else var(n) for n in names(size)}, apply)
    return result
