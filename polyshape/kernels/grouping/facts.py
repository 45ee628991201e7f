"""What is known of a flat jaxpr's arrays before it runs: shapes, and the values of a few."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from polyshape.bucketing.extents import Capacities
from polyshape.bucketing.rules.reshape import matching_runs
from polyshape.kernels.grouping.flatten import Flat, FlatLiteral
from polyshape.lowering.dims import Shape, Size, names, product
from polyshape.lowering.types import Array, Aval, Equation, Var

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
    """`replaced` has the ids of the literals whose values are given only at run time."""

    def __init__(self, flat: Flat, capacities: Capacities, replaced: Collection[int]) -> None:
        self.flat = flat
        self.capacities = capacities
        self.makers = {v: eqn for eqn in flat.eqns for v in eqn.outvars}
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
            if len(whole) == 1 and self.capacities.is_padded(*parts[1:]):
                self._merged.setdefault(whole[0], parts)
