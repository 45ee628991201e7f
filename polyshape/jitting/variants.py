"""Makes the variants of a `ps.jit` function for one signature, and checks them at later sizes."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping

import jax

from polyshape.bucketing import survey
from polyshape.compiler.job import NeedsEachSize
from polyshape.frontend.check.checker import Checker
from polyshape.frontend.check.runs import HasState, Runs, Sizes
from polyshape.frontend.check.snapshot import Snapshot
from polyshape.frontend.function import Function
from polyshape.frontend.reporting import reporting
from polyshape.frontend.symbolic import selection
from polyshape.frontend.symbolic.tracing import Failure
from polyshape.ir.sizes import Report, retraced
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.jitting.constants import with_own_constants
from polyshape.jitting.derived import ClosesOverTracer
from polyshape.jitting.recording import Changed
from polyshape.jitting.retracing import Retracer
from polyshape.lowering import compat
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.types import Array

_TRACES_KEPT_BY_JAX = 512
# Without probes, how many sizes it takes to conclude that no two traces are alike.
_CALLS_TO_LEARN_FROM = 4


@dataclasses.dataclass
class Findings:
    """What the traces of one function have shown, under any signature.

    Attributes:
        on_fallback: Told of each dimension that falls back.
        constants: By id, the arrays that traces have closed over.
        state: Set if the function must run only where `jax.jit` would run it.
        spoiled: Set if it has run more often, and no longer gives what `jax.jit` would get.
    """

    on_fallback: Callable[[str, Report], None]
    constants: weakref.WeakValueDictionary[int, Array] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    state: Report | None = None
    spoiled: tuple[str, str | None] | None = None


class VariantMaker:
    """Traces, checks and compiles to a jaxpr.

    Args:
        fixed: The dimensions that are known to need ints. It gains those that turn out to.
    """

    def __init__(self, function: Function, findings: Findings, fixed: dict[str, Report]) -> None:
        self.fixed = fixed
        self._function, self._findings = function, findings
        self._traces: weakref.WeakKeyDictionary[Variant, Trace] = weakref.WeakKeyDictionary()
        self._counts: weakref.WeakKeyDictionary[Variant, dict[str, int]] = (
            weakref.WeakKeyDictionary()
        )
        # Those that were traced from what the function can read now, which is `_snapshot`.
        self._current: weakref.WeakSet[Variant] = weakref.WeakSet()
        self._snapshot: Snapshot | None = None
        self._retracer: Retracer | None = None
        self._retraces = 0
        self._learns_from_calls = findings.state is not None
        if function.earlier is not None:
            dims = function.signature.dims
            self.fixed |= {n: r for n, r in function.earlier.fixed.items() if n in dims}

    def may_serve(self, variant: Variant) -> bool:
        """Whether it may serve sizes that the function has not run at."""
        is_current = variant in self._current and not self._has_state()
        return is_current or not self._is_symbolic(variant)

    def counts_of(self, variant: Variant) -> dict[str, int]:
        """Values of its data-dependent variables at which the function takes its path."""
        return self._counts.get(variant, {})

    def notice_changes(self) -> None:
        """To call before a new shape. `jax.jit` would trace it, and see what has changed."""
        if self._snapshot is not None and self._snapshot.is_stale():
            if self._retracer is not None:  # A nested `jax.jit` has the old value for its probes.
                selection.forget_nested_traces()
            self._retracer = None if self._current else self._retracer
            self._current, self._snapshot = weakref.WeakSet(), None

    def notice_writes(self, variant: Variant) -> bool:
        """To call after the runs that have made or checked `variant`: whether they wrote anything.

        Other variants may have read the old value of a variable, but no new entry of a cache.
        """
        before = self._snapshot
        is_ahead = self._current or (self._retracer is not None and not self._has_state())
        if not is_ahead or self._function.earlier or (before and not before.is_stale()):
            return False
        if before and not all(change.is_entry for change in before.changes()):
            self._current -= {other for other in self._traces if other is not variant}
        self._snapshot = Snapshot(self._function.roots)
        return before is not None

    def is_right(self, variant: Variant, checker: Checker, sizes: Sizes) -> bool:
        """Whether a variant that was made at other sizes agrees with the truth at these."""
        earlier = self._function.earlier
        if not self._is_symbolic(variant) or (earlier and not earlier.run_at(sizes, sizes)):
            return True  # A backward pass is checked where its forward pass has been.
        if variant.lookup is not None:  # It keeps no trace of its own for these sizes.
            return False
        return checker.agrees(self._traces[variant])

    def make(
        self, checker: Checker, sizes: Sizes, buckets: Sizes, compile: Callable[[Trace], Variant]
    ) -> Variant:
        """One that applies at these sizes. Raises `Failure` if the function does."""
        runs, findings = checker.runs, self._findings
        if self._has_state() and findings.state is not None:
            if findings.spoiled is not None:
                raise HasState(*findings.spoiled)
            self._follow_calls(findings.state)
        if self._function.earlier is None:
            self._refuse_tracers(runs.first or runs.real(sizes))
        first = None
        while True:
            try:
                trace = first or self._trace(checker, sizes)
                trace = dataclasses.replace(trace, fixed=dict(self.fixed))
                variant = self._variant(checker, trace, buckets, compile)
                self._counts[variant] = dict(runs.function.counts)
                if first is None:
                    runs.end()
                if self._is_symbolic(variant):
                    self._current.add(variant)
                return variant
            except NeedsEachSize as failure:
                self._fall_back(failure.reports)
            except HasState as error:
                first = self._first_trace(runs, error)

    def _is_symbolic(self, variant: Variant) -> bool:
        """Whether its trace saw any dimension as a symbolic size."""
        dims = self._function.signature.dims.keys() - variant.reports.keys()
        return any(variable.dim in dims for variable in variant.variables.values())

    def _has_state(self) -> bool:
        return self._findings.state is not None and self._function.earlier is None

    def _first_trace(self, runs: Runs, error: HasState) -> Trace:
        """That of the run which `jax.jit` would have made, for a function that has state."""
        if runs.first is None or self._function.earlier is not None:
            raise error
        report = Report("retraced", f"it depends on its earlier runs: {error.how}", error.location)
        is_intact, jaxpr = runs.is_first_intact(), with_own_constants(runs.first.jaxpr)
        self._findings.state = report
        if not runs.is_unharmed():
            self._findings.spoiled = error.how, error.location
        if not is_intact:
            raise error
        self._follow_calls(report)
        self._retracer = None
        return dataclasses.replace(runs.first, jaxpr=jaxpr)

    def _follow_calls(self, report: Report) -> None:
        """From now on the function runs once for each size of a call, and at no other."""
        self._learns_from_calls = True
        for name in self._function.signature.dims:
            if self.fixed.get(name, report).strategy == "retraced":
                self.fixed[name] = report

    def _fall_back(self, reports: Mapping[str, Report]) -> None:
        for name, report in reports.items():
            if self.fixed.get(name) != report:
                self._findings.on_fallback(name, report)
                self.fixed[name] = report

    def _refuse_tracers(self, trace: Trace) -> None:
        if len(trace.jaxpr.in_avals) > len(self._function.specs):
            raise ClosesOverTracer("it closes over a value that JAX is tracing")

    def _trace(self, checker: Checker, sizes: Sizes) -> Trace:
        trace, _ = checker.trace_at(sizes, self.fixed)
        self._refuse_tracers(trace)
        self._fall_back({**trace.fixed, **self._remembered(trace)})
        if self.fixed.keys() != trace.fixed.keys():
            trace, _ = checker.trace_at(sizes, self.fixed)
        return trace

    def _variant(
        self, checker: Checker, trace: Trace, buckets: Sizes, compile: Callable[[Trace], Variant]
    ) -> Variant:
        held = (x for inner in survey.walk(trace.jaxpr) for x, _ in survey.constants(inner))
        self._findings.constants.update({id(x): x for x in held if isinstance(x, jax.Array)})
        dims = tuple(retraced(self.fixed))
        if not dims:
            own = with_own_constants(trace.jaxpr)
            written = own if trace.written is trace.jaxpr else trace.written
            trace = reporting(dataclasses.replace(trace, jaxpr=own, written=written))
            self._traces[variant := compile(trace)] = trace
            return variant
        if self._retracer is None or self._retracer.dims != dims:
            self._retracer = Retracer(self._function.signature, dims, compile)
        self._retraces += 1
        if self._retraces % _TRACES_KEPT_BY_JAX == 0:
            compat.forget_library_traces()
        variant = self._retracer.variant(
            reporting(trace), buckets, functools.partial(self._probe, checker)
        )
        unshared = self._retracer.unshared
        if unshared and (not self._learns_from_calls or self._retraces > _CALLS_TO_LEARN_FROM):
            raise NeedsEachSize({n: self.fixed[n]._replace(strategy="traced") for n in unshared})
        return variant

    def _remembered(self, trace: Trace) -> dict[str, Report]:
        """The dimensions that the function compares with the size of its last run.

        Its guards then hold at that one size. Two traces of other code part at a common question.
        """
        found, answers = {}, {fact.condition.negated() for fact in trace.facts}
        for earlier in () if trace.deferred else self._traces.values():
            if (
                answers
                and earlier.facts
                and answers.isdisjoint(fact.condition for fact in earlier.facts)
            ):
                for name, size in _pinned(trace).items():
                    if _pinned(earlier).get(name, size) != size:
                        why = "the code compares it with a size that it has kept"
                        found[name] = Report("retraced", why, trace.facts[-1].location)
        return found

    def _probe(self, checker: Checker, sizes: Sizes) -> Trace | None:
        earlier = self._function.earlier
        if earlier is None:
            self._learns_from_calls = self._learns_from_calls or not checker.runs.may_probe()
        elif self.fixed.keys() <= earlier.fixed.keys() and not earlier.run_at(sizes, self.fixed):
            return None
        try:
            return None if self._learns_from_calls else reporting(checker.guess(sizes, self.fixed))
        except (Failure, ShapeError, Changed):  # The function may refuse sizes that no call has.
            return None


def _pinned(trace: Trace) -> dict[str, int]:
    """The dimensions that guards leave one size, other than those that JAX broadcasts."""
    sizes = (item for item in trace.symbols.sizes.items() if item[0] not in trace.fixed)
    return {name: size for name, size in sizes if isinstance(size, int) and size > 1}
