"""Lists every executable that a model can need, and compiles them."""

from __future__ import annotations

import concurrent.futures
import os
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence

from polyshape.bucketing.policies import checked_int
from polyshape.ir.steps import MAX_BATCH
from polyshape.logs import ProgressBar, logger
from polyshape.lowering import backend
from polyshape.lowering.errors import FallbackWarning, ShapeError, SpecError
from polyshape.lowering.lifted import PastInt32
from polyshape.lowering.types import Array
from polyshape.runtime.batching import mapping, steps
from polyshape.runtime.calling import counting, coverage
from polyshape.runtime.calling.launch import Launch
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.executables.instance import Executable, Instance, ModuleInstance
from polyshape.runtime.executables.store import OverBudget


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
    most = 0 if max_batch is None else checked_int(max_batch, "max_batch", 1)
    while True:  # Under `ps.jit` a size may take a new trace, whose guards bring up more to try.
        package = runner.package
        listed = _instances(runner, most, padded, only_map, empty)
        if runner.package.variants == package.variants:
            return listed


def with_steps(runner: Runner, max_batch: int | None, padded: bool) -> list[Instance]:
    """`instances`, and a `Generator`'s too if the model is a decoder's step."""
    package = runner.package
    is_plain = not steps.has_only_steps(package)
    listed = instances(runner, max_batch, padded) if is_plain else []
    if any(map(steps.has_slots, package.variants)):
        most = MAX_BATCH if max_batch is None else checked_int(max_batch, "max_batch", 1)
        with backend.precision(package.x64):
            if is_plain:
                listed += steps.Steps(runner, most).instances()
            if steps.reads_prompts(package):
                alone = steps.Steps(runner, most, reads_prompts=True)
                listed += alone.instances(checks_drafts=True)
    return list({instance.key: instance for instance in listed}.values())


def _instances(
    runner: Runner, most: int, padded: bool, only_map: bool, empty: bool
) -> list[Instance]:
    package = runner.package
    signature, limit = package.signature, runner.store.options.max_executables
    in_lanes = most and all(v.lanes_are_rows for v in package.variants)
    rows = {v.row_dim for v in package.variants if in_lanes and v.rows}
    unbounded = (name for name in rows - package.pinned.keys() if not signature.dims[name].bounded)
    endless = {name for name in unbounded if package.policies[name].kind not in ("budget", "exact")}
    options = [
        sorted({dim.low, 1})
        if name in endless
        else coverage.sizes_to_try(runner, name, padded, empty)
        for name, dim in signature.dims.items()
    ]
    too_many = SpecError(
        f"warmup would compile over the limit of {limit} executables.", coverage.FEWER
    )
    if not endless and coverage.fewest_executables(runner, options) > limit:
        raise too_many
    found: dict[Hashable, Instance] = {}
    too_large = None
    for point in coverage.points(signature.dims, options):
        try:
            sizes = signature.check(point)
            decision = runner.decide(sizes)
            batches = mapping.batches(runner, decision, most) if most > 1 or endless else {}
            found |= {instance.key: instance for instance in batches.values()}
            lanes = mapping.lane_count(decision)
            if in_lanes and batches and lanes and (endless or (only_map and lanes < most)):
                continue
            calls = [decision, runner.decide(sizes, grows=True)] if padded else [decision]
            if decision.variant.deferred:
                calls += [runner.in_variant(variant, sizes) for variant in runner.all_paths(sizes)]
            launches = (
                each for c in calls if isinstance(c, Launch) for each in _roomier(runner, c)
            )
            found |= {launch.instance.key: launch.instance for launch in launches}
        except PastInt32 as error:
            too_large = too_large or error
        except ShapeError:  # Sizes that the function does not take.
            continue
        if len(found) > limit:
            raise too_many
    if too_large is not None:
        warnings.warn(f"Some buckets are left out. {too_large.reason}", FallbackWarning, 4)
    return list(found.values())


def _roomier(runner: Runner, launch: Launch) -> Iterator[Launch]:
    """The launch with each amount of room for its data-dependent sizes."""
    for rooms in counting.rungs(launch.variant, launch.instance.capacities):
        yield runner.with_room(launch, rooms) if launch.variant.sized else launch


def compile_all(
    runner: Runner,
    listed: Sequence[Instance],
    progress: bool | None,
    stop: threading.Event | None = None,
    examples: Sequence[Array] = (),
) -> dict[Instance, Executable]:
    """The executables, but for those past the memory budget. A model's compile in parallel.

    `examples` are the arrays of a call, from which a `ps.jit` function learns where they will be.
    """
    title = f"Warming up {runner.package.name!r}: {len(listed)} executables"
    logger.info("%s", title)
    # To tqdm, None means: unless stderr is a terminal.
    hidden = sys.stderr is None or (None if progress is None else not progress)
    store, made, refused = runner.store, {}, []
    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        futures: dict[Instance, concurrent.futures.Future[Executable]] = {
            i: pool.submit(store.get, i) for i in listed if isinstance(i, ModuleInstance)
        }
        for instance in ProgressBar(listed, title, disable=hidden):
            try:
                made[instance] = futures[instance].result() if futures else store.get(instance)
                store.counting(instance.warm, made[instance], examples)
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
        warnings.warn(message, FallbackWarning, stacklevel=4)
    return made
