"""A schedule: the equations that stay with XLA, and calls of the kernel, in an order that works."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

from jax.interpreters import partial_eval

from polyshape.bucketing import custom, survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import plans
from polyshape.kernels.grouping.flatten import flatten
from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.groups import Group, Grouping
from polyshape.kernels.grouping.nodes import KernelNode, Kind
from polyshape.kernels.grouping.placement import place
from polyshape.kernels.grouping.plans import Written
from polyshape.kernels.grouping.recompute import with_recomputation
from polyshape.kernels.packing import Form
from polyshape.kernels.plan import Number, Stage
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
        main: The op that a profile shows it as.
    """

    written: list[Written]
    eqns: list[Equation]
    dims: dict[Var, Shape]
    main: Equation

    @functools.cached_property
    def outputs(self) -> dict[Var, Sequence[int]]:
        return {var: order for each in self.written for var, order in each.orders.items()}

    @property
    def inputs(self) -> list[Var]:
        return [base for base in self.dims if base not in self.outputs]

    def joined(self, other: Call) -> Call:
        """Both in one, under the scopes that they share."""
        written, eqns = self.written + other.written, self.eqns + other.eqns
        source = self.main.source_info
        pairs = zip(source.name_stack.stack, other.main.source_info.name_stack.stack, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        main = self.main.replace(source_info=source.replace(name_stack=source.name_stack[:shared]))
        return Call(written, eqns, self.dims | other.dims, main)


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
        kept: The results of calls that only calls read. They are in the kernel's workspace.
        packed: The arguments and constants that arrive packed: 1, or the key of a flag that tells.
    """

    invars: Sequence[Var]
    constants: Mapping[Var, Array]
    steps: Sequence[Call | PlainStep]
    outvars: Sequence[Var]
    kept: Collection[Var] = ()
    packed: dict[Var, Number] = dataclasses.field(default_factory=dict)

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

    def last_uses(self) -> dict[Var, Call]:
        """For each array in the workspace, the last call that has to do with it."""
        calls = (step for step in self.steps if isinstance(step, Call))
        return {var: call for call in calls for var in call.dims if var in self.kept}

    def form(self, var: Var) -> Form | None:
        """The one form in which all uses of an argument could take it packed, if there is one."""
        uses = self.uses.get(var, set())
        forms = {form for form, _ in uses}
        is_usable = len(forms) == 1 and var.aval.size and not var.aval.weak_type
        return forms.pop() if is_usable and any(gains for _, gains in uses) else None

    def pack(self, variables: Mapping[Var, Number]) -> None:
        """Notes that these arrive packed, here and in the loops that they are handed to."""
        self.packed.update(variables)
        for step in self.steps:
            if isinstance(step, PlainStep) and (handed := _handed_on(step)):
                outer = {v: step.eqn.invars[i] for i, v in handed.items()}
                step.bodies[0].pack({v: variables[x] for v, x in outer.items() if x in variables})

    @functools.cached_property
    def uses(self) -> dict[Var, set[tuple[Form | None, bool]]]:
        """How each use of an array could take it packed, if at all, and whether that is faster."""
        uses: dict[Var, set[tuple[Form | None, bool]]] = collections.defaultdict(set)
        for atom in self.outvars:
            uses[atom].add((None, False))
        for step in self.steps:
            if isinstance(step, Call):
                for each in step.written:
                    made = each.plan
                    shared = {made.left, made.values, *(view for _, view in made.steps)}
                    shared.update(i.a for i in made.program if i.op == "load")
                    shared.update(made.finish.views if made.finish else ())
                    for i, base in enumerate(each.bases):
                        form = each.form if i == made.right and i not in shared else None
                        uses[base].add((form, made.stage is Stage.PRODUCT))
            else:
                handed = _handed_on(step)
                for i, atom in enumerate(step.eqn.invars):
                    uses[atom] |= step.bodies[0].uses[handed[i]] if i in handed else {(None, False)}
        return uses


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
    products = survey.Survey(frozenset(), survey.PRODUCTS)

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

    graph = graph_of(_without_dead_code(jaxpr))
    return _in_order(graph, place(graph, is_worthwhile), keeps=not _may_fail(jaxpr))


def _without_dead_code(closed: Jaxpr) -> Jaxpr:
    """XLA cannot drop a call that uses the workspace."""
    jaxpr, consts = compat.open_jaxpr(closed)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return compat.rebuild_jaxpr(closed, consts, live.eqns, live.outvars)


def _may_fail(jaxpr: Jaxpr) -> bool:
    """A run that stopped between two calls would never give its workspace back."""
    return any(
        eqn.primitive.name in (*survey.CALLBACKS, "ffi_call") or custom.rule_for(eqn)
        for eqn in survey.equations(jaxpr)
    )


def _jaxprs(eqn: Equation) -> Sequence[Jaxpr]:
    found = eqn.params[_BODIES[eqn.primitive.name]]
    return found if isinstance(found, tuple) else [found]


def _in_order(graph: Graph, groupings: Mapping[Graph, Grouping], keeps: bool) -> Schedule | None:
    flat, (groups, plain) = graph.flat, groupings[graph]
    by_position = {group.position: group for group in groups}
    order = _Order(graph)
    for position, eqn in enumerate(flat.eqns):
        if position in by_position:
            order.add_group(by_position[position])
        elif position in plain:
            inner = [_in_order(body, groupings, keeps) for body in graph.bodies.get(position, ())]
            pairs = zip(inner, _jaxprs(eqn), strict=True) if any(inner) else ()
            order.make_views(eqn.invars)
            order.add(PlainStep(eqn, [each or jaxpr for each, jaxpr in pairs]))
    order.make_views(flat.outvars)
    if not any(isinstance(step, Call) or step.bodies for step in order.steps):
        return None
    kept = {var for step in order.steps if isinstance(step, Call) for var in step.outputs}
    kept.difference_update(
        flat.outvars, *(s.eqn.invars for s in order.steps if type(s) is PlainStep)
    )
    return Schedule(flat.invars, flat.constants, order.steps, flat.outvars, kept if keeps else ())


class _Order:
    """Lists steps. A view is made just before XLA needs it, since its base may come late."""

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Call | PlainStep] = []
        self._graph = graph
        self._made_at: dict[Var, int] = {}
        self._by_left: dict[Var, int] = {}

    def make_views(self, atoms: Sequence[Var]) -> None:
        """Adds the ops that make those of the atoms that are views, and are not made yet."""
        for atom in atoms:
            if atom in self._graph.view_eqns and atom not in self._made_at:
                eqn = self._graph.view_eqns[atom]
                self.make_views(eqn.invars[:1])
                self.add(PlainStep(eqn))

    def add(self, step: Call | PlainStep) -> None:
        results = step.outputs if isinstance(step, Call) else step.eqn.outvars
        self._made_at |= dict.fromkeys(results, len(self.steps))
        self.steps.append(step)

    def add_group(self, group: Group) -> None:
        graph = self._graph
        written, eqns = plans.write(graph, group), []
        made: set[Var] = set()
        given = set(written.bases).difference(written.orders)

        def make(atom: Var) -> None:
            if atom in graph.makers and atom not in made and atom not in given:
                eqn = graph.makers[atom]
                for operand in eqn.invars:
                    make(operand)
                eqns.append(eqn)
                made.update(eqn.outvars)

        for member in reversed(group.members):
            make(member.node.var)
        nodes = [member.node for member in reversed(group.members)]
        main = next((node for node in nodes if node.kind is Kind.PRODUCT), nodes[-1])
        call = Call([written], eqns, {base: graph.dims(base) for base in written.bases}, main.eqn)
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
