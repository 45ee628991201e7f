"""Counts the work of a jaxpr or a schedule, and decides by it what is worth a kernel."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import view_rules
from polyshape.kernels.grouping.graph import Graph, KernelNode, Kind
from polyshape.kernels.grouping.schedule import Call, PlainStep, Schedule, make_schedule
from polyshape.lowering.dims import Shape, Size, evaluate
from polyshape.lowering.types import Jaxpr

# A dynamic size counts as this where no call says better.
TYPICAL_SIZE = 32
# An element that an op of XLA's writes takes about as long as this many multiply-adds.
ELEMENT_COST = 8
# Below these, in multiply-adds and in elements, XLA's fused loops beat a call of the kernel.
LEAST_IN_ALL = 2_000_000
LEAST_PRODUCT = 16_384
LEAST_ELEMENTS = 2_048
LEAST_WIDTH = 8
# With less of the multiply-adds, as beside convolutions, kernels would only cut XLA's fusions.
LEAST_SHARE = 0.5

# How many times as long as a simple op some take for each element, roughly.
_SLOWER = {"sort": 100, "random_bits": 10, "cumsum": 5}
_FREE = view_rules.RULES.keys() - {"gather", "reduce_sum"}


class Tally(collections.Counter[tuple[Shape, Shape]]):
    """A sum of products of sizes: the lengths of the loops around an op, and its own sizes."""

    def at(self, sizes: Mapping[str, int], true_sizes: Mapping[str, int] | None = None) -> int:
        """A loop stops at its true length, even where `sizes` are capacities."""
        total = 0
        for (lengths, shape), count in self.items():
            times = math.prod(_value(length, true_sizes or sizes) for length in lengths)
            total += count * times * math.prod(_value(size, sizes) for size in shape)
        return total


def _value(size: Size, sizes: Mapping[str, int]) -> int:
    try:
        return max(evaluate(size, sizes), 0)
    except ZeroDivisionError:
        return 0


@dataclasses.dataclass(frozen=True)
class Work:
    """What a call computes. The body of a `while`, and each branch, count once.

    Attributes:
        in_kernels: The multiply-adds at true size.
        products: Those that stay with XLA.
        elements: The results of XLA's other ops, where their shape is dynamic.
        ops: How many ops XLA compiles.
    """

    in_kernels: Tally = dataclasses.field(default_factory=Tally)
    products: Tally = dataclasses.field(default_factory=Tally)
    elements: Tally = dataclasses.field(default_factory=Tally)
    ops: int = 0

    def share(self, sizes: Mapping[str, int]) -> float:
        inside = self.in_kernels.at(sizes)
        return inside / max(inside + self.products.at(sizes), 1)

    def with_xla(
        self, sizes: Mapping[str, int], true_sizes: Mapping[str, int] | None = None
    ) -> int:
        """The work that padding adds to, in multiply-adds."""
        elements = self.elements.at(sizes, true_sizes)
        return self.products.at(sizes, true_sizes) + ELEMENT_COST * elements


def count(body: Jaxpr | Schedule, capacities: Capacities) -> Work:
    """The work of a jaxpr or a schedule."""
    work, ops = Work(), 0

    def visit(body: Jaxpr | Schedule, times: Shape) -> None:
        nonlocal ops
        for step in body.steps if isinstance(body, Schedule) else map(PlainStep, body.eqns):
            ops += 1
            if isinstance(step, Call):
                for eqn in step.eqns:
                    work.in_kernels[times, (survey.multiply_adds(eqn),)] += 1
                continue
            eqn, bodies = step.eqn, step.bodies or survey.subjaxprs(step.eqn)
            for each in bodies:
                is_scan = eqn.primitive.name == "scan"
                visit(each, (*times, capacities.size(eqn.params["length"])) if is_scan else times)
            if (adds := survey.multiply_adds(eqn)) != 0:
                work.products[times, (adds,)] += 1
            elif not bodies and eqn.primitive.name not in _FREE:
                is_reduction = eqn.primitive.name.startswith("reduce")
                for var in (eqn.invars if is_reduction else eqn.outvars)[:1]:
                    shape = capacities.shape(getattr(var.aval, "shape", ()))
                    if capacities.is_padded(*shape):
                        work.elements[times, shape] += _SLOWER.get(eqn.primitive.name, 1)

    visit(body, ())
    return dataclasses.replace(work, ops=ops)


def worthwhile_schedule(
    jaxpr: Jaxpr,
    capacities: Capacities,
    replaced: Collection[int],
    sizes: Mapping[str, int],
    lanes: int = 1,
) -> Schedule | None:
    """A schedule, if at these typical sizes the kernel would do most of the arithmetic."""

    def is_worthwhile(graph: Graph, node: KernelNode) -> bool:
        if node.eqn.primitive.name == "dot_general":
            return _value(survey.multiply_adds(node.eqn), sizes) >= LEAST_PRODUCT
        dims = graph.dims(node.var if node.kind is Kind.ELEMENTWISE else node.eqn.invars[0])
        values = [_value(size, sizes) for size in dims]
        is_large = lanes * math.prod(values) >= LEAST_ELEMENTS
        has_padding = lanes > 1 or capacities.is_padded(*dims)  # Any lane may be idle.
        return has_padding and is_large and values[-1] >= LEAST_WIDTH

    if count(jaxpr, capacities).products.at(sizes) < LEAST_IN_ALL:
        return None
    schedule = make_schedule(jaxpr, capacities, replaced, is_worthwhile)
    if schedule is None or count(schedule, capacities).share(sizes) < LEAST_SHARE:
        return None
    return schedule
