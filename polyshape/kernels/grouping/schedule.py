"""A schedule: the equations that stay with XLA, and calls of the kernel, in an order that works."""

from __future__ import annotations

import collections
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

from polyshape.bucketing import custom, survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import plans
from polyshape.kernels.grouping.flatten import flatten
from polyshape.kernels.grouping.graph import Graph, KernelNode
from polyshape.kernels.grouping.groups import Group, Grouping
from polyshape.kernels.grouping.placement import place
from polyshape.kernels.grouping.plans import Written
from polyshape.kernels.grouping.recompute import with_recomputation
from polyshape.kernels.packing import Form
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

# The parameters that hold a body in which groups are looked for.
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches", "remat2": "jaxpr"}


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One call of the kernel, for groups that do not depend on each other.

    Attributes:
        eqns: The same as plain ops, from the arrays that it reads.
        dims: The shape in which it takes or returns each array, before reordering.
    """

    written: list[Written]
    eqns: list[Equation]
    dims: dict[Var, Shape]

    @functools.cached_property
    def outputs(self) -> dict[Var, Sequence[int]]:
        return {var: order for each in self.written for var, order in each.orders.items()}

    @property
    def inputs(self) -> list[Var]:
        return [base for base in self.dims if base not in self.outputs]

    def joined(self, other: Call) -> Call:
        return Call(self.written + other.written, self.eqns + other.eqns, self.dims | other.dims)


class PlainStep(NamedTuple):
    """An equation that stays with XLA. If a body of it has a schedule, `bodies` lists them all."""

    eqn: Equation
    bodies: Sequence[Schedule | Jaxpr] = ()

    @property
    def params(self) -> dict[str, Any]:
        """The parameter that `bodies` replaces."""
        key = _BODIES[self.eqn.primitive.name]
        return {key: tuple(self.bodies) if key == "branches" else self.bodies[0]}


@dataclasses.dataclass(eq=False)
class Schedule:
    """What the mask transform runs in place of a jaxpr.

    Attributes:
        packed: The arguments and constants that arrive packed.
    """

    invars: Sequence[Var]
    constants: Mapping[Var, Array]
    steps: Sequence[Call | PlainStep]
    outvars: Sequence[Var]
    packed: set[Var] = dataclasses.field(default_factory=set)

    def __str__(self) -> str:
        lines = []
        for step in self.steps:
            if isinstance(step, Call):
                lines.append(f"kernel: {' '.join(eqn.primitive.name for eqn in step.eqns)}")
            elif step.bodies:
                lines.append(f"{step.eqn.primitive.name}:")
                lines += (textwrap.indent(str(body), "  ") for body in step.bodies)
            else:
                lines.append(f"{step.eqn.primitive.name}: {[v.aval for v in step.eqn.outvars]}")
        return "\n".join(lines)

    def form(self, var: Var) -> Form | None:
        """The one form in which all uses of an argument could take it packed, if there is one."""
        forms = self._forms.get(var, set())
        is_usable = len(forms) == 1 and var.aval.size and not var.aval.weak_type
        return next(iter(forms)) if is_usable else None

    def pack(self, variables: Collection[Var]) -> None:
        """Notes that these arrive packed, here and in the loops that they are handed to."""
        self.packed.update(variables)
        for step in self.steps:
            if isinstance(step, PlainStep) and (handed := _handed_on(step)):
                inner = {v for i, v in handed.items() if step.eqn.invars[i] in variables}
                step.bodies[0].pack(inner)

    @functools.cached_property
    def _forms(self) -> dict[Var, set[Form | None]]:
        """How the uses of each array could take it packed. None stands for one that cannot."""
        forms: dict[Var, set[Form | None]] = collections.defaultdict(set)
        for atom in self.outvars:
            forms[atom].add(None)
        for step in self.steps:
            if isinstance(step, Call):
                for each in step.written:
                    shared = {each.plan.left, *(i.a for i in each.plan.program if i.op == "load")}
                    for i, base in enumerate(each.bases):
                        is_right = i == each.plan.right and i not in (*shared, each.plan.values)
                        forms[base].add(each.form if is_right else None)
            else:
                handed = _handed_on(step)
                for i, atom in enumerate(step.eqn.invars):
                    forms[atom] |= step.bodies[0]._forms[handed[i]] if i in handed else {None}  # noqa: SLF001
        return forms


def _handed_on(step: PlainStep) -> dict[int, Var]:
    """By position, the arguments of a `scan`'s schedule that are an operand or a slice of one."""
    if not step.bodies or step.eqn.primitive.name != "scan":
        return {}
    fixed, carried = compat.scan_counts(step.eqn.params, step.eqn.invars)
    return {i: v for i, v in enumerate(step.bodies[0].invars) if not fixed <= i < fixed + carried}


