"""Joins nodes into groups, each of which one plan of the kernel computes.

A group loops over *labels*, each with a true size. It grows backwards from its last node: a node
joins the earliest group that uses it, if that group reads each of its elements exactly where it
would be computed. Its other users come later, so they can read it from a buffer.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.nodes import KernelNode, Kind, Spelled
from polyshape.kernels.grouping.views import Decoded, Parts, StridedView, cut, quotient
from polyshape.lowering.dims import Shape, Size, product
from polyshape.lowering.types import Var


@dataclasses.dataclass(eq=False, frozen=True)
class Label:
    size: Size


Labels: TypeAlias = tuple[Label, ...]


class Read(NamedTuple):
    """A view, with the parts that each label runs through."""

    view: StridedView
    parts: Mapping[Label, Parts]

    def walks(self, label: Label) -> bool:
        return any(part.axis is not None for part in self.parts.get(label, ()))


class Member(NamedTuple):
    """A node in a group, with the labels of each factor of its result.

    Attributes:
        reads: A first product's are its left operand, its right, and those of its `steps`.
        steps: The ops that decode its right operand, and whether each has an operand.
        positions: Those of its windows.
    """

    node: KernelNode
    labels: Sequence[Labels]
    reads: Sequence[Read]
    steps: Sequence[tuple[str, bool]] = ()
    positions: Sequence[Read] = ()


@dataclasses.dataclass(eq=False)
class Group:
    """Nodes that one plan computes.

    Attributes:
        position: That of its last node among the equations.
        labels: Those of its row program: the rows and the columns.
        columns: The labels along a row, once a reduction or a product has decided them.
        depth: The labels that the first product sums over, and `width` those of the second's
            columns.
        members: The last comes first.
        first_product: That member, with its right operand second.
        second_product: That member, with its `values` second.
        cuts: Where a label must be divided, because a view has several parts along it.
    """

    position: int
    labels: Labels
    columns: Labels = ()
    depth: Labels = ()
    width: Labels = ()
    members: tuple[Member, ...] = ()
    first_product: Member | None = None
    second_product: Member | None = None
    cuts: Mapping[Label, frozenset[int]] = dataclasses.field(default_factory=dict)
    outputs: tuple[Var, ...] = ()


class Grouping(NamedTuple):
    """A graph's groups, and the positions of its equations that stay with XLA, views aside."""

    groups: list[Group]
    plain: set[int]


class _Use(NamedTuple):
    """A use of a variable. `read` is None unless the variable could be computed in `group`."""

    position: int
    group: Group | None = None
    read: Read | None = None


