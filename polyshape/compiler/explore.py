"""Traces a function until every admitted size has a variant or a reason to be refused."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.bucketing.policies import Policy
from polyshape.compiler import pipeline
from polyshape.compiler.job import CannotLower, Job, NeedsEachSize
from polyshape.compiler.retracing import Sorter
from polyshape.frontend import advice, frames
from polyshape.frontend.check.checker import Checker
from polyshape.frontend.cover import MAX_VARIANTS, TooManyPaths, cover
from polyshape.frontend.function import Function, function_name
from polyshape.frontend.reporting import kept_callbacks, reporting
from polyshape.frontend.symbolic.tracing import Failure, fewest
from polyshape.inputs.dim import Dim
from polyshape.inputs.options import Options
from polyshape.ir.lookup import Lookup
from polyshape.ir.sizes import BY_REQUEST, Guard, Report, retraced
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Refusal, Variant
from polyshape.logs import ProgressBar
from polyshape.lowering.compat import own_lines
from polyshape.lowering.errors import ExportError, SpecError, Suggestion

MAX_TRACES = 16_384
MAX_TABLE_BYTES = 2**30
# Programs for concrete sizes: if `Dim` lists these, and if it only bounds them.
MAX_TRACED_SIZES = 1024
MAX_SKELETONS = 256
# Under `strict`, up to this many sizes are traced first, for the error to name the final strategy.
_FEW_TRACES = 32
_NARROW = Suggestion("narrow the sizes with ps.Dim(min=, max=, multiple_of=) or sizes=.")
_USE_JIT = Suggestion("use ps.jit, which traces only the sizes that calls need.")


class _Again(Exception):
    """One more dimension has to be concrete, or has to be compiled per size."""


@dataclasses.dataclass
class Explorer:
    """Finds the variants of a function.

    Attributes:
        passes: Those to run on each trace.
        example: The sizes of the example arguments.
        vouchable: For dimensions with `pad_values`, a `Dim` that lists their buckets.
        fixed: The dimensions that are traced at each of their sizes. It grows as they are found.
        only: If given, the sizes that it has no filling for are left out.
    """

    function: Function
    policies: Mapping[str, Policy]
    options: Options
    passes: Sequence[pipeline.Pass]
    example: Mapping[str, int]
    vouchable: Mapping[str, Dim] = dataclasses.field(default_factory=dict)
    fixed: dict[str, Report] = dataclasses.field(default_factory=dict)
    only: Lookup | None = None

    @functools.cached_property
    def checker(self) -> Checker:
        return Checker(self.function, self.example)

    def run(self) -> tuple[list[Trace], list[Variant], list[Refusal]]:
        if self.function.concrete:
            self.fixed = dict.fromkeys(self.function.signature.dims, BY_REQUEST) | self.fixed
        if unbounded := self._unbounded(self.fixed):
            raise advice.needs_max(self.function.signature, unbounded, self.example, None, None)
        for name, report in self.fixed.items():
            self._fix(name, report)
        with own_lines(), contextlib.suppress(Failure):  # The example may be one that it refuses.
            self.checker.runs.real(self.example)
        while True:
            try:
                with own_lines():
                    found, refusals = self._explore()
                traces, variants = [trace for trace, _ in found], [self._compile(*f) for f in found]
            except _Again:
                continue
            return traces, variants, refusals

    def _compile(self, trace: Trace, lookup: Lookup | None) -> Variant:
        trace = dataclasses.replace(trace, fixed=dict(self.fixed))
        try:
            variant = pipeline.run(self._job(trace), self.passes)
        except NeedsEachSize as failure:
            self.fixed |= failure.reports
            raise _Again from None
        except CannotLower as failure:
            self._make_concrete(trace, failure)
            raise _Again from None
        # Better a compile per bucket that the user vouches for than one per size.
        for name, report in variant.reports.items():
            if name in self.vouchable and report.strategy == "exact":
                self._fix(name, report)
                raise _Again
        return dataclasses.replace(variant, lookup=lookup)

    def _job(self, trace: Trace) -> Job:
        signature, buckets = self.function.signature, {}
        for name, dim in signature.dims.items():
            policy, size = self.policies[name], trace.point[name]
            buckets[name] = size if policy.per else policy.capped(size, dim.high)
        name = function_name(self.function.fn)
        return Job(
            name, trace, signature, self.policies, buckets, self.options, example=self.example
        )

    def _fix(self, name: str, report: Report) -> None:
        strategy = "traced" if self.policies[name].kind == "exact" else "retraced"
        self.fixed[name] = report._replace(
            strategy="vouched" if name in self.vouchable else strategy
        )

    def _unbounded(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.function.signature.limits[name] is None]

    def _fix_all(self, names: Collection[str], failure: Failure) -> None:
        """Makes dimensions concrete because of a failure, and starts again."""
        if unbounded := self._unbounded(names):
            error, signature = failure.error, self.function.signature
            raise advice.needs_max(
                signature, unbounded, self.example, error, failure.location
            ) from error
        for name in names:
            self._fix(name, failure.report)
        raise _Again

    def _points(self) -> list[dict[str, int]]:
        """Each choice of sizes for the fixed dimensions, the largest first."""
        signature, options = self.function.signature, []
        for name in self.fixed:
            dim = self.vouchable.get(name, signature.dims[name])
            last = signature.limits[name] or 0
            options.append((dim.sizes or range(dim.low, last + 1, dim.multiple_of))[::-1])
        own = [c for c in signature.constraints if c.names <= self.fixed.keys()]
        points = (
            dict(zip(self.fixed, sizes, strict=True)) for sizes in itertools.product(*options)
        )
        points = (p for p in points if all(condition.holds(p) for condition in own))
        if self.only is not None:
            points = (p for p in points if self.only.point(p) in self.only.fillings)
        count = math.prod(map(len, options))
        listed = [] if count > 64 * MAX_TRACES else [*itertools.islice(points, MAX_TRACES + 1)]
        limit = MAX_TRACES if retraced(self.fixed) else self._most_programs()
        if count > 64 * MAX_TRACES or len(listed) > limit:
            raise self._too_much(f"would be traced at up to {count} sizes; the limit is {limit}")
        return listed

    def _most_programs(self) -> int:
        dims = self.function.signature.dims
        listed = all(dims[name].sizes or name in self.vouchable for name in self.fixed)
        return MAX_TRACED_SIZES if listed else MAX_SKELETONS

    def _grows_steadily(self, points: Sequence[Mapping[str, int]], step: int) -> bool:
        """Whether each `step` sizes add ops, as a loop in Python does. A few traces tell."""
        if len(self.fixed) > 1:
            return False
        counts = [0]
        for start in len(points) - 1, len(points) // 2, 2 * step:
            for point in points[start::-step][:3]:
                trace = next(self._traces_at(point, []), None)
                counts.append(sum(1 for _ in survey.equations(trace.jaxpr)) if trace else 0)
                if counts[-1] <= counts[-2]:
                    return False
        return True

    def _too_much(self, what: str) -> ExportError:
        report, signature = list(self.fixed.values())[-1], self.function.signature
        listed = (
            dataclasses.replace(signature.dims[n], sizes=[self.example[n]]) for n in self.fixed
        )
        return ExportError(
            f"{' and '.join(self.fixed)} {what}. The cause: {report.reason}.",
            signature.suggest("lower the max, or list the sizes to serve, as in", *listed),
            _USE_JIT,
            location=report.location,
        )

    def _explore(self) -> tuple[list[tuple[Trace, Lookup | None]], list[Refusal]]:
        signature, dims = self.function.signature, retraced(self.fixed)
        sorter, traces = Sorter(dims), []
        failures: list[Failure] = []
        title = f"Tracing {function_name(self.function.fn)!r} at each {' and '.join(self.fixed)}"
        hidden = sys.stderr is None or not self.fixed
        points, limit = self._points(), self._most_programs()
        if self.options.strict and len(points) > _FEW_TRACES:
            for name, report in self.fixed.items():
                advice.announce(function_name(self.function.fn), name, report, strict=True)
        too_many = f"gives more than {limit} different programs, which is the limit"
        if len(points) > limit and self._grows_steadily(points, max(len(points) // limit // 2, 1)):
            raise self._too_much(too_many)
        for point in ProgressBar(points, title, disable=hidden, delay=2, mininterval=1):
            for trace in self._traces_at(point, failures):
                if dims:
                    sorter.add(trace)
                else:
                    traces.append(trace)
            if sorter.skeletons > limit:
                raise self._too_much(too_many)
            if sorter.bytes > MAX_TABLE_BYTES:
                raise self._too_much(
                    f"needs over {MAX_TABLE_BYTES} bytes of tables, which is the limit"
                )
        found = [*((trace, None) for trace in traces), *sorter.traces(signature.dims)]
        if not found:
            if not failures:
                raise SpecError(
                    f"No sizes meet the constraints {list(map(str, signature.constraints))}."
                )
            error = failures[-1].concrete or failures[-1].error
            raise advice.cannot_trace(error, frames.error_location(error)) from error
        shared = {
            name for trace, _ in found if trace.generalised for name in trace.generalised.dims
        }
        for name in set(dims) - shared:
            if len({trace.point[name] for trace, _ in found}) > 1:
                self.fixed[name] = self.fixed[name]._replace(strategy="traced")
        return found, [
            Refusal(f.guards, frames.summary(f.concrete or f.error), f.location) for f in failures
        ]

    def _traces_at(self, fixed: Mapping[str, int], failures: list[Failure]) -> Iterator[Trace]:
        """The traces for all sizes of the symbolic dimensions, at these of the others."""
        signature = self.function.signature
        dims = {**signature.dims, **{name: Dim(name, sizes=[size]) for name, size in fixed.items()}}
        is_example = all(self.example[name] == size for name, size in fixed.items())
        example = self.example if is_example else None
        try:
            for trace, failure in cover(
                self.checker, dims, signature.constraints, example, self.fixed
            ):
                if trace is not None and failure is not None:
                    self._fix_all([name for name in trace.fixed if name not in self.fixed], failure)
                if trace is not None:
                    yield reporting(trace, kept_callbacks(self.options.strip_debug))
                elif failure is not None:
                    # What it would do at the other sizes of a suspect is not known.
                    if failure.suspects and not self._unbounded(failure.suspects):
                        self._fix_all(sorted(failure.suspects), failure)
                    failures[-1:] = [f.without_frames() for f in failures[-1:]]
                    failures.append(failure)
        except TooManyPaths as error:
            self._too_many(error.guards)

    def _too_many(self, guards: Sequence[Guard]) -> None:
        reason = f"The code branches on sizes in more than {MAX_VARIANTS} ways"
        location = next((g.location for g in reversed(guards) if g.location), None)
        asked = {name for guard in guards for name in guard.condition.names} - self.fixed.keys()
        if asked and not self._unbounded(asked):
            for name in sorted(asked):
                self._fix(name, Report("retraced", reason.lower(), location))
            raise _Again
        raise ExportError(
            f"{reason}, the last being "
            f"{' and '.join(str(guard.condition) for guard in guards[-3:])}.",
            _NARROW,
            _USE_JIT,
            location=location,
        )

    def _make_concrete(self, trace: Trace, failure: CannotLower) -> None:
        """Finds the dimensions without which a trace can be lowered."""
        error, location, signature = failure.error, failure.location, self.function.signature
        reason = f"it cannot be lowered symbolically ({frames.summary(error)})"
        report = Report("traced", reason, location)
        point = {name: trace.point[name] for name in signature.dims}

        def works(names: set[str]) -> Variant | None:
            try:
                concrete, _ = self.checker.trace_at(
                    point, self.fixed | dict.fromkeys(names, report)
                )
                job = self._job(reporting(concrete, kept_callbacks(self.options.strip_debug)))
                return pipeline.run(job, pipeline.PLAIN_EXPORT)
            except (CannotLower, Failure):
                return None

        symbolic = [variable.dim for variable in trace.variables.values()]
        symbolic.sort(key=lambda name: signature.limits[name] is None)
        chosen, variant = fewest(symbolic, works)
        if variant is None or not chosen:
            raise ExportError(
                f"The function cannot be lowered: {frames.summary(error)}", location=location
            ) from error
        if unbounded := self._unbounded(sorted(chosen)):
            refusal = advice.needs_sizes(signature, unbounded, self.example, error, location)
            fixes = [*([failure.fix] if failure.fix else []), *refusal.suggestions]
            raise ExportError(refusal.reason, *fixes, location=refusal.location) from error
        for name in chosen:
            self.fixed[name] = report._replace(
                strategy="vouched" if name in self.vouchable else "traced"
            )
