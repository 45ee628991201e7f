"""`model.map`: runs requests of different sizes together, each with its own true sizes.

A batch has *lanes*. A lane holds one request or, where rows are independent, one row.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from polyshape.bucketing import host
from polyshape.inputs.matching import Match
from polyshape.inputs.trees import Path
from polyshape.ir.variant import Variant
from polyshape.lowering import backend, compat
from polyshape.lowering.errors import CheckError, Error, ShapeError, Suggestion
from polyshape.lowering.types import Array
from polyshape.runtime.arrays.padded import Padded, own_copy
from polyshape.runtime.batching import resident
from polyshape.runtime.batching.joining import run_joined
from polyshape.runtime.calling import lanes
from polyshape.runtime.calling.accounts import Bucket
from polyshape.runtime.calling.launch import Launch, Miscounted
from polyshape.runtime.calling.rows import Split, joined, row_axis, rows_of
from polyshape.runtime.calling.runner import Runner
from polyshape.runtime.calling.usage import Usage
from polyshape.runtime.executables.instance import Instance
from polyshape.runtime.executables.store import OverBudget
from polyshape.runtime.method import Method

MAX_BATCH = 32
# The capacities of all lanes together, with coarse buckets. More costs memory, and is no faster.
_MAX_COARSE_BATCH = 2048
_T = TypeVar("_T")


@dataclasses.dataclass
class _Request:
    """A request on its way.

    Attributes:
        lane: It launches one of the lanes, and `parts` collects their results.
        stays: Whether its arrays stay on their accelerator, and `split` has its lanes there.
    """

    arrays: list[Array]
    usage: Usage
    lanes: int
    lane: Launch | None = None
    done: int = 0
    parts: list[list[Array]] = dataclasses.field(default_factory=list)
    error: Error | None = None
    stays: bool = False
    split: list[resident.Lane] = dataclasses.field(default_factory=list)


class _Run(NamedTuple):
    """Consecutive lanes of a request, and their place in a batch."""

    request: _Request
    lane: Launch
    rows: range
    place: range


def lane_count(decision: Launch | Split) -> int:
    """How many lanes a request takes."""
    return decision.sizes[decision.variant.row_dim] if decision.variant.lanes_are_rows else 1


def _lane_launch(runner: Runner, decision: Launch | Split) -> Launch | None:
    """The launch of each of a request's lanes, or None if it cannot join a batch."""
    variant = decision.variant
    is_padded = not isinstance(decision, Launch) or decision.instance.program is variant.main
    if "batched" not in variant.programs or not is_padded:
        return None
    if (
        isinstance(decision, Launch)
        and variant.with_most_room(own := decision.instance.capacities) != own
    ):
        return None
    if variant.lanes_are_rows:
        decision = runner.decide({**decision.sizes, variant.row_dim: 1})
    return decision if isinstance(decision, Launch) else None


def batched(runner: Runner, lane: Instance, count: int) -> Instance:
    """The instance for `count` lanes that each fit `lane`."""
    (program,) = lane.variant.programs["batched"]
    assert program.layout.lanes is not None
    capacities = {**lane.capacities, **program.baked, program.layout.lanes: count}
    return runner.instance(lane.variant, Bucket.of(program, capacities))


