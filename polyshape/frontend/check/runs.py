"""Runs a function for its traces: first at real ints, then with symbolic sizes, last at real ints.

The first run is the one that `jax.jit` would make, so layers that build themselves and tables that
grow see true sizes. The last shows whether the runs in between have changed the function.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeAlias

from polyshape.frontend import frames
from polyshape.frontend.check import samples
from polyshape.frontend.check.truth import Truth
from polyshape.frontend.function import Function
from polyshape.frontend.symbolic import objects
from polyshape.frontend.symbolic.observer import Observer
from polyshape.frontend.symbolic.tracing import Failure, patched, settle, trace_again
from polyshape.ir.sizes import Guard
from polyshape.ir.trace import Trace
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.tables import Table

Sizes: TypeAlias = Mapping[str, int]


class HasState(ExportError):
    """What the function computes depends on its earlier runs."""

    def __init__(self, how: str, location: str | None) -> None:
        self.how = how
        super().__init__(
            f"The function's result depends on how often and at which sizes it has run: {how}.",
            Suggestion("pass the state, or a jax.random key, as an argument."),
            Suggestion("use ps.jit with buckets=ps.buckets.exact(), to run it as jax.jit does."),
            location=location,
        )


class Runs:
    """The runs that one export makes, or one call of a `ps.jit` function that needs a trace.

    Args:
        lazily: Whether other sizes can get traces later, as under `ps.jit`.

    Attributes:
        first: The trace of the first run at real ints that did not fail.
        cached: The sizes for which a dict that the latest symbolic run filled had entries already.
        has_cache: Whether it has stored an entry in a cache, as the first run did.
        has_hidden_cache: Whether any has done so in an `lru_cache`, which cannot be undone.
    """

    def __init__(self, function: Function, *, lazily: bool = False) -> None:
        self.function, self.lazily = function, lazily
        self.first: Trace | None = None
        self.cached: list[dict[str, int]] | None = []
        self.has_cache = self.has_hidden_cache = False
        self._dims = function.signature.dims
        self._latest: Trace | None = None
        self._truth: Truth | None = None
        self._truths: Table[Hashable, Truth] = Table(8)
        # What the function's objects held before the first run and after it.
        self._before = self._after = objects.Contents()
        self._has_met_leftovers = False
        self._other_sizes: set[int] = set()

    def real(self, sizes: Sizes) -> Trace:
        """The trace at real ints. Raises `Failure` if the function does, or else `HasState`."""
        if self._latest is not None and self._key(self._latest.point) == self._key(sizes):
            return self._latest
        if self.first is None:
            self._before = self._contents()
        try:
            trace, _ = self.settle(sizes, self._dims)
        except Failure as failure:
            if not self._is_first(sizes):
                raise
            how = f"a second run raises {frames.summary(failure.error)}"
            raise HasState(how, failure.location) from failure.error
        if self._is_first(sizes) and (found := self._first_truth().difference(trace)):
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
        if self.first is not None and not self._is_first(point):
            self._other_sizes.update(point.values())
        with patched(self.function):
            return settle(self.function, point, fixed, given, self.lazily, self._clean_up, mirrored)

    def again(self, like: Trace, function: Function | None = None) -> Trace:
        """The trace that the function gives now, with the answers that an earlier one was given."""
        self.leave()
        return trace_again(function or self.function, like, self._clean_up)

    def leave(self) -> None:
        """To call before any other run, which may overwrite the constants of the last trace."""
        if self.first is not None:
            self._first_truth()
        self._latest = None

    def end(self) -> None:
        """The last run, if there has been any since the first. Raises `HasState`."""
        if self.first is None or self._truth is None:
            return
        before = self._contents() if self._other_sizes else None
        self.real(self.first.point)
        if before is not None and self._has_mark(before):
            raise HasState("it has kept something from a size that only a check ran it at", None)

    def has_written(self) -> bool:
        """Whether the first run has changed a number or a flag in the function's objects."""
        return self._truth is not None and self._before.numbers != self._after.numbers

    def has_drawn_more(self) -> bool:
        """Whether the first run drew random numbers in Python, and later ones too."""
        before, after, now = self._before.draws, self._after.draws, self._contents().draws
        return any(before.get(key) != state != now.get(key, state) for key, state in after.items())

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

    def keeps_numbers(self) -> bool:
        """Whether the first run drew numbers, or stored some that a second leaves alone.

        A run at other sizes could then change later answers, and the last run need not show it.
        A function that stores an array too is taken for one that builds a table.
        """
        assert self.first is not None
        self._first_truth()
        before, after = self._before, self._after
        if before.draws != after.draws:
            return True
        if after.numbers.items() <= before.numbers.items() or after.arrays - before.arrays:
            return False
        self.leave()
        now = self._contents().numbers
        self.real(self.first.point)
        return self._contents().numbers == now

    def _has_mark(self, before_last: objects.Contents) -> bool:
        """Whether runs at other sizes have overwritten what the last run then left as it was.

        Other sizes may read it, though the last trace does not. A table that has grown is fine.
        """
        first, now = self._after, self._contents()
        return now.arrays <= first.arrays and any(
            x != first.numbers.get(place, first.defaults.get(place[1], x))
            and x == before_last.numbers.get(place)
            and (self.lazily if type(x) is bool else x in self._other_sizes)
            for place, x in now.numbers.items()
        )

    def _is_repeated(self) -> bool:
        assert self.first is not None
        try:
            self.real(self.first.point)
        except HasState:
            return False
        return True

    def _contents(self) -> objects.Contents:
        return objects.contents(self.function.roots)

    def _first_truth(self) -> Truth:
        assert self.first is not None
        if self._truth is None:
            self._truth, self._after = Truth(self.first), self._contents()
        return self._truth

    def _clean_up(self, observer: Observer) -> None:
        """After each run with symbolic sizes, takes them out of the user's objects."""
        leftovers = objects.Leftovers(self.function.roots, observer)
        cached = samples.cached(observer, self._dims)
        is_read = False
        if leftovers.values and observer.values and self.first and not self._has_met_leftovers:
            self._has_met_leftovers = True
            is_read = not self._is_repeated()  # The run differs or fails if it reads them.
            leftovers = objects.Leftovers(self.function.roots, observer)
        leftovers.remove()
        self._latest = None
        if is_read:
            raise HasState("it reads a size that an earlier run kept", None)
        is_filled = bool(leftovers.keys) and self.has_written()
        self.cached, self.has_cache = cached, is_filled or observer.doubts.has_hidden_cache
        self.has_hidden_cache |= observer.doubts.has_hidden_cache

    def _is_first(self, sizes: Sizes) -> bool:
        return self.first is not None and self._key(self.first.point) == self._key(sizes)

    def _key(self, sizes: Sizes) -> Hashable:
        return tuple(sizes[name] for name in self._dims)
