"""The traces of a `ps.jit` function for one signature, made as calls need them.

Nothing here is saved, so no symbolic module is needed: the mask transform runs at each bucket's
static size, under an ordinary `jax.jit`. That is what lets callbacks and shardings through.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from polyshape.bucketing.policies import Policy, choose
from polyshape.bucketing.site import Unpaddable
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime import cache
from polyshape.runtime.explain import BY_POLICY
from polyshape.runtime.plan import Plan, capacities_at, check_int32
from polyshape.runtime.variant import Variant
from polyshape.runtime.weights import on_device
from polyshape.tracing import staging
from polyshape.tracing.function import Function, function_name
from polyshape.tracing.staging import Staged
from polyshape.tracing.trace import Failure, Report, trace_at


@dataclasses.dataclass
class Entry:
    """One trace. `reason` says why it was made, until its first compile has reported that."""

    variant: Variant
    staged: Staged
    constants: list[jax.Array]
    jit_options: Mapping[str, Any]
    reason: str | None
    first: tuple[dict[str, int], Any] | None = None


class Family:
    """Args:
    shards: Into how many pieces some dimensions are split.
    jit_options: Makes the options of the inner `jax.jit`, given the trace's result structure
        and how many arguments come before the user's.
    on_fallback: Told of each dimension that falls back.
    reason: Why this signature is new.
    """

    def __init__(
        self,
        function: Function,
        policies: Mapping[str, Policy],
        shards: Mapping[str, int],
        jit_options: Callable[[Variant, int], Mapping[str, Any]],
        on_fallback: Callable[[str, Report], None],
        reason: str,
    ) -> None:
        self.function = function
        self.policies = policies
        self.entries: list[Entry] = []
        self._shards = shards
        self._jit_options = jit_options
        self._on_fallback = on_fallback
        self._reason = reason
        self._fixed = {
            name: BY_POLICY for name, policy in policies.items() if policy.kind == "exact"
        }

    def plan(
        self, shapes: Sequence[tuple[int, ...]]
    ) -> tuple[Plan, list[jax.Array], Callable[[], Any]]:
        """The plan for a call, the constants to pass, and what makes its executable."""
        signature = self.function.signature
        sizes = signature.bind(shapes)
        buckets = choose(self.policies, {n: d.high for n, d in signature.dims.items()}, sizes)
        for name in buckets.keys() & self._shards.keys():
            count, high = self._shards[name], signature.dims[name].high
            even = min(buckets[name] + -buckets[name] % count, high - high % count)
            buckets[name] = max(even, sizes[name])
        entry = next((e for e in self.entries if e.variant.applies(sizes)), None)
        entry = entry or self._trace(sizes, buckets)
        layout = entry.staged.layout
        capacities = capacities_at(entry.variant, layout, sizes, buckets)
        build = functools.partial(self._build, entry, capacities, sizes)
        key = (entry.variant, *capacities.values())
        return Plan(entry.variant, layout, sizes, capacities, shapes, key), entry.constants, build

    def _trace(self, sizes: Mapping[str, int], buckets: Mapping[str, int]) -> Entry:
        reason = self._reason
        if self.entries:
            broken = (g for g in self.entries[-1].variant.guards if not g.condition.holds(sizes))
            guard = next(broken)
            concrete = [
                f"{n} is {r.strategy}: {r.reason}"
                for n, r in self._fixed.items()
                if n in guard.condition.names
            ]
            reason = concrete[0] if concrete else f"the guard {guard} does not hold"
        fixed = dict(self._fixed)
        while True:
            try:
                trace = trace_at(self.function, sizes, fixed, separate_empty=True)
            except Failure as failure:
                raise (failure.concrete or failure.error) from None
            fixed = dict(trace.fixed)
            variant, constants = staging.to_variant(trace), staging.large_constants(trace)
            staged = Staged(trace, trace.region.variables, constants)
            leading = bool(staged.layout.padded) + len(constants)
            entry = Entry(
                variant,
                staged,
                [*map(on_device, constants)],
                self._jit_options(variant, leading),
                reason,
            )
            capacities = capacities_at(variant, staged.layout, sizes, buckets)
            check_int32(variant, capacities, sizes)
            try:
                entry.first = capacities, self._masked(entry, capacities)
                break
            except Unpaddable as error:
                blamed = staging.blame(trace, error)
                fixed |= {variant.variables[name].dim: report for name, report in blamed.items()}
        for name, report in fixed.items():
            if name not in self._fixed:
                self._on_fallback(name, report)
        self._fixed = fixed
        self.entries.append(entry)
        del self.entries[: -cache.MAX_EXECUTABLES]
        return entry

    def _masked(self, entry: Entry, capacities: Mapping[str, int]) -> Any:
        """The jitted padded function, traced now so that an op with no rule shows now."""

        def padded(*args: Any) -> list[Any]:
            return entry.staged(capacities, *args)

        padded.__name__ = padded.__qualname__ = function_name(self.function.fn)
        jitted = jax.jit(padded, **entry.jit_options)
        jitted.trace(*(spec.struct(capacities) for spec in entry.staged.layout.arguments))
        return jitted

    def _build(self, entry: Entry, capacities: Mapping[str, int], sizes: Mapping[str, int]) -> Any:
        reason = entry.reason or f"a new bucket, {format_sizes(capacities)}"
        cache.log_compile(
            function_name(self.function.fn),
            f"{reason} (at {format_sizes(sizes) or 'static shapes'})",
        )
        first, entry.first, entry.reason = entry.first, None, None
        return first[1] if first and first[0] == capacities else self._masked(entry, capacities)
