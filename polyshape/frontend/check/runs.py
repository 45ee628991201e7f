"""Runs a function for its traces: first at real ints, then with symbolic sizes, last at real ints.

The first run is the one that `jax.jit` would make. Nobody has asked for the others, so they must
leave alone all that the function reads. If they do not, they may only have built something that
they build again when it is taken away. Otherwise the function has state.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from polyshape.bucketing import survey
from polyshape.frontend import frames
from polyshape.frontend.check import samples
from polyshape.frontend.check.snapshot import Cause, Change, Snapshot
from polyshape.frontend.check.truth import Truth
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic import objects
from polyshape.frontend.symbolic.observer import Observer
from polyshape.frontend.symbolic.tracing import Failure, patched, settle, trace_again
from polyshape.ir.sizes import Guard
from polyshape.ir.trace import Trace
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, ShapeError, Suggestion
from polyshape.lowering.lifted import format_sizes
from polyshape.lowering.types import Extent
from polyshape.tables import Table

Sizes: TypeAlias = Mapping[str, int]
# How many of its runs an export makes again, if they have built something.
_MAX_REPEATED = 16
_KEPT_SIZE = "it reads a size that an earlier run kept"


class HasState(ExportError):
    """What the function computes depends on its earlier runs."""

    def __init__(self, how: str, location: str | None = None) -> None:
        self.how = how
        super().__init__(
            f"The function's result depends on how often and at which sizes it has run: {how}.",
            Suggestion("pass the state, or a jax.random key, as an argument."),
            Suggestion("use ps.jit with buckets=ps.buckets.exact(), to run it as jax.jit does."),
            location=location,
        )


class _Extra(NamedTuple):
    """One that nobody asked for. `result` is set if it was at real ints and did not fail."""

    again: Callable[[], tuple[Trace, Observer]]
    result: Trace | Truth | None


class Runs:
    """The runs that one export makes, or one call of a `ps.jit` function that needs a trace.

    Args:
        lazily: Whether other sizes can get traces later, as under `ps.jit`.

    Attributes:
        first: The trace of the first run at real ints that did not fail.
        cached: The sizes for which a dict that the latest symbolic run filled had entries already.
    """

    def __init__(self, function: Function, *, lazily: bool = False) -> None:
        self.function, self.lazily = function, lazily
        self.first: Trace | None = None
        self.cached: list[dict[str, int]] | None = []
        self._dims = function.signature.dims
        self._latest: Trace | None = None
        self._truth: Truth | None = None
        self._truths: Table[Hashable, Truth] = Table(8)
        # What the function could read before the first run, and after it.
        self._before: Snapshot
        self._after: Snapshot | None = None
        self._has_met_leftovers = False
        self._others: list[_Extra] = []
        self._count, self._stride = 0, 1
        self._harm: HasState | None = None
        self._cached_from: dict[str, Change] = {}

    def real(self, sizes: Sizes) -> Trace:
        """The trace at real ints. Raises `Failure` if the function does, or else `HasState`."""
        if self._latest is not None and self._key(self._latest.point) == self._key(sizes):
            return self._latest
        if self.first is None:
            self._before = Snapshot(self.function.roots)
        try:
            trace, _ = self.settle(sizes, self._dims)
        except Failure as failure:
            if not self._is_first(sizes):
                raise
            how = f"a second run raises {frames.summary(failure.error)}"
            raise HasState(how, failure.location) from failure.error
        if self._is_first(sizes):
            if foreign_size(trace) is not None:
                raise HasState(_KEPT_SIZE)
            if found := self._first_truth().difference(trace):
                raise HasState(f"a second run gives {found.what}", found.location)
        self.first, self._latest = self.first or trace, trace
        return trace

    def truth(self, sizes: Sizes) -> Truth:
        """That at these sizes. The function runs only if it has not just run there."""
        if not self._is_first(sizes) and self._key(sizes) not in self._truths:
            trace = self.real(sizes)
            if trace is not self.first:
                self._truths.put(self._key(sizes), Truth(trace))
        return self._first_truth() if self._is_first(sizes) else self._truths[self._key(sizes)]

    def settle(
        self,
        point: Sizes,
        fixed: Collection[str],
        given: Sequence[Guard] = (),
        mirrored: Trace | None = None,
    ) -> tuple[Trace, Observer]:
        """A trace that has not been checked. The arguments are those of `tracing.settle`."""
        self.leave()
        point = {name: point[name] for name in self._dims}
        run = functools.partial(self._run, point, {*fixed}, given, mirrored)
        is_real, trace = mirrored is None and self._dims.keys() <= {*fixed}, None
        if self.first is None or (is_real and self._is_first(point)):
            return run()
        try:
            trace, observer = run()
        finally:
            self._remember(run, trace if is_real else None)
        return trace, observer

    def again(self, like: Trace, function: Function | None = None) -> Trace:
        """The trace that the function gives now, with the answers that an earlier one was given."""
        self.leave()
        return trace_again(function or self.function, like, self._clean_up)

    def leave(self) -> None:
        """To call before any other run. Raises `HasState` if there must be none."""
        if self.first is not None and self._after is None:
            if self.lazily and (how := self.counted()):
                raise HasState(how)
            self._first_truth()  # The next run may overwrite the constants of the trace.
            self._after = Snapshot(self.function.roots)
        self._latest = None

    def counted(self) -> str | None:
        """What the first run has counted or drawn, if any other would do so too."""
        return self._before.has_only_counted() if self._after is None else None

    def may_probe(self) -> bool:
        """Whether it is safe to run at sizes that no call has. A draw cannot be taken back."""
        return not self._before.has_generator and not self.counted()

    def end(self) -> None:
        """The last run, if there has been any since the first. Raises `HasState`."""
        if self.first is None or self._after is None:
            return
        if self._harm is not None:
            raise self._harm
        try:
            _refuse(
                self._cached_from.values()
            )  # The last run may put them back, but not the cache.
            if self._changes():
                self._rebuild()
            self.real(self.first.point)
            if self._after.has_drawn():
                raise HasState("it draws numbers in Python")
        except HasState as error:
            self._harm = error
            raise

    def is_unharmed(self) -> bool:
        """Whether the function is as the first run left it."""
        try:
            self.end()
        except HasState:
            return False
        return True

    def is_first_intact(self) -> bool:
        """Whether `first` still has the constants that it was traced with."""
        return self.first is not None and self._first_truth().difference(self.first) is None

    def _run(
        self, point: Sizes, fixed: Collection[str], given: Sequence[Guard], mirrored: Trace | None
    ) -> tuple[Trace, Observer]:
        with patched(self.function):
            return settle(self.function, point, fixed, given, self.lazily, self._clean_up, mirrored)

    def _remember(self, run: Callable[[], tuple[Trace, Observer]], trace: Trace | None) -> None:
        """Keeps a run for `_rebuild`. Of an export's, it keeps a few that are evenly spread."""
        assert self._after is not None
        if self._after.has_cached():
            self._cached_from |= {
                c.label: c for c in self._changes() if self._after.feeds_a_cache(c)
            }
        if trace is None and not self.lazily:
            return
        if self._count % self._stride == 0:
            self._others.append(_Extra(run, Truth(trace) if trace and self._changes() else trace))
        self._count += 1
        if len(self._others) > _MAX_REPEATED and not self.lazily:
            self._others, self._stride = self._others[::2], 2 * self._stride

    def _rebuild(self) -> None:
        """Shows that the other runs have only built something, such as a cache or a longer table.

        For `ps.jit` that is then taken away, for each call to build as under `jax.jit`. A model
        serves calls in any order, so what is built must not depend on the order.
        """
        assert self.first is not None
        first = _Extra(functools.partial(self._run, self.first.point, self._dims, (), None), None)
        self._repeat([first], compares=False)
        built = Snapshot(self.function.roots)
        self._repeat([*self._others, first], compares=not self.lazily)
        _refuse(change for change in built.changes() if change.is_count)
        _refuse(change for change in self._changes() if change.cause is Cause.FOREIGN)
        assert self._after is not None
        if self._after.has_cached():  # What it has counted will not be counted again.
            _refuse(change for change in self._changes() if change.is_count)
        taken = _take_back(self._changes())
        try:
            self._repeat([*self._others[:: 1 if self.lazily else -1], first])
        finally:
            # What has not come back may have been another thread's, and must not be lost.
            missing = [change for change in taken if change.place.now() is change.place.value]
            for change in missing:
                change.place.put(change.value)
        if self.lazily:
            ours = {change.where for change in taken} - {change.where for change in missing}
            _take_back(change for change in self._changes() if change.where in ours)
            _refuse(c for c in self._changes() if c.cause is not Cause.EDITED or c.is_count)

    def _repeat(self, runs: Sequence[_Extra], compares: bool = True) -> None:
        self._latest = None
        for again, result in runs:
            truth = Truth(result) if compares and isinstance(result, Trace) else result
            trace = None
            with contextlib.suppress(Failure, ShapeError):
                trace, _ = again()
            if compares and isinstance(truth, Truth):
                at = f"a second run at {format_sizes(truth.trace.point)}"
                if trace is None:
                    raise HasState(f"{at} fails")
                if found := truth.difference(trace):
                    raise HasState(f"{at} gives {found.what}", found.location)

    def _changes(self) -> list[Change]:
        """Those since the first run."""
        assert self._after is not None
        return self._after.changes()

    def _first_truth(self) -> Truth:
        assert self.first is not None
        self._truth = self._truth or Truth(self.first)
        return self._truth

    def _clean_up(self, observer: Observer) -> None:
        """After each run with symbolic sizes, takes them out of the user's objects."""
        leftovers = objects.Leftovers(self.function.roots, observer)
        cached = samples.cached(observer, self._dims, leftovers.in_types)
        is_first_met = bool(leftovers.values and observer.values) and not self._has_met_leftovers
        try:
            if is_first_met and self.first is not None and self._changes():
                self._has_met_leftovers = True
                self._meet(self.first.point, observer)
        finally:
            leftovers.remove()
            self._latest, self.cached = None, cached

    def _meet(self, sizes: Sizes, observer: Observer) -> None:
        """Runs at real ints among symbolic sizes. The run differs or fails if it reads them."""
        try:
            self.real(sizes)
        except HasState:
            raise HasState(_KEPT_SIZE) from None
        finally:
            objects.Leftovers(self.function.roots, observer).remove()

    def _is_first(self, sizes: Sizes) -> bool:
        return self.first is not None and self._key(self.first.point) == self._key(sizes)

    def _key(self, sizes: Sizes) -> Hashable:
        return tuple(sizes[name] for name in self._dims)


def _refuse(changes: Iterable[Change]) -> None:
    for change in changes:
        raise HasState(f"its runs change `{change.label}`, which it also reads")


def _take_back(changes: Iterable[Change]) -> list[Change]:
    taken = [c for c in changes if c.cause is Cause.STORED and c.place.now() is c.value]
    for change in taken:
        change.place.put(change.place.value)
    return taken


def foreign_size(trace: Trace) -> Extent | None:
    """A symbolic size of another trace, if it holds one."""
    for eqn in survey.equations(trace.written):
        sizes = (n for v in (*eqn.invars, *eqn.outvars) for n in getattr(v.aval, "shape", ()))
        for n in (*eqn.params.values(), *sizes):
            if type(n) is compat.DimExpr and n.scope is not trace.scope:
                return n
    return None
