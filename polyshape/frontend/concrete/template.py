"""A template: one symbolic trace that stands for concrete traces of the same skeleton.

Where they differ in a size it has a formula, and where they differ in a constant, a hole. A trace
uses a template only if the template, filled in, is exactly that trace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from polyshape.bucketing import host
from polyshape.bucketing.survey import Hole
from polyshape.frontend.concrete.fitting import Fit
from polyshape.frontend.concrete.sample import Reading, Sample
from polyshape.frontend.concrete.slots import SlotWriter
from polyshape.frontend.symbolic.observer import make_scope
from polyshape.inputs.dim import Dim
from polyshape.ir.corners import same
from polyshape.ir.lookup import Filling
from polyshape.ir.sizes import Symbols, Variable
from polyshape.ir.trace import Generalised, Trace
from polyshape.lowering.dims import INT32_MAX, evaluate, var
from polyshape.lowering.types import Array


class Template:
    """What some samples of one skeleton and one pattern have in common.

    Args:
        reading: That of any of them.
        dims: The function's dimensions.

    Attributes:
        varying: The retraced dimensions in which the samples differ.
    """

    def __init__(
        self, reading: Reading, samples: Sequence[Sample], dims: Mapping[str, Dim]
    ) -> None:
        self._reading, self._first = reading, samples[0]
        points = zip(reading.dims, np.array([s.point for s in samples]).T, strict=True)
        varying = {name: sizes for name, sizes in points if sizes.min() != sizes.max()}
        self.varying = tuple(varying)
        prefix = "size"
        while any(name.startswith(prefix) for name in (*dims, *reading.trace.dims)):
            prefix += "_"
        matrix = np.stack([sample.numbers for sample in samples])
        self._fit = fit = Fit(matrix, varying, reading.is_extent, prefix)
        is_formula = np.array([not isinstance(size, int) for size in fit.formulas], bool)
        self._never_zero = reading.is_extent & is_formula[fit.choices]
        self._holes = _holes(samples)

        self._variables = {n: Variable(n, 1, 0, max(dims[n].low, 1), dims[n].high) for n in varying}
        self._variables |= {name: Variable(name, 1, 0, 1, INT32_MAX) for name in fit.free}
        for name, v in self._first.variables.items():
            low = min(sample.variables[name].low for sample in samples)
            self._variables[name] = dataclasses.replace(v, low=low, high=v.value(dims[v.dim].high))
        self._facts = tuple({g.condition: g for s in samples for g in s.guards}.values())

    def fill(self, sample: Sample) -> Filling | None:
        """What makes this the sample's own trace, or None if nothing does."""
        fit, numbers = self._fit, sample.numbers
        free = {name: how.value(numbers) for name, how in fit.free.items()}
        values = dict(zip(self._reading.dims, sample.point, strict=True)) | free
        least = values | {name: v.low for name, v in sample.variables.items()}
        if not all(v.low <= least[name] <= v.high for name, v in self._variables.items()):
            return None
        expected = np.array([evaluate(size, values) for size in fit.formulas], np.int64)
        if np.any(expected[fit.choices] != numbers) or not numbers[self._never_zero].all():
            return None
        for slot, x in enumerate(sample.arrays):
            source = sample.arrays[self._holes[slot]] if slot in self._holes else None
            if not same(x, self._first.arrays[slot] if source is None else source):
                return None
        arrays = [host.fetch(sample.arrays[slot]) for slot in dict.fromkeys(self._holes.values())]
        return Filling(sample.guards, free, arrays, sample.result)

    def trace(self, place: Callable[[Array], Array] = lambda x: x) -> Trace:
        """The template as a trace. Each constant that is no hole is passed through `place`."""
        first, fit = self._reading.trace, self._fit
        symbols = Symbols(
            self._variables, {v.dim: v.size(var(n)) for n, v in self._variables.items()}, ()
        )
        dims = make_scope(symbols.ranges)
        scope = dims.pop("")
        dims |= {name: scope.variable(name) for name in first.computed}
        holes = {slot: Hole() for slot in self._holes.values()}
        placed = {id(x): x for slot, x in enumerate(self._first.arrays) if slot not in self._holes}
        placed = {key: place(x) for key, x in placed.items()}
        arrays = [
            holes[self._holes[slot]] if slot in self._holes else placed[id(x)]
            for slot, x in enumerate(self._first.arrays)
        ]
        writer = SlotWriter((fit.formulas[i] for i in fit.choices), arrays, dims)
        jaxpr = writer.jaxpr(first.jaxpr)
        computed = {name: writer.size(limit) for name, limit in first.computed.items()}
        assert writer.is_done()
        free = {name: how.value(self._reading.numbers) for name, how in fit.free.items()}
        return dataclasses.replace(
            first,
            jaxpr=jaxpr,
            symbols=symbols,
            scope=scope,
            dims=dims,
            point={**first.point, **free},
            facts=self._facts,
            guards=(),
            computed=computed,
            generalised=Generalised(self.varying, tuple(free), tuple(holes.values()), first),
        )


def _holes(samples: Sequence[Sample]) -> dict[int, int]:
    """For each array that differs between the samples, the first that is always equal to it."""
    found: dict[int, int] = {}
    candidates: dict[Hashable, list[int]] = {}
    for slot, first in enumerate(samples[0].arrays):
        column = [sample.arrays[slot] for sample in samples]
        if all(same(first, x) for x in column):
            continue
        alike = candidates.setdefault((first.dtype, first.shape), [])
        equal = (i for i in alike if all(same(s.arrays[i], s.arrays[slot]) for s in samples))
        found[slot] = next(equal, slot)
        if found[slot] == slot:
            alike.append(slot)
    return found
