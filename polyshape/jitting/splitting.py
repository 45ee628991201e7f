"""Splits a default bucket of `ps.jit` once its padding has cost more than a compile would.

Both costs are counted from the program, in multiply-adds, and never timed. So the same calls
always run in the same buckets, and a training run can be repeated.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import TypeAlias

from polyshape.bucketing.policies import three_bit
from polyshape.kernels.grouping.work import Work
from polyshape.tables import Table

# XLA's CPU compiler takes about as long as this many multiply-adds: in all, and for each op.
COMPILE_COST = 4_000_000_000
COMPILE_COST_PER_OP = 150_000_000
# Less padding than this is lost in the cost of a call.
_NEGLIGIBLE = 1_000_000

Sizes: TypeAlias = Mapping[str, int]


@dataclasses.dataclass
class _Bucket:
    """One set of capacities.

    Attributes:
        cuts: The smaller capacities that it has handed calls on to, oldest first.
        wasted: What its padding has cost since the last cut.
        savings: For each cut that it could make, what that would have saved meanwhile.
    """

    cuts: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    wasted: int = 0
    savings: collections.Counter[tuple[str, int]] = dataclasses.field(
        default_factory=collections.Counter
    )


@dataclasses.dataclass(frozen=True)
class Charge:
    """What each call of one shape adds to its bucket's counts."""

    bucket: _Bucket
    wasted: int
    savings: Mapping[tuple[str, int], int]
    limit: int

    def pay(self) -> bool:
        """Returns whether that split the bucket."""
        bucket = self.bucket
        bucket.wasted += self.wasted
        bucket.savings.update(self.savings)
        if bucket.wasted <= self.limit:
            return False
        bucket.cuts.append(bucket.savings.most_common(1)[0][0])
        bucket.wasted = 0
        bucket.savings.clear()
        return True


class Splitter:
    """The buckets of one program. Cuts fall on the buckets of `three_bit()`, so they are few.

    Args:
        work: What the program computes.
        variables: Those whose buckets may be split.
    """

    def __init__(self, work: Work, variables: Collection[str]) -> None:
        self._work = work
        self._variables = variables
        self._buckets: Table[Hashable, _Bucket] = Table()

    def place(self, values: Sizes, capacities: Sizes) -> tuple[Sizes, Charge | None]:
        """The capacities for these true sizes, which start from those of the default policy."""
        while True:
            key = tuple(capacities.values())
            bucket = self._buckets.get(key) or _Bucket()
            self._buckets.put(key, bucket)
            fitting = [(name, cut) for name, cut in bucket.cuts if values[name] <= cut]
            if not fitting:
                return capacities, self._charge(bucket, values, capacities)
            capacities = {**capacities, fitting[0][0]: fitting[0][1]}

    def _charge(self, bucket: _Bucket, values: Sizes, capacities: Sizes) -> Charge | None:
        def saved(smaller: Sizes) -> int:
            return padded - self._work.with_xla({**capacities, **smaller}, values)

        padded = self._work.with_xla(capacities, values)
        wasted = saved({name: values[name] for name in self._variables})
        if wasted < _NEGLIGIBLE:
            return None
        savings = {
            (name, cut): saved({name: cut})
            for name in self._variables
            for cut in three_bit().between(values[name], capacities[name])
        }
        savings = {cut: amount for cut, amount in savings.items() if amount > 0}
        limit = COMPILE_COST + COMPILE_COST_PER_OP * self._work.ops
        return Charge(bucket, wasted, savings, limit) if savings else None
