"""Traces a function until every admitted size has a variant or a reason to be refused."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NoReturn

from polyshape.exporting.lower import CannotLower, Lowering, Settings
from polyshape.inputs.dim import Dim
from polyshape.lowering.errors import ExportError, SpecError, Suggestion
from polyshape.runtime.variant import Refusal, Variant
from polyshape.tracing import advice, frames
from polyshape.tracing.function import Function
from polyshape.tracing.search import uncovered
from polyshape.tracing.trace import Failure, Report, Trace, fewest, trace_at

# The outcomes of branching on sizes, for each choice of the sizes that are listed and traced.
MAX_VARIANTS = 64
MAX_TRACED_SIZES = 1024


class Explorer:
    """Args:
    example: The sizes of the example arguments.
    vouchable: For dimensions with `pad_values`, a `Dim` that lists their buckets.

    Attributes:
        fixed: The dimensions that are traced at each of their sizes.
    """

    def __init__(
        self,
        function: Function,
        settings: Settings,
        example: Mapping[str, int],
        vouchable: Mapping[str, Dim],
    ) -> None:
        self._function = function
        self._settings = settings
        self._example = example
        self._vouchable = vouchable
        self.fixed: dict[str, Report] = {}

    def run(self) -> tuple[list[tuple[Lowering, Variant]], list[Refusal]]:
        while True:
            before = len(self.fixed)
            traces, refusals = self._explore()
            variants = []
            for trace in traces if len(self.fixed) == before else ():
                lowering = Lowering(trace, self._settings)
                try:
                    variant = lowering.variant()
                except CannotLower as failure:
                    self._make_concrete(trace, failure)
                    break
                variants.append((lowering, variant))
                # Better a compile per bucket that the user vouches for than one per size.
                for name, report in variant.reports.items():
                    if name in self._vouchable and report.strategy == "exact":
                        self._fix(name, report)
            if len(self.fixed) == before:
                return variants, refusals

    def _fix(self, name: str, report: Report) -> None:
        self.fixed[name] = report._replace(
            strategy="vouched" if name in self._vouchable else "traced"
        )

    def _dims(self) -> dict[str, Dim]:
        dims = self._function.signature.dims
        return {
            n: self._vouchable.get(n, dim) if n in self.fixed else dim for n, dim in dims.items()
        }

    def _require_sizes(
        self, names: Collection[str], error: BaseException, location: str | None
    ) -> None:
        signature = self._function.signature
        unlisted = [n for n in names if not signature.dims[n].sizes and n not in self._vouchable]
        if unlisted:
            raise advice.needs_sizes(signature, unlisted, self._example, error, location) from error

    def _explore(self) -> tuple[list[Trace], list[Refusal]]:
        signature, dims = self._function.signature, self._dims()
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
        example_tried = bool(self.fixed.keys() & self._vouchable.keys())
        while True:
            point = uncovered(dims, covered)
            if point is None and not example_tried:  # It may broadcast where other sizes cannot.
                example_tried = True
                if not any(all(g.condition.holds(self._example) for g in t.guards) for t in traces):
                    point = dict(self._example)
            if point is None:
                break
            if max(len(traces), len(failures) // 4) >= MAX_VARIANTS * listed:
                self._too_many(traces)
            try:
                trace = trace_at(self._function, point, self.fixed)
            except Failure as failure:
                failures.append(failure)
                covered.append([guard.condition for guard in failure.guards])
                continue
            if trace.cause is not None:
                new = [name for name in trace.fixed if name not in self.fixed]
                self._require_sizes(new, trace.cause.error, trace.cause.location)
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
        error, signature = failure.error, self._function.signature
        location = failure.location
        report = Report(
            "traced", f"it cannot be lowered symbolically ({frames.summary(error)})", location
        )
        point = {name: trace.observer.point[name] for name in signature.dims}

        def works(names: set[str]) -> Variant | None:
            try:
                concrete = trace_at(
                    self._function, point, self.fixed | dict.fromkeys(names, report)
                )
                return Lowering(concrete, self._settings).variant()
            except (CannotLower, Failure):
                return None

        symbolic = [variable.dim for variable in trace.region.variables.values()]
        symbolic.sort(
            key=lambda name: not signature.dims[name].sizes and name not in self._vouchable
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
