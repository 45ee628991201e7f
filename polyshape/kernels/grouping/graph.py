"""Sorts the ops of a flat jaxpr into views, nodes that the kernel can compute, and the rest."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import custom
from polyshape.bucketing.extents import Capacities
from polyshape.bucketing.rules.reshape import matching_runs
from polyshape.kernels.grouping import programs, rewrites, view_rules
from polyshape.kernels.grouping.flatten import Flat
from polyshape.kernels.grouping.views import Part, View, cut
from polyshape.lowering.dims import Shape, Size, names, product

_ONE = core.Literal(np.float32(1), jax.core.ShapedArray((), np.float32))
_MAX_RANK = 12
_MAX_INDICES = 4096
_INDEX_OPS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "mul": lambda _, a, b: a * b,
    "convert_element_type": lambda _, x: x,
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "iota": lambda p: np.indices(p["shape"])[p["dimension"]],
    "broadcast_in_dim": lambda p, x: np.expand_dims(
        x, [i for i in range(len(p["shape"])) if i not in p["broadcast_dimensions"]]
    ),
}


class Kind(enum.Enum):
    ELEMENTWISE = "each element follows from the same element of the operands"
    REDUCTION = "it reduces the last axes"
    PRODUCT = "a dot_general, or a sum along outer axes, which is a product with ones"
    JOIN = "it concatenates or stacks operands of one shape"


@dataclasses.dataclass(eq=False)
class Node:
    """An op that the kernel can compute.

    Attributes:
        operands: An elementwise op's are broadcast to the result's shape.
        follows: The kinds of node that it is computed from by elementwise ops alone. A product
            with weights does not count.
        numbers: A product's `dimension_numbers`.
        mask: For `x * mask`, which operand the mask is. See `rewrites`.
    """

    eqn: Any
    kind: Kind
    operands: Sequence[View]
    follows: frozenset[Kind]
    numbers: Any = None
    mask: int | None = None

    @property
    def var(self) -> Any:
        return self.eqn.outvars[0]


class Graph:
    """What each variable of a flat jaxpr is.

    Args:
        replaced: The ids of the literals whose values are given only at run time.

    Attributes:
        view_eqns: For each variable that is a view, the op that makes it.
        nodes: By their result.
        orders: For a base, the order in which its last view reads its axes.
    """

    def __init__(self, flat: Flat, capacities: Capacities, replaced: Collection[int]) -> None:
        self.flat = flat
        self.capacities = capacities
        self.view_eqns: dict[Any, Any] = {}
        self.nodes: dict[Any, Node] = {}
        self.orders: dict[Any, list[int]] = {}
        self._replaced = replaced
        self._views: dict[Any, View] = {}
        self._shapes: dict[Any, Shape] = {}
        self._makers = {v: eqn for eqn in flat.eqns for v in eqn.outvars}
        self._rewritten: set[int] = set()
        self._merged: dict[Size, Shape] = {}
        for eqn in flat.eqns:
            if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
                self._note_merged_axes(eqn)
        for eqn in flat.eqns:
            if eqn.outvars and not eqn.effects and custom.rule_for(eqn) is None:
                self._sort(eqn)

    def shape(self, atom: Any) -> Shape:
        if atom.aval not in self._shapes:
            self._shapes[atom.aval] = self.capacities.shape(atom.aval.shape)
        return self._shapes[atom.aval]

    def factors(self, atom: Any) -> list[Shape]:
        """For each axis, the sizes that a reshape merged into it. Those of 1 are left out."""
        return [*map(self._factors, self.shape(atom))]

    def dims(self, atom: Any) -> Shape:
        """The shape of an array as the base of a view."""
        return tuple(size for sizes in self.factors(atom) for size in sizes)

    def view(self, atom: Any) -> View:
        found = None if isinstance(atom, core.Literal) else self._views.get(atom)
        return found or View.whole(atom, self.factors(atom))

    def base(self, atom: Any) -> Any:
        return atom if isinstance(atom, core.Literal) else self._views.get(atom, (atom,))[0]

    def node(self, base: Any) -> Node | None:
        return None if isinstance(base, core.Literal) else self.nodes.get(base)

    def static_size(self, base: Any) -> int:
        """The number of elements if the shape is static, as that of weights is. Otherwise 0."""
        count = product(self.shape(base))
        return count if isinstance(count, int) else 0

    def is_given(self, base: Any) -> bool:
        """Whether it is an argument or a constant of static shape."""
        is_made = not isinstance(base, core.Literal) and base in self._makers
        return not is_made and bool(self.static_size(base))

    def literal(self, atom: Any) -> Any:
        """The value of a scalar that is known now, or None."""
        is_known = isinstance(atom, core.Literal) and id(atom.val) not in self._replaced
        return np.asarray(atom.val, atom.aval.dtype) if is_known and not atom.aval.shape else None

    def integers(self, atom: Any, depth: int = 8) -> Any:
        """The value of a small int32 array that is made of literals, or None."""
        shape = self.shape(atom)
        if atom.aval.dtype != np.int32 or names(*shape) or not 0 < atom.aval.size <= _MAX_INDICES:
            return None
        if isinstance(atom, core.Literal):
            return self.literal(atom)
        eqn = self._makers.get(atom)
        if eqn is None or eqn.primitive.name not in _INDEX_OPS or depth == 0:
            return None
        operands = [self.integers(x, depth - 1) for x in eqn.invars]
        if any(x is None for x in operands):
            return None
        value = _INDEX_OPS[eqn.primitive.name](eqn.params, *operands)
        return np.broadcast_to(value, atom.aval.shape).astype(np.int32)

    def _factors(self, size: Size) -> Shape:
        if size in self._merged:
            return tuple(inner for part in self._merged[size] for inner in self._factors(part))
        return () if size == 1 else (size,)

    def _note_merged_axes(self, eqn: Any) -> None:
        """Such an axis has padding between its real elements, so its factors stay apart."""
        shapes = (self.shape(x) for x in (eqn.invars[0], eqn.outvars[0]))
        have, want = (tuple(size for size in shape if size != 1) for shape in shapes)
        for run in matching_runs(have, want) if 0 not in have else ():
            whole, parts = sorted(run, key=len)
            if len(whole) == 1 and self.capacities.is_padded(*parts[1:]):
                self._merged.setdefault(whole[0], parts)

    def _is_usable(self, atom: Any) -> bool:
        aval = atom.aval
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in programs.DTYPES:
            return False
        shape = self.shape(atom)
        is_known = self.capacities.computed.keys().isdisjoint(names(*shape))
        return is_known and 0 not in shape and len(shape) <= _MAX_RANK and aval.sharding.mesh.empty

    def _sort(self, eqn: Any) -> None:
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
                if len(set(order)) == len(view.starts) and not isinstance(view.base, core.Literal):
                    self.orders[view.base] = list(dict.fromkeys(order))
        elif self._leave_rewrites_to_xla(eqn):
            return
        elif self._sums_outer_axes(eqn):
            self.nodes[eqn.outvars[0]] = self._product_with_ones(eqn)
        elif kind := self._kind(eqn):
            self._add_node(eqn, kind)

    def _add_node(self, eqn: Any, kind: Kind) -> None:
        operands = [self._operand(x, eqn, kind) for x in eqn.invars]
        node = Node(eqn, kind, operands, frozenset({kind}), eqn.params.get("dimension_numbers"))
        if kind is Kind.PRODUCT:
            is_weight = self.is_given if node.numbers[1][0] else self.static_size
            if any(is_weight(view.base) for view in operands):
                node.follows = frozenset()
        if kind is Kind.ELEMENTWISE:
            sources = filter(None, (self.node(view.base) for view in operands))
            node.follows = node.follows.union(*(source.follows for source in sources))
            masks = [i for i, view in enumerate(operands) if self._is_mask(view)]
            if eqn.primitive.name == "mul" and masks:
                node.mask = masks[-1]
        self.nodes[node.var] = node

    def _leave_rewrites_to_xla(self, eqn: Any) -> bool:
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

    def _is_mask(self, view: View) -> bool:
        """XLA converts before it broadcasts, and a broadcast mask is a plain factor to it."""
        maker = self._maker(view)
        return rewrites.is_mask(maker) and not self.view(maker.invars[0]).repeats

    def _maker(self, view: View) -> Any:
        """The op that computes a view's base, unless the view repeats its elements."""
        is_literal = isinstance(view.base, core.Literal)
        return None if view.repeats or is_literal else self._makers.get(view.base)

    def _is_whole(self, view: View) -> bool:
        return view == View.whole(view.base, self.factors(view.base))

    def _sums_outer_axes(self, eqn: Any) -> bool:
        if eqn.primitive.name != "reduce_sum" or eqn.invars[0].aval.dtype != np.float32:
            return False
        axes = eqn.params["axes"]
        return bool(axes) and product(self.shape(eqn.invars[0])[max(axes) + 1 :]) != 1

    def _product_with_ones(self, eqn: Any) -> Node:
        (x,), summed = eqn.invars, tuple(eqn.params["axes"])
        outer = self.factors(x)[: max(summed) + 1]
        batch = tuple(axis for axis in range(len(outer)) if axis not in summed)
        ones = View(_ONE, (), tuple(tuple(map(Part, sizes)) for sizes in outer))
        numbers = (summed, summed), (batch, batch)
        return Node(eqn, Kind.PRODUCT, [ones, self.view(x)], frozenset(), numbers)

    def _keeps_factors(self, view: View, var: Any) -> bool:
        """False where, say, `s*b` and `b*s` both occur."""
        pairs = zip(view.axes, self.factors(var), strict=True)
        return all(cut(parts, sizes) is not None for parts, sizes in pairs)

    def _operand(self, atom: Any, eqn: Any, kind: Kind) -> View:
        view = self.view(atom)
        if kind is not Kind.ELEMENTWISE:
            return view
        factors = self.factors(eqn.outvars[0])
        pairs = zip(view.axes or [()] * len(factors), factors, strict=True)
        return view.with_axes(parts or tuple(map(Part, sizes)) for parts, sizes in pairs)

    def _kind(self, eqn: Any) -> Kind | None:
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
