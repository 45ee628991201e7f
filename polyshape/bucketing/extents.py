"""The capacity and the true size of each axis.

A size is an expression over a trace's variables. Its *capacity* is the extent of the padded axis:
the upper end of interval arithmetic, each padded variable running from its minimum to its own
capacity. Its *value* is the true size, an int32 at run time.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.lowering import compat
from polyshape.lowering.dims import Bounds, Condition, Expr, Ranges, Shape, Size, fold, names, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, DType, Extent

from_jax = compat.size_of
_ON_DIMS: dict[str, Any] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}
ON_ARRAYS: dict[str, Any] = {
    "floordiv": jnp.floor_divide,
    "mod": jnp.mod,
    "max": jnp.maximum,
    "min": jnp.minimum,
}


def to_jax(size: Size, dims: Mapping[str, Extent]) -> Extent:
    """A size as one of JAX's dimensions, given those of its names."""
    return fold(size, dims, lambda op, a, b: _ON_DIMS[op](a, b))


def values_of(size: Size, values: Mapping[str, Array]) -> Array:
    """A size at run time, given the value of each of its names."""
    return fold(size, values, lambda op, a, b: ON_ARRAYS[op](a, b))


def holds(condition: Condition, values: Mapping[str, Array]) -> Array:
    compare = {"==": jnp.equal, "!=": jnp.not_equal, ">=": jnp.greater_equal}[condition.op]
    return compare(values_of(condition.size, values), 0)


class Capacities:
    """Capacities as expressions, in which a padded variable's name stands for its capacity.

    Args:
        ranges: The least and greatest value of each variable.
        padded: The variables that are padded. The others have their true size.
        computed: The upper limit of each data-dependent variable, in order of creation.
        aliases: Sizes that guards have shown to equal another, which is used in their place.
        grown: For the size of an axis that the function extends, the size that it grows to. Both
            get the larger one's capacity, so that the result can take the argument's place.
        sized: The data-dependent variables that have a capacity of their own, like padded ones.
    """

    def __init__(
        self,
        ranges: Ranges,
        padded: Collection[str],
        computed: Mapping[str, Size],
        aliases: Mapping[Size, Size],
        grown: Mapping[Size, Size] | None = None,
        sized: Collection[str] = (),
    ) -> None:
        self.grown = grown or {}
        self.padded = frozenset(padded) | frozenset(computed)
        self.computed = computed
        self._aliases = aliases
        ranges = dict(ranges)
        ends: dict[str, tuple[Size, Size]] = {
            name: (low if name in padded else var(name), var(name))
            for name, (low, _) in ranges.items()
        }
        for name, limit in computed.items():
            ends[name] = (
                1,
                var(name) if name in sized else Bounds(ranges, ends).interval(limit)[1],
            )
            ranges[name] = (1, Bounds(ranges).range(limit)[1])
        self.bounds = Bounds(ranges, ends)

    def size(self, dim: Extent) -> Size:
        size = from_jax(dim)
        return self._aliases.get(size, size)

    def shape(self, dims: Collection[Extent]) -> Shape:
        return tuple(map(self.size, dims))

    def is_padded(self, *sizes: Size) -> bool:
        return not self.padded.isdisjoint(names(*sizes))

    def of(self, size: Size) -> Size:
        if not self.is_padded(size):
            return size
        return self.bounds.max(self.bounds.interval(self.grown.get(size, size))[1], 1)


class Extents:
    """Capacities and true sizes as JAX objects, during one run of the mask transform.

    Args:
        capacities: The expressions.
        dims: For each variable, its capacity (its size if it is not padded): an int or symbolic.
        values: For each padded variable, its true size.
        live: If given, it is False in a lane that holds nothing but garbage.
    """

    def __init__(
        self,
        capacities: Capacities,
        dims: Mapping[str, Extent],
        values: Mapping[str, Array],
        live: Array = None,
    ) -> None:
        self.live = live
        self.capacities = capacities
        self.is_padded = capacities.is_padded
        self._dims = dims
        self._capacity: dict[Size, Extent] = {}
        self.variables = dict(values)
        self._values: dict[Size, Array] = {}

    def capacity(self, size: Size) -> Extent:
        if not isinstance(size, Expr):
            return size
        if size not in self._capacity:
            self._capacity[size] = to_jax(self.capacities.of(size), self._dims)
        return self._capacity[size]

    def shape(self, shape: Shape) -> tuple[Extent, ...]:
        return tuple(map(self.capacity, shape))

    def interval(self, size: Size) -> tuple[Extent, Extent]:
        """The least and the greatest value of a size that may be negative, such as an offset."""
        low, high = self.capacities.bounds.interval(size)
        return to_jax(low, self._dims), to_jax(high, self._dims)

    def value(self, size: Size, dtype: DType = np.int32) -> Array:
        """The true size, as a scalar."""
        if not isinstance(size, Expr):
            return np.array(size, dtype)
        if dtype != np.int32:
            return self._compute(size, dtype)
        if size not in self._values:
            self._values[size] = self._compute(size, dtype)
        return self._values[size]

    def require_defined(self, size: Size) -> None:
        if not names(size) & self.capacities.computed.keys() <= self.variables.keys():
            raise ExportError(
                "A data-dependent size leaves the loop or branch that computed it.",
                Suggestion("call it as lax.cond or lax.scan, and not by a name imported earlier."),
            )

    def _compute(self, size: Expr, dtype: DType) -> Array:
        self.require_defined(size)
        env = {n: jnp.asarray(self.variables.get(n, self._dims.get(n)), dtype) for n in size.names}
        return values_of(size, env)

    @contextlib.contextmanager
    def elsewhere(self, variables: Mapping[str, Array], live: Array) -> Iterator[None]:
        """For a body that cannot close over tracers, and has been given these in their place."""
        saved = self.variables, self._values, self.live
        self.variables, self._values, self.live = dict(variables), {}, live
        try:
            yield
        finally:
            self.variables, self._values, self.live = saved

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Keeps the tracers made inside a loop or a branch from being used outside it."""
        saved = self.variables, self._values
        self.variables, self._values = dict(self.variables), dict(self._values)
        try:
            yield
        finally:
            self.variables, self._values = saved
