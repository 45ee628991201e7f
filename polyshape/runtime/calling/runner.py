"""From the shapes of a call to its launch, and on to its results."""

from __future__ import annotations

import functools
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from polyshape.bucketing import host
from polyshape.bucketing.policies import NoBucket
from polyshape.inputs.matching import check_type
from polyshape.ir.package import Package
from polyshape.ir.program import Program
from polyshape.ir.variant import Variant
from polyshape.lowering.errors import Error, Suggestion
from polyshape.runtime.arrays.padded import Padded, at_capacity, aval_of, cropped
from polyshape.runtime.arrays.placement import Placement
from polyshape.runtime.arrays.weights import Weights
from polyshape.runtime.calling import growing, rows
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.promotion import Promoter
from polyshape.runtime.calling.rows import Split
from polyshape.runtime.calling.usage import Usage, Usages, kinds
from polyshape.runtime.executables.instance import Instance, ModuleInstance, label
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table

# An executable's first run also sets it up.
_TIMINGS = 2


class Runner:
    """Decides how a package serves each shape, and runs calls. Each call brings its weights.

    Args:
        promote: As in `ps.load`.
        unpadded: Whether to run the exact program wherever there is one.
    """

    def __init__(
        self,
        package: Package,
        placement: Placement,
        store: Store,
        *,
        promote: bool = False,
        unpadded: bool = False,
    ) -> None:
        self.package = package
        self.placement = placement
        self.store = store
        self.usages = Usages()
        # Processes that share a mesh must all run the same executable, whatever their clocks say.
        self.promoter = Promoter(package, store) if promote and placement.mesh is None else None
        self._unpadded = unpadded
        self._instances: Table[Hashable, Instance] = Table()

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        return self.package.variant(sizes)

    def buckets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return self.package.buckets(self.package.traced_sizes(sizes))

    def new_instance(
        self, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> Instance:
        return ModuleInstance(self.package, self.placement, variant, program, capacities)

    def instance(
        self, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> Instance:
        key = (program, *capacities.items())
        found = self._instances.get(key)
        if found is None:
            self._instances.put(key, found := self.new_instance(variant, program, capacities))
        return found

    def decide(
        self,
        sizes: Mapping[str, int],
        *,
        unpadded: bool = False,
        grows: bool = False,
        held: Mapping[str, int] | None = None,
    ) -> Launch | Split:
        """How to run calls of these sizes.

        Args:
            unpadded: Whether to use the exact program, if there is one.
            grows: Whether results should come back at the arguments' capacities.
            held: For some dimensions, the capacity that `Padded` arguments have already.
        """
        package, variant = self.package, self.variant(sizes)
        traced = package.traced_sizes(sizes)
        unpadded = unpadded or self._unpadded
        dims = (variable.dim for variable in variant.variables.values())
        if variant.exact and (
            unpadded or not variant.padded or all(package.policies[d].kind == "exact" for d in dims)
        ):
            exact = self.instance(variant, variant.exact, variant.values(traced))
            return Launch(package, exact, sizes)
        if variant.lookup and unpadded and not variant.padded[0].baked:
            tight = self.instance(variant, variant.padded[0], variant.values(traced))
            return Launch(package, tight, sizes)
        try:
            buckets = self.buckets(sizes) | growing.held_buckets(package, variant, held or {})
        except NoBucket:
            if step := rows.most_rows(package, variant, traced):
                return Split(variant, sizes, step)
            raise
        padded = variant.padded[0].layout.padded
        capacities = variant.capacities(traced, padded, buckets)
        program = next(p for p in variant.padded if p.baked.items() <= capacities.items())
        room = grows and growing.room_to_grow(package, variant, traced, capacities, held or {})
        if room and variant.growing:
            program, capacities = variant.growing, room
        instance = self.instance(variant, program, capacities)
        return Launch(package, instance, sizes, self.store.options.may_compile)

    def bind(self, avals: Sequence[Any]) -> dict[str, int]:
        """The sizes of the dimensions in a call with arrays of these types."""
        self.check_types(avals)
        return self.package.check_pinned(self.package.signature.bind([a.shape for a in avals]))

    def check_types(self, avals: Sequence[Any]) -> None:
        specs, matters = self.package.signature.arrays.items(), self.package.weak_matters
        for (path, spec), aval, weak_matters in zip(specs, avals, matters, strict=True):
            check_type(path, spec, aval, weak_matters)

    def find(
        self, arrays: Sequence[Any], keep_padding: bool = False, key: Hashable = None
    ) -> Usage:
        """The record of calls with arrays like these. The caller may have its own `key` for it."""
        key = key or (keep_padding, *kinds(arrays))
        return self.usages.get(key) or self.usages.add(key, self._first_use(arrays, keep_padding))

    def _first_use(self, arrays: Sequence[Any], keep_padding: bool) -> Usage:
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
            raise Error(
                "A model runs on arrays; got a ShapeDtypeStruct.",
                Suggestion("for shapes, use model.bind or model.output_shapes."),
            )
        sizes = self.bind([*map(aval_of, arrays, self.package.signature.arrays)])
        held = growing.held_capacities(self.package, arrays)
        decision = self.decide(sizes, grows=keep_padding, held=held)
        has_padded = any(isinstance(x, Padded) for x in arrays)
        on_device = keep_padding or has_padded or any(isinstance(x, jax.Array) for x in arrays)
        is_settled = self.promoter is None and not (has_padded or keep_padding)
        return Usage(decision, on_device, has_padded, keep_padding, is_settled)

    def run(self, usage: Usage, weights: Weights, arrays: list[Any]) -> list[Any]:
        """The results of a call. It may change the list `arrays`."""
        usage.calls += 1
        launch = usage.decision
        if usage.is_settled and type(launch) is Launch:
            executable = self.store.hit(launch.instance, launch.real, launch.padded)
            if executable is not None:
                placed = weights.taken_by(launch.instance)
                if usage.on_device:  # JAX may compile for a new device, or to move an array.
                    return self.store.counting(launch.run, executable, placed, arrays, True)
                return launch.run(executable, placed, arrays, False)
        if not usage.on_device:
            return self.store.counting(self._run, usage, weights, arrays)
        with host.own_transfers():
            return self.store.counting(self._run, usage, weights, arrays)

    def _run(self, usage: Usage, weights: Weights, arrays: list[Any]) -> list[Any]:
        decision = usage.decision
        if isinstance(decision, Split) or self.package.vouched.dims:
            arrays = [*map(cropped, arrays)]
        if isinstance(decision, Split):
            return self._in_pieces(decision, weights, arrays, usage.on_device)
        if self.promoter and not (usage.has_padded or usage.keeps_padding):
            return self._run_promoting(self.promoter, usage, decision, weights, arrays)
        if usage.has_padded:
            arrays = [*map(at_capacity, arrays, decision.instance.targets)]
        executable = self.store.for_call(decision.instance, decision.real, decision.padded)
        placed = weights.taken_by(decision.instance)
        return decision.run(executable, placed, arrays, usage.on_device, usage.keeps_padding)

    def _in_pieces(
        self, split: Split, weights: Weights, arrays: Sequence[Any], on_device: bool
    ) -> list[Any]:
        parts = []
        for sizes, some in split.pieces(self.package, arrays):
            if split.instance is None:
                parts.append(self._run(Usage(self.decide(sizes)), weights, some))
            else:
                launch = Launch(self.package, split.instance, sizes)
                parts.append(self._stand_in(launch, weights, some, False))
        results = rows.joined(split.variant, parts)
        return self.placement.results(results, split.variant) if on_device else results

    def _run_promoting(
        self,
        promoter: Promoter,
        usage: Usage,
        launch: Launch,
        weights: Weights,
        arrays: list[Any],
    ) -> list[Any]:
        """Runs what is ready, and tells the promoter how long it took."""
        if usage.promoted and usage.promoted.instance in self.store:
            launch = usage.promoted
        other = promoter.stand_in(launch, functools.partial(self._ready, launch.variant))
        with promoter.worker.call_under_way():
            if other is not None:
                self.store.count(misses=1)
                if isinstance(other, Split):
                    return self._in_pieces(other, weights, arrays, usage.on_device)
                return self._stand_in(other, weights, arrays, usage.on_device)
            executable = self.store.for_call(launch.instance, launch.real, launch.padded)
            placed = weights.taken_by(launch.instance)
            # Waiting for results on the device holds up the caller, so few such calls are timed.
            is_timed = not usage.on_device or usage.timings < _TIMINGS
            if is_timed and usage.on_device:
                jax.block_until_ready(arrays)
            start = time.perf_counter()
            results = launch.run(executable, placed, arrays, usage.on_device)
            if is_timed:
                if usage.on_device:
                    jax.block_until_ready(results)
                usage.seconds, usage.timings = time.perf_counter() - start, usage.timings + 1
        if promoter.has_wasted_a_compile(usage, launch, usage.seconds):
            self.promote(usage)
        return results

    def promote(self, usage: Usage) -> None:
        """Starts compiling a shape without padding."""
        exact = self.decide(usage.decision.sizes, unpadded=True)
        if self.promoter and isinstance(exact, Launch):
            self.promoter.promote(usage, exact)

    def _stand_in(
        self, launch: Launch, weights: Weights, arrays: list[Any], on_device: bool
    ) -> list[Any]:
        self.store.count(real=launch.real, padded=launch.padded)
        executable = self.store.get(launch.instance, self.store.options.may_compile)
        return launch.run(executable, weights.taken_by(launch.instance), arrays, on_device)

    def _ready(self, variant: Variant, in_memory: bool) -> list[Instance]:
        """A variant's padded instances that are in memory or, if allowed, in the artifact."""
        programs = {label(self.package, self.placement, variant, p): p for p in variant.padded}
        addresses = [i.address for i in self.store.in_memory() if isinstance(i, ModuleInstance)]
        if not in_memory:
            addresses += list(self.store.embedded)
        return [
            self.instance(variant, programs[n], dict(at)) for n, at in addresses if n in programs
        ]
