"""A schedule: the equations that stay with XLA, and calls of the kernel, in an order that works."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from polyshape.bucketing import custom, survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import plans
from polyshape.kernels.grouping.duplicates import Body
from polyshape.kernels.grouping.flatten import flatten
from polyshape.kernels.grouping.graph import Graph, Node
from polyshape.kernels.grouping.groups import Group
from polyshape.kernels.grouping.placement import Placement, place
from polyshape.kernels.grouping.plans import Written
from polyshape.kernels.grouping.recompute import with_recomputation
from polyshape.kernels.packing import Form
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape

# The parameters that hold a body in which groups are looked for.
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches", "remat2": "jaxpr"}


@dataclasses.dataclass(eq=False)
class Call:
    """One call of the kernel, for groups that do not depend on each other.

    Attributes:
        eqns: The same as plain ops, from the arrays that it reads.
        dims: By id, the shape in which it takes or returns each array, before reordering.
    """

    written: list[Written]
    eqns: list[Any]
    dims: dict[int, Shape]

    @property
    def outputs(self) -> dict[Any, Sequence[int]]:
        return {var: order for each in self.written for var, order in each.orders.items()}

    @property
    def inputs(self) -> list[Any]:
        found = {id(base): base for each in self.written for base in each.bases}
        return [found[key] for key in found if key not in set(map(id, self.outputs))]


class Nested(NamedTuple):
    """A loop or a branch, and the parameters in which schedules replace its bodies."""

    eqn: Any
    params: Mapping[str, Any]

    @property
    def bodies(self) -> Sequence[Any]:
        (found,) = self.params.values()
        return found if isinstance(found, tuple) else [found]


@dataclasses.dataclass(eq=False)
class Schedule:
    """What the mask transform runs in place of a jaxpr.

    Attributes:
        steps: Each is an equation, a `Call` or a `Nested`.
        packed: The arguments and constants that arrive packed.
    """

    invars: Sequence[Any]
    constants: Mapping[Any, Any]
    steps: list[Any]
    outvars: Sequence[Any]
    packed: set[Any] = dataclasses.field(default_factory=set)

    def __str__(self) -> str:
        lines = []
        for step in self.steps:
            if isinstance(step, Call):
                lines.append(f"kernel: {' '.join(eqn.primitive.name for eqn in step.eqns)}")
            elif isinstance(step, Nested):
                lines.append(f"{step.eqn.primitive.name}:")
                lines += (textwrap.indent(str(body), "  ") for body in step.bodies)
            else:
                lines.append(f"{step.primitive.name}: {[v.aval for v in step.outvars]}")
        return "\n".join(lines)

    def forms(self, var: Any) -> set[Form | None]:
        """How each use of an argument could take it packed. None stands for one that cannot."""
        return {
            form
            for use, inner in self._uses.get(var, ())
            for form in (use.forms(inner) if isinstance(use, Schedule) else [use])
        }

    def form(self, var: Any) -> Form | None:
        """The one form in which all uses could take it packed, if there is one."""
        forms = self.forms(var)
        is_usable = (
            len(forms) == 1 and None not in forms and var.aval.size and not var.aval.weak_type
        )
        return forms.pop() if is_usable else None

    def pack(self, var: Any) -> None:
        self.packed.add(var)
        for use, inner in self._uses[var]:
            if isinstance(use, Schedule):
                use.pack(inner)

    @functools.cached_property
    def _uses(self) -> dict[Any, list[tuple[Any, Any]]]:
        found: dict[Any, list[tuple[Any, Any]]] = {}
        for atom, use, inner in self._list_uses():
            if not isinstance(atom, core.Literal):
                found.setdefault(atom, []).append((use, inner))
        return found

    def _list_uses(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each array that is used, with a form or None; or with a loop's body and its argument."""
        yield from ((atom, None, None) for atom in self.outvars)
        for step in self.steps:
            if isinstance(step, Call):
                for each in step.written:
                    shared = {each.plan.left, *(i.a for i in each.plan.program if i.op == "load")}
                    for i, base in enumerate(each.bases):
                        is_right = i == each.plan.right and i not in (*shared, each.plan.values)
                        yield base, each.form if is_right else None, None
            elif isinstance(step, Nested) and step.eqn.primitive.name == "scan":
                body = step.params["jaxpr"]
                fixed, carried = compat.scan_counts(step.eqn.params, step.eqn.invars)
                for i, pair in enumerate(zip(step.eqn.invars, body.invars, strict=True)):
                    yield pair[0], None if fixed <= i < fixed + carried else body, pair[1]
            else:
                eqn = step.eqn if isinstance(step, Nested) else step
                yield from ((atom, None, None) for atom in eqn.invars)


