"""Runs a routed call, and with `promote`, decides what is worth compiling in the background."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polyshape.bucketing import host
from polyshape.inputs.signature import ArraySpec
from polyshape.lowering import compat
from polyshape.lowering.dims import names
from polyshape.runtime.background import worker
from polyshape.runtime.engine import Engine, Recipe
from polyshape.runtime.plan import Plan
from polyshape.runtime.program import Program
from polyshape.runtime.routing import Route, Router
from polyshape.runtime.weights import moved

# A call costs about this much before it computes anything, and padding adds nothing to that.
_OVERHEAD_SECONDS = 2e-4
# A larger bucket answers for a missing one only if it has at most this many times the elements.
_MAX_BORROWED_RATIO = 256
# A stored executable that loads faster than this is loaded on the spot.
_QUICK_LOAD_SECONDS = 0.04


def row_axis(spec: ArraySpec, name: str | None) -> int | None:
    return next((i for i, size in enumerate(spec.shape) if name in names(size)), None)


def rows_of(x: Any, axis: int | None, start: int, stop: int) -> Any:
    return x if axis is None else x[(*[slice(None)] * axis, slice(start, stop))]


class Scheduler:
    def __init__(self, engine: Engine, router: Router) -> None:
        self._engine = engine
        self._router = router
        self._executables = engine.executables
        options = engine.options
        # Processes that share a mesh must all run the same executable, whatever their clocks say.
        self._flexible = options.promote and engine.placement.mesh is None
        self._promotes = self._flexible and options.on_miss == "compile"
        self._seconds_per_element = math.inf

    def run(
        self, route: Route, weights: Sequence[Any], arrays: list[Any], on_device: bool
    ) -> list[Any]:
        plan = route.plan
        if plan is None:
            return self._in_pieces(route, route.step, self._route, weights, arrays, on_device)
        if route.promoted is not None and route.promoted.key in self._executables:
            plan = route.promoted
        executable = self._executables.hit(plan.key, plan.real, plan.padded)
        if executable is None:
            lender = self._lender(route, plan) if self._flexible else None
            if lender is not None:
                return self._borrow(route, plan, lender, weights, arrays, on_device)
            executable = self._engine.for_call(plan.key, plan.real, plan.padded)
        if not self._flexible:
            return plan.run(executable.call, weights, arrays, on_device)
        outputs, seconds = self._timed(plan, executable.call, weights, arrays, on_device)
        route.is_quick = seconds <= 0
        if seconds > 0 and plan.real < plan.padded and self._promotes:
            route.wasted += seconds * (1 - plan.real / plan.padded)
            if route.wasted > self._engine.compile_seconds:
                self.promote(route)
        return outputs

    def is_settled(self, route: Route) -> bool:
        """Whether nothing is gained by timing a route's calls."""
        return not self._flexible or (route.is_quick and route.promoted is None)

    def _timed(self, plan: Plan, *arguments: Any) -> tuple[list[Any], float]:
        """The outputs, and the seconds that went into computing them."""
        worker.busy_until, start = math.inf, time.perf_counter()
        try:
            outputs = plan.run(*arguments)
        finally:
            worker.busy_until = end = time.perf_counter()
        seconds = end - start - _OVERHEAD_SECONDS
        if plan.padded:  # The least: an executable's first run also sets it up.
            self._seconds_per_element = min(seconds / plan.padded, self._seconds_per_element)
        return outputs, seconds

    def promote(self, route: Route) -> None:
        """Starts compiling a shape without padding. Buckets keep a quarter of the cache."""
        route.wasted = 0.0
        crowded = len(self._executables.ready()) >= self._executables.limit * 3 // 4
        if isinstance(route.variant.exact, Program) and not crowded:
            route.promoted = self._router.route(route.sizes, unpadded=True).plan
            assert route.promoted is not None
            self._make_later(route.promoted.key, 0)

    def _make_later(self, recipe: Recipe, worth: float) -> None:
        engine = self._engine
        if recipe not in engine.failed and (self._promotes or engine.is_ready(recipe)):
            job = functools.partial(engine.get, recipe, may_compile=self._promotes)
            worker.submit((self, recipe), job, worth)

    def _lender(self, route: Route, plan: Plan) -> Recipe | None:
        """The cheapest ready executable that can answer, unless waiting would be quicker."""
        variant, engine = route.variant, self._engine
        stored = engine.is_ready(plan.key)
        if plan.key.program not in variant.padded or (
            stored and engine.load_seconds < _QUICK_LOAD_SECONDS
        ):
            return None
        values = variant.values(engine.bundle.traced_sizes(route.sizes))
        padded, costs = plan.key.program.layout.padded, {}
        for recipe in engine.ready(variant, in_memory=stored):
            capacities, pieces = dict(recipe.capacities), 1
            if variant.rows is not None:
                dim = variant.variables[variant.rows].dim
                pieces = -(-route.sizes[dim] // max(recipe.sizes()[dim], 1))
            if recipe not in engine.failed and all(
                capacities[n] >= size or n == variant.rows if n in padded else capacities[n] == size
                for n, size in values.items()
            ):
                costs[recipe] = max(pieces, 1) * math.prod(capacities.values()), pieces
        if not costs:
            return None
        best = min(costs, key=costs.__getitem__)
        ratio = costs[best][0] / max(math.prod(plan.capacities.values()), 1)
        rate = 0 if self._seconds_per_element == math.inf else self._seconds_per_element
        extra = rate * plan.padded * (ratio - 1) + _OVERHEAD_SECONDS * costs[best][1]
        wait = engine.load_seconds if stored else engine.compile_seconds
        too_slow = ratio > _MAX_BORROWED_RATIO or extra > wait
        return None if too_slow and (stored or self._promotes) else best

    def _borrow(
        self,
        route: Route,
        wanted: Plan,
        recipe: Recipe,
        weights: Sequence[Any],
        arrays: list[Any],
        on_device: bool,
    ) -> list[Any]:
        self._executables.count(misses=1)
        executable = self._engine.get(recipe, may_compile=self._promotes)

        def run(sizes: Mapping[str, int], *arguments: Any) -> list[Any]:
            plan = self._router.plan(recipe, sizes)
            self._executables.count(real=plan.real, padded=plan.padded)
            self._make_later(wanted.key, plan.padded - plan.real)
            return self._timed(plan, executable.call, *arguments)[0]

        if (rows := route.variant.rows) is not None:
            dim = route.variant.variables[rows].dim
            if route.sizes[dim] > (step := recipe.sizes()[dim]):
                return self._in_pieces(route, step, run, weights, arrays, on_device)
        return run(route.sizes, weights, arrays, on_device)

    def _route(self, sizes: Mapping[str, int], *arguments: Any) -> list[Any]:
        return self.run(self._router.route(sizes), *arguments)

    def _in_pieces(
        self,
        route: Route,
        step: int,
        run: Callable[..., list[Any]],
        weights: Sequence[Any],
        arrays: list[Any],
        on_device: bool,
    ) -> list[Any]:
        """Splits a call along its independent rows, and joins the results."""
        variant = route.variant
        assert variant.rows is not None
        dim = variant.variables[variant.rows].dim
        axes = [row_axis(spec, dim) for spec in self._engine.bundle.signature.arrays.values()]
        arrays = [host.fetch(x) if hasattr(x, "shape") else x for x in arrays]
        pieces = []
        for start in range(0, route.sizes[dim], step):
            stop = min(start + step, route.sizes[dim])
            some = [rows_of(x, axis, start, stop) for x, axis in zip(arrays, axes, strict=True)]
            pieces.append(run({**route.sizes, dim: stop - start}, weights, some, False))
        joined = [
            parts[0]
            if (axis := row_axis(spec, variant.rows)) is None
            else np.concatenate(parts, axis)
            for spec, parts in zip(variant.outputs, zip(*pieces, strict=True), strict=True)
        ]
        return self.to_device(joined, variant.outputs) if on_device else joined

    def to_device(self, outputs: Sequence[Any], specs: Sequence[ArraySpec]) -> list[Any]:
        return [
            compat.with_weak_type(moved(x, self._engine.placement.replicated), spec.weak_type)
            for x, spec in zip(outputs, specs, strict=True)
        ]
