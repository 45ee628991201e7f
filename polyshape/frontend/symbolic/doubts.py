"""Records each place where a symbolic size may not have behaved as an `int` would.

A trace with a doubt is never used: the dimensions in it are traced at concrete sizes instead.
Comparing it with a trace at real ints would not do, since `n in {24}` agrees at all sizes but one.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from polyshape.frontend import frames
from polyshape.frontend.symbolic import callsites
from polyshape.lowering.types import Extent


class Doubt(NamedTuple):
    """Variables that must be concrete. `error` says why, and may have been raised."""

    variables: frozenset[str]
    error: BaseException
    location: str | None


class Doubts:
    """Those of one trace.

    Attributes:
        caches: By its id, each dict in which a size is stored as a key.
    """

    def __init__(self) -> None:
        self._found: list[tuple[Doubt, Any]] = []
        self.caches: dict[int, Any] = {}
        self._cleared: dict[int, Any] = {}
        self._calls: dict[FrameType, tuple[dict[int, Any], FrameType, int]] = {}

    def add(
        self, variables: Iterable[str], why: str | BaseException, where: Any, table: Any = None
    ) -> None:
        """`where` is a frame or a location. It is dropped if `table` proves to be a cache."""
        error = TypeError(why) if isinstance(why, str) else why
        location = frames.frame_location(where) if isinstance(where, FrameType) else where
        self._found.append((Doubt(frozenset(variables), error, location), table))

    def hashed(self, variables: Iterable[str], frame: FrameType) -> None:
        """A lookup misses where an int might have hit. That is harmless only in a cache."""
        if callsites.calls_a_cache(frame):
            return
        table, is_cache = callsites.table(frame)
        table = callsites.set_builder(frame) or table
        if is_cache:
            self.caches[id(table)] = table
            self.clear(table)
        else:
            self.add(
                variables, "Python code hashes the size, as a set or dict lookup does", frame, table
            )

    def clear(self, table: Any) -> None:
        """Drops the doubts about a cache, or about a frame whose set was counted exactly."""
        self._cleared[id(table)] = table

    def entered(self, call: FrameType, caller: FrameType, *sizes: Extent) -> None:
        """Notes that a call into JAX met a question that symbolic sizes leave open."""
        known, _, _ = self._calls.setdefault(call, ({}, caller, caller.f_lineno))
        known.update((id(size), size) for size in sizes)  # A set would compare them.

    def forget(self, error: BaseException) -> None:
        """For an error that polyshape itself has caught, to run the call again in another way."""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            self._calls.pop(frame, None)

    def after_return(self, variables_of: Any) -> None:
        """The function has returned, so it has caught the error of any such call that raised."""
        running = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
        for call, (sizes, caller, line) in self._calls.items():
            if call not in running and callsites.has_raised(call):
                why = "the code catches an error that a symbolic size may have caused"
                variables = [name for size in sizes.values() for name in variables_of(size)]
                self.add(variables, why, frames.frame_location(caller, line))
        self._calls.clear()

    def listed(self) -> list[Doubt]:
        return [d for d, table in self._found if table is None or id(table) not in self._cleared]
