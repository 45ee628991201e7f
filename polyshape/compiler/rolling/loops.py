"""Finds the longest stretch of a graph that is one block of ops, run several times over."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.compiler.rolling.graph import CONSTANT, INPUT, Graph, Value
from polyshape.lowering.dims import evaluate, names

MIN_REPEATS = 3
# A step costs about 0.15 ms, so it must multiply by this many weights, which takes far longer.
MIN_WEIGHTS = 1_500_000
# It also copies what it is handed and what it returns. Each element needs this much arithmetic.
MULTIPLY_ADDS_PER_ELEMENT = 1_000
_MAX_ATTEMPTS = 16


class Carried(NamedTuple):
    """What a step hands to the next: `first` from before the loop, and then the block's `later`."""

    first: Value
    later: Value


class Each(NamedTuple):
    """An input or a constant for each step."""

    values: tuple[Value, ...]


@dataclasses.dataclass
class Loop:
    """`count` blocks of `length` ops, from position `start`. The first block stands for all.

    Attributes:
        operands: Those of each op of the block.
        carried: It includes, with `first == later`, what only passes through the loop.
        inputs: The inputs that each step takes.
    """

    start: int
    length: int
    count: int
    operands: list[list[Value | Carried | Each]]
    carried: list[Carried]
    inputs: list[Each]

    @property
    def stop(self) -> int:
        return self.start + self.length * self.count


class _Irregular(Exception):
    """The blocks have the same ops, but are not connected alike."""


def _role(values: Sequence[Value], start: int, length: int) -> Value | Carried | Each:
    """What an operand of the block is, given its value in each repeat."""

    def advances(some: Sequence[Value]) -> bool:
        regular = all(v == some[0].shifted(i * length) for i, v in enumerate(some))
        return regular and start <= some[0].origin < start + length

    first, origins = values[0], {value.origin for value in values}
    if advances(values) or (len(set(values)) == 1 and first.origin < 0):
        return first
    if len(set(values)) == 1 and first.origin < start:
        return Carried(first, first)
    if origins in ({INPUT}, {CONSTANT}):
        return Each(tuple(values))
    if first.origin < start and advances(values[1:]):
        return Carried(first, values[1])
    raise _Irregular


def _connect(graph: Graph, start: int, length: int, count: int) -> Loop:
    stop = start + length * count
    operands = [
        [
            _role(values, start, length)
            for values in zip(*(op.operands for op in graph.ops[at:stop:length]), strict=True)
        ]
        for at in range(start, start + length)
    ]
    after = [*(value for op in graph.ops[stop:] for value in op.operands), *graph.results]
    if any(start <= value.origin < stop - length for value in after):
        raise _Irregular
    roles = [role for row in operands for role in row]
    carried = [role for role in roles if isinstance(role, Carried)]
    before = [*(v for op in graph.ops[:start] for v in op.operands), *(c.first for c in carried)]
    carried += [Carried(value, value) for value in after if 0 <= value.origin < start]
    plain = (graph.SIZES, *before, *after, *(role for role in roles if isinstance(role, Value)))
    inputs = [Each((value,) * count) for value in plain if value.origin == INPUT]
    inputs += [r for r in roles if isinstance(r, Each) and r.values[0].origin == INPUT]
    return Loop(start, length, count, operands, [*dict.fromkeys(carried)], [*dict.fromkeys(inputs)])


class Search:
    """`least` and `large` are two sets of capacities at which rolling must pay."""

    def __init__(self, graph: Graph, least: Mapping[str, int], large: Mapping[str, int]) -> None:
        self._graph = graph
        self._points = least, large
        work = [survey.multiply_adds(op.eqn) for op in graph.ops]
        self._work = np.array([[evaluate(w, at) for w in work] for at in self._points], float)

    def best(self) -> Loop | None:
        for start, length, count in itertools.islice(self._candidates(), _MAX_ATTEMPTS):
            try:
                loop = _connect(self._graph, start, length, count)
            except _Irregular:
                continue
            if self._pays(loop):
                return loop
        return None

    def _candidates(self) -> Iterator[tuple[int, int, int]]:
        """Stretches whose keys repeat, if that halves the ops. Those that save most come first."""
        keys, products = np.array(self._graph.keys), np.flatnonzero(self._work[0])
        if not len(products):
            return
        # Such a stretch holds the middle op, and a product near it recurs after one block.
        middle = len(keys) // 2
        anchor = products[np.argmin(abs(products - middle))]
        found = []
        for length in set(map(int, abs(np.flatnonzero(keys == keys[anchor]) - anchor))) - {0}:
            breaks = np.flatnonzero(keys[:-length] != keys[length:])
            edges = np.array([-1, *breaks, len(keys) - length])
            widest = np.argmax(np.diff(edges))
            low, high = int(edges[widest]) + 1, int(edges[widest + 1]) + length
            if self._work[0, low : low + length].sum() < MIN_WEIGHTS:
                continue
            # The first or the last block may be connected otherwise than the rest.
            for count in ((high - low) // length, (high - low) // length - 1):
                if count >= MIN_REPEATS and (count - 1) * length >= middle:
                    starts = np.arange(low, high - length * count + 1)
                    narrowest = starts[np.argsort(self._widths[starts + length], kind="stable")]
                    found += [(int(start), length, count) for start in (*narrowest[:3], starts[-1])]
        yield from sorted(dict.fromkeys(found), key=lambda loop: (1 - loop[2]) * loop[1])

    @functools.cached_property
    def _widths(self) -> Any:
        """For each position, the elements that are made before it and used from there on."""
        graph, changes = self._graph, np.zeros(len(self._graph.ops) + 2)
        last = {v: i for i, op in enumerate(graph.ops) for v in op.operands}
        for value, used in (last | dict.fromkeys(graph.results, len(graph.ops))).items():
            if value.origin >= 0:
                changes[[value.origin + 1, used + 1]] += self._elements(value)[0] * np.array(
                    [1, -1]
                )
        return np.cumsum(changes)

    def _elements(self, value: Value) -> Any:
        shape = [*map(from_jax, self._graph.avals[value].shape)]
        return np.array([math.prod(evaluate(d, at) for d in shape) for at in self._points], float)

    def _pays(self, loop: Loop) -> bool:
        graph, block = self._graph, slice(loop.start, loop.start + loop.length)
        inputs = {each.values[0] for each in loop.inputs}
        dynamic = {v for v in inputs if names(*map(from_jax, graph.avals[v].shape))}
        weights = (inputs - dynamic) & {v for op in graph.ops[block] for v in op.operands}
        moved = sum(
            map(self._elements, (*dynamic, *(c.first for c in loop.carried), *graph.results))
        )
        cheap = np.all(moved * MULTIPLY_ADDS_PER_ELEMENT <= self._work[:, block].sum(1))
        return bool(cheap) and sum(self._elements(v)[0] for v in weights) >= MIN_WEIGHTS
