"""One step of a loop, in JAX. The first also runs what comes before it, and the last the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.site import Unpaddable
from polyshape.compiler.job import Job, NotSymbolic
from polyshape.compiler.rolling import loops
from polyshape.compiler.rolling.graph import CONSTANT, FREE, Graph, Value
from polyshape.compiler.rolling.loops import Each, Loop
from polyshape.inputs.signature import ArraySpec
from polyshape.ir.program import STEP_NUMBER, Layout, Program, Rolled
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.dims import product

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
        positions: For each step, which of the whole program's inputs it takes.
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
        inputs = (STEP_NUMBER, *(whole.inputs[i] for i in self.positions[0]), *carried)
        self.layout = Layout((), (), inputs, (*carried, *whole.outputs))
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


def roll(job: Job, variant: Variant) -> Variant:
    """The pass: gives the padded and the batched program steps, where running by steps pays."""
    if "cpu" not in job.platforms or not job.padded or any(job.baked):
        return variant
    batched = None if variant.batched is None else _rolled(variant.batched)
    return dataclasses.replace(variant, padded=[*map(_rolled, variant.padded)], batched=batched)


def _rolled(program: Program) -> Program:
    layout, whole = program.layout, program.body.symbolic
    counts = (product(spec.shape) for spec in (*layout.weights, *layout.arguments))
    if sum(n for n in counts if isinstance(n, int)) < loops.MIN_REPEATS * loops.MIN_WEIGHTS:
        return program
    try:
        jaxpr = whole.jaxpr()
    except (NotSymbolic, Unpaddable):  # The pass `lower` will leave this program out.
        return program
    if jaxpr.effects:
        return program
    graph = Graph(jaxpr, skipped=len(whole.inputs) - len(whole.specs))
    least = {name: low for name, (low, _) in whole.ranges.items()}
    large = {n: max(low, min(high, _LARGE_CAPACITY)) for n, (low, high) in whole.ranges.items()}
    loop = loops.Search(graph, least, large).best()
    if loop is None or not all(_survives(graph.avals[c.first].dtype) for c in loop.carried):
        return program
    step = Step(graph, loop, layout)
    body = dataclasses.replace(whole, fn=step, specs=step.specs)
    rolled = Rolled(Program(body, step.layout, program.baked), step.positions)
    return dataclasses.replace(program, rolled=rolled)
