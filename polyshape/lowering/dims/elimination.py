"""A lower bound of a sum whose terms depend on each other, in a limited number of steps.

Alone, the terms of `2*floordiv(n + 1, 2) - n` say nothing. But `2*floordiv(n + 1, 2) - n >= 0` is a
*fact* about the quotient, and subtracting a fact from a sum removes a term and can only lower it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from polyshape.lowering.dims.expr import Atom, Monomial, Size, Terms, combined, from_terms, terms_of

# After this many, each term that is left counts for its own least value.
MAX_STEPS = 64
# Sums that are never negative.
Facts: TypeAlias = Sequence[Terms]


def facts_about(atom: Atom, range_of: Callable[[Size], tuple[int, int]]) -> Facts:
    own = from_terms({(atom,): 1})
    found: list[Size] = []
    match atom.op, atom.args:
        case "max", (a, b):
            found = [own - a, own - b]
        case "min", (a, b):
            found = [a - own, b - own]
        case "floordiv", (a, b) if range_of(b)[0] > 0:
            found = [a - b * own, b * own + b - 1 - a]
        case "mod", (a, b) if range_of(b)[0] > 0:
            gap = a - b * (a // b) - own
            found = [gap, -gap, b - 1 - own]
    return [terms_of(fact) for fact in found]


def _has_cases(monomial: Monomial, k: int) -> bool:
    """Whether no fact bounds the term from below, so that each of its two values must be tried."""
    return len(monomial) == 1 and monomial[0].op == ("min" if k > 0 else "max")


def _urgency(monomial: Monomial, k: int) -> tuple[bool, int, bool]:
    """The outermost term goes first, since what it leaves behind may cancel the others."""
    is_remainder = any(atom.op == "mod" for atom in monomial)  # It leaves a quotient.
    return _has_cases(monomial, k), sum(atom.length for atom in monomial), is_remainder


def _are_independent(terms: Terms, facts: Facts) -> bool:
    groups = [frozenset().union(*(atom.names for atom in m)) for m in terms if m]
    is_disjoint = sum(map(len, groups)) == len(frozenset().union(*groups))
    return is_disjoint and not any(m in fact for fact in facts for m in terms if m)


class Elimination:
    """One search, given the range of each product of atoms and the facts about each atom."""

    def __init__(
        self, span: Callable[[Monomial], tuple[int, int]], facts: Callable[[Atom], Facts]
    ) -> None:
        self._span, self._facts = span, facts
        self._steps = 0

    def least(self, terms: Terms, given: Facts, limit: int = MAX_STEPS) -> int:
        """A number that the sum is never below, wherever the `given` facts hold."""
        best = sum(k * self._span(m)[k < 0] for m, k in terms.items())
        if self._steps >= limit or _are_independent(terms, given):
            return best
        self._steps += 1
        monomial = max(terms, key=lambda m: _urgency(m, terms[m]))
        k, rest = terms[monomial], {m: count for m, count in terms.items() if m != monomial}
        if _has_cases(monomial, k):
            a, b = (combined(1, rest, k, terms_of(arg)) for arg in monomial[0].args)
            first = self.least(a, [*given, combined(1, b, -1, a)], (self._steps + limit) // 2)
            if first > best:
                second = self.least(b, [*given, combined(1, a, -1, b)], limit)
                best = max(best, min(first, second))
        for fact in (*(fact for atom in monomial for fact in self._facts(atom)), *given):
            j = fact.get(monomial, 0)
            if j * k > 0:
                others = [other for other in given if other is not fact]
                scaled = self.least(combined(abs(j), terms, -abs(k), fact), others, limit)
                best = max(best, -(-scaled // abs(j)))
        return max(best, k * self._span(monomial)[k < 0] + self.least(rest, given, limit))
