"""The one place that chooses a call's program and capacities.

A call's own bucket follows from its sizes and the policies. It may run in another one, as a
compile costs time too. Padding is then charged to an account, and once it has cost as much as a
compile, a tighter bucket is opened:

    a call that runs in                         is moved to
    a larger bucket that stands in for its own  its own          (ps.load)
    its own bucket                              its exact shape  (ps.load)
    a default bucket                            a part of that   (ps.jit)

Costs are counted from the program and never timed, so the same calls give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from polyshape.bucketing.policies import (
    NoBucket,
    Policy,
    choose,
    power_of_four,
    power_of_two,
    three_bit,
)
from polyshape.ir.package import Package, pieces, shard_counts
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import evaluate, names
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.calling.accounts import NEGLIGIBLE, Account, Bucket, Charge, Costs
from polyshape.tables import Table

Sizes: TypeAlias = Mapping[str, int]

# Past this product of a call's coarse buckets, their memory counts for more than a compile,
MAX_COARSE = 4096
# unless XLA holds no more than this many elements, and the rest is in the kernels' workspace.
_MAX_HELD = 1 << 20
# A larger bucket stands in for a missing one only if it has at most this many times the elements.
_MAX_STAND_IN_RATIO = 256
# Some work is not counted, such as the turns of a `while`. So whatever the count says, this many
# calls in twice their own bucket cost a compile, and so do fewer in a larger one.
_MAX_STAND_IN_CALLS = 500


class BucketPlan:
    """The buckets of one package, where it runs.

    Args:
        shards: Under `ps.jit`, for some dimensions, a number that must divide their buckets.

    Attributes:
        policies: Those in force.
        fine: Those for a call whose coarse buckets would be too large.
    """

    def __init__(self, package: Package, placement: Placement, shards: Sizes | None = None) -> None:
        self._package = package
        self._has_kernels = not placement.why_no_kernels
        self._highs = {name: dim.high for name, dim in package.signature.dims.items()}
        # A budget is divided by a dimension's bucket, so a wider one there would refuse calls.
        divisors = {policy.per for policy in package.policies.values()}
        self.fine = dict(package.policies)
        if placement.platform != "cpu":  # There padding is cheap, and a compile is dear.
            self.fine |= dict.fromkeys(package.defaults - divisors, power_of_two())
        coarse = package.coarse - divisors if self._has_kernels else ()
        self._has_workspace = all(v.work.workspace and not v.lookup for v in package.variants)
        if self._has_workspace:
            self.fine |= dict.fromkeys(coarse, power_of_two())
        self.policies = self.fine | dict.fromkeys(coarse, power_of_four())
        self._shards, self._only_even_shards = shards or {}, shards is not None
        if (partition := package.partition) is not None:
            split = (pieces(spec, partition.axes) for spec in partition.arguments)
            self._shards = shard_counts(package.signature, split)
        self._accounts: Table[Bucket, Account] = Table()

    def buckets(self, sizes: Sizes) -> dict[str, int]:
        """The bucket of each dimension. Raises `NoBucket`."""
        package = self._package
        chosen = choose(self.policies, self._highs, sizes)
        if self.policies != self.fine and self._is_too_large(chosen):
            chosen = choose(self.fine, self._highs, sizes)
        for name in sizes.keys() - package.built_in:
            count, high = self._shards.get(name, 1), self._highs[name]
            if name in package.pinned or self.policies[name].kind == "exact":
                chosen[name] = sizes[name]
            elif count > 1:
                last = high - high % count if self._only_even_shards else high
                chosen[name] = max(min(chosen[name] + -chosen[name] % count, last), sizes[name])
        return chosen

    def _is_too_large(self, coarse: Sizes) -> bool:
        package, dims = self._package, self._package.signature.dims
        if math.prod(n // dims[name].multiple_of for name, n in coarse.items()) <= MAX_COARSE:
            return False
        if not self._has_workspace:
            return True
        for variant in package.variants:
            values = variant.largest({n: v.at(coarse[v.dim]) for n, v in variant.variables.items()})
            specs = (*variant.main.layout.arguments, *variant.main.layout.outputs)
            held = sum(math.prod(spec.at(values)) for spec in specs if names(*spec.shape))
            if held + variant.work.elements.at(values) > _MAX_HELD:
                return True
        return False

    def is_free(self, name: str) -> bool:
        """Whether a dimension's bucket may be chosen without regard to the others."""
        tied = any(policy.per == name for policy in self.policies.values())
        tied = tied or self.policies[name].kind in ("joint", "budget", "exact")
        return not tied and name not in self._package.pinned and name not in self._package.built_in

    def policy_alone(self, name: str) -> Policy:
        """For a dimension whose bucket cannot follow the others', as in a decoder's cache."""
        return self.policies[name] if self.is_free(name) else power_of_two()

    def alone(self, name: str, size: int, extra: int = 0) -> int:
        """The bucket by that policy. An axis that grows may pass its `max` by `extra`."""
        return self.policy_alone(name).capped(size, self._highs[name] + extra)

    def most_rows(self, variant: Variant, sizes: Sizes) -> int:
        """How many rows, fewer than those in `sizes`, a bucket can hold at the other sizes."""
        if variant.rows is None:
            return 0
        fits, fails = 0, sizes[variant.row_dim]
        while fails - fits > 1:
            middle = (fits + fails) // 2
            try:
                self.buckets({**sizes, variant.row_dim: middle})
                fits = middle
            except NoBucket:
                fails = middle
        return fits

    def tightest(self, variant: Variant, sizes: Sizes) -> Bucket | None:
        """The one with no padding, if there is a program for it."""
        program = variant.program("exact")
        if variant.lookup and not variant.main.baked:
            program = variant.main
        values = variant.values(self._package.traced_sizes(sizes))
        return None if program is None else Bucket.of(program, values)

    def own(
        self, variant: Variant, sizes: Sizes, grows: bool = False, held: Sizes | None = None
    ) -> Bucket:
        """The one that the policies give. Raises `NoBucket`.

        Args:
            grows: Whether results should come back at the arguments' capacities.
            held: For some dimensions, the capacity that `Padded` arguments have already.
        """
        traced, exact = self._package.traced_sizes(sizes), variant.program("exact")
        kinds = (self.policies[variable.dim].kind for variable in variant.variables.values())
        if exact and ("padded" not in variant.programs or all(kind == "exact" for kind in kinds)):
            return Bucket.of(exact, variant.values(traced))
        held = {n: size for n, size in (held or {}).items() if self.is_free(n)}
        buckets = self.buckets(traced) | self._kept(variant, held)
        capacities = variant.capacities(traced, variant.main.layout.padded, buckets)
        if grows and (roomy := self._with_room_to_grow(variant, traced, capacities, held)):
            return roomy
        padded = variant.programs["padded"]
        return Bucket.of(
            next(p for p in padded if p.baked.items() <= capacities.items()), capacities
        )

    def _kept(self, variant: Variant, held: Sizes) -> dict[str, int]:
        """Those of the held capacities that are buckets.

        A dimension that a result is longer in goes by its true size instead. Its capacity would
        otherwise grow each time that the result is passed back in.
        """
        if not held:
            return {}
        distinct = {size for spec in variant.outputs for size in spec.shape}
        sizes = (in_dimensions(size, variant.variables) for size in distinct)
        longer = names(*(size for size in sizes if str(size) not in held))
        return {
            n: size for n, size in held.items() if n not in longer and self.alone(n, size) == size
        }

    def _with_room_to_grow(
        self, variant: Variant, sizes: Sizes, capacities: Sizes, held: Sizes
    ) -> Bucket | None:
        """That of the growing program, at which each axis ends up at a bucket."""
        program, chosen = variant.program("growing"), dict(capacities)
        for name, amount in program.grown.items() if program else ():
            variable, extra = variant.variables[name], evaluate(amount, capacities)
            if extra < 1 or not self.is_free(variable.dim):
                return None
            needed, total = sizes[variable.dim] + extra, held.get(variable.dim, 0)
            if total < needed or self.alone(variable.dim, total, extra) != total:
                total = self.alone(variable.dim, needed, extra)
            chosen[name] = variable.at(total - extra)
        return None if program is None else Bucket.of(program, chosen)

    def stand_in(
        self, variant: Variant, sizes: Sizes, own: Bucket, ready: Iterable[Bucket], must: bool
    ) -> tuple[Bucket, Charge] | None:
        """The cheapest `ready` bucket that holds the call, whole or a few rows at a time.

        Unless it `must`, none stands in that costs more than a compile, or has done so over time.
        """
        costs = self._costs(variant, sizes)
        holding = {other: runs for other in ready if (runs := costs.runs(other))}
        if not holding:
            return None
        best = min(holding, key=lambda b: (costs.of(b), holding[b] * b.volume, b.items))
        charge = costs.charge(self._account(own), best, [own])
        ratio = holding[best] * best.volume / max(own.volume, 1)
        if self.policies == self.fine:  # Coarse buckets are for work that is known to ignore them.
            least = int(charge.limit * (ratio - 1) / _MAX_STAND_IN_CALLS)
            charge = charge._replace(wasted=max(charge.wasted, least))
        is_dear = charge.wasted > charge.limit or ratio > _MAX_STAND_IN_RATIO
        return (best, charge) if must or not (is_dear or charge.account.opened) else None

    def promoted(self, variant: Variant, sizes: Sizes, own: Bucket) -> tuple[Bucket, Charge | None]:
        """The exact shape, once that has been opened. The kernels compute no padding anyway."""
        exact = (
            None if self._has_kernels and variant.kernel_share else self.tightest(variant, sizes)
        )
        if exact is None or exact == own:
            return own, None
        if (account := self._accounts.get(exact)) is not None and account.opened:
            return exact, None
        costs = self._costs(variant, sizes)
        if costs.of(own) - costs.of(exact) < NEGLIGIBLE:
            return own, None
        return own, costs.charge(self._account(exact), own, [exact])

    def split(self, variant: Variant, sizes: Sizes, own: Bucket) -> tuple[Bucket, Charge | None]:
        """The part of a default bucket that holds the call. Cuts fall on those of `three_bit()`."""
        costs, bucket = self._costs(variant, sizes), own
        while part := next(filter(costs.runs, self._account(bucket).opened), None):
            bucket = part
        free = self._package.defaults - self._shards.keys()
        values = {
            n: costs.values[n]
            for n in own.program.layout.padded
            if variant.variables[n].dim in free
        }
        wasted = costs.of(bucket) - costs.of(bucket.but(values))
        if wasted < NEGLIGIBLE:
            return bucket, None
        parts: Sequence[Bucket] = [
            bucket.but({name: cut})
            for name, value in values.items()
            for cut in three_bit().between(value, bucket.capacities[name])
        ]
        charge = costs.charge(self._account(bucket), bucket, parts)._replace(wasted=wasted)
        return bucket, charge if any(charge.savings.values()) else None

    def _costs(self, variant: Variant, sizes: Sizes) -> Costs:
        values = variant.values(self._package.traced_sizes(sizes))
        return Costs(variant, values, self._has_kernels)

    def _account(self, bucket: Bucket) -> Account:
        account = self._accounts.get(bucket) or Account()
        self._accounts.put(bucket, account)
        return account
