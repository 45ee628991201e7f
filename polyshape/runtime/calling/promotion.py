"""The decisions behind `ps.load(promote=True)`: what answers now, and what to compile later."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax

from polyshape.ir.package import Package
from polyshape.logs import logger
from polyshape.lowering.errors import Error
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.rows import Split
from polyshape.runtime.calling.usage import Usage
from polyshape.runtime.executables.background import Worker
from polyshape.runtime.executables.instance import Instance
from polyshape.runtime.executables.store import Store
from polyshape.tables import Table

# A call costs about this much before it computes anything, and padding adds nothing to that.
_OVERHEAD_SECONDS = 2e-4
# A larger bucket answers for a missing one only if it has at most this many times the elements.
_MAX_STAND_IN_RATIO = 256
# A saved executable that loads faster than this is loaded on the spot.
_QUICK_LOAD_SECONDS = 0.04


class Promoter:
    """Weighs the time that padding costs one model against the time of a compile."""

    def __init__(self, package: Package, store: Store) -> None:
        self.worker = Worker()
        self._package = package
        self._store = store
        self._seconds_per_element: float | None = None
        self._failed: Table[Hashable, bool] = Table()

    def has_wasted_a_compile(self, usage: Usage, launch: Launch, seconds: float) -> bool:
        """Takes note of how long a call took. One that is as quick as any is not timed again."""
        seconds -= _OVERHEAD_SECONDS
        if launch.instance.uses_kernels:  # They compute no padding.
            usage.is_settled = True
            return False
        usage.is_settled = seconds <= 0 and usage.promoted is None
        if not launch.padded:
            return False
        # The least: an executable's first run also sets it up.
        rate, known = seconds / launch.padded, self._seconds_per_element
        self._seconds_per_element = rate if known is None else min(rate, known)
        usage.wasted += max(seconds, 0) * (1 - launch.real / launch.padded)
        return usage.wasted > self._store.compile_seconds and self._store.options.may_compile

    def promote(self, usage: Usage, exact: Launch) -> None:
        """Has a shape compiled without padding, unless that leaves buckets too little room."""
        usage.wasted = 0.0
        crowded = len(self._store.in_memory()) >= self._store.options.max_executables * 3 // 4
        if exact.real == exact.padded and not crowded:
            usage.promoted, usage.is_settled = exact, False
            self._make_later(exact.instance, 0)

    def stand_in(
        self, wanted: Launch, ready: Callable[[bool], Sequence[Instance]]
    ) -> Launch | Split | None:
        """How a ready executable can answer while a missing one is made, unless waiting is quicker.

        Args:
            ready: Lists the candidates: if given True, only those that are in memory.
        """
        store, instance = self._store, wanted.instance
        if instance in store or instance.program not in wanted.variant.padded:
            return None
        is_saved = store.is_ready(instance)
        if is_saved and store.load_seconds < _QUICK_LOAD_SECONDS:
            return None
        runs = {other: n for other in ready(is_saved) if (n := self._runs_needed(wanted, other))}
        if not runs:
            return None
        costs = {other: n * math.prod(other.capacities.values()) for other, n in runs.items()}
        best = min(runs, key=lambda other: (costs[other], runs[other]))
        ratio = costs[best] / max(math.prod(instance.capacities.values()), 1)
        extra = (self._seconds_per_element or 0) * wanted.padded * (ratio - 1)
        wait = store.load_seconds if is_saved else store.compile_seconds
        too_slow = ratio > _MAX_STAND_IN_RATIO or extra + _OVERHEAD_SECONDS * runs[best] > wait
        if too_slow and (is_saved or store.options.may_compile):
            return None
        self._make_later(instance, wanted.padded * ratio - wanted.real)
        if runs[best] > 1:
            return Split(wanted.variant, wanted.sizes, best.sizes()[wanted.variant.row_dim], best)
        return Launch(self._package, best, wanted.sizes)

    def _runs_needed(self, wanted: Launch, other: Instance) -> int:
        """How often `other` must run to answer a call. 0 if it cannot."""
        variant, padded = wanted.variant, wanted.instance.program.layout.padded
        if other.key in self._store.refused:
            return 0
        for name, value in variant.values(self._package.traced_sizes(wanted.sizes)).items():
            if name not in padded and other.capacities[name] != value:
                return 0
            if other.capacities[name] < value and name != variant.rows:
                return 0
        if variant.rows is None:
            return 1
        rows, room = wanted.sizes[variant.row_dim], other.sizes()[variant.row_dim]
        return 1 if rows <= room else room and -(-rows // room)

    def _make_later(self, instance: Instance, worth: float) -> None:
        can = self._store.options.may_compile or self._store.is_ready(instance)
        if can and instance.key not in self._failed:
            self.worker.submit(instance.key, functools.partial(self._make, instance), worth)

    def _make(self, instance: Instance) -> None:
        self._failed.put(instance.key, True)  # Whatever goes wrong, it is not tried again.
        try:
            self._store.get(instance, self._store.options.may_compile)
        except (Error, jax.errors.JaxRuntimeError) as error:
            logger.warning("A compile in the background failed: %r", error)
        else:
            self._failed.discard(instance.key)
