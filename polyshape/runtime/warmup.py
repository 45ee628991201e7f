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
import warnings
from collections.abc import Hashable, Sequence

import tqdm

from polyshape.bucketing.policies import checked_int
from polyshape.ir.package import Package
from polyshape.logs import logger
from polyshape.lowering.dims import Condition, var
from polyshape.lowering.errors import FallbackWarning, ShapeError, SpecError, Suggestion
from polyshape.runtime.batching import ragged
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Executable, Instance
from polyshape.runtime.executables.store import OverBudget

MAX_POINTS = 100_000
_FEWER = Suggestion("lower a max, use fewer or joint buckets, or call the shapes that matter.")


def sizes_to_try(
    package: Package, name: str, growing: bool = False, empty: bool = True
) -> list[int]:
    """Sizes of a dimension that between them reach each of its executables."""
    dim, policy = package.signature.dims[name], package.policies[name]
    if name in package.pinned:
        return [package.pinned[name]]
    guards = [g for v in (*package.variants, *package.refusals) for g in v.guards]  # type: ignore[attr-defined]
    conditions = [*(guard.condition for guard in guards), *package.signature.constraints]
    if not empty and dim.min == 0 and not dim.sizes:
        dim = dataclasses.replace(dim, min=1)
        conditions = [c for c in conditions if c != Condition.of(var(name), ">=", 1)]
    irregular = any(name in c.names for c in conditions)
    for v in package.variants:
        irregular |= name in v.reports and v.reports[name].strategy in (
            "retraced",
            "exact",
            "traced",
        )
        irregular |= growing and any(
            v.variables[n].dim == name for n in getattr(v.growing, "grown", ())
        )
    if policy.kind == "budget" and not irregular:
        return [dim.low]
    if limit := package.signature.limits[name]:
        dim = dataclasses.replace(dim, max=limit) if irregular and not dim.sizes else dim
    if not dim.bounded and policy.kind != "budget":
        limited = dataclasses.replace(dim, max=max(dim.low, 512 * dim.multiple_of))
        raise SpecError(
            f"warmup and precompile need a last bucket, but {name!r} has no max.",
            package.signature.suggest("export with", limited),
            Suggestion(f'give it a list of buckets, such as buckets={{"{name}": [1, 2, 4, 8]}}.'),
        )
    if dim.sizes or irregular:
        high = min(dim.high, policy.values[0]) if policy.kind == "budget" else dim.high
        return list((dim.sizes or range(dim.low, high + 1, dim.multiple_of))[: MAX_POINTS + 1])
    buckets = set(itertools.islice(policy.between(dim.low, dim.high), MAX_POINTS + 1))
    if name in package.coarse:
        buckets.update(package.coarse[name].between(dim.low, dim.high))
    return [bucket - bucket % dim.multiple_of for bucket in sorted(buckets)]


def instances(
    runner: Runner,
    max_batch: int | None = None,
    padded: bool = False,
    *,
    only_map: bool = False,
    empty: bool = True,
) -> list[Instance]:
    """The executables of plain calls; of `map` up to `max_batch`; of `model.padded`.

    `only_map` leaves out the plain calls that `map` never makes. Independent rows with no `max`
    have no end of plain calls, so they get the batches alone. `empty` includes the size 0.
    """
    package = runner.package
    most = 0 if max_batch is None else checked_int(max_batch, "max_batch", 1)
    signature, limit = package.signature, runner.store.options.max_executables
    in_lanes = most and all(v.batched and v.batched.baked for v in package.variants)
    rows = {v.row_dim for v in package.variants if in_lanes and v.rows}
    unbounded = (name for name in rows - package.pinned.keys() if not signature.dims[name].bounded)
    endless = {name for name in unbounded if package.policies[name].kind not in ("budget", "exact")}
    options = [
        sorted({dim.low, 1}) if name in endless else sizes_to_try(package, name, padded, empty)
        for name, dim in signature.dims.items()
    ]
    if math.prod(map(len, options)) > MAX_POINTS:
        raise SpecError(f"warmup would go through more than {MAX_POINTS} shapes.", _FEWER)
    found: dict[Hashable, Instance] = {}
    for point in itertools.product(*options):
        with contextlib.suppress(ShapeError):  # Sizes that the function does not take.
            sizes = signature.check(dict(zip(signature.dims, point, strict=True)))
            decision = runner.decide(sizes)
            batches = ragged.batches(runner, decision, most) if most > 1 or endless else {}
            found |= {instance.key: instance for instance in batches.values()}
            lanes = ragged.lane_count(decision)
            if in_lanes and batches and lanes and (endless or (only_map and lanes < most)):
                continue
            calls = [decision, runner.decide(sizes, grows=True)] if padded else [decision]
            found |= {c.instance.key: c.instance for c in calls if isinstance(c, Launch)}
        if len(found) > limit:
            raise SpecError(f"warmup would compile over the limit of {limit} executables.", _FEWER)
    return list(found.values())


def compile_all(
    runner: Runner,
    listed: Sequence[Instance],
    progress: bool | None,
    stop: threading.Event | None = None,
) -> dict[Instance, Executable]:
    """The executables, but for those past the memory budget. Compiles run in parallel."""
    title = f"Warming up {runner.package.name!r}: {len(listed)} executables"
    logger.info("%s", title)
    # To tqdm, None means: unless stderr is a terminal.
    hidden = sys.stderr is None or (None if progress is None else not progress)
    made, refused = {}, []
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        futures = {instance: pool.submit(runner.store.get, instance) for instance in listed}
        for instance, future in tqdm.tqdm(futures.items(), title, disable=hidden):
            try:
                made[instance] = future.result()
            except OverBudget as error:
                refused.append(error)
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
