"""A trace in which some dimensions are concrete, in the form in which traces are compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from polyshape.frontend.concrete.slots import SlotReader
from polyshape.inputs.trees import Tree
from polyshape.ir.corners import Corners, corner_of
from polyshape.ir.lookup import Point
from polyshape.ir.sizes import Guard, Variable
from polyshape.ir.trace import Trace
from polyshape.lowering.types import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The slots of one trace. See `slots.py`.

    Attributes:
        point: The sizes of the retraced dimensions.
        guards: What the other dimensions must meet.
        variables: Those that stayed symbolic.
        holders: For each of `arrays`, the owned array that it is a corner of.
    """

    point: Point
    numbers: Array
    arrays: Sequence[Array]
    holders: Sequence[Array]
    guards: tuple[Guard, ...]
    variables: dict[str, Variable]
    result: Tree


class Reading:
    """One trace, taken apart. It still refers to the user's arrays.

    Attributes:
        skeleton: Equal for two traces only if they differ in nothing but their slots.
        is_extent: For each number, whether it is the size of an axis.
        pattern: Which extents are 0 or 1. JAX gives these a meaning of their own, as when it
            broadcasts, so no formula is learnt from traces that differ in it.
    """

    def __init__(self, trace: Trace, dims: Sequence[str]) -> None:
        reader = SlotReader()
        self.trace = trace
        self.dims = tuple(dims)
        self.skeleton: Hashable = (
            reader.jaxpr(trace.jaxpr),
            tuple((name, reader.size(limit)) for name, limit in trace.computed.items()),
            tuple((name, v.dim, v.step, v.offset) for name, v in trace.variables.items()),
            tuple((name, trace.point[name]) for name in trace.fixed if name not in dims),
            tuple(guard.condition for guard in trace.deferred),
            trace.checks,
            frozenset(trace.aliases.items()),
            tuple(trace.result.root.array_paths()),
        )
        self.point = tuple(trace.point[name] for name in dims)
        self.numbers = np.array(reader.numbers, np.int64)
        self.is_extent = np.array(reader.is_extent, bool)
        self.pattern = np.minimum(self.numbers[self.is_extent], 2).astype(np.int8).tobytes()
        self._arrays = reader.arrays

    def sample(self, corners: Corners, like: Sample | None) -> Sample:
        """With copies of the arrays, or shares in those of a sample of the same skeleton."""
        holders, arrays = [], []
        for i, x in enumerate(self._arrays):
            likely = None if like is None else like.holders[i]
            if isinstance(x, jax.Array):  # It cannot change.
                holder = x
            else:
                holder = corners.holder(x, None if isinstance(likely, jax.Array) else likely)
            holders.append(holder)
            arrays.append(corner_of(holder, x.shape))
        trace = self.trace
        guards = tuple(g for g in trace.guards if not g.condition.names <= set(self.dims))
        variables = dict(trace.variables)
        return Sample(self.point, self.numbers, arrays, holders, guards, variables, trace.result)
