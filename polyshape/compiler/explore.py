"""Traces a function until every admitted size has a variant or a reason to be refused."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from polyshape.bucketing.policies import Policy
from polyshape.compiler import pipeline
from polyshape.compiler.job import CannotLower, Job
from polyshape.frontend import advice, frames
from polyshape.frontend.function import Function, function_name
from polyshape.frontend.search import uncovered
from polyshape.frontend.symbolic.tracing import Failure, fewest, trace_at
from polyshape.inputs.dim import Dim
from polyshape.ir.sizes import Report
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Refusal, Variant
from polyshape.lowering.errors import ExportError, SpecError, Suggestion

# The outcomes of branching on sizes, for each choice of the sizes that are listed and traced.
MAX_VARIANTS = 64
MAX_TRACED_SIZES = 1024


@dataclasses.dataclass
class Explorer:
    """Finds the variants of a function.

    Attributes:
        passes: Those to run on each trace.
        example: The sizes of the example arguments.
        vouchable: For dimensions with `pad_values`, a `Dim` that lists their buckets.
        fixed: The dimensions that are traced at each of their sizes. It grows as they are found.
    """

    function: Function
    policies: Mapping[str, Policy]
    platforms: tuple[str, ...]
    strip_debug: bool
    passes: Sequence[pipeline.Pass]
    example: Mapping[str, int]
    vouchable: Mapping[str, Dim] = dataclasses.field(default_factory=dict)
    fixed: dict[str, Report] = dataclasses.field(default_factory=dict)

    def run(self) -> tuple[list[Trace], list[Variant], list[Refusal]]:
        """Starts again whenever one more dimension turns out to need concrete sizes."""
        while True:
            before = len(self.fixed)
            traces, refusals = self._explore()
            variants = self._compile(traces)
            if len(self.fixed) == before:
                return traces, variants, refusals

    def _compile(self, traces: Sequence[Trace]) -> list[Variant]:
        variants = []
        for trace in traces:
            try:
                variants.append(pipeline.run(self._job(trace), self.passes))
            except CannotLower as failure:
                self._make_concrete(trace, failure)
                break
            # Better a compile per bucket that the user vouches for than one per size.
            for name, report in variants[-1].reports.items():
                if name in self.vouchable and report.strategy == "exact":
                    self._fix(name, report)
        return variants

    def _job(self, trace: Trace) -> Job:
        signature, buckets = self.function.signature, {}
        for name, dim in signature.dims.items():
            policy, size = self.policies[name], trace.point[name]
            buckets[name] = size if policy.per else policy.capped(size, dim.high)
        name = function_name(self.function.fn)
        return Job(name, trace, signature, self.policies, buckets, self.platforms, self.strip_debug)

    def _fix(self, name: str, report: Report) -> None:
        self.fixed[name] = report._replace(
            strategy="vouched" if name in self.vouchable else "traced"
        )

    def _dims(self) -> dict[str, Dim]:
        dims = self.function.signature.dims
        return {
            n: self.vouchable.get(n, dim) if n in self.fixed else dim for n, dim in dims.items()
        }

    def _require_sizes(
        self, names: Collection[str], error: BaseException, location: str | None
    ) -> None:
        signature = self.function.signature
        unlisted = [n for n in names if not signature.dims[n].sizes and n not in self.vouchable]
        if unlisted:
            raise advice.needs_sizes(signature, unlisted, self.example, error, location) from error

    def _explore(self) -> tuple[list[Trace], list[Refusal]]:
        signature, dims = self.function.signature, self._dims()
        listed = math.prod(len(dims[name].sizes or ()) for name in self.fixed)
        if listed > MAX_TRACED_SIZES:
            raise ExportError(
                f"{' and '.join(self.fixed)} would be traced at {listed} sizes; "
                f"the limit is {MAX_TRACED_SIZES}.",
                Suggestion("list fewer sizes, or use ps.jit."),
            )
        covered = [[constraint.negated()] for constraint in signature.constraints]
        traces: list[Trace] = []
        failures: list[Failure] = []
        example_tried = bool(self.fixed.keys() & self.vouchable.keys())
        while True:
            point = uncovered(dims, covered)
            if point is None and not example_tried:  # It may broadcast where other sizes cannot.
                example_tried = True
                if not any(all(g.condition.holds(self.example) for g in t.guards) for t in traces):
                    point = dict(self.example)
            if point is None:
                break
            if max(len(traces), len(failures) // 4) >= MAX_VARIANTS * listed:
                self._too_many(traces)
            try:
                trace, cause = trace_at(self.function, point, self.fixed)
            except Failure as failure:
                failures.append(failure)
                covered.append([guard.condition for guard in failure.guards])
                continue
            if cause is not None:
                new = [name for name in trace.fixed if name not in self.fixed]
                self._require_sizes(new, cause.error, cause.location)
                for name in new:
                    self._fix(name, trace.fixed[name])
                return [], []
            traces.append(trace)
            covered.append([guard.condition for guard in trace.guards])
        if not traces:
            if not failures:
                raise SpecError(
                    f"No sizes meet the constraints {list(map(str, signature.constraints))}."
                )
            error = failures[-1].concrete or failures[-1].error
            raise advice.cannot_trace(error, frames.error_location(error)) from error
        return traces, [
            Refusal(f.guards, frames.summary(f.concrete or f.error), f.location) for f in failures
        ]

    def _too_many(self, traces: list[Trace]) -> NoReturn:
        guards = traces[-1].guards if traces else ()
        raise ExportError(
            f"The code branches on sizes in more than {MAX_VARIANTS} ways, the last being "
            f"{' and '.join(str(guard.condition) for guard in guards[-3:])}.",
            Suggestion("narrow the sizes with ps.Dim(min=, max=, multiple_of=) or sizes=."),
            Suggestion("use ps.jit, which traces only the outcomes that calls need."),
            location=next((g.location for g in reversed(guards) if g.location), None),
        )

    def _make_concrete(self, trace: Trace, failure: CannotLower) -> None:
        """Finds the dimensions without which a trace can be lowered."""
        error, signature = failure.error, self.function.signature
        location = failure.location
        report = Report(
            "traced", f"it cannot be lowered symbolically ({frames.summary(error)})", location
        )
        point = {name: trace.point[name] for name in signature.dims}

        def works(names: set[str]) -> Variant | None:
            try:
                concrete, _ = trace_at(
                    self.function, point, self.fixed | dict.fromkeys(names, report)
                )
                return pipeline.run(self._job(concrete), pipeline.PLAIN_EXPORT)
            except (CannotLower, Failure):
                return None

        symbolic = [variable.dim for variable in trace.variables.values()]
        symbolic.sort(
            key=lambda name: not signature.dims[name].sizes and name not in self.vouchable
        )
        chosen, variant = fewest(symbolic, works)
        if variant is None or not chosen:
            raise ExportError(
                f"The function cannot be lowered: {frames.summary(error)}", location=location
            ) from error
        try:
            self._require_sizes(sorted(chosen), error, location)
        except ExportError as refusal:
            fixes = [*([failure.fix] if failure.fix else []), *refusal.suggestions]
            raise ExportError(refusal.reason, *fixes, location=refusal.location) from error
        for name in chosen:
            self._fix(name, report)
