"""Comparisons between sizes: constraints, guards and assertions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

from polyshape.lowering.dims.expr import Expr, Size, evaluate, from_terms, names, terms_of


@dataclasses.dataclass(frozen=True)
class Condition:
    """`size op 0`. `Condition.of` builds one in canonical form."""

    size: Size
    op: Literal[">=", "==", "!="]

    @staticmethod
    def of(left: Size, op: str, right: Size) -> Condition:
        gap = left - right
        if op in ("==", "!="):
            flip = next(iter(terms_of(gap).values())) < 0
            return Condition(-gap if flip else gap, "==" if op == "==" else "!=")
        return Condition({">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}[op], ">=")

    @property
    def names(self) -> frozenset[str]:
        return names(self.size)

    def negated(self) -> Condition:
        if self.op == ">=":
            return Condition(-self.size - 1, ">=")
        return Condition(self.size, "!=" if self.op == "==" else "==")

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether the sizes meet the condition. One that divides by zero is not met."""
        try:
            value = evaluate(self.size, sizes)
        except ZeroDivisionError:
            return False
        return value >= 0 if self.op == ">=" else (value == 0) == (self.op == "==")

    def __str__(self) -> str:
        left = from_terms({m: k for m, k in terms_of(self.size).items() if m and k > 0})
        right = left - self.size
        if isinstance(left, Expr) or not isinstance(right, Expr):
            return f"{left} {self.op} {right}"
        constant = right.terms.get((), 0)
        return f"{right - constant} {'<=' if self.op == '>=' else self.op} {-constant}"
