"""Writes the StableHLO that works out a shape, while JAX lowers an op.

JAX traces and lowers a function of all the variables for each shape. That is most of an export's
time, and grows with the number of ops times that of the dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Bounds, Size, fold, names
from polyshape.lowering.dims.expr import atoms, terms_of
from polyshape.lowering.types import Extent, LoweringContext

_OPS = {
    "floordiv": stablehlo.divide,
    "mod": stablehlo.remainder,
    "max": stablehlo.maximum,
    "min": stablehlo.minimum,
}


class _Scalar:
    """An integer in the module, with the arithmetic that `fold` asks for."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def like(self, other: _Scalar | int) -> ir.Value:
        if isinstance(other, _Scalar):
            return other.value
        kind = ir.RankedTensorType(self.value.type)
        number = ir.IntegerAttr.get(kind.element_type, other)
        constant: ir.Value = stablehlo.constant(ir.DenseElementsAttr.get_splat(kind, number))
        return constant

    def __add__(self, other: _Scalar | int) -> _Scalar:
        return _Scalar(stablehlo.add(self.value, self.like(other)))

    def __mul__(self, other: _Scalar | int) -> _Scalar:
        return _Scalar(stablehlo.multiply(self.value, self.like(other)))


def _call(op: str, *args: _Scalar | int) -> _Scalar:
    some = next(arg for arg in args if isinstance(arg, _Scalar))
    return _Scalar(_OPS[op](*map(some.like, args)))


def _is_plain(size: Size, bounds: Bounds) -> bool:
    """Whether its numbers fit in int32, and StableHLO's division, which truncates, will do."""
    found = list(atoms(size))
    parts = (size, *(arg for atom in found for arg in atom.args))
    divisions = (atom.args for atom in found if atom.op in ("floordiv", "mod"))
    return all(abs(k) <= INT32_MAX for part in parts for k in terms_of(part).values()) and all(
        bounds.range(a)[0] >= 0 and bounds.range(b)[0] > 0 for a, b in divisions
    )


def shape_values(
    original: Callable[..., Sequence[int | ir.Value]],
    context: LoweringContext,
    shape: Sequence[Extent],
) -> Sequence[int | ir.Value]:
    """For JAX's `eval_dynamic_shape`: each size as an int, or as a scalar in the module."""
    scope = next((dim.scope for dim in shape if isinstance(dim, compat.DimExpr)), None)
    if not isinstance(scope, compat.Scope):
        return original(context, shape)
    sizes, known = [compat.size_of(dim) for dim in shape], compat.dimension_values(context)
    needed = names(*sizes)
    if not needed <= known.keys() or not all(_is_plain(size, scope.bounds) for size in sizes):
        return original(context, shape)
    variables = {name: _Scalar(known[name]) for name in needed}
    values = (fold(size, variables, _call) for size in sizes)
    return tuple(x.value if isinstance(x, _Scalar) else x for x in values)
