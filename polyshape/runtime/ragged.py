"""`model.map`: runs requests of different sizes together, each with its own true sizes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from polyshape.bucketing import host
from polyshape.lowering import backend
from polyshape.lowering.errors import Error, ShapeError, Suggestion
from polyshape.runtime.dispatch import Method
from polyshape.runtime.engine import OverBudget, Recipe
from polyshape.runtime.padded import Padded
from polyshape.runtime.plan import Plan
from polyshape.runtime.routing import Route, Router
from polyshape.runtime.scheduling import row_axis, rows_of
from polyshape.runtime.variant import Variant

MAX_BATCH = 32
_T = TypeVar("_T")


@dataclasses.dataclass
class _Request:
    """`plan` is that of one lane. `parts` collects the outputs of its runs, in order."""

    arrays: list[Any]
    route: Route
    plan: Plan | None = None
    rows: int = 1
    on_device: bool = False
    rows_done: int = 0
    parts: list[list[Any]] = dataclasses.field(default_factory=list)
    error: Error | None = None


class _Run(NamedTuple):
    """Consecutive rows of a request, and the lanes that they take in a batch."""

    request: _Request
    rows: range
    lanes: slice


def batched(recipe: Recipe, lanes: int) -> Recipe:
    """The executable for a number of lanes that each fit `recipe`."""
    program = recipe.variant.batched
    assert program is not None and program.layout.lanes is not None
    capacities = dict(recipe.capacities) | dict(program.baked) | {program.layout.lanes: lanes}
    return Recipe(recipe.variant, program, tuple(capacities.items()))


def lane_count(route: Route) -> int:
    """How many lanes a request takes."""
    variant = route.variant
    return route.sizes[_row_dim(variant)] if variant.batched and variant.batched.baked else 1


def lane_plan(router: Router, route: Route) -> Plan | None:
    """The plan of each of a request's lanes, or None if it cannot join a batch."""
    variant, plan = route.variant, route.plan
    if variant.batched is None or (plan and variant.padded and plan.key.program is variant.exact):
        return None
    return (
        router.route({**route.sizes, _row_dim(variant): 1}).plan if variant.batched.baked else plan
    )


def _row_dim(variant: Variant) -> str:
    assert variant.rows is not None
    return variant.variables[variant.rows].dim


def recipes(router: Router, route: Route, max_batch: int) -> list[Recipe]:
    """The batches that a request can join, smallest first.

    They have 1, 2, 4, ... lanes. Any number of lanes is a sum of these, so no lane is padding.
    """
    plan, variant = lane_plan(router, route), route.variant
    if plan is None or variant.batched is None:
        return []
    counts = [1 << bit for bit in range(max_batch.bit_length())]
    if not variant.batched.baked:  # A request by itself needs no batch.
        return [batched(plan.key, count) for count in counts[1:]]
    most = router.most_rows(variant, {**route.sizes, _row_dim(variant): max_batch + 1})
    return [batched(plan.key, count) for count in counts if count <= most]


