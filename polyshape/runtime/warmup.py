"""Lists every executable that a model can need, and compiles them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

from polyshape.bucketing.policies import checked_int
from polyshape.lowering.errors import FallbackWarning, ShapeError, SpecError, Suggestion
from polyshape.runtime import ragged
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.cache import logger
from polyshape.runtime.dispatch import Dispatcher
from polyshape.runtime.engine import Engine, OverBudget, Recipe

_MAX_POINTS = 100_000
_FEWER = Suggestion("lower a max, use fewer or joint buckets, or call the shapes that matter.")


def _sizes(bundle: Bundle, name: str, growing: bool) -> list[int]:
    """Sizes of a dimension that between them reach each of its executables."""
    dim, policy = bundle.signature.dims[name], bundle.policies[name]
    if name in bundle.pinned:
        return [bundle.pinned[name]]
    guards = [g for v in (*bundle.variants, *bundle.refusals) for g in v.guards]  # type: ignore[attr-defined]
    conditions = [*(guard.condition for guard in guards), *bundle.signature.constraints]
    irregular = any(name in c.names for c in conditions)
    for v in bundle.variants:
        irregular |= name in v.reports and v.reports[name].strategy in ("exact", "traced")
        irregular |= growing and any(
            v.variables[n].dim == name for n in getattr(v.growing, "grown", ())
        )
    if policy.kind == "budget" and not irregular:
        return [dim.low]
    if not dim.bounded and policy.kind != "budget":
        limited = dataclasses.replace(dim, max=max(dim.low, 512 * dim.multiple_of))
        raise SpecError(
            f"warmup and precompile need a last bucket, but {name!r} has no max.",
            bundle.signature.suggest("export with", limited),
            Suggestion(f'give it a list of buckets, such as buckets={{"{name}": [1, 2, 4, 8]}}.'),
        )
    if dim.sizes or irregular:
        high = min(dim.high, policy.values[0]) if policy.kind == "budget" else dim.high
        return list((dim.sizes or range(dim.low, high + 1, dim.multiple_of))[: _MAX_POINTS + 1])
    buckets = itertools.islice(policy.between(dim.low, dim.high), _MAX_POINTS + 1)
    return [bucket - bucket % dim.multiple_of for bucket in buckets]


def recipes(
    dispatcher: Dispatcher,
    max_batch: int | None = None,
    padded: bool = False,
    *,
    only_map: bool = False,
) -> list[Recipe]:
    """The executables of plain calls; of `map` up to `max_batch`; of `model.padded`.

    `only_map` leaves out the plain calls that `map` never makes. Independent rows with no `max`
    have no end of plain calls, so they get the batches alone.
    """
    bundle, router = dispatcher.bundle, dispatcher.router
    most = 0 if max_batch is None else checked_int(max_batch, "max_batch", 1)
    signature, limit = bundle.signature, dispatcher.engine.executables.limit
    in_lanes = most and all(v.batched and v.batched.baked for v in bundle.variants)
    rows = {v.variables[v.rows].dim for v in bundle.variants if in_lanes and v.rows}
    unbounded = (name for name in rows - bundle.pinned.keys() if not signature.dims[name].bounded)
    endless = {name for name in unbounded if bundle.policies[name].kind not in ("budget", "exact")}
    options = [
        sorted({dim.low, 1}) if name in endless else _sizes(bundle, name, padded)
        for name, dim in signature.dims.items()
    ]
    if math.prod(map(len, options)) > _MAX_POINTS:
        raise SpecError(f"warmup would go through more than {_MAX_POINTS} shapes.", _FEWER)
    found: dict[Recipe, None] = {}
    for point in itertools.product(*options):
        with contextlib.suppress(ShapeError):  # Sizes that the function does not take.
            sizes = signature.check(dict(zip(signature.dims, point, strict=True)))
            route = router.route(sizes)
            batches = ragged.recipes(router, route, most) if most > 1 or endless else []
            found |= dict.fromkeys(batches)
            lanes = ragged.lane_count(route)
            if in_lanes and batches and lanes and (endless or (only_map and lanes < most)):
                continue
            routes = [route, router.route(sizes, growing=True)] if padded else [route]
            found |= {r.plan.key: None for r in routes if r.plan is not None}
        if len(found) > limit:
            raise SpecError(f"warmup would compile over the limit of {limit} executables.", _FEWER)
    return list(found)


class _Bar:
    """A progress bar on a terminal; elsewhere, a line at the start and one at the end."""

    def __init__(self, name: str, total: int) -> None:
        self._total, self._done, self._start = total, 0, time.perf_counter()
        print(f"Warming up {name!r}: {total} executables", file=sys.stderr, flush=True)

    def advance(self) -> None:
        self._done += 1
        last = self._done == self._total
        if last or sys.stderr.isatty():
            filled, seconds = 30 * self._done // self._total, time.perf_counter() - self._start
            line = f"[{'#' * filled:<30}] {self._done}/{self._total}, {seconds:.0f} s"
            print(line, end="\n" if last else "\r", file=sys.stderr, flush=True)


def compile_all(
    engine: Engine,
    listed: Sequence[Recipe],
    progress: bool | None,
    stop: threading.Event | None = None,
) -> dict[Recipe, Any]:
    """The executables, but for those past the memory budget. Compiles run in parallel."""
    logger.info("Warming up %r: %d executables", engine.bundle.name, len(listed))
    shown = sys.stderr is not None and (sys.stderr.isatty() if progress is None else progress)
    bar = _Bar(engine.bundle.name, len(listed)) if shown else None
    made, refused = {}, []
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        for recipe, future in [(recipe, pool.submit(engine.get, recipe)) for recipe in listed]:
            try:
                made[recipe] = future.result()
            except OverBudget as error:
                refused.append(error)
            if bar is not None:
                bar.advance()
            if stop is not None and stop.is_set():
                break
    finally:
        pool.shutdown(cancel_futures=True)
    if refused and not made:
        raise refused[0]
    if refused:
        message = f"{len(refused)} of {len(listed)} buckets are left out. {refused[0].reason}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return made
