"""Calls whose sizes depend on data: run, check, and run again.

A program returns the counts that it needed. If one was past its room, the call runs again with
more. If one fails a guard, it runs again in the variant for those counts. The next call starts from
what the last few have needed, so the work follows the data.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Protocol

from polyshape.bucketing.policies import three_bit
from polyshape.bucketing.rules.computed import UNBOUNDED
from polyshape.ir.sizes import LEAST_ROOM
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import evaluate
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.calling.buckets import Sizes
from polyshape.runtime.calling.launch import Launch, Miscounted
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table

# The most bytes of one array whose size no shape bounds.
MAX_ARRAY_BYTES = 2**31
# Past this, a carry that grows by a thousandth at a time is taken to be in an endless loop.
MAX_SLOW_GROWTH = 2**15
_CALLS_REMEMBERED = 8
_ROOMS = three_bit(min=LEAST_ROOM)
_CHECK_THE_DATA = Suggestion("check the data, and that each loop ends; or work on it in pieces.")


class Results(list[Array]):
    """Those of a call that has ended in `launch`, which may be of any variant."""

    launch: Launch


class Launcher(Protocol):
    """What is needed here of the `Runner`."""

    store: Store

    def with_room(self, like: Launch, rooms: Sizes) -> Launch: ...
    def elsewhere(self, failed: Launch, why: Miscounted, tried: list[Variant]) -> Launch: ...


@dataclasses.dataclass
class _Past:
    """The calls of one variant in one bucket of its dimensions: their counts, and their rooms."""

    needed: collections.deque[Sizes] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_CALLS_REMEMBERED)
    )
    used: list[Sizes] = dataclasses.field(default_factory=list)


def rungs(variant: Variant, capacities: Sizes) -> Iterator[dict[str, int]]:
    """The rooms that a warm-up compiles: the least, and then four times as much up to the most."""
    last, room = None, LEAST_ROOM
    while True:
        rooms = variant.with_rooms(capacities, dict.fromkeys(variant.sized, room + 1))
        if rooms == last or _too_large(variant, rooms):
            return
        yield rooms
        last, room = rooms, 4 * room


def _too_large(variant: Variant, rooms: Sizes) -> int:
    """The bytes of the largest array, if a size that no shape bounds takes it past the limit."""
    if not variant.unbounded:
        return 0
    values = variant.largest(rooms)
    most = max((evaluate(size, values) for size in variant.footprints), default=0)
    return most if most > MAX_ARRAY_BYTES else 0


class Counter:
    """Remembers, for one runner, what its calls have needed."""

    def __init__(self) -> None:
        self._pasts: Table[Hashable, _Past] = Table()
        # For each variant, the share of its limit that each count was, in the last call.
        self._shares: Table[Variant, Mapping[str, float]] = Table()

    def run(
        self,
        runner: Launcher,
        first: Launch,
        attempt: Callable[[Launch], tuple[list[Array], Sizes]],
    ) -> Results:
        """`attempt` returns a run's results and counts, or raises `Miscounted`."""
        launch, tried = self._suited(runner, first, None), []
        overflowed: set[str] = set()
        while True:
            try:
                found, counts = attempt(launch)
                break
            except Miscounted as why:
                if not launch.variant.may_repeat:
                    raise
                if why.guard is None:
                    wanted = _more_room(launch, why.counts, overflowed)
                    last, launch = launch, self._suited(runner, launch, wanted)
                    if launch.bucket == last.bucket:
                        raise
                else:
                    tried.append(launch.variant)
                    launch = self._suited(runner, runner.elsewhere(launch, why, tried), why.counts)
        if launch.variant.sized:
            most = launch.variant.with_most_room(launch.instance.capacities)
            self._past(launch).needed.append(counts)
            self._shares.put(launch.variant, {n: counts[n] / most[n] for n in launch.variant.sized})
        results = Results(found)
        results.launch = launch
        return results

    def _past(self, launch: Launch) -> _Past:
        variant, items = launch.variant, launch.bucket.items
        key = launch.bucket.program, *(item for item in items if item[0] not in variant.sized)
        if (past := self._pasts.get(key)) is None:
            self._pasts.put(key, past := _Past())
        return past

    def _suited(self, runner: Launcher, like: Launch, wanted: Sizes | None) -> Launch:
        """With room for what is `wanted`, or else for what the last calls have needed."""
        variant, capacities = like.variant, like.instance.capacities
        most = variant.with_most_room(capacities)
        if most == variant.with_rooms(capacities, {}):
            return like
        past = self._past(like)
        if wanted is None and past.needed:
            wanted = {name: max(each[name] for each in [*past.needed]) for name in variant.sized}
        elif wanted is None:
            shares = self._shares.get(variant, {})
            wanted = {name: math.ceil(share * most[name]) for name, share in shares.items()}
        least = variant.with_rooms(capacities, wanted)
        if size := _too_large(variant, least):
            raise ShapeError(
                f"The data gave a size of {max(least[n] for n in variant.unbounded) - 1}, at which "
                f"an array would take {size} bytes. The limit is {MAX_ARRAY_BYTES}.",
                _CHECK_THE_DATA,
            )

        def holds(rooms: Sizes, slack: float = math.inf) -> bool:
            return all(least[n] <= rooms[n] <= slack * least[n] for n in variant.sized)

        used = (rooms for rooms in past.used if holds(rooms, 2))
        if (
            rooms := min(used, key=lambda rooms: math.prod(rooms.values()), default=None)
        ) is not None:
            return runner.with_room(like, rooms)
        for rung in filter(holds, rungs(variant, capacities)):
            if runner.store.is_ready((launch := runner.with_room(like, rung)).instance):
                return launch
            if runner.store.options.may_compile:
                break
        spare = {
            name: _ROOMS((n - 1) + (n - 1) // 16 * (n > LEAST_ROOM + 1)) + 1
            for name, n in wanted.items()
            if n
        }
        rooms = variant.with_rooms(capacities, spare)
        past.used.append(least if _too_large(variant, rooms) else rooms)
        return runner.with_room(like, past.used[-1])


def _more_room(launch: Launch, counts: Sizes, overflowed: set[str]) -> dict[str, int]:
    """A loop stops where it lacks room, so its count says only that more is needed."""
    variant, rooms = launch.variant, launch.instance.capacities
    wanted, ratio = {}, 1.0
    for name in variant.sized:
        room, needed, is_open = rooms[name] - 1, counts[name] - 1, name in variant.unbounded
        if needed <= room:  # What was selected from a part of another selection grows with that.
            wanted[name] = max(room, 0 if is_open else math.ceil(needed * ratio)) + 1
            continue
        is_creeping = needed - room <= max(room // 1000, 1) and name in overflowed
        if is_open and (needed > UNBOUNDED or (is_creeping and room >= MAX_SLOW_GROWTH)):
            raise ShapeError(
                f"The data gave a size of {needed} or more. A size that no shape bounds may reach "
                f"{UNBOUNDED}, or {MAX_SLOW_GROWTH} in a loop that adds so little at each step.",
                _CHECK_THE_DATA,
            )
        least = room * 3 // 2
        if name in overflowed or (is_open and needed < room * 9 // 8):
            least = min(4 * room, MAX_SLOW_GROWTH) if room < MAX_SLOW_GROWTH else 4 * room
        overflowed.add(name)
        wanted[name], ratio = max(needed, least) + 1, max(ratio, needed / max(room, 1))
    return wanted
