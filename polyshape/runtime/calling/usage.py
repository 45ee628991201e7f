"""The table from the shapes of a call to its launch, with a count of the calls."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Hashable, Iterable, Sequence

import jax
import numpy as np

from polyshape.bucketing.planning import Recorder
from polyshape.lowering.compat import ArrayImpl
from polyshape.lowering.types import Array, Aval
from polyshape.runtime.arrays.padded import Padded
from polyshape.runtime.calling.accounts import Charge
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.rows import Split
from polyshape.tables import Table


def kinds(arrays: Sequence[Array]) -> list[Hashable]:
    """For each array, all that decides how a call is run: its type, and where it is."""
    return [
        (x.shape, x.dtype)
        if type(x) is np.ndarray
        else x.aval
        if type(x) is ArrayImpl
        else _kind(x)
        for x in arrays
    ]


def _kind(x: Array) -> tuple[object, Aval] | None:
    if isinstance(x, Padded):
        return x.shape, jax.typeof(x.data)
    try:
        return type(x), jax.typeof(x)
    except (TypeError, ValueError, OverflowError):  # `type_of` reports it, with its name.
        return None


@dataclasses.dataclass(eq=False, slots=True)
class Usage:
    """The decision for calls of one exact shape, and how they have gone.

    Attributes:
        decision: How they run in their own bucket, and `current` how they run for now.
        on_device: Whether their results are `jax.Array`s.
        has_padded: Whether an argument is a `Padded`.
        keeps_padding: Whether the results are.
        adapts: Whether `current` may still change.
        charge: What each call adds to an account of the `BucketPlan`.
        changes: The runner's count of new buckets when `current` was chosen.
    """

    decision: Launch | Split
    current: Launch | Split
    on_device: bool = False
    has_padded: bool = False
    keeps_padding: bool = False
    adapts: bool = False
    charge: Charge | None = None
    changes: int = -1
    calls: int = 0

    def decided(self, results: list[Array]) -> Launch | Split:
        """What describes these results of a call. The data may have chosen their variant."""
        return getattr(results, "launch", self.decision)


class Usages(Table[Hashable, Usage]):
    """The calls of a shape that is dropped still count in `observed`."""

    def __init__(self) -> None:
        super().__init__()
        self._recorders: dict[str, Recorder] = collections.defaultdict(Recorder)
        self._recording = threading.Lock()

    def add(self, key: Hashable, usage: Usage) -> Usage:
        with self._recording:
            if found := self.get(key):
                return found
            for dropped in self.put(key, usage, usage.decision.bytes):
                self._record(dropped)
            return usage

    def _record(self, usage: Usage) -> None:
        calls, usage.calls = usage.calls, 0
        if calls:
            for name, size in usage.decision.sizes.items():
                self._recorders[name].add(size, calls)

    def observed(self, dims: Iterable[str]) -> dict[str, dict[int, int]]:
        with self._recording:
            for usage in self.values():
                self._record(usage)
            return {name: self._recorders[name].counts() for name in dims}
