"""Sorts the ops of a flat jaxpr into views, nodes that the kernel can compute, and the rest."""

from __future__ import annotations

from collections.abc import Collection

import jax
import numpy as np

from polyshape.bucketing import custom
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import picks, programs, rewrites, view_rules, windows
from polyshape.kernels.grouping.decoding import decoded_results
from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.flatten import Flat, FlatLiteral
from polyshape.kernels.grouping.nodes import KernelNode, Kind, Spelled
from polyshape.kernels.grouping.views import Decoded, StridedView, cut, repeated
from polyshape.lowering.dims import product
from polyshape.lowering.types import Equation, Var

_ONE = FlatLiteral(np.float32(1), jax.core.ShapedArray((), np.float32))
_STORED = (*programs.DTYPES, *programs.BYTES)


class Graph(ArrayFacts):
    """What each variable of a flat jaxpr is.

    Attributes:
        view_eqns: For each variable that is a view, the op that makes it.
        nodes: By their result.
        orders: For a base, the order in which its last view reads its axes.
        skipped: The results of XLA's ops that a node does without. Others may still need them.
        bodies: By position, the graphs inside those loops and branches that have a product.
    """

    def __init__(self, flat: Flat, capacities: Capacities, replaced: Collection[int]) -> None:
        super().__init__(flat, capacities, replaced)
        self.view_eqns: dict[Var, Equation] = {}
        self.nodes: dict[Var, KernelNode] = {}
        self.orders: dict[Var, list[int]] = {}
        self.bodies: dict[int, list[Graph]] = {}
        self.skipped: set[Var] = set()
        self._rewritten: set[int] = set()
        for eqn in flat.eqns:
            if eqn.outvars and not eqn.effects and custom.rule_for(eqn) is None:
                self._sort(eqn)
        self._leave_plain_tables_to_xla()

    def _sort(self, eqn: Equation) -> None:
        rule = view_rules.RULES.get(eqn.primitive.name)
        data = eqn.invars[:1] if rule else eqn.invars
        if not data or not all(map(self.is_usable, (*data, *eqn.outvars))):
            return
        if eqn.primitive.name in windows.SLIDING:
            self._copy_if_scattered(data[0])
        is_stored = self.base(data[0]).aval.dtype in _STORED
        views = rule(self, eqn, self.view(data[0])) if rule and is_stored else [None]
        if all(v and self._keeps_factors(v, x) for v, x in zip(views, eqn.outvars, strict=False)):
            for x, view in zip(eqn.outvars, views, strict=True):
                assert view is not None
                self.views[x], self.view_eqns[x] = view, eqn
                order = [p.axis for parts in view.axes for p in parts if p.axis is not None]
                if len(set(order)) == len(view.starts):
                    self.orders[view.base] = list(dict.fromkeys(order))
        elif spelled := self._spelled(eqn):
            self._add_spelled(eqn, spelled)
        elif not self._leave_rewrites_to_xla(eqn):
            if self._sums_outer_axes(eqn):
                self.nodes[eqn.outvars[0]] = self._product_with_ones(eqn)
            elif kind := self._kind(eqn):
                self._add_node(eqn, kind)
        self.decoded |= (decoded := decoded_results(self, eqn))
        self.skipped.update(decoded)

    def _copy_if_scattered(self, x: Var) -> None:
        """A window cannot slide along an axis of several parts, as upsampling makes them."""
        view = self.view(x)
        if all(len(a) <= len(b) for a, b in zip(view.axes, self.factors(x), strict=True)):
            return
        eqn = self.view_eqns[x]
        if len(eqn.invars) == len(eqn.outvars) == 1 and x.aval.dtype in programs.DTYPES:
            del self.views[x], self.view_eqns[x]
            self.nodes[x] = KernelNode(eqn, Kind.ELEMENTWISE, [view])
            self._note_innermost(x, self.innermost_axis(view))

    def _spelled(self, eqn: Equation) -> Spelled | None:
        name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
        if name == "conv_general_dilated" and _is_plain_product(eqn):
            return windows.convolution(self, eqn, self.skipped)
        if name in windows.POOLINGS and dtype in programs.FLOATS:
            return windows.pooling(self, eqn, self.skipped)
        if name == "gather" and dtype in _STORED and self.is_usable(eqn.invars[1]):
            return picks.pick(self, eqn)
        return None

    def _add_spelled(self, eqn: Equation, spelled: Spelled) -> None:
        node = KernelNode(eqn, Kind.PRODUCT, spelled=spelled)
        self.nodes[node.var] = node
        self._note_innermost(node.var, spelled.columns)

    def _note_innermost(self, var: Var, axis: int | None) -> None:
        factors = self.factors(var)
        if axis is not None and len(factors[axis]) == 1:
            self.innermost[var] = sum(map(len, factors[:axis]))

    def _leave_plain_tables_to_xla(self) -> None:
        """It fuses a lookup with what follows, which is better unless a product packs the table."""
        multiplied = {x.view.base for node in self.nodes.values() for x in node.weights}
        for var, node in list(self.nodes.items()):
            table = node.spelled.right if node.spelled and node.is_pick else None
            if table and not table.steps and table.view.base not in multiplied:
                del self.nodes[var]

    def _add_node(self, eqn: Equation, kind: Kind) -> None:
        node = KernelNode(eqn, kind, [*map(self.view, eqn.invars)], frozenset({kind}))
        if kind is Kind.PRODUCT:
            node.numbers = eqn.params["dimension_numbers"]
            node.weights = [*map(self.as_weights, eqn.invars)]
            is_weight = self.is_given if node.numbers[1][0] else self.static_size
            if any(is_weight(each.view.base) for each in node.weights):
                node.follows = frozenset()
        if kind is Kind.ELEMENTWISE:
            node.operands = operands = [self.broadcast_view(x, node.var) for x in eqn.invars]
            sources = filter(None, (self.nodes.get(view.base) for view in operands))
            node.follows = node.follows.union(*(source.follows for source in sources))
            masks = [i for i, view in enumerate(operands) if self.is_mask(view, node.var)]
            if eqn.primitive.name == "mul" and masks:
                node.mask = masks[-1]
            for view in operands:
                self._note_innermost(node.var, self.innermost_axis(view))
        self.nodes[node.var] = node

    def _leave_rewrites_to_xla(self, eqn: Equation) -> bool:
        """Returns whether the op stays with XLA. Then so do those that compute its operands."""
        name, result = eqn.primitive.name, eqn.outvars[0]
        if name == "dot_general":  # XLA turns some into multiplications.
            for x in eqn.invars:
                if self.is_mask(self.view(x), x):
                    self.nodes.pop(self.base(x), None)
        if name not in rewrites.CONSUMERS or result.aval.dtype not in programs.FLOATS:
            return False
        operands = [self.broadcast_view(x, result) for x in eqn.invars]
        makers = [self.maker(view, result) for view in operands]
        masks = [view for view in operands if self.is_mask(view, result)]
        # Whether XLA sees a mask through a reshape depends on the ops around it.
        is_unsure = name == "mul" and not all(map(self._is_whole, masks))
        follows = any(id(maker) in self._rewritten for maker in makers)
        if not is_unsure and not rewrites.is_rewritten(eqn, makers, follows):
            return False
        self._rewritten.add(id(eqn))
        for maker in filter(None, makers):
            self.nodes.pop(maker.outvars[0], None)
        return True

    def _is_whole(self, view: StridedView) -> bool:
        return view == StridedView.whole(view.base, self.factors(view.base))

    def _sums_outer_axes(self, eqn: Equation) -> bool:
        if eqn.primitive.name != "reduce_sum" or eqn.invars[0].aval.dtype not in programs.FLOATS:
            return False
        (x,), axes = eqn.invars, eqn.params["axes"]
        has_later = bool(axes) and product(self.shape(x)[max(axes) + 1 :]) != 1
        return has_later or (bool(axes) and self._channels_before(x, axes) is not None)

    def _channels_before(self, x: Var, summed: Collection[int]) -> int | None:
        """The last axis that a sum keeps, if that is innermost in memory."""
        kept = [axis for axis in range(x.aval.ndim) if axis not in summed]
        return kept[-1] if kept and kept[-1] == self.innermost_axis(self.view(x)) else None

    def _product_with_ones(self, eqn: Equation) -> KernelNode:
        (x,), summed = eqn.invars, tuple(eqn.params["axes"])
        outer = [a for a in range(max(summed) + 1) if a != self._channels_before(x, summed)]
        batch = tuple(axis for axis in outer if axis not in summed)
        ones = StridedView(_ONE, (), tuple(repeated(self.factors(x)[axis] for axis in outer)))
        numbers = [(tuple(map(outer.index, axes)), axes) for axes in (summed, batch)]
        views = [ones, self.view(x)]
        return KernelNode(eqn, Kind.PRODUCT, views, numbers=numbers, weights=[*map(Decoded, views)])

    def _keeps_factors(self, view: StridedView, var: Var) -> bool:
        """False where, say, `s*b` and `b*s` both occur."""
        pairs = zip(view.axes, self.factors(var), strict=True)
        return all(cut(parts, sizes) is not None for parts, sizes in pairs)

    def _kind(self, eqn: Equation) -> Kind | None:
        name, params = eqn.primitive.name, eqn.params
        shapes = [*map(self.shape, eqn.invars)]
        dtypes = {x.aval.dtype for x in (*eqn.invars, *eqn.outvars)}
        are_floats = dtypes <= set(programs.FLOATS)
        if dtypes <= set(programs.DTYPES) and programs.is_elementwise(eqn):
            return Kind.ELEMENTWISE
        if name in programs.REDUCTIONS and are_floats:
            reduced = sorted(axis for axis in params["axes"] if shapes[0][axis] != 1)
            last = [axis for axis, size in enumerate(shapes[0]) if size != 1][-len(reduced) :]
            return Kind.REDUCTION if reduced and reduced == last else None
        if name == "dot_general":
            return Kind.PRODUCT if _is_plain_product(eqn) else None
        if name in ("concatenate", "stack") and len(set(shapes)) == 1 and are_floats:
            is_static = name == "stack" or isinstance(shapes[0][params["dimension"]], int)
            return Kind.JOIN if is_static and 1 < len(shapes) <= 4 else None
        return None


def _is_plain_product(eqn: Equation) -> bool:
    """Whether XLA would sum in float32, as it does on a CPU unless an algorithm asks for less."""
    precision, dtype = eqn.params["precision"], eqn.outvars[0].aval.dtype
    are_exact = all(programs.widens(x.aval.dtype, dtype) for x in eqn.invars)
    return (
        dtype in programs.FLOATS and are_exact and (precision is None or type(precision) is tuple)
    )