def flat(nested: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(itertools.chain.from_iterable(nested))


def find_groups(graph: Graph, starts_group: Callable[[Graph, KernelNode], bool]) -> Grouping:
    eqns, groups, plain = graph.flat.eqns, [], set()
    uses: dict[Var, list[_Use]] = collections.defaultdict(list)
    for atom in graph.flat.outvars:
        uses[graph.base(atom)].append(_Use(len(eqns)))
    for position, eqn in reversed(list(enumerate(eqns))):
        var = eqn.outvars[0] if eqn.outvars else None
        node = graph.nodes.get(var)
        if var in graph.view_eqns or ((node or var in graph.skipped) and not uses[var]):
            continue
        group = node and _join(graph, node, uses[var])
        may_start = node and not group and starts_group(graph, node)
        if node and may_start and (group := _start(graph, node, position)):
            groups.append(group)
        if not group:
            plain.add(position)
            for atom in eqn.invars:
                uses[graph.base(atom)].append(_Use(position))
            continue
        member = group.members[-1]
        if any(how.group is not group for how in uses[var]):
            group.outputs += (var,)
        for i, read in enumerate(member.reads):
            is_values = member is group.second_product and i == 1
            is_operand = member is group.first_product or is_values
            uses[read.view.base].append(_Use(group.position, group, None if is_operand else read))
    return Grouping(groups[::-1], plain)


def _new_labels(sizes: Shape) -> Labels:
    return tuple(map(Label, sizes))


def _start(graph: Graph, node: KernelNode, position: int) -> Group | None:
    """A group whose last node is `node`."""
    shaped = node.eqn.invars[0] if node.kind is Kind.JOIN else node.var
    labels = [(label,) for label in _new_labels(graph.dims(shaped))]
    group = Group(position, flat(labels))
    if node.kind is Kind.PRODUCT and (scores := _scores(graph, node)) is not None:
        return _add_second_product(graph, group, node, labels, scores)
    return _add(graph, group, node, labels)


def _join(graph: Graph, node: KernelNode, uses: Sequence[_Use]) -> Group | None:
    group = min(uses, key=lambda how: how.position).group
    if group is None or node.kind is Kind.JOIN:
        return None
    if node.kind is Kind.PRODUCT and _scores(graph, node) is not None:
        return None
    dims = graph.dims(node.var)
    found = {how.read and _labels_of(how.read, dims) for how in uses if how.group is group}
    labels = found.pop()
    return None if found or labels is None else _add(graph, group, node, labels)


def _labels_of(read: Read, dims: Shape) -> tuple[Labels, ...] | None:
    """The labels of each axis of the base, if the read takes all its elements, in order."""
    along: list[list[tuple[int, Label]]] = [[] for _ in dims]
    for label, parts in read.parts.items():
        if read.walks(label):
            if len(parts) > 1:
                return None
            along[parts[0].axis].append((parts[0].step, label))  # type: ignore[index]
    for size, steps in zip(dims, along, strict=True):
        steps.sort(key=lambda pair: pair[0])
        covered: Size = 1
        for step, label in steps:
            if step != covered:
                return None
            covered = covered * label.size
        if covered != size:
            return None
    labels = tuple(tuple(label for _, label in reversed(steps)) for steps in along)
    return None if any(read.view.starts) else labels


def _by_axis(factors: Sequence[Shape], labels: Sequence[Labels]) -> list[Labels]:
    """The labels of each axis, from those of each factor."""
    rest = iter(labels)
    return [flat(itertools.islice(rest, len(sizes))) for sizes in factors]


def _add(graph: Graph, group: Group, node: KernelNode, labels: Sequence[Labels]) -> Group | None:
    """Adds a node if it fits. Otherwise the group stays as it is."""
    missing = tuple(label for label in group.labels if label not in flat(labels))
    shaped = node.eqn.invars[0] if node.kind is Kind.JOIN else node.var
    axes = _by_axis(graph.factors(shaped), labels)
    if node.kind is Kind.PRODUCT:
        if missing or group.first_product:
            return None
        if node.spelled:
            return _add_spelled(group, node, node.spelled, labels, axes)
        return _add_first_product(graph, group, node, labels, axes)
    changes: dict[str, Any] = {}
    if missing or node.kind is Kind.REDUCTION:  # It has one value for each row.
        if Kind.REDUCTION not in node.follows or (group.first_product and not group.second_product):
            return None
        if group.columns and set(missing) != set(group.columns):
            return None
        if not group.columns and missing != group.labels[len(group.labels) - len(missing) :]:
            return None
        changes["columns"] = group.columns or missing
    if node.kind is Kind.REDUCTION:
        operand, reduced = node.eqn.invars[0], sorted(node.eqn.params["axes"])
        if not missing:
            changes["columns"] = _new_labels(flat(graph.factors(operand)[a] for a in reduced))
            changes["labels"] = group.labels + changes["columns"]
        dealt = _deal(changes["columns"], [graph.shape(operand)[a] for a in reduced])
        if dealt is None:
            return None
        for axis, own in zip(reduced, dealt, strict=True):
            axes.insert(axis, own)
    member = _member(node, labels, [(view, axes) for view in node.operands])
    return member and _commit(group, member, **changes)


def _deal(labels: Labels, sizes: Sequence[Size]) -> list[Labels] | None:
    """Consecutive labels for axes of these sizes."""
    dealt, start = [], 0
    for size in sizes:
        ends = range(start, len(labels) + 1)
        stop = next((e for e in ends if product(x.size for x in labels[start:e]) == size), None)
        if stop is None:
            return None
        dealt.append(labels[start:stop])
        start = stop
    return dealt if start == len(labels) else None


def _member(
    node: KernelNode,
    labels: Sequence[Labels],
    operands: Sequence[tuple[StridedView, Sequence[Labels]]],
) -> Member | None:
    reads = []
    for view, axes in operands:
        parts: dict[Label, Parts] = {}
        for listed, own in zip(view.axes, axes, strict=True):
            dealt = cut(listed, tuple(label.size for label in own))
            if dealt is None:
                return None
            parts.update(zip(own, dealt, strict=True))
        reads.append(Read(view, parts))
    return Member(node, labels, reads)


def _commit(group: Group, member: Member, **changes: Any) -> Group | None:
    cuts = dict(group.cuts)
    for label, parts in flat(read.parts.items() for read in (*member.reads, *member.positions)):
        inner = {product(part.size for part in parts[i:]) for i in range(1, len(parts))}
        points = [size for size in inner if isinstance(size, int)]
        cuts[label] = cuts.get(label, frozenset()).union(points)
        chain = itertools.pairwise([*sorted(cuts[label]), label.size])
        if len(points) < len(inner) or any(quotient(b, a) is None for a, b in chain):
            return None
    vars(group).update(changes, cuts=cuts, members=(*group.members, member))
    return group


class _Sides(NamedTuple):
    """A product's labels: of each operand's axes, of those that each has alone, and the summed."""

    axes: list[list[Labels]]
    free: list[Labels]
    summed: Labels


def _sides(graph: Graph, node: KernelNode, result: Sequence[Labels]) -> _Sides:
    summed, batch = node.numbers
    factors = graph.factors(node.eqn.invars[-1])
    shared = [_new_labels(factors[axis]) for axis in summed[1]]
    rest, sides = iter(result[len(batch[0]) :]), _Sides([], [], flat(shared))
    for i, view in enumerate(node.operands):
        known = dict(zip((*summed[i], *batch[i]), (*shared, *result), strict=False))
        free = {axis: next(rest) for axis in range(len(view.axes)) if axis not in known}
        sides.axes.append([(known | free)[axis] for axis in range(len(view.axes))])
        sides.free.append(flat(free.values()))
    return sides


def _add_first_product(
    graph: Graph, group: Group, node: KernelNode, labels: Sequence[Labels], axes: Sequence[Labels]
) -> Group | None:
    if group.columns and not group.second_product:
        return None
    sides = _sides(graph, node, axes)
    if group.second_product:
        choices = [i for i in (0, 1) if set(group.columns) == set(sides.free[i])]
    else:  # The right operand is the weights, or else has the axis that will be stored innermost.
        order = graph.orders.get(node.var, range(len(labels)))
        last = flat(labels[axis] for axis in order)[-1:]
        choices = sorted(
            (i for i in (0, 1) if sides.free[i]),
            key=lambda i: (graph.static_size(node.operands[i].base), last[0] in sides.free[i]),
        )
    if not choices:
        return None
    right = choices[-1]
    left = node.operands[1 - right], sides.axes[1 - right]
    member = _first_member(node, labels, left, node.weights[right], sides.axes[right])
    columns = group.columns or sides.free[right]
    return member and _commit(
        group, member, first_product=member, columns=columns, depth=sides.summed
    )


def _first_member(
    node: KernelNode,
    labels: Sequence[Labels],
    left: tuple[StridedView, Sequence[Labels]],
    right: Decoded | None,
    axes: Sequence[Labels],
) -> Member | None:
    views = [right.view, *(view for _, view in right.steps if view)] if right else []
    member = _member(node, labels, [left, *((view, axes) for view in views)])
    steps = [(op, view is not None) for op, view in right.steps] if right else []
    return member and member._replace(steps=steps)


def _add_spelled(
    group: Group, node: KernelNode, spelled: Spelled, labels: Sequence[Labels], axes: list[Labels]
) -> Group | None:
    if group.columns or group.second_product:
        return None
    summed = [*map(_new_labels, spelled.summed)]
    every = axes + summed
    member = _first_member(node, labels, (spelled.left, every), spelled.right, every)
    positions = _member(node, labels, [(window.position, every) for window in spelled.windows])
    if member is None or positions is None:
        return None
    member = member._replace(positions=positions.reads)
    changes = {"columns": axes[spelled.columns], "depth": flat(summed)}
    return _commit(group, member, first_product=member, **changes)


def _scores(graph: Graph, node: KernelNode) -> int | None:
    """Which operand of a product is attention's weights: rows that are best kept in the cache."""
    if node.eqn.primitive.name != "dot_general":
        return None
    summed, batch = node.numbers
    for i, view in enumerate(node.operands):
        source = graph.nodes.get(view.base)
        if source is None or source.kind is not Kind.ELEMENTWISE or len(summed[i]) != 1:
            continue
        parts, dims = view.axes[summed[i][0]], graph.dims(view.base)
        is_along_rows = [(part.axis, part.size) for part in parts] == [*enumerate(dims)][-1:]
        if (
            parts
            and is_along_rows
            and Kind.PRODUCT in source.follows
            and (batch[i] or graph.capacities.is_padded(parts[0].size))
            and not graph.is_given(node.weights[1 - i].view.base)
        ):
            return i
    return None


def _add_second_product(
    graph: Graph, group: Group, node: KernelNode, labels: Sequence[Labels], scores: int
) -> Group | None:
    sides = _sides(graph, node, _by_axis(graph.factors(node.var), labels))
    width = sides.free[1 - scores]
    rows = tuple(label for label in group.labels if label not in width)
    member = _member(
        node, labels, [(node.operands[i], sides.axes[i]) for i in (scores, 1 - scores)]
    )
    changes = {"labels": rows + sides.summed, "columns": sides.summed, "width": width}
    return member and _commit(group, member, second_product=member, **changes)
