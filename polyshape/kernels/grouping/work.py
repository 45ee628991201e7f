"""Counts the work of a jaxpr or a schedule, and decides by it what is worth a kernel."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import view_rules
from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.nodes import KernelNode, Kind
from polyshape.kernels.grouping.schedule import Call, PlainStep, Schedule, make_schedule
from polyshape.lowering.dims import Shape, Size, evaluate
from polyshape.lowering.types import Equation, Jaxpr, Var

# A dynamic size counts as this where no call says better.
TYPICAL_SIZE = 32
# An element that an op of XLA's writes takes about as long as this many multiply-adds.
ELEMENT_COST = 8
# Below these, in multiply-adds and in elements, XLA's fused loops beat a call of the kernel.
LEAST_IN_ALL = 2_000_000
LEAST_PRODUCT = 16_384
LEAST_ELEMENTS = 2_048
LEAST_WIDTH = 8
# With less of the multiply-adds, kernels would only cut XLA's fusions.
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
            times = math.prod(value_at(length, true_sizes or sizes) for length in lengths)
            total += count * times * math.prod(value_at(size, sizes) for size in shape)
        return total


def value_at(size: Size, sizes: Mapping[str, int]) -> int:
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
        workspace: The bytes that the kernels hold between their calls.
        ops: How many ops XLA compiles.
    """

    in_kernels: Tally = dataclasses.field(default_factory=Tally)
    products: Tally = dataclasses.field(default_factory=Tally)
    elements: Tally = dataclasses.field(default_factory=Tally)
    workspace: Tally = dataclasses.field(default_factory=Tally)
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


def steps(
    body: Jaxpr | Schedule, capacities: Capacities, lengths: Shape = ()
) -> Iterator[tuple[Call | PlainStep, Shape]]:
    """Each step at any depth, with the lengths of the loops around it."""
    for step in body.steps if isinstance(body, Schedule) else map(PlainStep, body.eqns):
        yield step, lengths
        if isinstance(step, PlainStep):
            is_scan = step.eqn.primitive.name == "scan"
            inner = (*lengths, capacities.size(step.eqn.params["length"])) if is_scan else lengths
            for each in step.bodies or survey.subjaxprs(step.eqn):
                yield from steps(each, capacities, inner)


def elements(eqn: Equation, capacities: Capacities) -> tuple[Shape, int]:
    """The shape that XLA goes through for an op that is no product, and how many times."""
    name = eqn.primitive.name
    is_conversion = (
        name == "convert_element_type" and eqn.invars[0].aval.dtype != eqn.outvars[0].aval.dtype
    )
    atoms = eqn.invars if name.startswith("reduce") else eqn.outvars
    if (name in _FREE and not is_conversion) or not atoms or survey.subjaxprs(eqn):
        return (), 0
    return capacities.shape(getattr(atoms[0].aval, "shape", ())), _SLOWER.get(name, 1)


def count(body: Jaxpr | Schedule, capacities: Capacities, sizes: Mapping[str, int]) -> Work:
    """The work of a jaxpr or a schedule. Its workspace is laid out as it is at these sizes."""
    work, ops = Work(), 0
    schedules = [body]
    for step, lengths in steps(body, capacities):
        ops += 1
        if isinstance(step, Call):
            for eqn in step.eqns:
                work.in_kernels[lengths, (survey.multiply_adds(eqn),)] += 1
            continue
        schedules += step.bodies
        shape, times = elements(step.eqn, capacities)
        if (adds := survey.multiply_adds(step.eqn)) != 0:
            work.products[lengths, (adds,)] += 1
        elif capacities.is_padded(*shape):
            work.elements[lengths, shape] += times
    for each in schedules:
        if isinstance(each, Schedule):
            work.workspace.update(((), shape) for shape in _blocks(each, sizes))
    return dataclasses.replace(work, ops=ops)


def _blocks(schedule: Schedule, sizes: Mapping[str, int]) -> list[Shape]:
    """The bytes of each block of memory that native/workspace.cc ends up with."""

    def size(shape: Shape) -> int:
        return math.prod(value_at(n, sizes) for n in shape)

    free: list[Shape] = []
    held: dict[Var, Shape] = {}
    last_uses = schedule.last_uses()
    for call in (step for step in schedule.steps if isinstance(step, Call)):
        for var in (var for var in call.outputs if var in last_uses):
            needed = (var.aval.dtype.itemsize, *call.dims[var])
            free.sort(key=size)
            best = min(bisect.bisect_left(free, size(needed), key=size), len(free) - 1)
            held[var] = max(free.pop(best), needed, key=size) if free else needed
        free += (held.pop(var) for var in call.dims if last_uses.get(var) is call)
    return free


def worthwhile_schedule(
    jaxpr: Jaxpr,
    capacities: Capacities,
    replaced: Collection[int],
    sizes: Mapping[str, int],
    lanes: int = 1,
) -> Schedule | None:
    """A schedule, if at these typical sizes the kernel would do most of the arithmetic."""

    def is_worthwhile(graph: Graph, node: KernelNode) -> bool:
        if node.is_pick:
            return True
        if node.eqn.primitive.name in survey.PRODUCTS:
            return value_at(survey.multiply_adds(node.eqn), sizes) >= LEAST_PRODUCT
        shaped = node.var if node.kind is Kind.ELEMENTWISE or node.spelled else node.eqn.invars[0]
        dims = graph.dims(shaped)
        values = [value_at(size, sizes) for size in dims]
        is_large = lanes * math.prod(values) >= LEAST_ELEMENTS
        has_padding = lanes > 1 or capacities.is_padded(*dims)  # Any lane may be idle.
        return has_padding and is_large and values[graph.innermost.get(shaped, -1)] >= LEAST_WIDTH

    if count(jaxpr, capacities, sizes).products.at(sizes) < LEAST_IN_ALL:
        return None
    schedule = make_schedule(jaxpr, capacities, replaced, is_worthwhile)
    if schedule is None or count(schedule, capacities, sizes).share(sizes) < LEAST_SHARE:
        return None
    return schedule
