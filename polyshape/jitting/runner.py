"""The runner of a `ps.jit` function for one signature. It traces when no variant fits a call.

Nothing here is saved, so programs stay jaxprs: the mask transform runs at each bucket's static
size, under an ordinary `jax.jit`. That is what lets callbacks and shardings through.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax

from polyshape.compiler import pipeline
from polyshape.compiler.job import Job
from polyshape.compiler.masking import Masked
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic.tracing import Failure, trace_at
from polyshape.inputs.statics import static_key
from polyshape.ir.package import Package, round_to_shards
from polyshape.ir.program import Program
from polyshape.ir.sizes import BY_POLICY, Report
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.jitting.constants import with_own_constants
from polyshape.logs import log_compile
from polyshape.lowering.lifted import format_sizes
from polyshape.runtime.instance import Executable, Instance
from polyshape.runtime.placement import Placement
from polyshape.runtime.runner import Runner
from polyshape.runtime.store import MAX_EXECUTABLES, Store
from polyshape.tables import Table


@dataclasses.dataclass(frozen=True)
class Shared:
    """What the runners of one function have in common.

    Attributes:
        on_fallback: Told of each dimension that falls back.
        contents: For what a program computes, a token that is quicker to compare.
    """

    store: Store
    on_fallback: Callable[[str, Report], None]
    contents: Table[Hashable, object]


@dataclasses.dataclass(frozen=True)
class _Code:
    """What the instances of one program have in common: its token, and `jax.jit`'s options."""

    name: str
    token: object
    options: Mapping[str, Any]


class JaxprInstance(Instance):
    """An instance of a program that is a jaxpr. JAX compiles it for each device it is run on."""

    def __init__(
        self,
        variant: Variant,
        program: Program,
        capacities: Mapping[str, int],
        code: _Code,
        reason: str,
    ) -> None:
        super().__init__(variant, program, capacities)
        self.key = code.token, *capacities.items()
        self.constants = program.body.constants
        self.is_placed = bool(code.options.keys() & {"in_shardings", "device", "backend"})
        self._code, self._reason = code, reason

    def compile(self) -> Executable:
        log_compile(self._code.name, self._reason)
        return Executable(jax.jit(self.program.body.static(self.capacities), **self._code.options))


class TracingRunner(Runner):
    """A runner whose package gains a variant with each trace. Use it from one thread at a time.

    Args:
        package: The signature and its policies, with no variants yet.
        shards: For some dimensions, a number that must divide their buckets.
        jit_options: Makes the options of the inner `jax.jit`, given a variant and how many inputs
            come before the arguments.
        reason: Why this signature is new.
    """

    def __init__(
        self,
        function: Function,
        package: Package,
        shared: Shared,
        shards: Mapping[str, int],
        jit_options: Callable[[Variant, int], Mapping[str, Any]],
        reason: str,
    ) -> None:
        super().__init__(package, Placement(package), shared.store)
        self.function = function
        self._shared = shared
        self._shards = shards
        self._jit_options = jit_options
        self._reason: str | None = reason
        self._codes: dict[Variant, _Code] = {}
        self._fixed = {name: BY_POLICY for name, p in package.policies.items() if p.kind == "exact"}

    def buckets(self, sizes: Mapping[str, int]) -> dict[str, int]:
        buckets = super().buckets(sizes)
        for name, count in self._shards.items():
            high = self.package.signature.dims[name].high
            even = round_to_shards(buckets[name], count, high - high % count)
            buckets[name] = max(even, sizes[name])  # Unlike a model, JAX takes only even shards.
        return buckets

    def variant(self, sizes: Mapping[str, int]) -> Variant:
        known = self.package.variants
        return next((v for v in known if v.applies(sizes)), None) or self._add_variant(sizes)

    def new_instance(
        self, variant: Variant, program: Program, capacities: Mapping[str, int]
    ) -> Instance:
        reason, self._reason = self._reason, None
        reason = reason or f"a new bucket, {format_sizes(capacities)}"
        return JaxprInstance(variant, program, capacities, self._codes[variant], reason)

    def _trace(self, sizes: Mapping[str, int], fixed: Mapping[str, Report]) -> Trace:
        try:
            trace, _ = trace_at(self.function, sizes, fixed, separate_empty=True)
        except Failure as failure:
            raise (failure.concrete or failure.error) from None
        return dataclasses.replace(trace, jaxpr=with_own_constants(trace.jaxpr))

    def _add_variant(self, sizes: Mapping[str, int]) -> Variant:
        package, retrace = self.package, functools.partial(self._trace, sizes)
        buckets, trace = self.buckets(sizes), retrace(self._fixed)
        job = Job(
            package.name, trace, package.signature, package.policies, buckets, retrace=retrace
        )
        variant = pipeline.run(job, pipeline.JIT)
        for name, report in variant.reports.items():
            if name not in self._fixed:
                self._shared.on_fallback(name, report)
        reason = self._why_no_variant_fits(sizes) if package.variants else self._reason
        self._reason = f"{reason} (at {format_sizes(sizes) or 'static shapes'})"
        self._fixed = dict(variant.reports)
        variants = [*package.variants, variant][-MAX_EXECUTABLES:]
        self._codes = {v: self._codes.get(v) or self._code(v) for v in variants}
        self.package = dataclasses.replace(package, variants=variants)
        return variant

    def _code(self, variant: Variant) -> _Code:
        body: Masked = variant.padded[0].body
        options = self._jit_options(variant, body.layout.position(0))
        content, contents = (body.content(), static_key(options)), self._shared.contents
        token = contents.get(content) or object()
        contents.put(content, token)
        return _Code(self.package.name, token, options)

    def _why_no_variant_fits(self, sizes: Mapping[str, int]) -> str:
        guard = next(g for g in self.package.variants[-1].guards if not g.condition.holds(sizes))
        for name, report in self._fixed.items():
            if name in guard.condition.names:
                return f"{name} is {report.strategy}: {report.reason}"
        return f"the guard {guard} does not hold"
