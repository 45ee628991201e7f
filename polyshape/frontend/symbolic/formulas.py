"""Python's float arithmetic on sizes, as a tree that can be computed and reasoned about."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from polyshape.lowering.dims import Size, direction, evaluate, names
from polyshape.lowering.dims.expr import terms_of

# Sums and products of sizes and of fractions this simple are exact in double precision.
_SIMPLE = 2**20


class Ratio(NamedTuple):
    """A value as a fraction with a positive denominator. If `rounded`, it is the nearest double."""

    numerator: Size
    denominator: Size
    rounded: bool = False


@dataclasses.dataclass(frozen=True)
class Formula:
    """An operator with its operands, or else a leaf: a size or a number.

    Attributes:
        text: Identifies it.
        weak: Whether it is a Python number, and not one of NumPy's.
        positive: Whether it is known to be.
    """

    text: str
    op: str = dataclasses.field(default="", compare=False)
    parts: tuple[Formula, ...] = dataclasses.field(default=(), compare=False)
    leaf: Any = dataclasses.field(default=None, compare=False)
    weak: bool = True
    positive: bool = dataclasses.field(default=False, compare=False)

    @staticmethod
    def of(op: str, *parts: Formula) -> Formula:
        signs = [part.positive for part in parts]
        positive = (
            signs[0] if op in ("pow", "abs") else all(signs) and op in ("add", "mul", "truediv")
        )
        text = f"{op}({', '.join(part.text for part in parts)})"
        return Formula(text, op, parts, None, all(part.weak for part in parts), positive)

    def __repr__(self) -> str:
        return self.text

    def walk(self) -> Iterator[Formula]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def sizes(self) -> list[Size]:
        return [f.leaf for f in self.walk() if not f.parts and names(f.leaf)]

    def compute(
        self, read: Callable[[Any], Any], operand: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """The value, given that of each leaf. Each operand is passed through `operand`."""
        if not self.parts:
            return read(self.leaf)
        return getattr(operator, self.op)(*(operand(p.compute(read, operand)) for p in self.parts))

    def value(self, sizes: Mapping[str, int]) -> Any:
        """What Python computes with these values for its variables."""
        return self.compute(lambda leaf: evaluate(leaf, sizes) if names(leaf) else leaf)

    def is_monotone(self) -> bool:
        """Whether it never changes direction as its one variable grows. Rounding keeps that."""
        if len(self.sizes) != 1 or len(names(*self.sizes)) != 1:
            return False
        for f in self.walk():
            has_pole = f.op == "truediv" and f.parts[1].sizes and not f.parts[1].positive
            if has_pole or f.op in ("floordiv", "mod", "abs") or (f.op == "pow" and not f.positive):
                return False
        return direction(self.sizes[0], *names(*self.sizes)) is not None

    def ratio(self) -> Ratio | None:
        """The value as a fraction of sizes, if no more than the last step rounds."""
        if not self.parts:
            return _leaf_ratio(self.leaf)
        found = [part.ratio() for part in self.parts]
        exact = [
            r
            for r in found
            if r and not r.rounded and isinstance(r.denominator, int) and r.denominator <= _SIMPLE
        ]
        if self.op == "neg" and found[0]:
            return found[0]._replace(numerator=-found[0].numerator)
        if len(exact) != 2:
            return None
        (a, b, _), (c, d, _) = exact
        if self.op in ("add", "sub"):
            return _checked(Ratio(getattr(operator, self.op)(a * d, c * b), b * d))
        if self.op == "mul":
            return _checked(Ratio(a * c, b * d))
        if self.op == "truediv" and isinstance(c, int) and c:
            sign = 1 if c > 0 else -1
            return _checked(Ratio(sign * a * d, sign * b * c, abs(c).bit_count() > 1))
        if self.op == "truediv" and self.parts[1].positive:
            return _checked(Ratio(a * d, b * c, True))
        return None


def _leaf_ratio(leaf: Any) -> Ratio | None:
    if names(leaf):
        return _checked(Ratio(leaf, 1))
    return _checked(Ratio(*Fraction(leaf).as_integer_ratio())) if math.isfinite(leaf) else None


def _checked(ratio: Ratio) -> Ratio | None:
    terms = (item for size in ratio[:2] for item in terms_of(size).items())
    return ratio if all(len(atoms) <= 2 and abs(k) <= _SIMPLE for atoms, k in terms) else None