class Scheduler:
    """Makes schedules.

    Args:
        replaced: The ids of the constants and literals whose values are given only at run time.
        is_worthwhile: Whether a node should start a group, rather than stay with XLA.
    """

    def __init__(
        self,
        capacities: Capacities,
        replaced: Collection[int],
        is_worthwhile: Callable[[Graph, Node], bool],
    ) -> None:
        self._capacities = capacities
        self._replaced = replaced
        self._is_worthwhile = is_worthwhile
        self._survey = survey.Survey(frozenset(), frozenset({"dot_general"}))

    def schedule(self, closed: Any) -> Schedule | None:
        """None if the kernel would do nothing."""
        body = self._body(closed)
        return _in_order(body, place(body, self._is_worthwhile))

    def _body(self, closed: Any) -> Body:
        graph = Graph(flatten(closed, self._matters), self._capacities, self._replaced)
        if (recomputing := with_recomputation(graph)) is not None:
            graph = Graph(recomputing, self._capacities, self._replaced)
        inner = {
            position: [*map(self._body, _jaxprs(eqn))]
            for position, eqn in enumerate(graph.flat.eqns)
            if self._is_entered(eqn)
        }
        return Body(graph, inner)

    def _matters(self, eqn: Any) -> bool:
        uses = self._survey.uses(eqn)
        return uses.marked or not uses.variables.isdisjoint(self._capacities.padded)

    def _is_entered(self, eqn: Any) -> bool:
        if eqn.primitive.name not in _BODIES or eqn.effects or custom.rule_for(eqn):
            return False
        return self._survey.uses(eqn).marked


def _jaxprs(eqn: Any) -> Sequence[Any]:
    found = eqn.params[_BODIES[eqn.primitive.name]]
    return found if isinstance(found, tuple) else [found]


def _in_order(body: Body, placements: Mapping[Graph, Placement]) -> Schedule | None:
    flat, (groups, plain) = body.graph.flat, placements[body.graph]
    by_position = {group.position: group for group in groups}
    order = _Order(body.graph)
    for position, eqn in enumerate(flat.eqns):
        if position in by_position:
            order.add_group(by_position[position])
        elif position in plain:
            schedules = [_in_order(inner, placements) for inner in body.inner.get(position, ())]
            order.add_plain(eqn, _nested(eqn, schedules) if any(schedules) else eqn)
    order.make_views(flat.outvars)
    if not any(isinstance(step, Call | Nested) for step in order.steps):
        return None
    return Schedule(flat.invars, flat.constants, order.steps, flat.outvars)


def _nested(eqn: Any, schedules: Sequence[Schedule | None]) -> Nested:
    key = _BODIES[eqn.primitive.name]
    bodies = tuple(each or jaxpr for each, jaxpr in zip(schedules, _jaxprs(eqn), strict=True))
    return Nested(eqn, {key: bodies if key == "branches" else bodies[0]})


class _Order:
    """Lists steps. A view is made just before XLA needs it, since its base may come late."""

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Any] = []
        self._graph = graph
        self._made_at: dict[Any, int] = {}
        self._by_left: dict[int, int] = {}

    def make_views(self, atoms: Sequence[Any]) -> None:
        for eqn in self._view_eqns(atoms, self._made_at):
            self._append(eqn, eqn.outvars)

    def _view_eqns(self, atoms: Sequence[Any], known: Collection[Any]) -> list[Any]:
        """The ops that make those of the atoms that are views, and are not known yet."""
        found: dict[int, Any] = {}
        for atom in atoms:
            chain = []
            while (
                isinstance(atom, core.Var) and atom in self._graph.view_eqns and atom not in known
            ):
                chain.append(self._graph.view_eqns[atom])
                atom = chain[-1].invars[0]
            found |= {id(eqn): eqn for eqn in reversed(chain)}
        return list(found.values())

    def _append(self, step: Any, results: Collection[Any]) -> None:
        self._made_at |= dict.fromkeys(results, len(self.steps))
        self.steps.append(step)

    def add_plain(self, eqn: Any, step: Any) -> None:
        self.make_views(eqn.invars)
        self._append(step, eqn.outvars)

    def add_group(self, group: Group) -> None:
        written, eqns = plans.write(self._graph, group), []
        made: set[Any] = set()
        for member in reversed(group.members):
            for eqn in (*self._view_eqns(member.node.eqn.invars, made), member.node.eqn):
                eqns.append(eqn)
                made.update(eqn.outvars)
        call = Call([written], eqns, {id(base): self._graph.dims(base) for base in written.bases})
        if group.product is None or group.mixing is not None:
            self._append(call, call.outputs)
            return
        # Products of one input, such as queries, keys and values, share a call.
        left = id(written.bases[written.plan.left])
        taken = (x for eqn in eqns for x in eqn.invars if isinstance(x, core.Var) and x not in made)
        ready = max((self._made_at.get(x, -1) for x in taken), default=-1)
        if self._by_left.get(left, -1) > ready:
            sibling = self.steps[self._by_left[left]]
            sibling.written += call.written
            sibling.eqns += call.eqns
            sibling.dims |= call.dims
            self._made_at |= dict.fromkeys(call.outputs, self._by_left[left])
        else:
            self._by_left[left] = len(self.steps)
            self._append(call, call.outputs)
