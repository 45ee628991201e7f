"""From the shapes of a call to its launch, and on to its results."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import jax

from polyshape.bucketing import host
from polyshape.bucketing.policies import NoBucket
from polyshape.inputs.matching import check_type
from polyshape.ir.package import Package
from polyshape.ir.variant import Variant
from polyshape.logs import logger
from polyshape.lowering import compat
from polyshape.lowering.errors import Error, Suggestion
from polyshape.lowering.types import Array, Aval
from polyshape.runtime.arrays.padded import Padded, at_capacity, aval_of, cropped
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling import lanes, rows
from polyshape.runtime.calling.accounts import Account, Bucket, Charge
from polyshape.runtime.calling.buckets import BucketPlan, Sizes
from polyshape.runtime.calling.counting import Counter, Results
from polyshape.runtime.calling.launch import Launch, Miscounted
from polyshape.runtime.calling.rows import Split
from polyshape.runtime.calling.usage import Usage, Usages, kinds
from polyshape.runtime.executables.instance import Instance, ModuleInstance, label
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table


class Runner:
    """Decides how a package serves each shape, and runs calls. Each call brings its weights.

    Args:
        unpadded: Whether to run the exact program wherever there is one.
    """

    def __init__(
        self, package: Package, placement: Placement, store: Store, *, unpadded: bool = False
    ) -> None:
        self.package = package
        self.placement = placement
        self.store = store
        self.plan = BucketPlan(package, placement)
        self.usages = Usages()
        # Processes that share a mesh must run the same executable, whatever each has ready.
        self._adapts = store.options.promote and placement.mesh is None and not unpadded
        self._unpadded = unpadded
        self._opened = 0
        self._counter = Counter()
        self._launches: Table[Hashable, Launch] = Table()
        self._instances: Table[Bucket, Instance] = Table()

    def variant(self, sizes: Sizes) -> Variant:
        return self.package.variant(sizes)

    def new_instance(self, variant: Variant, bucket: Bucket) -> Instance:
        program, capacities = bucket.program, bucket.capacities
        return ModuleInstance(self.package, self.placement, variant, program, capacities)

    def instance(self, variant: Variant, bucket: Bucket) -> Instance:
        if variant.sized:
            bucket = bucket.but(variant.with_rooms(bucket.capacities, bucket.capacities))
        found = self._instances.get(bucket)
        if found is None:
            self._instances.put(bucket, found := self.new_instance(variant, bucket))
        return found

    def decide(
        self,
        sizes: Sizes,
        *,
        unpadded: bool = False,
        grows: bool = False,
        held: Sizes | None = None,
        variant: Variant | None = None,
    ) -> Launch | Split:
        """How to run calls of these sizes in their own bucket. See `BucketPlan.own`."""
        variant = variant or self.variant(sizes)
        bucket = self.plan.tightest(variant, sizes) if unpadded or self._unpadded else None
        try:
            return self._launch(
                variant, bucket or self.plan.own(variant, sizes, grows, held), sizes
            )
        except NoBucket:
            if step := self.plan.most_rows(variant, self.package.traced_sizes(sizes)):
                return Split(variant, sizes, step)
            raise

    def _launch(self, variant: Variant, bucket: Bucket, sizes: Sizes) -> Launch:
        instance = self.instance(variant, bucket)
        return Launch(self.package, instance, sizes, self.store.trips)

    def with_room(self, like: Launch, rooms: Sizes) -> Launch:
        """The launch with these capacities for its data-dependent variables."""
        bucket = like.bucket.but({name: rooms[name] for name in like.variant.sized})
        key = bucket, *like.sizes.values()
        if (found := self._launches.get(key)) is None:
            self._launches.put(key, found := self._launch(like.variant, bucket, like.sizes))
        return found

    def all_paths(self, sizes: Sizes) -> list[Variant]:
        """The variants for these sizes: one for each way to branch on data-dependent ones."""
        first, traced = self.variant(sizes), self.package.traced_sizes(sizes)
        others = (v for v in self.package.variants if v.deferred and v.applies(traced))
        return [first, *(v for v in others if v is not first)] if first.deferred else [first]

    def elsewhere(self, failed: Launch, why: Miscounted, tried: list[Variant]) -> Launch:
        """That of a variant which has not been `tried`, and whose guards hold for the counts."""
        known = {**failed.sizes, **why.counts}
        for variant in self.all_paths(failed.sizes):
            if variant not in tried and variant.admits(known):
                return self.in_variant(variant, failed.sizes)
        raise self.package.refusal(known) or why

    def in_variant(self, variant: Variant, sizes: Sizes) -> Launch:
        if (found := self._launches.get(key := (variant, *sizes.values()))) is None:
            launch = Runner.decide(self, sizes, variant=variant)
            assert isinstance(launch, Launch)
            self._launches.put(key, found := launch)
        return found

    def bind(self, avals: Sequence[Aval]) -> dict[str, int]:
        """The sizes of the dimensions in a call with arrays of these types."""
        self.check_types(avals)
        return self.package.check_pinned(self.package.signature.bind([a.shape for a in avals]))

    def check_types(self, avals: Sequence[Aval]) -> None:
        specs, matters = self.package.signature.arrays.items(), self.package.weak_matters
        for (path, spec), aval, weak_matters in zip(specs, avals, matters, strict=True):
            check_type(path, spec, aval, weak_matters)

    def find(
        self, arrays: Sequence[Array], keep_padding: bool = False, key: Hashable = None
    ) -> Usage:
        """The record of calls with arrays like these. The caller may have its own `key` for it."""
        key = key or (keep_padding, *kinds(arrays))
        return self.usages.get(key) or self.usages.add(key, self.first_use(arrays, keep_padding))

    def first_use(self, arrays: Sequence[Array], keep_padding: bool) -> Usage:
        self.placement.require_running()
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
            raise Error(
                "A model runs on arrays; got a ShapeDtypeStruct.",
                Suggestion("for shapes, use model.bind or model.output_shapes."),
            )
        signature = self.package.signature
        sizes = self.bind([*map(aval_of, arrays, signature.arrays)])
        held = {
            str(size): capacity
            for x, spec in zip(arrays, signature.arrays.values(), strict=True)
            if isinstance(x, Padded)
            for size, capacity in zip(spec.shape, x.capacity, strict=True)
            if str(size) in sizes
        }
        decision = self.decide(sizes, grows=keep_padding, held=held)
        on_device = any(isinstance(x, jax.Array) for x in arrays)
        return self.usage(decision, arrays, on_device, keep_padding)

    def usage(
        self, decision: Launch | Split, arrays: Sequence[Array], on_device: bool, keep_padding: bool
    ) -> Usage:
        has_padded = any(isinstance(x, Padded) for x in arrays)
        stays = has_padded or keep_padding  # Its capacities are the caller's to rely on.
        adapts = self._adapts and isinstance(decision, Launch) and not stays
        if isinstance(decision, Launch) and not decision.instance.is_final:
            adapts = False  # Its bucket follows its counts.
        return Usage(decision, decision, on_device or stays, has_padded, keep_padding, adapts)

    def run(self, usage: Usage, weights: Weights, arrays: list[Array]) -> list[Array]:
        """The results of a call. It may change the list `arrays`."""
        usage.calls += 1
        if usage.adapts:
            self._charge(usage)
        launch = usage.current
        if launch.variant.computed:
            assert isinstance(launch, Launch)
            with host.own_transfers():
                return self.store.counting(self._run_counted, launch, usage, weights, arrays)
        # Tiny calls spend their time here.
        if not usage.on_device and type(launch) is Launch and not launch.instance.is_placed:
            lane = launch, arrays, lanes.ONLY
            return launch.crop(lanes.run(launch.instance, self.store, weights, (lane,)), False)
        # JAX may compile for a new device, or to move an array.
        if not compat.guards_transfers():
            return self.store.counting(self._run, launch, usage, weights, arrays)
        with host.own_transfers():
            return self.store.counting(self._run, launch, usage, weights, arrays)

    def _run(
        self, launch: Launch | Split, usage: Usage, weights: Weights, arrays: list[Array]
    ) -> list[Array]:
        if usage.has_padded and (isinstance(launch, Split) or self.package.vouched.dims):
            arrays = [cropped(x, self.store.trips) for x in arrays]
        if isinstance(launch, Split):
            with compat.top_level():
                return self._run_split(launch, usage, weights, arrays)
        outputs = self._outputs(launch, usage, weights, arrays)
        return launch.crop(outputs, usage.on_device, usage.keeps_padding)

    def _run_split(
        self, split: Split, usage: Usage, weights: Weights, arrays: list[Array]
    ) -> list[Array]:
        variant, bucket, parts = split.variant, split.bucket, []
        stays = self.placement.mesh is None and self.store.trips.are_over(split.step, *arrays)
        arrays = self.placement.place(arrays) if stays else arrays
        for sizes, some in split.pieces(self.package, arrays, stays):
            piece = self._launch(variant, bucket, sizes) if bucket else self.decide(sizes)
            parts.append(self.run(Usage(piece, piece, stays), weights, some))
        results = rows.joined(variant, parts)
        return self.placement.results(results, variant) if usage.on_device else results

    def _outputs(
        self, launch: Launch, usage: Usage, weights: Weights, arrays: list[Array]
    ) -> list[Array]:
        if usage.has_padded:
            arrays = [*map(at_capacity, arrays, launch.instance.targets)]
        lane = launch, arrays, lanes.ONLY
        return lanes.run(launch.instance, self.store, weights, (lane,), usage.on_device)

    def _run_counted(
        self, first: Launch, usage: Usage, weights: Weights, arrays: list[Array]
    ) -> Results:
        if usage.has_padded and self.package.vouched.dims:
            arrays = [cropped(x, self.store.trips) for x in arrays]

        def attempt(launch: Launch) -> tuple[list[Array], Sizes]:
            outputs = self._outputs(launch, usage, weights, [*arrays])
            counts = launch.counts(outputs)
            return launch.crop(outputs, usage.on_device, usage.keeps_padding), counts

        results = self._counter.run(self, first, attempt)
        if results.launch.variant is not first.variant:  # The next call is likely to go this way.
            usage.current = results.launch
        return results

    def _charge(self, usage: Usage) -> None:
        """Moves a shape to the bucket that suits it by now, and counts this call's padding."""
        own, changes = usage.decision, self._opened + self.store.changes
        assert isinstance(own, Launch)
        if usage.changes != changes:
            variant, sizes = own.variant, own.sizes
            bucket, usage.charge = self.adapted(own)
            usage.changes, usage.adapts = changes, usage.charge is not None
            room = self.instance(variant, bucket).sizes()[variant.row_dim] if variant.rows else None
            if room is not None and room < sizes[variant.row_dim]:
                usage.current = Split(variant, sizes, room, bucket)
            elif not isinstance(usage.current, Launch) or usage.current.bucket != bucket:
                usage.current = (
                    own if bucket == own.bucket else self._launch(variant, bucket, sizes)
                )
        charge = usage.charge
        if charge is not None and (compiles := charge.pay()) > 1:
            self._opened += self.open(own.variant, charge.account, compiles)

    def adapted(self, own: Launch) -> tuple[Bucket, Charge | None]:
        """The bucket that a call runs in for now, and what that costs each time."""
        store, variant, may_compile = self.store, own.variant, self.store.options.may_compile
        # The disk cache is left out where it may be, since other processes change it.
        is_ready = store.holds(own.instance) or (not may_compile and store.is_ready(own.instance))
        if not is_ready and own.instance.program is not variant.program("exact"):
            ready = self._ready(variant)
            if found := self.plan.stand_in(variant, own.sizes, own.bucket, ready, not may_compile):
                return found
        bucket, charge = self.plan.promoted(variant, own.sizes, own.bucket)
        has_room = len(store.in_memory()) < store.options.max_executables * 3 // 4
        return bucket, charge if may_compile and has_room else None

    def open(self, variant: Variant, account: Account, compiles: float) -> bool:
        """Opens the best bucket of an account that has wasted so many compiles, or prepares to.

        The compile starts in the background, and is waited for once as much has been wasted again.
        """
        store, instance = self.store, self.instance(variant, account.best)
        if not store.options.may_compile:
            return False
        if compiles <= 2:
            store.start(instance)
            return False
        try:
            store.get(instance)
        except (Error, jax.errors.JaxRuntimeError) as error:
            logger.warning("Calls go on without the bucket %s: %r", instance, error)
            account.wasted = -math.inf
            return False
        account.open_best()
        return True

    def _ready(self, variant: Variant) -> list[Bucket]:
        """A variant's padded buckets that are in memory or in the artifact."""
        store, padded = self.store, variant.programs["padded"]
        programs = {label(self.package, self.placement, variant, p): p for p in padded}
        addresses = [i.address for i in store.in_memory() if isinstance(i, ModuleInstance)]
        found = (
            Bucket(programs[n], at) for n, at in (*addresses, *store.embedded) if n in programs
        )
        return [b for b in found if self.instance(variant, b).key not in store.refused]
