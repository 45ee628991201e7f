"""What is known of a flat jaxpr's arrays before it runs: shapes, and the values of a few."""

from __future__ import annotations

from collections.abc import Callable, Collection

import jax
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.bucketing.rules.reshape import matching_runs
from polyshape.kernels.grouping.flatten import Flat, FlatLiteral
from polyshape.kernels.grouping.views import AxisPart, Decoded, StridedView, repeated
from polyshape.kernels.plan import TYPES
from polyshape.lowering.dims import Shape, Size, names, product
from polyshape.lowering.types import Array, Aval, Equation, Var

_MAX_RANK = 12
_MAX_INDICES = 4096
_INDEX_OPS: dict[str, Callable[..., Array]] = {
    "add": lambda _, a, b: a + b,
    "mul": lambda _, a, b: a * b,
    "convert_element_type": lambda _, x: x,
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "iota": lambda p: np.indices(p["shape"])[p["dimension"]],
    "broadcast_in_dim": lambda p, x: np.expand_dims(
        x, [i for i in range(len(p["shape"])) if i not in p["broadcast_dimensions"]]
    ),
}


class ArrayFacts:
    """`replaced` has the ids of the literals whose values are given only at run time.

    Attributes:
        views: The variables that are views.
        decoded: Those that are narrow weights after some steps.
        innermost: For a convolution's result and what follows from it, the axis of the base that
            lies innermost in memory: the channels, even where they come first.
    """

    def __init__(self, flat: Flat, capacities: Capacities, replaced: Collection[int]) -> None:
        self.flat = flat
        self.capacities = capacities
        self.makers = {v: eqn for eqn in flat.eqns for v in eqn.outvars}
        self.views: dict[Var, StridedView] = {}
        self.decoded: dict[Var, Decoded] = {}
        self.innermost: dict[Var, int] = {}
        self._replaced = replaced
        self._shapes: dict[Aval, Shape] = {}
        self._merged: dict[Size, Shape] = {}
        for eqn in flat.eqns:
            if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is None:
                self._note_merged_axes(eqn)

    def shape(self, atom: Var) -> Shape:
        if atom.aval not in self._shapes:
            self._shapes[atom.aval] = self.capacities.shape(atom.aval.shape)
        return self._shapes[atom.aval]

    def factors(self, atom: Var) -> list[Shape]:
        """For each axis, the sizes that a reshape merged into it. Those of 1 are left out."""
        return [*map(self._factors, self.shape(atom))]

    def dims(self, atom: Var) -> Shape:
        """The shape of an array as the base of a view."""
        return tuple(size for sizes in self.factors(atom) for size in sizes)

    def view(self, atom: Var) -> StridedView:
        return self.views.get(atom) or StridedView.whole(atom, self.factors(atom))

    def broadcast_view(self, atom: Var, result: Var) -> StridedView:
        """That of an elementwise op's operand, in the shape of its result."""
        view, others = self.view(atom), repeated(self.factors(result))
        pairs = zip(view.axes or [()] * len(others), others, strict=True)
        return view.with_axes(parts or other for parts, other in pairs)

    def base(self, atom: Var) -> Var:
        return self.views[atom].base if atom in self.views else atom

    def as_weights(self, atom: Var) -> Decoded:
        """How to read it as the right operand of a product."""
        return self.decoded.get(atom) or Decoded(self.view(atom))

    def innermost_axis(self, view: StridedView) -> int | None:
        """Which axis of a view is all of its base's `innermost`."""
        if (axis := self.innermost.get(view.base)) is None:
            return None
        whole = (AxisPart(self.dims(view.base)[axis], axis, 1),)
        return view.axes.index(whole) if whole in view.axes else None

    def is_usable(self, atom: Var) -> bool:
        """Whether the kernel could hold it, or a view of it."""
        aval = atom.aval
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype not in (*TYPES, np.int16):
            return False
        shape = self.shape(atom)
        is_known = self.capacities.computed.keys().isdisjoint(names(*shape))
        return is_known and 0 not in shape and len(shape) <= _MAX_RANK and aval.sharding.mesh.empty

    def maker(self, view: StridedView, user: Var) -> Equation | None:
        """The op that computes a view's base, unless the view repeats or converts its elements."""
        is_direct = not view.repeats and view.base.aval.dtype == user.aval.dtype
        return self.makers.get(view.base) if is_direct else None

    def is_mask(self, view: StridedView, user: Var) -> bool:
        """XLA converts before it broadcasts, and a broadcast mask is a plain factor to it."""
        maker = self.maker(view, user)
        return bool(maker and survey.makes_mask(maker) and not self.view(maker.invars[0]).repeats)

    def scalar(self, atom: Var) -> Array | None:
        """`literal`, also after conversions."""
        eqn = self.makers.get(atom)
        if eqn is None or eqn.primitive.name != "convert_element_type":
            return self.literal(atom)
        value = self.scalar(eqn.invars[0])
        is_plain = value is not None and (value == 0 or value.dtype == atom.aval.dtype)
        return np.asarray(value, atom.aval.dtype) if is_plain else None

    def static_size(self, base: Var) -> int:
        """The number of elements if the shape is static, as that of weights is. Otherwise 0."""
        count = product(self.shape(base))
        return count if isinstance(count, int) else 0

    def is_given(self, base: Var) -> bool:
        """Whether it is an argument or a constant of static shape."""
        return base not in self.makers and bool(self.static_size(base))

    def literal(self, atom: Var) -> Array | None:
        """The value of a scalar that is known now, or None."""
        is_known = isinstance(atom, FlatLiteral) and id(atom.val) not in self._replaced
        return np.asarray(atom.val, atom.aval.dtype) if is_known and not atom.aval.shape else None

    def integers(self, atom: Var, depth: int = 8) -> Array | None:
        """The value of a small int32 array that is made of literals, or None."""
        shape = self.shape(atom)
        if atom.aval.dtype != np.int32 or names(*shape) or not 0 < atom.aval.size <= _MAX_INDICES:
            return None
        if isinstance(atom, FlatLiteral):
            return self.literal(atom)
        eqn = self.makers.get(atom)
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

    def _note_merged_axes(self, eqn: Equation) -> None:
        """Such an axis has padding between its real elements, so its factors stay apart."""
        shapes = (self.shape(x) for x in (eqn.invars[0], eqn.outvars[0]))
        have, want = (tuple(size for size in shape if size != 1) for shape in shapes)
        for run in matching_runs(have, want) if 0 not in have else ():
            whole, parts = sorted(run, key=len)
            if len(whole) != 1 or not self.capacities.is_padded(*parts[1:]):
                continue
            # Under a guard such as `b * s == 1`, the whole may be a number, or one of its parts.
            is_own_part = any(whole[0] in (part, *self._factors(part)) for part in parts)
            if self.capacities.is_padded(*whole) and not is_own_part:
                self._merged.setdefault(whole[0], parts)
