"""Finds a trace that agrees with the truth, and in which as few dimensions as possible are ints."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.frontend import frames
from polyshape.frontend.check import samples
from polyshape.frontend.check.runs import Runs, Sizes
from polyshape.frontend.check.truth import Difference, Truth
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic.region import Region
from polyshape.frontend.symbolic.tracing import Failure, fewest
from polyshape.ir.sizes import Guard, Report
from polyshape.ir.trace import Trace
from polyshape.ir.variant import wrapping
from polyshape.lowering.dims import Condition, var
from polyshape.lowering.lifted import format_sizes

# Where guards leave a dimension this few sizes, tracing each is no fallback worth a mention.
FEW_SIZES = 8
# How often a trace is made again, to set apart sizes at which JAX takes a shortcut.
_MAX_SHORTCUTS = 6


class Checker:
    """Makes the traces of one export, or of one call of a `ps.jit` function.

    Args:
        sizes: Those of the example, or of the call.
        buckets: The call's, if other sizes can get traces later. If not, one trace is tried for
            empty and other sizes together, and it is checked at sizes all over its range.
    """

    def __init__(self, function: Function, sizes: Sizes, buckets: Sizes | None = None) -> None:
        self._function, self._sizes, self._lazily = function, dict(sizes), buckets is not None
        self._dims = function.signature.dims
        self._buckets = buckets or {name: dim.high for name, dim in self._dims.items()}
        self.runs = Runs(function, lazily=self._lazily)
        self._spread: set[Hashable] = set()

    def at_counts(self, counts: Sizes) -> Checker:
        """One for the path that the function takes at these values of data-dependent variables."""
        function = dataclasses.replace(self._function, counts=dict(counts))
        return Checker(function, self._sizes, self._buckets if self._lazily else None)

    def trace_at(self, point: Sizes, fixed: Mapping[str, Report]) -> tuple[Trace, Failure | None]:
        """Traces at `point`, making concrete the `fixed` dimensions and as few others as possible.

        Returns:
            The trace and, if more dimensions had to be concrete, the failure that showed it.

        Raises:
            Failure: The function fails at these sizes, as it would under `jax.jit`.
        """
        dims, nonempty = self._dims, self._nonempty(point)
        for given in ([], nonempty) if nonempty and not self._lazily else (nonempty,):
            try:
                general = self._checked(point, fixed, given)
                return dataclasses.replace(general, fixed=dict(fixed)), None
            except Failure as error:
                failure = error
        if not failure.region.symbols.variables and not isinstance(failure.error, frames.Differs):
            failure.concrete = failure.error
            raise failure

        def with_concrete(more: set[str]) -> Trace | None:
            try:
                return self._checked(point, {*fixed, *failure.suspects, *more}, nonempty)
            except Failure as error:
                failure.concrete = error.error
                return None

        spans = failure.region.spans
        open_dims = sorted(
            (n for n in dims if len(spans[n]) > 1), key=lambda n: len(spans[n]) > FEW_SIZES
        )
        chosen: set[str] = set()
        trace = with_concrete(chosen) if failure.suspects else None
        if trace is None and with_concrete(set(dims)) is not None:  # Else the function refuses.
            chosen, trace = fewest(open_dims or [n for n in dims if n not in fixed], with_concrete)
        if trace is None:
            failure.concrete = failure.concrete or failure.error
            raise failure
        declared = Region(dims, [*map(Guard, self._function.signature.constraints)], point, ())
        added = {}
        for name in sorted({*chosen, *failure.suspects}):
            whole = declared.spans[name]
            if len(spans[name]) > FEW_SIZES or len(spans[name]) >= len(whole) - (0 in whole):
                added[name] = failure.report
        return dataclasses.replace(trace, fixed={**fixed, **added}), failure if added else None

    def guess(self, sizes: Sizes, fixed: Mapping[str, Report]) -> Trace:
        """A trace that is not checked, and so must not be run. Raises `Failure`."""
        if self._dims.keys() <= fixed.keys():
            trace = self.runs.real(sizes)
        else:
            trace, _ = self.runs.settle(sizes, fixed, self._nonempty(sizes))
        return dataclasses.replace(trace, fixed=dict(fixed))

    def agrees(self, trace: Trace) -> bool:
        """Whether a trace that was made for other sizes is right for this call's bucket."""
        self.runs.real(self._sizes)
        if self.runs.counted():
            return False
        guards = [*self._function.signature.constraints, *(g.condition for g in trace.guards)]
        listed = [self._sizes, *self._neighbours(trace)]
        within = (sizes for sizes in listed if all(c.holds(sizes) for c in guards))
        return not any(self.difference(trace, s) for s in within) and self.runs.is_unharmed()

    def difference(self, trace: Trace, sizes: Sizes) -> Difference | None:
        """How a symbolic trace differs from the truth at sizes that meet its guards."""
        try:
            truth = self.runs.truth(sizes)
            at = {**trace.point, **truth.trace.point}
            is_elsewhere = any(trace.point[name] != size for name, size in sizes.items())
            if is_elsewhere and not all(guard.condition.holds(at) for guard in trace.deferred):
                return None  # At these sizes, such counts take another path.
            found = truth.difference(trace.stand_in or trace)
            if found is not None and trace.twins:
                # Where a twin stood in for a function of JAX, it does so at real ints too.
                mirror, _ = self.runs.settle(sizes, self._dims, mirrored=trace)
                found = Truth(mirror).difference(trace.stand_in or trace)
        except Failure as failure:
            if not all(guard.condition.holds({**trace.point, **sizes}) for guard in trace.deferred):
                return None
            error = frames.summary(failure.error)
            return Difference(f"a result in place of {error}", failure.location)
        return found

    def _checked(self, point: Sizes, fixed: Collection[str], given: Sequence[Guard]) -> Trace:
        """A trace that agrees with the truth. Raises `Failure`."""
        if self._dims.keys() <= set(fixed):
            return self.runs.real(point)
        general = None
        for _ in range(_MAX_SHORTCUTS):
            trace, observer = self.runs.settle(point, fixed, given)
            cached = self.runs.cached
            if self._function.stand_in is not None:
                stand_in = self.runs.again(trace, self._function.stand_in)
                trace = dataclasses.replace(trace, stand_in=stand_in)
            general = general or trace
            found = self._first_difference(trace, fixed, cached)
            if found is None:
                return trace
            sizes, (what, location) = found
            # JAX takes shortcuts for some ints, such as 1. Those sizes get a trace of their own.
            if not (shortcuts := observer.shortcuts(sizes)):
                break
            elsewhere = [c.negated() for c in shortcuts if not c.holds(point)]
            given = [*given, *(Guard(c, location) for c in elsewhere[:1] or shortcuts)]
        assert general is not None
        error = frames.Differs(f"at {format_sizes(sizes)}, symbolic sizes give {what}")
        region = Region(self._dims, general.facts, point, fixed)
        raise Failure(error, location, general.guards, region)

    def _first_difference(
        self, trace: Trace, fixed: Collection[str], cached: Sequence[Sizes] | None
    ) -> tuple[Sizes, Difference] | None:
        point = {name: trace.point[name] for name in self._dims}
        if cached is None:
            return point, Difference("a lookup whose hits are too many, or not known", None)
        guards = [*self._function.signature.constraints, *(g.condition for g in trace.guards)]
        # Of the traces for each size of some dimensions, only the first of a kind gets many.
        kind = frozenset(c for c in guards if not c.names <= set(fixed))
        listed = [point, self._sizes, *cached, *self._neighbours(trace)]
        if not self._lazily and kind not in self._spread:
            listed += samples.spread(self._dims, guards)
        if earlier := self._function.earlier:  # The function's Python must not run for the check.
            others = ({**point, **sizes} for sizes in earlier.real_sizes())
            listed = [sizes for sizes in (point, *others) if earlier.run_at(sizes, self._dims)]
        within = {tuple(s.items()): s for s in listed if all(c.holds(s) for c in guards)}
        for sizes in [*within.values()][: 1 if earlier else None] or [point]:
            found = self.difference(trace, sizes)
            if found is not None and (self._lazily or not _leaves_int32(trace, sizes)):
                return sizes, found
        self._spread.add(kind)
        return None

    def _neighbours(self, trace: Trace) -> Iterator[Sizes]:
        """Code that tells ints from symbolic sizes may compare only the ints, and with no guard."""
        point = self._sizes if self._lazily else {name: trace.point[name] for name in self._dims}
        names = () if self._function.earlier else trace.told_apart
        return samples.each(self._dims, names, point, self._buckets)

    def _nonempty(self, point: Sizes) -> list[Guard]:
        return [
            Guard(Condition.of(var(name), ">" if point[name] else "==", 0))
            for name, dim in self._dims.items()
            if dim.low == 0
        ]


def _leaves_int32(trace: Trace, sizes: Sizes) -> bool:
    """A model refuses a call at such sizes."""
    values = {**trace.point, **{n: v.value(sizes[v.dim]) for n, v in trace.variables.items()}}
    used = survey.intermediates(trace.jaxpr) | survey.int32_sizes(trace.jaxpr)
    return bool(wrapping(used, values))
