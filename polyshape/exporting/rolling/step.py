"""One step of a loop, in JAX. The first also runs what comes before it, and the last the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from polyshape.bucketing.extents import from_jax
from polyshape.exporting.rolling import loops
from polyshape.exporting.rolling.graph import CONSTANT, FREE, Graph, Value
from polyshape.exporting.rolling.loops import Each, Loop
from polyshape.inputs.signature import ArraySpec
from polyshape.lowering import compat
from polyshape.lowering.dims import Ranges, product
from polyshape.runtime.rolled import STEP_NUMBER
from polyshape.runtime.variant import Layout

_LARGE_CAPACITY = 512


class _Scope:
    """The values in one branch. Free values and constants are made when they are first read."""

    def __init__(self, graph: Graph, known: Mapping[Any, Any]) -> None:
        self._graph = graph
        self.values = dict(known)

    def __getitem__(self, value: Any) -> Any:
        if value not in self.values:
            assert value.origin in (CONSTANT, FREE)
            self.values[value] = self._make(value)
        return self.values[value]

    def _make(self, value: Value) -> Any:
        if value.origin == CONSTANT:
            return self._graph.constants[value.number]
        how = self._graph.free[value.number]
        if isinstance(how, core.Literal):
            aval = self._graph.avals[value]
            return compat.with_weak_type(np.array(how.val, aval.dtype), aval.weak_type)
        op, number = how
        return self._apply(op.eqn, op.operands)[number]

    def _apply(self, eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        primitive, arrays = eqn.primitive, [self[operand] for operand in operands]
        with eqn.ctx.manager:
            results = primitive.bind(*arrays, **primitive.get_bind_params(eqn.params))
        return list(results) if primitive.multiple_results else [results]

    def run(self, start: int, stop: int, operands: Sequence[Sequence[Any]] | None = None) -> None:
        for at, op in enumerate(self._graph.ops[start:stop], start):
            results = self._apply(op.eqn, op.operands if operands is None else operands[at - start])
            self.values.update((Value(at, i), result) for i, result in enumerate(results))


class Step:
    """`(number, *inputs, *carried)` to `(*carried, *results)`.

    The first step ignores the carried values that it is given. Only the last one's results count.

    Attributes:
        positions: For each step, which of the whole program's arguments it takes.
        specs: What it takes, in JAX's dimensions.
    """

    def __init__(self, graph: Graph, loop: Loop, whole: Layout) -> None:
        self._graph = graph
        self._loop = loop
        self.positions = [[e.values[i].number for e in loop.inputs] for i in range(loop.count)]
        carried = [
            ArraySpec(tuple(map(from_jax, aval.shape)), aval.dtype, aval.weak_type)
            for aval in (graph.avals[c.first] for c in loop.carried)
        ]
        arguments = whole.arguments
        inputs = [STEP_NUMBER, *(arguments[i] for i in self.positions[0]), *carried]
        self.layout = Layout((), inputs, [*carried, *whole.outputs])
        values = (*(e.values[0] for e in loop.inputs), *(c.first for c in loop.carried))
        self.specs = [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
            for aval in (STEP_NUMBER, *(graph.avals[value] for value in values))
        ]

    def __call__(self, number: Any, *arrays: Any) -> list[Any]:
        graph, loop = self._graph, self._loop
        inputs = dict(zip(loop.inputs, arrays, strict=False))
        shared = {each.values[0]: x for each, x in inputs.items() if len(set(each.values)) == 1}

        def before() -> list[Any]:
            scope = _Scope(graph, shared)
            scope.run(0, loop.start)
            return [scope[c.first] for c in loop.carried]

        given = lax.cond(number == 0, before, lambda: list(arrays[len(inputs) :]))
        carried = dict(zip(loop.carried, given, strict=True))
        held = {c.first: x for c, x in carried.items() if c.first == c.later}
        block = _Scope(graph, {**shared, **inputs, **carried, **held, **self._constants(number)})
        block.run(loop.start, loop.start + loop.length, loop.operands)

        def after() -> list[Any]:
            made = (v for v in block.values if isinstance(v, Value) and v.origin >= loop.start)
            last = {v.shifted(loop.length * (loop.count - 1)): block[v] for v in made}
            scope = _Scope(graph, shared | held | last)
            scope.run(loop.stop, len(graph.ops))
            return [scope[value] for value in graph.results]

        def blanks() -> list[Any]:
            return [jnp.zeros(graph.avals[v].shape, graph.avals[v].dtype) for v in graph.results]

        results = lax.cond(number == loop.count - 1, after, blanks)
        return [*(block[c.later] for c in loop.carried), *results]

    def _constants(self, number: Any) -> dict[Each, Any]:
        """This step's row of each constant that differs between the blocks."""
        roles = dict.fromkeys(role for row in self._loop.operands for role in row)
        return {
            each: lax.dynamic_index_in_dim(
                np.stack([self._graph.constants[v.number] for v in each.values]), number, 0, False
            )
            for each in roles
            if isinstance(each, Each) and each.values[0].origin == CONSTANT
        }


def _survives(dtype: Any) -> bool:
    """Whether an array can leave a step unchanged. Within one, XLA widens narrow floats."""
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    return dtype.itemsize >= 4 if is_float else getattr(dtype, "kind", "V") in "biu"


def find_step(
    traced: Callable[[], Any], skipped: int, whole: Layout, ranges: Ranges
) -> Step | None:
    """The step of a padded program, if running it by steps pays. `traced` gives the jaxpr."""
    counts = (product(spec.shape) for spec in whole.inputs)
    if sum(n for n in counts if isinstance(n, int)) < loops.MIN_REPEATS * loops.MIN_WEIGHTS:
        return None
    jaxpr = traced()
    if jaxpr.effects:
        return None
    graph = Graph(jaxpr, skipped)
    least = {name: low for name, (low, _) in ranges.items()}
    large = {name: max(low, min(high, _LARGE_CAPACITY)) for name, (low, high) in ranges.items()}
    loop = loops.Search(graph, least, large).best()
    if loop is None or not all(_survives(graph.avals[c.first].dtype) for c in loop.carried):
        return None
    return Step(graph, loop, whole)
