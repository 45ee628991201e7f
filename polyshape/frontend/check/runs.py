"""Runs a function for its traces: first at real ints, then with symbolic sizes, last at real ints.

The first run is the one that `jax.jit` would make, so layers that build themselves and tables that
grow see true sizes. A symbolic trace is handed out only once it has agreed with a real one. The
last run shows whether those in between have changed the function.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.frontend import frames
from polyshape.frontend.check import samples
from polyshape.frontend.check.truth import Difference, Truth
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic import objects
from polyshape.frontend.symbolic.observer import Observer
from polyshape.frontend.symbolic.region import Region
from polyshape.frontend.symbolic.tracing import Failure, fewest, settle, trace_again
from polyshape.ir.sizes import Guard, Report
from polyshape.ir.trace import Trace
from polyshape.ir.variant import wrapping
from polyshape.lowering.dims import Condition, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.tables import Table

Sizes = Mapping[str, int]
# Where guards leave a dimension this few sizes, tracing each is no fallback worth a mention.
FEW_SIZES = 8
# How often a trace is made again, to set apart sizes at which JAX takes a shortcut.
_MAX_SHORTCUTS = 6
# How many sizes a dict may have entries for, each of which takes a trace to check.
_MAX_CACHED = 256


class HasState(ExportError):
    """What the function computes depends on its earlier runs."""

    def __init__(self, how: str, location: str | None) -> None:
        self.how = how
        super().__init__(
            f"What the function computes depends on how often and at which sizes it has run: {how}.",
            Suggestion("pass the state, or a jax.random key, as an argument."),
            Suggestion(
                "use ps.jit with buckets=ps.buckets.exact(), which runs it as jax.jit does."
            ),
            location=location,
        )


class Runs:
    """The runs that one export makes, or one call of a `ps.jit` function that needs a trace.

    Args:
        sizes: Those of the call, or of the example.
        lazily: Whether other sizes can get traces later. If not, one trace is tried for empty and
            other sizes together, and it must be right for all that are within the bounds.

    Attributes:
        first: The trace of the first run that did not fail.
        has_run: Whether there has been any.
    """

    def __init__(self, function: Function, sizes: Sizes, *, lazily: bool = False) -> None:
        self.function = function
        self.first: Trace | None = None
        self.has_run = False
        self._sizes, self._lazily = dict(sizes), lazily
        self._dims = function.signature.dims
        self._truth: Truth | None = None
        self._draws: dict[int, Hashable] = {}
        self._latest: Trace | None = None
        self._truths: Table[Hashable, Truth] = Table(8)
        self._compared: dict[Any, Trace] = {}
        self._spread: set[Hashable] = set()
        self._tried_leftovers = self._has_cache = False

    def real(self, sizes: Sizes) -> Trace:
        """The trace at real ints. Raises `Failure` if the function does, or else `HasState`."""
        if self._latest is not None and self._key(self._latest.point) == self._key(sizes):
            return self._latest
        self.leave()
        is_repeat = self.first is not None and self._key(self.first.point) == self._key(sizes)
        try:
            trace, _ = self._settle(sizes, self._dims)
        except Failure as failure:
            if not is_repeat:
                raise
            how = f"a second run raises {frames.summary(failure.error)}"
            raise HasState(how, failure.location) from failure.error
        if is_repeat and (found := self._first_truth().difference(trace)):
            raise HasState(f"a second run gives {found.what}", found.location)
        self.first, self._latest = self.first or trace, trace
        return trace

    def leave(self) -> None:
        """To call before any other run, which may overwrite the constants of the last trace."""
        if self.first is not None:
            self._first_truth()
        self._latest = None

    def end(self) -> None:
        """The last run, if there has been any since the first. Raises `HasState`."""
        if self.first is None or self._truth is None:
            return
        self.real(self.first.point)
        now = objects.draws(self.function.roots)
        if self._draws != {key: now.get(key) for key in self._draws}:
            raise HasState("it draws random numbers in Python", None)

    def is_unharmed(self) -> bool:
        """Whether the function is as the first run left it, for all that another run shows."""
        try:
            self.end()
        except HasState:
            return False
        return True

    def is_first_intact(self) -> bool:
        """Whether `first` still has the constants that it was traced with."""
        return self.first is not None and self._first_truth().difference(self.first) is None

    def agrees(self, trace: Trace) -> bool:
        """Whether an earlier trace is right at the sizes of this call."""
        return self._difference(trace, self._sizes) is None

    def kept(self, trace: Trace) -> Trace:
        """What `agrees` must be given for a trace of these runs."""
        return self._compared.get(trace.written, trace)

    def guess(self, sizes: Sizes, fixed: Mapping[str, Report]) -> Trace:
        """A trace that is not checked, and so must not be run. Raises `Failure`."""
        if self._dims.keys() <= fixed.keys():
            trace = self.real(sizes)
        else:
            self.leave()
            trace, _ = self._settle(sizes, fixed, self._nonempty(sizes))
        return dataclasses.replace(trace, fixed=dict(fixed))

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
                return dataclasses.replace(
                    self._checked(point, fixed, given), fixed=dict(fixed)
                ), None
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
        if trace is None:
            chosen, trace = fewest(open_dims or dims.keys() - fixed.keys(), with_concrete)
        if trace is None:
            failure.concrete = failure.concrete or failure.error
            raise failure
        declared = Region(dims, [*map(Guard, self.function.signature.constraints)], point, ())
        added = {}
        for name in sorted({*chosen, *failure.suspects}):
            whole = declared.spans[name]
            if len(spans[name]) > FEW_SIZES or len(spans[name]) >= len(whole) - (0 in whole):
                added[name] = failure.report
        return dataclasses.replace(trace, fixed={**fixed, **added}), failure if added else None

    def again(self, like: Trace, function: Function | None = None) -> Trace:
        """The trace that the function gives now, with the answers that an earlier one was given."""
        self.leave()
        return trace_again(function or self.function, like, self._clean_up)

    def _checked(self, point: Sizes, fixed: Collection[str], given: Sequence[Guard]) -> Trace:
        """A trace that agrees with the truth. Raises `Failure`."""
        if self._dims.keys() <= set(fixed):
            return self.real(point)
        failures = []
        for _ in range(_MAX_SHORTCUTS):
            self.leave()
            trace, observer = self._settle(point, fixed, given)
            found = self._first_difference(trace, observer, fixed)
            if found is None:
                return trace
            sizes, (what, location) = found
            # JAX takes shortcuts for some ints, such as 1. Those sizes get a trace of their own.
            shortcuts = observer.shortcuts(sizes)
            if self._lazily and self._has_cache and sizes == self._sizes and not shortcuts:
                raise HasState(f"working out a stored entry again gives {what}", location)
            error = frames.Differs(f"at {format_sizes(sizes)}, symbolic sizes give {what}")
            region = Region(self._dims, trace.facts, point, fixed)
            failures.append(Failure(error, location, trace.guards, region))
            if not shortcuts:
                break
            elsewhere = [c.negated() for c in shortcuts if not c.holds(point)]
            given = [*given, *(Guard(c, location) for c in elsewhere[:1] or shortcuts)]
        raise dataclasses.replace(
            failures[-1], guards=failures[0].guards, region=failures[0].region
        )

    def _first_difference(
        self, trace: Trace, observer: Observer, fixed: Collection[str]
    ) -> tuple[Sizes, Difference] | None:
        if len(observer.cached) > _MAX_CACHED:
            why = Difference(f"a lookup among more than {_MAX_CACHED} sizes")
            return self._at(trace.point), why
        stand_in = self.function.stand_in
        compared = trace if stand_in is None else self.again(trace, stand_in)
        self._compared = {trace.written: compared}
        for sizes in self._samples(trace, observer, fixed):
            found = self._difference(compared, sizes)
            if found is not None and (self._lazily or not _leaves_int32(trace, sizes)):
                return sizes, found
        return None

    def _samples(self, trace: Trace, observer: Observer, fixed: Collection[str]) -> Iterator[Sizes]:
        point, earlier = self._at(trace.point), self.function.earlier
        guards = [*self.function.signature.constraints, *(g.condition for g in trace.guards)]

        def within(listed: Sequence[Sizes]) -> list[Sizes]:
            return [*{self._key(s): s for s in listed if all(c.holds(s) for c in guards)}.values()]

        if earlier is not None:  # The function's Python must not run for the check.
            recorded = within([point, *({**point, **sizes} for sizes in earlier.real_sizes())])
            yield next((sizes for sizes in recorded if earlier.run_at(sizes, self._dims)), point)
            return
        listed = [point, self._sizes, *observer.cached]
        # Of the traces for each size of some dimensions, only the first of a kind gets more.
        kind = frozenset(c for c in guards if not c.names <= set(fixed))
        if not self._lazily and kind not in self._spread:
            listed += samples.spread(self._dims, guards)
        yield from within(listed)
        self._spread.add(kind)

    def _difference(self, trace: Trace, sizes: Sizes) -> Difference | None:
        try:
            found = self._truth_at(sizes).difference(trace)
            if found is not None and trace.twins:
                # Where a twin stood in for a function of JAX, it does so at real ints too.
                self.leave()
                mirror, _ = self._settle(sizes, self._dims, mirrored=trace)
                found = Truth(mirror).difference(trace)
        except Failure as failure:
            return Difference(
                f"a result, and ints {frames.summary(failure.error)}", failure.location
            )
        return found

    def _truth_at(self, sizes: Sizes) -> Truth:
        key = self._key(sizes)
        if key not in self._truths and (self.first is None or key != self._key(self.first.point)):
            self._truths.put(key, Truth(self.real(sizes)))
        return self._truths.get(key) or self._first_truth()

    def _first_truth(self) -> Truth:
        assert self.first is not None
        if self._truth is None:
            self._truth, self._draws = Truth(self.first), objects.draws(self.function.roots)
        return self._truth

    def _settle(
        self,
        point: Sizes,
        fixed: Collection[str],
        given: Sequence[Guard] = (),
        mirrored: Trace | None = None,
    ) -> tuple[Trace, Observer]:
        point, self.has_run = self._at(point), True
        return settle(self.function, point, fixed, given, self._lazily, self._clean_up, mirrored)

    def _clean_up(self, observer: Observer) -> None:
        """After each run with symbolic sizes, takes them out of the user's objects."""
        observer.cached = samples.cached(observer, self._dims, _MAX_CACHED + 1)
        leftovers = objects.Leftovers(self.function.roots, observer)
        self._has_cache = bool(leftovers.keys)
        try:
            if leftovers.values and self.first and not self._tried_leftovers and observer.values:
                self._tried_leftovers = True
                self.real(self.first.point)  # It differs or fails if the function reads them.
        except HasState as error:
            raise HasState(
                "it keeps a size, and reads it in its next run", error.location
            ) from None
        finally:
            leftovers.remove()
            self._latest = None

    def _nonempty(self, point: Sizes) -> list[Guard]:
        return [
            Guard(Condition.of(var(name), ">" if point[name] else "==", 0))
            for name, dim in self._dims.items()
            if dim.low == 0
        ]

    def _at(self, point: Sizes) -> dict[str, int]:
        return {name: point[name] for name in self._dims}

    def _key(self, point: Sizes) -> Hashable:
        return tuple(point[name] for name in self._dims)


def _leaves_int32(trace: Trace, sizes: Sizes) -> bool:
    """A model refuses a call at such sizes."""
    values = {**trace.point, **{n: v.value(sizes[v.dim]) for n, v in trace.variables.items()}}
    return bool(
        wrapping({*survey.intermediates(trace.jaxpr), *survey.int32_sizes(trace.jaxpr)}, values)
    )