def batches(runner: Runner, decision: Launch | Split, max_batch: int) -> dict[int, Instance]:
    """The batches that a request can join, by their number of lanes.

    They have 1, 2, 4, ... lanes. Any number of lanes is a sum of these, so no lane is padding.
    """
    lane, variant = _lane_launch(runner, decision), decision.variant
    if lane is None:
        return {}
    least, most = 2, max_batch  # A request by itself needs no batch.
    if variant.lanes_are_rows:
        too_many = {**decision.sizes, variant.row_dim: max_batch + 1}
        least, most = 1, runner.plan.most_rows(variant, too_many)
    if lane.instance.uses_kernels and runner.plan.policies != runner.plan.fine:
        room = {**lane.instance.capacities, **variant.programs["batched"][0].baked}
        most = min(most, max(_MAX_COARSE_BATCH // math.prod(room.values()), 1))
    counts = (1 << bit for bit in range(most.bit_length()))
    return {count: batched(runner, lane.instance, count) for count in counts if count >= least}


class Mapper:
    """Runs flat requests as batches.

    With `warm`, a large request is split into lanes rather than given a compile of its own.
    `between` is called before each batch or plain call, and may raise to give up the rest.
    """

    def __init__(
        self,
        method: Method,
        max_batch: int,
        warm: bool = False,
        between: Callable[[], None] = lambda: None,
    ) -> None:
        self._between = between
        self._runner = method.runner
        self._store = method.runner.store
        self._weights = method.weights
        self._max_batch = max_batch
        self._warm = warm or not self._store.options.may_compile

    def run(
        self, requests: Sequence[list[Array]]
    ) -> list[tuple[Launch | Split, list[Array]] | Error]:
        """For each request's arrays, its decision and its results, or else its error."""
        with (
            backend.precision(self._runner.package.x64),
            host.own_transfers(),
            compat.top_level(),
            self._runner.placement.as_default(),
        ):
            accepted = [caught(self._accept, arrays) for arrays in requests]
            pending = [r for r in accepted if not isinstance(r, Error) and r.lane is not None]
            for variant in () if self._warm else self._runner.package.variants:
                if "joined" in variant.programs:
                    own = (r for r in pending if r.usage.decision.variant is variant)
                    self._run_joined([request for request in own if not request.stays])
            groups: dict[Hashable, collections.deque[_Request]] = {}
            for request in pending:
                if request.lane is not None and not request.done:
                    group = batched(self._runner, request.lane.instance, 1), request.stays
                    groups.setdefault(group, collections.deque()).append(request)
            for waiting in groups.values():
                self._run_group(waiting)
            return [r if isinstance(r, Error) else caught(self._finish, r) for r in accepted]

    def _accept(self, arrays: list[Array]) -> _Request:
        if self._weights.traced or any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise Error("model.map runs on arrays, not tracers.", Suggestion("call the model."))
        usage = self._runner.find(arrays)
        decision = usage.decision
        request = _Request(list(arrays), usage, lane_count(decision))
        joins = 0 < request.lanes < self._max_batch
        if request.lanes and not joins and self._warm:
            joins = isinstance(decision, Split) or not self._store.is_ready(decision.instance)
        if joins:
            request.lane = _lane_launch(self._runner, decision)
        if request.lane is not None and usage.on_device:
            data = (x.data if isinstance(x, Padded) else x for x in arrays)
            request.stays = self._store.trips.are_over(("map", *decision.sizes.values()), *data)
            if request.stays and (decision.variant.computed or self._runner.placement.mesh):
                request.lane = None  # A plain call crops by counts, and shards, on the device.
        return request

    def _run_joined(self, requests: list[_Request]) -> None:
        """Deals the requests out by size, so that all batches have about as many rows."""
        calls = [(r, r.lane) for r in requests if r.lane is not None]
        if len(calls) < max(self._max_batch, MAX_BATCH):
            return
        calls.sort(key=lambda call: call[1].real)
        count = -(-len(calls) // self._max_batch)
        with contextlib.suppress(OverBudget):
            for dealt in (calls[i::count] for i in range(count)):
                self._between()
                given = [(lane, request.arrays) for request, lane in dealt]
                found = run_joined(self._runner, self._weights, given, self._max_batch)
                for (request, _), results in zip(dealt, found, strict=True):
                    request.done, request.parts = 1, [results]

    def _run_group(self, waiting: collections.deque[_Request]) -> None:
        """Runs the largest batches that the lanes fill. What is left runs as plain calls."""
        options = batches(self._runner, waiting[0].usage.decision, self._max_batch)
        left = sum(request.lanes for request in waiting)
        for count, instance in reversed(options.items()):
            if not (self._store.options.may_compile or self._store.is_ready(instance)):
                continue
            with contextlib.suppress(OverBudget):
                while count <= left:
                    self._between()
                    self._run_batch(instance, list(_runs(waiting, count)))
                    left -= count
                    while waiting and waiting[0].done == waiting[0].lanes:
                        waiting.popleft()

    def _row_axes(self, variant: Variant) -> tuple[resident.Axes, resident.Axes]:
        """Those of the arguments and of the results, where a lane is a row."""
        dim, variable = (variant.row_dim, variant.rows) if variant.lanes_are_rows else (None, None)
        taken = (row_axis(spec, dim) for spec in self._runner.package.signature.arrays.values())
        return tuple(taken), tuple(row_axis(spec, variable) for spec in variant.outputs)

    def _run_on_device(self, instance: Instance, runs: Sequence[_Run]) -> None:
        (taken, _), device = self._row_axes(instance.variant), self._runner.placement.devices[0]
        given = []
        for request, _, rows, _ in runs:
            if not request.split:
                request.split = resident.split(
                    request.arrays, request.lanes, taken, instance, device
                )
            given += request.split[rows.start : rows.stop]
        filled = [(lane, request.arrays, place) for request, lane, _, place in runs]
        count = len(instance.variant.outputs)
        with compat.no_mesh():
            kept = dict(enumerate(resident.stack(given)))
            outputs = lanes.run(instance, self._store, self._weights, filled, kept=kept)
            results = resident.unstack(outputs[:count], len(given))
        codes = [*map(np.asarray, outputs[count:])]
        for request, lane, rows, place in runs:
            request.done = rows.stop
            if request.done == request.lanes:
                request.split = []
            request.parts += results[place.start : place.stop]
            failure = caught(lane.check, [x[place.start : place.stop] for x in codes])
            request.error = request.error or failure

    def _run_batch(self, instance: Instance, runs: Sequence[_Run]) -> None:
        if runs[0].request.stays:
            return self._store.counting(self._run_on_device, instance, runs)
        taken, returned = self._row_axes(instance.variant)
        filled = []
        for request, lane, rows, place in runs:
            arrays = zip(request.arrays, taken, strict=True)
            laid_out = [_to_lanes(rows_of(np.asarray(x), axis, rows), axis) for x, axis in arrays]
            filled.append((lane, laid_out, place))
        outputs = [*map(np.asarray, lanes.run(instance, self._store, self._weights, filled))]
        for request, lane, rows, place in runs:
            request.done = rows.stop
            try:
                results = lane.crop_on_host([x[place.start : place.stop] for x in outputs])
            except Miscounted:  # It runs again by itself.
                request.lane = None
            except (ShapeError, CheckError) as error:
                request.error = request.error or error
            else:
                request.parts.append([*map(_from_lanes, results, returned)])

    def _finish(self, request: _Request) -> tuple[Launch | Split, list[Array]]:
        if request.error is not None:
            raise request.error
        usage, variant = request.usage, request.usage.decision.variant
        if request.lane is None or request.done < request.lanes:
            self._between()
            results = self._runner.run(usage, self._weights, request.arrays)
            return usage.decided(results), results
        usage.calls += 1
        if request.stays:
            parts, axes = request.parts, self._row_axes(variant)[1]
            return usage.decision, self._store.counting(resident.join, parts, axes, request.lane)
        results = joined(variant, request.parts)
        if usage.on_device:
            results = self._runner.placement.results(results, variant)
        return usage.decision, results


def _to_lanes(x: Array, row_axis: int | None) -> Array:
    """`x` with a leading axis of lanes: its rows, if it has any."""
    return x[None] if row_axis is None else x[None].swapaxes(0, row_axis + 1)


def _from_lanes(x: Array, row_axis: int | None) -> Array:
    result = (x if row_axis is None else x.swapaxes(0, row_axis + 1))[0, ...]
    return np.asarray(result, order="C")


def _runs(waiting: Iterable[_Request], count: int) -> Iterator[_Run]:
    """The next `count` lanes."""
    start = 0
    for request in waiting:
        rows = range(request.done, request.lanes)[: count - start]
        if not rows or request.lane is None:
            return
        yield _Run(request, request.lane, rows, range(start, start + len(rows)))
        start += len(rows)


def arguments_of(request: Any) -> tuple[Any, Any]:
    if isinstance(request, tuple | list):
        return tuple(request), {}
    if isinstance(request, Mapping):
        return (), dict(request)
    raise ShapeError(
        f"A request is a tuple of arguments or a dict of them by name; got a "
        f"{type(request).__name__}.",
        Suggestion("write the requests as [(x,) for x in xs]."),
    )


def caught(fn: Callable[..., _T], *args: Any) -> _T | Error:
    try:
        return fn(*args)
    except Error as error:
        return error


def naming_request(i: int, error: Error) -> Error:
    return type(error)(f"Request {i}: {error.reason}", *error.suggestions, location=error.location)


def _has_same_bits(x: Array, copy: Array) -> bool:
    if type(x) is not np.ndarray:
        is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return is_concrete and not x.is_deleted()
    return (x.shape, x.dtype) == (copy.shape, copy.dtype) and x.tobytes() == copy.tobytes()


def _read(
    method: Method, requests: Iterable[Any], may_change: bool
) -> list[tuple[Match, list[Array]] | Error]:
    """Each request's arrays, as they are when it is yielded."""
    latest: dict[Path, tuple[Array, Array]] = {}

    def kept(x: Array, path: Path) -> Array:
        """An array that all requests share, such as a table, is copied once."""
        if path not in latest or latest[path][0] is not x or not _has_same_bits(x, latest[path][1]):
            latest[path] = x, own_copy(x, path)
        return latest[path][1]

    def read(request: Any) -> tuple[Match, list[Array]]:
        match, arrays = method.flatten(*arguments_of(request))
        if may_change:
            arrays = [*map(kept, arrays, method.package.signature.arrays)]
        return match, arrays

    return [caught(read, request) for request in requests]


def map_calls(
    method: Method,
    requests: Iterable[Any],
    may_change: bool,
    max_batch: int,
    return_exceptions: bool,
) -> list[Any]:
    """`may_change`: whether making one request runs code, which may reuse the last one's arrays."""
    calls = _read(method, requests, may_change)
    valid = [call[1] for call in calls if not isinstance(call, Error)]
    answers, results = iter(Mapper(method, max_batch).run(valid)), []
    for i, call in enumerate(calls):
        answer = call if isinstance(call, Error) else next(answers)
        if not isinstance(answer, Error):
            assert not isinstance(call, Error)
            results.append(answer[0].result.unflatten(answer[1], call[0].originals))
        elif return_exceptions:
            results.append(answer)
        else:
            raise naming_request(i, answer)
    return results
