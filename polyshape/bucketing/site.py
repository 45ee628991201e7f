"""What a mask rule sees: one equation, and the sizes around it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import jax
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import Extents
from polyshape.bucketing.operand import Layout, Operand
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape, Size, names
from polyshape.lowering.types import Array, Aval, Equation, Extent, Jaxpr


class Rule(NamedTuple):
    """How one primitive runs on padded arrays.

    Attributes:
        fn: `fn(site, *operands, **params)`. Sizes in the parameters arrive as expressions. It
            returns arrays, which are then fitted to their capacities, or finished `Operand`s.
        merged: Whether it takes operands with merged axes.
        limit: What it cannot pad, for the coverage table.
    """

    fn: Callable[..., Any]
    merged: bool
    limit: str


RULES: dict[str, Rule] = {}


def rule(*primitives: str, merged: bool = False, limit: str = "") -> Callable[[Any], Any]:
    def register(fn: Any) -> Any:
        RULES.update(dict.fromkeys(primitives, Rule(fn, merged, limit)))
        return fn

    return register


class Unpaddable(Exception):
    """An equation has no exact padded form along `variables`.

    `eqns` holds it and the equations around it, innermost first.
    """

    def __init__(self, variables: Collection[str], reason: str, strategy: str = "exact") -> None:
        super().__init__(reason)
        self.variables = frozenset(variables)
        self.reason = reason
        self.eqns: list[Equation] = []
        self.strategy = strategy


def map_dims(value: Any, fn: Callable[[Extent], Extent]) -> Any:
    """A parameter with `fn` applied to its symbolic dimensions."""
    if isinstance(value, compat.DimExpr):
        return fn(value)
    if isinstance(value, np.integer):
        return int(value)
    if type(value) in (tuple, list):
        return type(value)(map_dims(item, fn) for item in value)
    return value


class Transform(Protocol):
    """What a rule needs of the `Interpreter`, to run the jaxprs inside its equation."""

    extents: Extents
    recomputing: bool

    def shape_of(self, aval: Aval) -> Shape: ...
    def run(self, body: Jaxpr, operands: Sequence[Operand]) -> list[Operand]: ...
    def call_nested(self, jaxpr: Jaxpr, *args: Array) -> list[Array]: ...


class Site:
    """One equation under the mask transform.

    Attributes:
        shapes: The true shapes of its results.
    """

    def __init__(self, interpreter: Transform, eqn: Equation, variables: frozenset[str]) -> None:
        self.interpreter = interpreter
        self.eqn = eqn
        self.name: str = eqn.primitive.name
        self.variables = variables
        self.extents = extents = interpreter.extents
        self.capacity = extents.capacity
        self.value = extents.value
        self.is_padded = extents.is_padded
        self.avals = [out.aval for out in eqn.outvars]
        self.shapes = [interpreter.shape_of(aval) for aval in self.avals]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def bind(self, *operands: Array, **overrides: Any) -> Any:
        """Applies the primitive, with each size in its parameters replaced by its capacity."""

        def at_capacity(value: Any) -> Any:
            if isinstance(value, jax.core.ShapedArray):
                return value.update(shape=at_capacity(value.shape))
            if type(value) is tuple:
                return tuple(map(at_capacity, value))
            return map_dims(value, lambda dim: self.capacity(self.extents.capacities.size(dim)))

        params = {k: at_capacity(v) for k, v in self.eqn.params.items() if k not in overrides}
        primitive = self.eqn.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(params | overrides))
        return list(results) if primitive.multiple_results else results

    def result(self, data: Array, layout: Sequence[Layout]) -> Operand:
        return Operand(self.extents, data, self.shape, layout)

    def refuse(self, why: str, *sizes: Size, strategy: str = "exact") -> NoReturn:
        """Makes the padded variables of `sizes` (default: of the whole equation) fall back."""
        variables = names(*sizes) if sizes else self.variables
        raise Unpaddable(variables & self.extents.capacities.padded, f"{self.name} {why}", strategy)

    def require_unpadded(self, what: str, *sizes: Size) -> None:
        if self.is_padded(*sizes):
            self.refuse(f"has no exact padded form along its {what}", *sizes)

    def inline(self, fn: Callable[..., Any], *operands: Operand) -> list[Operand]:
        """Stands `fn` in for the equation: it is traced at the true shapes, and masked in turn."""
        specs = [
            jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type)
            for v in self.eqn.invars
        ]
        try:
            jaxpr = compat.plain_jaxpr(jax.jit(lambda *args: fn(*args)).trace(*specs))
        except jax.errors.InconclusiveDimensionOperation:
            self.refuse("compares sizes in its own code")
        return self.interpreter.run(jaxpr, operands)

    def shift(
        self, data: Array, axis: int, offset: Size, extent: Extent, fill: Array = None
    ) -> Array:
        """Moves `data` up an axis by `offset`, in a window of `extent`; `fill` comes in."""
        low, high = self.extents.interval(offset)
        slack = arrays.at_least(high - low, 0)
        wide = arrays.pad_axes(
            data, {axis: (high, extent + slack - high - data.shape[axis], 0)}, fill
        )
        if slack == 0:
            return wide
        start = arrays.as_index(high - self.value(offset))
        return lax.dynamic_slice_in_dim(wide, start, extent, axis, allow_negative_indices=False)
