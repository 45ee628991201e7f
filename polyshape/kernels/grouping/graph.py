"""Sorts the ops of a flat jaxpr into views, nodes that the kernel can compute, and the rest."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing import custom, survey
from polyshape.bucketing.extents import Capacities
from polyshape.kernels.grouping import programs, rewrites, view_rules
from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.flatten import Flat, FlatLiteral
from polyshape.kernels.grouping.views import AxisPart, StridedView, cut
from polyshape.lowering.dims import names, product
from polyshape.lowering.types import Equation, Var

_ONE = FlatLiteral(np.float32(1), jax.core.ShapedArray((), np.float32))
_MAX_RANK = 12


class Kind(enum.Enum):
    ELEMENTWISE = "each element follows from the same element of the operands"
    REDUCTION = "it reduces the last axes"
    PRODUCT = "a dot_general, or a sum along outer axes, which is a product with ones"
    JOIN = "it concatenates or stacks operands of one shape"


@dataclasses.dataclass(eq=False)
class KernelNode:
    """An op that the kernel can compute.

    Attributes:
        operands: An elementwise op's are broadcast to the result's shape.
        follows: The kinds of node that it is computed from by elementwise ops alone. A product
            with weights does not count.
        numbers: A product's `dimension_numbers`.
        mask: For `x * mask`, which operand the mask is. See `rewrites`.
    """

    eqn: Equation
    kind: Kind
    operands: Sequence[StridedView]
    follows: frozenset[Kind]
    numbers: Any = None
    mask: int | None = None

    @property
    def var(self) -> Var:
        return self.eqn.outvars[0]


class Graph(ArrayFacts):
    """What each variable of a flat jaxpr is.

    Attributes:
        view_eqns: For each variable that is a view, the op that makes it.
        nodes: By their result.
        orders: For a base, the order in which its last view reads its axes.
        bodies: By position, the graphs inside those loops and branches that have a product.
    """

    def __init__(self, flat: Flat, capacities: Capacities, replaced: Collection[int]) -> None:
        super().__init__(flat, capacities, replaced)
        self.view_eqns: dict[Var, Equation] = {}
        self.nodes: dict[Var, KernelNode] = {}
        self.orders: dict[Var, list[int]] = {}
        self.bodies: dict[int, list[Graph]] = {}
        self._views: dict[Var, StridedView] = {}
        self._rewritten: set[int] = set()
        for eqn in flat.eqns:
            if eqn.outvars and not eqn.effects and custom.rule_for(eqn) is None:
                self._sort(eqn)

    def view(self, atom: Var) -> StridedView:
        return self._views.get(atom) or StridedView.whole(atom, self.factors(atom))

    def base(self, atom: Var) -> Var:
        return self._views[atom].base if atom in self._views else atom

    def _is_usable(self, atom: Var) -> bool:
        aval = atom.aval
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in programs.DTYPES:
            return False
        shape = self.shape(atom)
        is_known = self.capacities.computed.keys().isdisjoint(names(*shape))
        return is_known and 0 not in shape and len(shape) <= _MAX_RANK and aval.sharding.mesh.empty

    def _sort(self, eqn: Equation) -> None:
        rule = view_rules.RULES.get(eqn.primitive.name)
        data = eqn.invars[:1] if rule else eqn.invars
        if not data or not all(map(self._is_usable, (*data, *eqn.outvars))):
            return
        views = rule(self, eqn, self.view(data[0])) if rule else [None]
        if all(v and self._keeps_factors(v, x) for v, x in zip(views, eqn.outvars, strict=False)):
            for x, view in zip(eqn.outvars, views, strict=True):
                assert view is not None
                self._views[x], self.view_eqns[x] = view, eqn
                order = [p.axis for parts in view.axes for p in parts if p.axis is not None]
                if len(set(order)) == len(view.starts):
                    self.orders[view.base] = list(dict.fromkeys(order))
        elif self._leave_rewrites_to_xla(eqn):
            return
        elif self._sums_outer_axes(eqn):
            self.nodes[eqn.outvars[0]] = self._product_with_ones(eqn)
        elif kind := self._kind(eqn):
            self._add_node(eqn, kind)

    def _add_node(self, eqn: Equation, kind: Kind) -> None:
        operands = [self._operand(x, eqn, kind) for x in eqn.invars]
        node = KernelNode(
            eqn, kind, operands, frozenset({kind}), eqn.params.get("dimension_numbers")
        )
        if kind is Kind.PRODUCT:
            is_weight = self.is_given if node.numbers[1][0] else self.static_size
            if any(is_weight(view.base) for view in operands):
                node.follows = frozenset()
        if kind is Kind.ELEMENTWISE:
            sources = filter(None, (self.nodes.get(view.base) for view in operands))
            node.follows = node.follows.union(*(source.follows for source in sources))
            masks = [i for i, view in enumerate(operands) if self._is_mask(view)]
            if eqn.primitive.name == "mul" and masks:
                node.mask = masks[-1]
        self.nodes[node.var] = node

    def _leave_rewrites_to_xla(self, eqn: Equation) -> bool:
        """Returns whether the op stays with XLA. Then so do those that compute its operands."""
        name = eqn.primitive.name
        if name == "dot_general":  # XLA turns some into multiplications.
            for view in filter(self._is_mask, map(self.view, eqn.invars)):
                self.nodes.pop(view.base, None)
        if name not in rewrites.CONSUMERS:
            return False
        operands = [self._operand(x, eqn, Kind.ELEMENTWISE) for x in eqn.invars]
        makers = [*map(self._maker, operands)]
        # Whether XLA sees a mask through a reshape depends on the ops around it.
        is_unsure = name == "mul" and not all(map(self._is_whole, filter(self._is_mask, operands)))
        follows = any(id(maker) in self._rewritten for maker in makers)
        if not is_unsure and not rewrites.is_rewritten(eqn, makers, follows):
            return False
        self._rewritten.add(id(eqn))
        for maker in filter(None, makers):
            self.nodes.pop(maker.outvars[0], None)
        return True

    def _is_mask(self, view: StridedView) -> bool:
        """XLA converts before it broadcasts, and a broadcast mask is a plain factor to it."""
        maker = self._maker(view)
        is_converted = maker is not None and survey.makes_mask(maker)
        return is_converted and not self.view(maker.invars[0]).repeats

    def _maker(self, view: StridedView) -> Equation:
        """The op that computes a view's base, unless the view repeats its elements."""
        return None if view.repeats else self.makers.get(view.base)

    def _is_whole(self, view: StridedView) -> bool:
        return view == StridedView.whole(view.base, self.factors(view.base))

    def _sums_outer_axes(self, eqn: Equation) -> bool:
        if eqn.primitive.name != "reduce_sum" or eqn.invars[0].aval.dtype != np.float32:
            return False
        axes = eqn.params["axes"]
        return bool(axes) and product(self.shape(eqn.invars[0])[max(axes) + 1 :]) != 1

    def _product_with_ones(self, eqn: Equation) -> KernelNode:
        (x,), summed = eqn.invars, tuple(eqn.params["axes"])
        outer = self.factors(x)[: max(summed) + 1]
        batch = tuple(axis for axis in range(len(outer)) if axis not in summed)
        ones = StridedView(_ONE, (), tuple(tuple(map(AxisPart, sizes)) for sizes in outer))
        numbers = (summed, summed), (batch, batch)
        return KernelNode(eqn, Kind.PRODUCT, [ones, self.view(x)], frozenset(), numbers)

    def _keeps_factors(self, view: StridedView, var: Var) -> bool:
        """False where, say, `s*b` and `b*s` both occur."""
        pairs = zip(view.axes, self.factors(var), strict=True)
        return all(cut(parts, sizes) is not None for parts, sizes in pairs)

    def _operand(self, atom: Var, eqn: Equation, kind: Kind) -> StridedView:
        view = self.view(atom)
        if kind is not Kind.ELEMENTWISE:
            return view
        factors = self.factors(eqn.outvars[0])
        pairs = zip(view.axes or [()] * len(factors), factors, strict=True)
        return view.with_axes(parts or tuple(map(AxisPart, sizes)) for parts, sizes in pairs)

    def _kind(self, eqn: Equation) -> Kind | None:
        name, params = eqn.primitive.name, eqn.params
        shapes = [*map(self.shape, eqn.invars)]
        are_floats = all(x.aval.dtype == np.float32 for x in (*eqn.invars, *eqn.outvars))
        if programs.is_elementwise(eqn):
            return Kind.ELEMENTWISE
        if name in programs.REDUCTIONS and are_floats:
            reduced = sorted(axis for axis in params["axes"] if shapes[0][axis] != 1)
            last = [axis for axis, size in enumerate(shapes[0]) if size != 1][-len(reduced) :]
            return Kind.REDUCTION if reduced and reduced == last else None
        if name == "dot_general" and are_floats:
            # On a CPU, XLA gives float32 for each of these. An algorithm may ask for less.
            is_plain = params["precision"] is None or type(params["precision"]) is tuple
            return Kind.PRODUCT if is_plain else None
        if name in ("concatenate", "stack") and len(set(shapes)) == 1 and are_floats:
            is_static = name == "stack" or isinstance(shapes[0][params["dimension"]], int)
            return Kind.JOIN if is_static and 1 < len(shapes) <= 4 else None
        return None