def make_schedule(
    jaxpr: Jaxpr,
    capacities: Capacities,
    replaced: Collection[int],
    is_worthwhile: Callable[[Graph, KernelNode], bool],
) -> Schedule | None:
    """None if the kernel would do nothing.

    Args:
        replaced: The ids of the constants and literals whose values are given only at run time.
        is_worthwhile: Whether a node should start a group, rather than stay with XLA.
    """
    products = survey.Survey(frozenset(), frozenset({"dot_general"}))

    def matters(eqn: Equation) -> bool:
        uses = products.uses(eqn)
        return uses.marked or not uses.variables.isdisjoint(capacities.padded)

    def graph_of(closed: Jaxpr) -> Graph:
        graph = Graph(flatten(closed, matters), capacities, replaced)
        if (recomputing := with_recomputation(graph)) is not None:
            graph = Graph(recomputing, capacities, replaced)
        for position, eqn in enumerate(graph.flat.eqns):
            is_plain = not eqn.effects and custom.rule_for(eqn) is None
            if eqn.primitive.name in _BODIES and is_plain and products.uses(eqn).marked:
                graph.bodies[position] = [*map(graph_of, _jaxprs(eqn))]
        return graph

    graph = graph_of(jaxpr)
    return _in_order(graph, place(graph, is_worthwhile))


def _jaxprs(eqn: Equation) -> Sequence[Jaxpr]:
    found = eqn.params[_BODIES[eqn.primitive.name]]
    return found if isinstance(found, tuple) else [found]


def _in_order(graph: Graph, groupings: Mapping[Graph, Grouping]) -> Schedule | None:
    flat, (groups, plain) = graph.flat, groupings[graph]
    by_position = {group.position: group for group in groups}
    order = _Order(graph)
    for position, eqn in enumerate(flat.eqns):
        if position in by_position:
            order.add_group(by_position[position])
        elif position in plain:
            inner = [_in_order(body, groupings) for body in graph.bodies.get(position, ())]
            pairs = zip(inner, _jaxprs(eqn), strict=True) if any(inner) else ()
            order.make_views(eqn.invars)
            order.add(PlainStep(eqn, [each or jaxpr for each, jaxpr in pairs]))
    order.make_views(flat.outvars)
    if not any(isinstance(step, Call) or step.bodies for step in order.steps):
        return None
    return Schedule(flat.invars, flat.constants, order.steps, flat.outvars)


class _Order:
    """Lists steps. A view is made just before XLA needs it, since its base may come late."""

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Call | PlainStep] = []
        self._graph = graph
        self._made_at: dict[Var, int] = {}
        self._by_left: dict[Var, int] = {}

    def make_views(self, atoms: Sequence[Var]) -> None:
        for eqn in self._view_eqns(atoms, self._made_at):
            self.add(PlainStep(eqn))

    def _view_eqns(self, atoms: Sequence[Var], known: Collection[Var]) -> list[Equation]:
        """The ops that make those of the atoms that are views, and are not known yet."""
        found: dict[int, Equation] = {}
        for atom in atoms:
            chain = []
            while atom in self._graph.view_eqns and atom not in known:
                chain.append(self._graph.view_eqns[atom])
                atom = chain[-1].invars[0]
            found |= {id(eqn): eqn for eqn in reversed(chain)}
        return list(found.values())

    def add(self, step: Call | PlainStep) -> None:
        results = step.outputs if isinstance(step, Call) else step.eqn.outvars
        self._made_at |= dict.fromkeys(results, len(self.steps))
        self.steps.append(step)

    def add_group(self, group: Group) -> None:
        written, eqns = plans.write(self._graph, group), []
        made: set[Var] = set()
        for member in reversed(group.members):
            for eqn in (*self._view_eqns(member.node.eqn.invars, made), member.node.eqn):
                eqns.append(eqn)
                made.update(eqn.outvars)
        call = Call([written], eqns, {base: self._graph.dims(base) for base in written.bases})
        if group.first_product is None or group.second_product is not None:
            self.add(call)
            return
        # Products of one input, such as queries, keys and values, share a call.
        left = written.bases[written.plan.left]
        taken = (x for eqn in eqns for x in eqn.invars if x not in made)
        ready = max((self._made_at.get(x, -1) for x in taken), default=-1)
        if (position := self._by_left.get(left, -1)) > ready:
            self.steps[position] = cast(Call, self.steps[position]).joined(call)
            self._made_at |= dict.fromkeys(call.outputs, position)
        else:
            self._by_left[left] = len(self.steps)
            self.add(call)
