"""`ps.Ragged`: the arrays of some examples, each with sizes of its own, as one pytree."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from polyshape.bucketing.extents import Capacities, Extents
from polyshape.inputs.dim import Dim
from polyshape.inputs.trees import Node, Path
from polyshape.lowering.dims import Expr, Size, parse
from polyshape.lowering.dims.expr import Monomial, terms_of
from polyshape.lowering.errors import ShapeError, Suggestion
from polyshape.lowering.types import Array, DType, Extent

# Begins the name of a dimension that `ps.vmap` has made up, as for a selection.
UNNAMED = "_size"
_parse = functools.lru_cache(maxsize=1024)(parse)


class Declared(NamedTuple):
    """A dimension of a `Ragged`. `siblings` is how many arrays its `ps.stack` made with it."""

    dim: Dim
    siblings: int


class Room(NamedTuple):
    """The buckets of one dimension.

    Attributes:
        block: How many examples are packed together: all, unless the batch has shards.
        longest: The most that one example's size can be.
        rows: The most that the sizes of a block can add up to.
    """

    block: Extent
    longest: Extent
    rows: Extent

    def carrier(self, examples: Extent, zeros: Any = np.zeros) -> Array:
        """An empty array that has these in its shape, where JAX can make them symbolic."""
        return zeros((examples, 0, *self), np.int8)

    @staticmethod
    def of(carrier: Array) -> Room:
        return Room(*carrier.shape[-3:])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ragged:
    """One array for each example of a batch. `ps.stack` and `ps.vmap` make it. It is a pytree.

    Attributes:
        data: With one ragged axis, the examples' rows along it, joined and then padded with zeros.
            With more, one zero-padded array for each example.
        sizes: By dimension, an int32 vector with each example's size.
    """

    data: Array
    sizes: Mapping[str, Array]
    carriers: Mapping[str, Array]
    formulas: tuple[str | None, ...]
    declared: tuple[Declared, ...]

    def __len__(self) -> int:
        return len(next(iter(self.sizes.values())))

    def __repr__(self) -> str:
        axes = ", ".join(formula or "_" for formula in self.formulas)
        return f"Ragged([{axes}], data={self.data!r}, sizes={dict(self.sizes)!r})"

    def __array__(self, *_: object, **__: object) -> Array:
        raise ShapeError(
            "A ps.Ragged is not one array: each example has a shape of its own.",
            Suggestion("compute on it with ps.vmap, or get the examples with ps.unstack."),
        )

    @property
    def dtype(self) -> DType:
        """That of `data`."""
        return self.data.dtype

    def with_data(self, data: Array) -> Ragged:
        """The same examples with other elements, such as a gradient for `data`."""
        if data.shape != self.data.shape:
            raise ShapeError(f"with_data needs the shape {self.data.shape}; got {data.shape}.")
        return dataclasses.replace(self, data=data)


def _flatten(x: Ragged) -> tuple[list[tuple[Any, Any]], Any]:
    """The static data is plain, so that an artifact can hold it."""
    parts = [(jax.tree_util.GetAttrKey(n), getattr(x, n)) for n in ("data", "sizes", "carriers")]
    return parts, (x.formulas, _plain(x.declared))


@functools.lru_cache(maxsize=1024)
def _plain(declared: tuple[Declared, ...]) -> tuple[Any, ...]:
    return tuple((*dataclasses.astuple(dim), siblings) for dim, siblings in declared)


@functools.lru_cache(maxsize=1024)
def _declared(plain: tuple[Any, ...]) -> tuple[Declared, ...]:
    return tuple(
        Declared(Dim(name, min=low, max=high, multiple_of=step, sizes=sizes), siblings)
        for name, low, high, step, sizes, siblings in plain
    )


jax.tree_util.register_pytree_with_keys(
    Ragged,
    _flatten,
    lambda static, parts: Ragged(*parts, static[0], _declared(static[1])),  # type: ignore[call-arg, misc]
    lambda x: ((x.data, x.sizes, x.carriers), (x.formulas, _plain(x.declared))),
)


def is_ragged(x: object) -> bool:
    return isinstance(x, Ragged)


def paths_inside(root: Node) -> set[Path]:
    """Those of the arrays that belong to a `Ragged`."""
    found = ((path, node) for path, node in root.walk() if node.cls is Ragged)
    return {(*path, *below) for path, node in found for below in node.array_paths()}


def is_packed(node: Node) -> bool:
    """For the node of a `Ragged`."""
    return sum(formula is not None for formula in node.value[0]) == 1


def ragged_axes(x: Ragged) -> dict[int, Size]:
    """By axis of one example, its size in terms of the dimensions."""
    return {axis: _parse(text) for axis, text in enumerate(x.formulas) if text is not None}


def example_shape(x: Ragged) -> tuple[Size, ...]:
    axes = ragged_axes(x)
    if x.data.ndim != len(x.formulas) + (len(axes) > 1):
        raise ShapeError(
            f"A ps.Ragged of rank {len(x.formulas)} has data of shape {x.data.shape}, so its "
            "leaves have been stacked, indexed or reshaped.",
            Suggestion("take such a leading axis off with jax.vmap or lax.scan."),
        )
    others = iter(x.data.shape[1:])
    if len(axes) > 1:
        return tuple(axes.get(axis, size) for axis, size in enumerate(others))
    return tuple(axes[axis] if axis in axes else next(others) for axis in range(len(x.formulas)))


class Space:
    """How much room a size needs in one block of examples. Sizes are in terms of `dims`."""

    def __init__(self, dims: Mapping[str, Dim], rooms: Mapping[str, Room], block: Extent) -> None:
        self.dims, self.rooms, self.block = dims, rooms, block
        capacities = Capacities({n: (d.low, d.high) for n, d in dims.items()}, dims, {}, {})
        self._bounds = capacities.bounds
        self._extents = Extents(capacities, {n: room.longest for n, room in rooms.items()}, {})

    def longest(self, size: Size) -> Extent:
        """The most that it can be in one example."""
        return self._extents.capacity(size)

    def rows(self, size: Size) -> Extent:
        """The most that it can add up to, and 1 at least."""
        return jax.core.max_dim(self._sum(size), 1)

    def _sum(self, size: Size) -> Extent:
        """A bound on the sum over the examples in which the size is positive."""
        return sum(self._term(monomial, k) for monomial, k in terms_of(size).items())

    def _term(self, monomial: Monomial, k: int) -> Extent:
        factors = [Expr({(atom,): 1}) for atom in monomial]
        if not factors:
            return max(k, 0) * self.block
        if any(self._bounds.range(factor)[0] < 0 for factor in factors):
            return self.block * self.longest(Expr({monomial: k}))
        if k < 0:
            return 0
        first = monomial[0]
        if not first.args:
            total = self.rooms[first.op].rows
        elif first.op == "floordiv" and isinstance(first.args[1], int):
            total = self._sum(first.args[0]) // first.args[1]
        elif first.op == "min":
            total = jax.core.min_dim(*map(self._sum, first.args))
        elif first.op == "max":
            total = sum(map(self._sum, first.args))
        else:
            total = self.block * self.longest(factors[0])
        for factor in factors[1:]:
            total = total * self.longest(factor)
        return k * total
