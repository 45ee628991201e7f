"""The examples that a trace runs on, and where the rows of each lie once they are joined."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import Extents, holds
from polyshape.inputs.ragged import Space
from polyshape.ir.sizes import Variable, in_dimensions
from polyshape.ir.trace import Trace
from polyshape.lowering.dims import (
    INT32_MAX,
    Condition,
    Expr,
    Shape,
    Size,
    direction,
    names,
    substitute,
)
from polyshape.lowering.types import Array, Aval, Extent


def meet(conditions: Iterable[Condition], sizes: Mapping[str, Array], examples: Extent) -> Array:
    """For each example, whether its sizes meet all conditions."""
    found = lax.full((examples,), True)
    for condition in conditions:
        found &= holds(condition, sizes)
    return found


class Rows:
    """Each example's `counts` rows, one example after another, and then padding.

    Attributes:
        starts: For each example, its first row.
        example: For each row, its example. The padding goes with the last.
        position: For each row, its index within its example.
        is_real: For each row, whether it is no padding.
    """

    def __init__(self, counts: Array, capacity: Extent) -> None:
        self.counts, self.capacity = counts, capacity
        self.starts = lax.cumsum(counts) - counts
        numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
        begun = lax.scatter_add(
            lax.full((capacity,), 0, np.int32),
            lax.expand_dims(self.starts, (1,)),
            lax.full(counts.shape, 1, np.int32),
            numbers,
            mode="drop",
        )
        self.example = lax.cumsum(begun) - np.int32(1)
        self.position = lax.iota(np.int32, capacity) - self.each(self.starts)
        self.is_real = self.position < self.each(counts)

    def each(self, per_example: Array) -> Array:
        """For each row, its example's entry."""
        return arrays.take(per_example, 0, self.example)

    def spread(self, data: Array, axis: int, longest: Extent) -> Array:
        """From rows along `axis` to a lane for each example, whose padding is garbage."""
        grid = (self.counts.shape[0], longest)
        index = lax.broadcast_in_dim(self.starts, grid, (0,)) + lax.broadcasted_iota(
            np.int32, grid, 1
        )
        return pick(data, [axis], [index], (0, axis + 1))

    def joined(self, lanes: Array, axis: int) -> Array:
        """From lanes to rows along an example's `axis`, whose padding is garbage."""
        return pick(lanes, [0, axis + 1], [self.example, self.position], (axis,))


def pick(x: Array, axes: list[int], indices: list[Array], to: tuple[int, ...]) -> Array:
    """`x` at an index along each of `axes`, clamped. The indices' own axes go `to` these places."""
    rank = x.ndim - len(axes) + len(to)
    numbers = lax.GatherDimensionNumbers(
        tuple(axis for axis in range(rank) if axis not in to), tuple(axes), tuple(axes)
    )
    window = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    index = lax.concatenate([lax.expand_dims(i, (i.ndim,)) for i in indices], indices[0].ndim)
    return lax.gather(x, index, numbers, window, mode="clip")


def along(vector: Array, like: Array, axis: int) -> Array:
    """A vector, repeated to the shape of `like`, in which it runs along `axis`."""
    return lax.broadcast_in_dim(vector, like.shape, (axis,))


class Shapes:
    """The capacities of a trace's sizes in one block of examples.

    Args:
        is_partial: Whether only some of them may meet its guards.

    Attributes:
        dims: The capacity of each variable.
    """

    def __init__(self, trace: Trace, space: Space, is_partial: bool) -> None:
        self.trace, self.space, self.examples = trace, space, space.block
        self._is_partial = is_partial
        self.capacities = trace.capacities(trace.variables)
        self.dims = {
            n: _capacity(v, space.rooms[v.dim].longest) for n, v in trace.variables.items()
        }
        self.capacity = Extents(self.capacities, self.dims, {}).capacity

    def shape_of(self, aval: Aval) -> Shape:
        return self.capacities.shape(getattr(aval, "shape", ()))

    def total(self, size: Size) -> Extent:
        """The most rows that the examples can have along an axis of this size."""
        lanes = self.examples * self.capacity(size)
        for name, limit in reversed([*self.trace.computed.items()]):
            if name in names(size):
                if direction(size, name) != 1:
                    return lanes
                size = substitute(size, {name: limit})
        if not isinstance(size, Expr):
            return lanes
        packed = self.space.rows(in_dimensions(size, self.trace.variables))
        return jax.core.min_dim(packed, lanes) if self._is_partial else packed

    def packed_shape(self, shape: Shape) -> tuple[Extent, ...]:
        return tuple(self.total(size) if isinstance(size, Expr) else size for size in shape)

    def lanes_shape(self, shape: Shape) -> tuple[Extent, ...]:
        return (self.examples, *map(self.capacity, shape))


class Frame(Shapes):
    """The examples of one block, as one trace sees them.

    Args:
        sizes: By dimension, each example's. Known data-dependent variables are among them.
        members: If not all examples meet the trace's guards, which do. The others have no rows.
        may_spread: Whether a ragged axis may be held in lanes.

    Attributes:
        live: If not all examples take the present branch or step, which do.
        variables: Each example's value of the trace's variables. They are valid in any example.
    """

    def __init__(
        self,
        trace: Trace,
        space: Space,
        sizes: Mapping[str, Array],
        members: Array | None,
        may_spread: bool = True,
    ) -> None:
        self.may_spread = may_spread
        super().__init__(trace, space, members is not None)
        self.members: Array = members
        self.live: Array = members
        if members is not None:
            first = lax.full(members.shape, lax.argmax(members, 0, np.int32))
            sizes = {n: lax.select(members, x, arrays.take(x, 0, first)) for n, x in sizes.items()}
        self.sizes = dict(sizes)
        self.variables = {
            name: sizes[v.dim] if name == v.dim else v.value(sizes[v.dim])
            for name, v in trace.variables.items()
        }
        self.variables |= {name: sizes[name] for name in trace.computed if name in sizes}
        self.known_rows: dict[Size, Rows] = {}

    def within(self, live: Array | None = None) -> Frame:
        """That of a loop's body or a branch, whose tracers must not get out."""
        inner = copy.copy(self)
        inner.variables, inner.known_rows = dict(self.variables), dict(self.known_rows)
        if live is not None:
            inner.live = live if self.live is None else live & self.live
        return inner

    def value(self, size: Size) -> Array:
        """A size in each example."""
        found = Extents(self.capacities, self.dims, self.variables).value(size)
        return found if np.ndim(found) else lax.full((self.examples,), found, np.int32)

    def counts(self) -> dict[str, Array]:
        """The data-dependent variables that are known."""
        return {name: x for name, x in self.variables.items() if name in self.trace.computed}

    def count(self) -> Array:
        """How many examples are live."""
        if self.live is None:
            return jnp.asarray(self.examples, np.int32)
        return self.live.sum(dtype=np.int32)

    def rows(self, size: Size) -> Rows:
        """Those of an axis of this size. If it is a number, every example has them."""
        if size not in self.known_rows:
            counts = self.value(size)
            if isinstance(size, Expr):
                counts = lax.max(counts, np.int32(0))
                counts = counts if self.members is None else arrays.where(self.members, counts, 0)
            self.known_rows[size] = Rows(counts, self.total(size))
        return self.known_rows[size]


def _capacity(variable: Variable, longest: Extent) -> Extent:
    most = variable.value(longest)
    if variable.high < INT32_MAX // 4096:
        most = jax.core.min_dim(most, variable.high)
    return arrays.at_least(most, variable.low)
