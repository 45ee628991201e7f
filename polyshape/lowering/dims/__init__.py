"""Dimension expressions: build, parse, evaluate, bound and solve them."""

from polyshape.lowering.dims.bounds import Bounds, Ranges, direction
from polyshape.lowering.dims.condition import Condition
from polyshape.lowering.dims.expr import (
    INT32_MAX,
    Expr,
    Shape,
    Size,
    apply,
    evaluate,
    fold,
    maximum,
    minimum,
    names,
    product,
    substitute,
    var,
)
from polyshape.lowering.dims.parse import parse, parse_condition
from polyshape.lowering.dims.solve import Undetermined, solve

__all__ = [
    "INT32_MAX",
    "Bounds",
    "Condition",
    "Expr",
    "Ranges",
    "Shape",
    "Size",
    "Undetermined",
    "apply",
    "direction",
    "evaluate",
    "fold",
    "maximum",
    "minimum",
    "names",
    "parse",
    "parse_condition",
    "product",
    "solve",
    "substitute",
    "var",
]
