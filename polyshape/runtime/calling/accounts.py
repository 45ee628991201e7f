"""Counts what padding costs, in multiply-adds, beside what a compile would."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.kernels.grouping.work import ELEMENT_COST

# XLA's CPU compiler takes about as long as this many multiply-adds: in all, and for each op.
COMPILE_COST = 4_000_000_000
COMPILE_COST_PER_OP = 150_000_000
# A call costs about this much before it computes anything, so less padding is lost in it.
NEGLIGIBLE = 1_000_000
# To cut some rows out of a call, run them and join their results costs about this much more.
_PIECE_COST = 10_000_000


class Bucket(NamedTuple):
    """A program, and the capacity of each of its variables."""

    program: Program
    items: tuple[tuple[str, int], ...]

    @staticmethod
    def of(program: Program, capacities: Mapping[str, int]) -> Bucket:
        return Bucket(program, tuple(capacities.items()))

    @property
    def capacities(self) -> dict[str, int]:
        return dict(self.items)

    @property
    def volume(self) -> int:
        return math.prod(self.capacities.values())

    def but(self, changed: Mapping[str, int]) -> Bucket:
        return Bucket.of(self.program, {**self.capacities, **changed})


@dataclasses.dataclass
class Account:
    """What some calls have lost to padding since a bucket was last opened for them.

    Attributes:
        savings: For each bucket that could be opened, what it would have saved meanwhile.
        opened: Those that have been, oldest first.
    """

    wasted: float = 0
    savings: collections.Counter[Bucket] = dataclasses.field(default_factory=collections.Counter)
    opened: list[Bucket] = dataclasses.field(default_factory=list)

    @property
    def best(self) -> Bucket:
        return self.savings.most_common(1)[0][0]

    def open_best(self) -> None:
        self.opened.append(self.best)
        self.wasted = 0
        self.savings.clear()


class Charge(NamedTuple):
    """What each call of one shape adds to an account. `limit` is the cost of a compile."""

    account: Account
    wasted: int
    savings: Mapping[Bucket, int]
    limit: int

    def pay(self) -> float:
        """Returns how many compiles the account has wasted."""
        self.account.wasted += self.wasted
        self.account.savings.update(self.savings)
        return self.account.wasted / self.limit


class Costs:
    """Those of one call, whose variables have these `values`, in any bucket."""

    def __init__(self, variant: Variant, values: Mapping[str, int], has_kernels: bool) -> None:
        self.values = values
        self._variant = variant
        self._has_kernels = has_kernels

    def runs(self, bucket: Bucket) -> int:
        """How often a bucket must run for the call: more than once if it has too few rows."""
        variant, capacities = self._variant, bucket.capacities
        for name, value in self.values.items():
            is_padded = name in bucket.program.layout.padded
            if capacities[name] != value and not is_padded:
                return 0
            if capacities[name] < value and name != variant.rows:
                return 0
        if variant.rows is None:
            return 1
        size = variant.variables[variant.rows].size
        rows, room = size(self.values[variant.rows]), size(capacities[variant.rows])
        return 1 if rows <= room else room and math.ceil(rows / room)

    def of(self, bucket: Bucket) -> int:
        variant, work = self._variant, self._variant.work
        capacities, values = variant.largest(bucket.capacities), variant.largest(self.values)
        layout = bucket.program.layout
        read = sum(math.prod(spec.at(capacities)) for spec in (*layout.weights, *layout.arguments))
        cost = _PIECE_COST + ELEMENT_COST * read + work.with_xla(capacities, values)
        if not self._has_kernels:
            cost += work.in_kernels.at(capacities, values)
        return int(cost * self.runs(bucket))

    def charge(self, account: Account, bucket: Bucket, tighter: Sequence[Bucket]) -> Charge:
        """For a call that runs in `bucket`, and could run in one of the `tighter` ones."""
        cost = self.of(bucket)
        savings = {other: max(cost - self.of(other), 0) for other in tighter}
        limit = COMPILE_COST + COMPILE_COST_PER_OP * self._variant.work.ops
        return Charge(account, max(savings.values()), savings, limit)
