"""Writes a group as a plan of the kernel, and chooses how its results are laid out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from polyshape.kernels import plan
from polyshape.kernels.grouping import programs, view_rules
from polyshape.kernels.grouping.graph import Graph
from polyshape.kernels.grouping.groups import Group, Label, Member, Read, flat
from polyshape.kernels.grouping.nodes import Kind
from polyshape.kernels.grouping.programs import Builder, RowValue
from polyshape.kernels.grouping.views import AxisPart, Parts, StridedView, cut, joined_parts
from polyshape.kernels.packing import PANEL, Form
from polyshape.kernels.plan import KernelPlan, Role, Stage
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Var


class Written(NamedTuple):
    """A plan whose views name axes in the arrays' own order, and no buffer yet.

    Attributes:
        bases: The variable or the literal behind each view.
        orders: For each result, the order in which its buffer has its axes.
        form: How the right operand can be packed, if it can.
    """

    plan: KernelPlan
    bases: Sequence[Var]
    orders: Mapping[Var, Sequence[int]]
    form: Form | None


def write(graph: Graph, group: Group) -> Written:
    return _Writer(graph, group).write()


class _Writer:
    def __init__(self, graph: Graph, group: Group) -> None:
        self._graph, self._group = graph, group
        self._columns = group.columns
        if not group.columns and not group.first_product:
            last = group.members[0]
            is_joined = last.node.kind is Kind.JOIN
            inner = graph.innermost.get(last.node.eqn.invars[0] if is_joined else last.node.var)
            self._columns = group.labels[-1:] if inner is None else last.labels[inner]
        self._spelled = group.first_product and group.first_product.node.spelled
        self._windows = self._spelled.windows if self._spelled else ()
        rows = (label for label in group.labels if label not in self._columns)
        labels = (*rows, *self._columns, *group.depth, *group.width)
        self._sizes = {label: self._divided(label) for label in labels}
        self._builder = Builder()
        self._views: list[plan.BufferView] = []
        self._bases: list[Var] = []
        self._values: dict[Var, RowValue] = {}
        self._orders: dict[Var, Sequence[int]] = {}

    def _divided(self, label: Label) -> Shape:
        points: list[Size] = [1, *sorted(self._group.cuts.get(label, ())), label.size]
        return tuple(b // a for a, b in itertools.pairwise(points))[::-1]

    def write(self) -> Written:
        group = self._group
        fields: dict[str, Any] = {}
        first = scores = None
        for member in reversed(group.members):
            var, reads = member.node.var, member.reads
            if member.node.kind is Kind.JOIN:
                for i, read in enumerate(reads):
                    self._store(self._read(read, True), self._piece(member, i))
            elif group.second_product and var is group.second_product.node.var:
                scores = self._read(reads[0], True)
                fields |= {"values": self._view(reads[1]), "mixed": self._result(member)}
            else:
                if member.node.kind is Kind.PRODUCT:
                    fields |= self._first_stage(member)
                    value = first = self._builder.add("product", True)
                else:
                    value = self._compute(member)
                self._values[var] = programs.rounded(self._builder, value, member.node.eqn)
                if var in group.outputs:
                    self._store(self._values[var], self._result(member))
        made = KernelPlan((), self._views, (), **fields)
        axes, finish = self._axes(made), None

        def walks_rows(view: int) -> bool:
            pairs = zip(axes, self._views[view].moves, strict=True)
            return any(role is Role.ROW and axis >= 0 for (role, _), (axis, _) in pairs)

        if first is not None and scores is None:
            first, finish = self._builder.take_finish(first, walks_rows)
        made = made._replace(
            axes=axes, program=self._builder.instructions(first, scores), finish=finish
        )
        return Written(made, self._bases, self._orders, self._form(made))

    def _first_stage(self, member: Member) -> dict[str, Any]:
        left = self._view(member.reads[0], [window.extent for window in self._windows])
        right, *operands = [*map(self._view, member.reads[1:])] or [-1]
        steps = [(op, operands.pop(0) if has_operand else -1) for op, has_operand in member.steps]
        fields = {"left": left, "right": right, "steps": steps}
        if not self._spelled:
            return fields
        windows = [
            plan.Window(window.low, window.spread, [step for _, step in self._moves(position)])
            for window, position in zip(self._windows, member.positions, strict=True)
        ]
        spelled = self._spelled
        return fields | {"windows": windows, "stage": spelled.stage, "fill": spelled.fill}

    def _axes(self, made: KernelPlan) -> list[tuple[Role, Size]]:
        roles = dict.fromkeys(self._columns, Role.COLUMN)
        roles |= dict.fromkeys(self._group.depth, Role.DEPTH)
        roles |= dict.fromkeys(self._group.width, Role.WIDTH)
        axes: list[tuple[Role, Size]] = []

        def is_walked(*views: int) -> bool:
            return any(i >= 0 and made.views[i].moves[len(axes)][0] >= 0 for i in views)

        for label, sizes in self._sizes.items():
            for size in sizes:
                role = roles.get(
                    label, Role.BATCH if is_walked(made.right, made.values) else Role.ROW
                )
                if role is Role.COLUMN and made.stage is Stage.PRODUCT and is_walked(made.left):
                    role = Role.BATCH  # The groups of a convolution.
                axes.append((role, size))
        return axes + [(Role.WINDOW, window.extent.size) for window in self._windows]

    def _compute(self, member: Member) -> RowValue:
        eqn = member.node.eqn
        if member.node.kind is Kind.REDUCTION:
            return self._builder.add(eqn.primitive.name, False, self._read(member.reads[0], True))
        is_wide = set(self._columns) <= set(flat(member.labels))
        operands = [self._read(read, is_wide) for read in member.reads]
        if eqn.primitive.name in view_rules.RULES.keys() - {"convert_element_type"}:
            return operands[0]  # It copies a view.
        if (mask := member.node.mask) is not None:
            return self._builder.op("select_n", operands[mask], 0, operands[1 - mask])
        return programs.elementwise(self._builder, eqn, operands)

    def _read(self, read: Read, is_wide: bool) -> RowValue:
        base, builder = read.view.base, self._builder
        if (literal := self._graph.literal(base)) is not None:
            return builder.constant(literal, is_wide)
        value = self._values.get(base)
        if value is None:
            return builder.add("load", is_wide, number=self._view(read))
        return value if value.is_wide == is_wide else builder.add("spread", True, value)

    def _store(self, value: RowValue, view: int) -> None:
        self._builder.add("store", value.is_wide, value, number=view)

    def _moves(self, read: Read, extents: Sequence[AxisPart] = ()) -> list[tuple[int, int]]:
        parts: list[AxisPart] = []
        for label, sizes in self._sizes.items():
            dealt = cut(read.parts.get(label, (AxisPart(label.size),)), sizes)
            assert dealt is not None
            parts += (part for (part,) in dealt)
        parts += extents or [AxisPart(1)] * len(self._windows)
        return [(-1 if part.axis is None else part.axis, part.step) for part in parts]

    def _view(self, read: Read, extents: Sequence[AxisPart] = ()) -> int:
        view = plan.BufferView(0, read.view.starts, self._moves(read, extents))
        for i, (known, base) in enumerate(zip(self._views, self._bases, strict=True)):
            if base is read.view.base and known == view:
                return i
        self._views.append(view)
        self._bases.append(read.view.base)
        return len(self._views) - 1

    def _result(self, member: Member) -> int:
        parts: dict[Label, Parts] = {}
        for axis, labels in enumerate(member.labels):
            step: Any = 1
            for label in reversed(labels):
                parts[label] = (AxisPart(label.size, axis, step),)
                step = step * label.size
        return self._written(member.node.var, (0,) * len(member.labels), parts)

    def _piece(self, member: Member, i: int) -> int:
        """Where an operand of a concatenation or a stack goes."""
        eqn, graph = member.node.eqn, self._graph
        is_stack = eqn.primitive.name == "stack"
        axis = eqn.params["axis" if is_stack else "dimension"]
        size: Any = 1 if is_stack else graph.shape(eqn.invars[0])[axis]
        view = StridedView.whole(eqn.outvars[0], graph.factors(eqn.outvars[0])).sliced(
            axis, i * size, size
        )
        assert view is not None
        pairs = zip(flat(member.labels), flat(view.axes), strict=True)
        return self._written(view.base, view.starts, {label: (part,) for label, part in pairs})

    def _written(self, var: Var, starts: tuple[int, ...], parts: Mapping[Label, Parts]) -> int:
        """Lays a result out as its users read it, but with the axes along a row innermost."""
        group = self._group
        is_second = group.second_product is not None and var is group.second_product.node.var
        along = group.width if is_second else self._columns
        inner = list(dict.fromkeys(parts[label][0].axis for label in along if label in parts))
        order = self._graph.orders.get(var, range(len(starts)))
        if group.first_product or is_second or self._columns != group.labels[-len(along) :]:
            order = [*(axis for axis in order if axis not in inner), *inner]  # type: ignore[list-item]
        else:
            order = range(len(starts))
        self._orders[var] = list(order)
        return self._view(Read(StridedView(var, starts, ()), parts))

    def _form(self, made: KernelPlan) -> Form | None:
        """The right operand must be whole matrices of an array, each in a stretch of its own."""
        if made.stage > Stage.PICK or made.right < 0:
            return None
        view, base = made.views[made.right], self._bases[made.right]
        if not self._graph.is_given(base):
            return None
        dims: Any = self._graph.dims(base)
        strides = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
        along: dict[Role, list[Any]] = {role: [] for role in Role}
        for (role, size), (axis, step) in zip(made.axes, view.moves, strict=True):
            along[role].append(AxisPart(size, 0, step * strides[axis] if axis >= 0 else 0))  # type: ignore[arg-type]
        down, across = along[Role.DEPTH], along[Role.COLUMN]
        if made.stage is Stage.PICK:  # It takes the table as a product with its transpose does.
            down, across = across, down
        depth, columns = (math.prod(part.size for part in parts) for parts in (down, across))
        if not isinstance(depth, int) or not isinstance(columns, int) or columns < PANEL:
            return None
        start = sum(map(math.prod, zip(view.starts, strides, strict=True)))  # type: ignore[arg-type]
        offsets = (start, math.prod(dims), *(part.step for part in along[Role.BATCH]))
        read = joined_parts(down + across)
        stored: list[Any] = sorted(read, key=lambda part: -part.step)
        is_dense = joined_parts(stored) == [AxisPart(depth * columns, 0, 1)]
        if not is_dense or any(offset % (depth * columns) for offset in offsets):
            return None
        return Form(depth, columns, tuple(p.size for p in stored), tuple(map(stored.index, read)))
