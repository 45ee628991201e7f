"""What `explain()` says of the kernels: their share of the work, and what XLA does instead."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import work
from polyshape.kernels.grouping.schedule import Call, Schedule
from polyshape.lowering.types import Equation, Jaxpr

_MOST_NAMED = 4
# The count is an estimate, which says nothing about a smaller share.
_NEGLIGIBLE = 0.005


def shares(
    body: Jaxpr | Schedule, capacities: Capacities, sizes: Mapping[str, int]
) -> tuple[float, list[tuple[str, float]]]:
    """The kernels' share of the work. And XLA's largest parts, with all its products."""
    inside, outside, products = 0, collections.Counter[str](), set()
    for step, lengths in work.steps(body, capacities):
        times = math.prod(work.value_at(length, sizes) for length in lengths)
        if isinstance(step, Call):
            inside += times * sum(work.value_at(survey.multiply_adds(e), sizes) for e in step.eqns)
        elif cost := _cost(step.eqn, capacities, sizes):
            outside[label := _label(step.eqn)] += times * cost
            if step.eqn.primitive.name in survey.PRODUCTS:
                products.add(label)
    total = max(inside + outside.total(), 1)
    if not products and outside.total() < _NEGLIGIBLE * total:
        return 1.0, []
    named = [
        (label, cost / total)
        for i, (label, cost) in enumerate(outside.most_common())
        if label in products or (i < _MOST_NAMED and cost >= total / 1000)
    ]
    return inside / total, named


def _cost(eqn: Equation, capacities: Capacities, sizes: Mapping[str, int]) -> int:
    if (adds := survey.multiply_adds(eqn)) != 0:
        return work.value_at(adds, sizes)
    shape, count = work.elements(eqn, capacities)
    return work.ELEMENT_COST * count * math.prod(work.value_at(size, sizes) for size in shape)


def _label(eqn: Equation) -> str:
    """The op with its types, and the precision if it names an algorithm."""
    operands = eqn.invars if eqn.primitive.name in survey.PRODUCTS else eqn.invars[:1]
    taken, given = (
        " and ".join(dict.fromkeys(str(getattr(x.aval, "dtype", x.aval)) for x in atoms))
        for atoms in (operands or eqn.outvars, eqn.outvars[:1])
    )
    label = f"{eqn.primitive.name} of {taken}" + ("" if given == taken else f" to {given}")
    precision = eqn.params.get("precision")
    return label if precision is None or type(precision) is tuple else f"{label} with {precision}"