class Mapper:
    """With `warm`, a large request is split into lanes rather than given a compile of its own."""

    def __init__(self, method: Method, max_batch: int, warm: bool = False) -> None:
        self._dispatcher = method.dispatcher
        self._engine = method.dispatcher.engine
        self._params = method.params
        self._max_batch = max_batch
        self._warm = warm or self._engine.options.on_miss == "error"

    def run(self, requests: Sequence[list[Any]]) -> list[tuple[Variant, list[Any]] | Error]:
        """For each request's arrays, its variant and its outputs, or else its error."""
        accepted = [caught(self._accept, arrays) for arrays in requests]
        groups: dict[Recipe, collections.deque[_Request]] = {}
        for request in accepted:
            if not isinstance(request, Error) and request.plan is not None:
                groups.setdefault(batched(request.plan.key, 1), collections.deque()).append(request)
        for waiting in groups.values():
            self._run_group(waiting)
        return [r if isinstance(r, Error) else caught(self._finish, r) for r in accepted]

    def _accept(self, arrays: list[Any]) -> _Request:
        dispatcher = self._dispatcher
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise Error("model.map runs on arrays, not tracers.", Suggestion("call the model."))
        route = dispatcher.route(arrays)
        request = _Request(arrays, route)
        request.on_device = any(isinstance(x, jax.Array | Padded) for x in arrays)
        request.rows = lane_count(route)
        if request.rows and (
            request.rows < self._max_batch
            or (self._warm and route.plan and not self._engine.is_ready(route.plan.key))
        ):
            request.plan = lane_plan(dispatcher.router, route)
        return request

    def _run_group(self, waiting: collections.deque[_Request]) -> None:
        """Runs the largest batches that the lanes fill. What is left runs as plain calls."""
        options = recipes(self._dispatcher.router, waiting[0].route, self._max_batch)
        if self._engine.options.on_miss == "error":
            options = [recipe for recipe in options if self._engine.is_ready(recipe)]
        left = sum(request.rows for request in waiting)
        for recipe in reversed(options):
            _, count = recipe.capacities[-1]
            with contextlib.suppress(OverBudget):
                while count <= left:
                    self._run_batch(recipe, list(_runs(waiting, count)))
                    left -= count
                    while waiting and waiting[0].rows_done == waiting[0].rows:
                        waiting.popleft()

    def _run_batch(self, recipe: Recipe, runs: Sequence[_Run]) -> None:
        variant, layout = recipe.variant, recipe.program.layout
        signature = self._engine.bundle.signature
        dim = _row_dim(variant) if recipe.program.baked else None
        specs = layout.inputs[len(layout.inputs) - len(signature.arrays) :]
        stacks = [host.blank(spec.at(dict(recipe.capacities)), spec.dtype) for spec in specs]
        real = padded = 0
        for i, (stack, spec) in enumerate(zip(stacks, signature.arrays.values(), strict=True)):
            axis, dynamic = row_axis(spec, dim), not all(isinstance(d, int) for d in spec.shape)
            for request, rows, lanes in runs:
                x = rows_of(np.asarray(request.arrays[i]), axis, rows.start, rows.stop)[None]
                x = x if axis is None else x.swapaxes(0, axis + 1)
                stack[(lanes, *host.corner(x.shape[1:]))] = x
                real += len(rows) * math.prod(x.shape[1:]) * dynamic
            padded += math.prod(stack.shape) * dynamic
        plans = [run.request.plan for run in runs if run.request.plan is not None]
        vectors = np.repeat([plan.vector for plan in plans], [len(run.rows) for run in runs], 0)
        executable = self._engine.for_call(recipe, real, padded)
        weights = self._dispatcher.weights(variant, self._params)
        sizes = [vectors] * bool(layout.padded)
        outputs = [*map(np.asarray, backend.run(executable.call, *sizes, *weights, *stacks))]
        count = len(variant.outputs)
        axes = [row_axis(spec, dim and variant.rows) for spec in variant.outputs]
        for (request, rows, lanes), plan in zip(runs, plans, strict=True):
            request.rows_done = rows.stop
            try:
                shapes = plan.shapes([x[lanes.start] for x in outputs[count:]])
            except ShapeError as error:
                request.error = error
                continue
            cut = (x[(lanes, *host.corner(s))] for x, s in zip(outputs, shapes, strict=False))
            request.parts.append(
                [
                    (x if axis is None else x.swapaxes(0, axis + 1))[0, ...]
                    for x, axis in zip(cut, axes, strict=True)
                ]
            )

    def _finish(self, request: _Request) -> tuple[Variant, list[Any]]:
        if request.error is not None:
            raise request.error
        variant = request.route.variant
        if request.plan is None or request.rows_done < request.rows:
            _, outputs = self._dispatcher.run(self._params, request.arrays)
        else:
            request.route.calls += 1
            outputs = []
            for spec, parts in zip(variant.outputs, zip(*request.parts, strict=True), strict=True):
                axis = row_axis(spec, variant.rows) if len(parts) > 1 else None
                outputs.append(parts[0].copy() if axis is None else np.concatenate(parts, axis))
            if request.on_device:
                outputs = self._dispatcher.scheduler.to_device(outputs, variant.outputs)
        return variant, outputs


def _runs(waiting: Iterable[_Request], count: int) -> Iterator[_Run]:
    """The next `count` rows."""
    lane = 0
    for request in waiting:
        rows = range(request.rows_done, request.rows)[: count - lane]
        if not rows:
            return
        yield _Run(request, rows, slice(lane, lane + len(rows)))
        lane += len(rows)


def arguments_of(request: Any) -> tuple[Any, Any]:
    if isinstance(request, tuple | list):
        return tuple(request), {}
    if isinstance(request, Mapping):
        return (), dict(request)
    raise ShapeError(
        f"A request is a tuple of arguments or a dict of them by name; got a "
        f"{type(request).__name__}.",
        Suggestion("write model.map([(x,) for x in xs])."),
    )


def caught(fn: Callable[..., _T], *args: Any) -> _T | Error:
    try:
        return fn(*args)
    except Error as error:
        return error


def map_calls(
    method: Method, requests: Sequence[Any], max_batch: int, return_exceptions: bool
) -> list[Any]:
    dispatcher = method.dispatcher
    with dispatcher.precision():
        calls = [caught(lambda r: dispatcher.flatten(*arguments_of(r)), r) for r in requests]
        valid = [call[1] for call in calls if not isinstance(call, Error)]
        answers, results = iter(Mapper(method, max_batch).run(valid)), []
        for i, call in enumerate(calls):
            answer = call if isinstance(call, Error) else next(answers)
            if not isinstance(answer, Error):
                assert not isinstance(call, Error)
                results.append(answer[0].result.unflatten(answer[1], call[0].donors))
            elif return_exceptions:
                results.append(answer)
            else:
                reason = f"Request {i}: {answer.reason}"
                raise type(answer)(reason, *answer.suggestions, location=answer.location)
    return results
