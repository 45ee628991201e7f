"""StableHLO's integer ops on size expressions. Booleans are 0 and 1."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from polyshape.lowering.dims import Bounds, Size, apply
from polyshape.lowering.program import Value
from polyshape.lowering.site import OpSite

LIMITS = {"i1": (0, 1), "i32": (-(2**31), 2**31 - 1), "i64": (-(2**63), 2**63 - 1)}
# Shape tensors have one element per axis; larger tensors are data.
MAX_KNOWN = 64


def foldable(value: Value) -> bool:
    is_static = all(isinstance(size, int) for size in value.dims)
    return value.element in LIMITS and is_static and math.prod(value.dims) <= MAX_KNOWN  # type: ignore[operator]


def fits(site: OpSite, element: str, *sizes: Size) -> bool:
    """Assumes that the sizes have not wrapped around in `element`."""
    low, high = LIMITS[element]
    return site.lifter.assume(*(gap for size in sizes for gap in (size - low, high - size)))


def nonneg(bounds: Bounds, a: Size) -> Size:
    low, high = bounds.range(a)
    return 1 if low >= 0 else 0 if high < 0 else apply("nonneg", a)


def iszero(bounds: Bounds, a: Size) -> Size:
    low, high = bounds.range(a)
    return 0 if low > 0 or high < 0 else apply("iszero", a)


def _division(floored: str, truncated: str) -> Callable[..., Size]:
    def divide(bounds: Bounds, a: Size, b: Size) -> Size:
        natural = bounds.range(a)[0] >= 0 and bounds.range(b)[0] > 0
        return apply(floored if natural else truncated, a, b)

    return divide


# These commute with wrapping around, so their operands need not be in range.
RING: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "select": lambda which, a, b: b + which * (a - b),
}
LOGICAL: dict[str, Callable[..., Size]] = {
    "and": operator.mul,
    "or": lambda a, b: a + b - a * b,
    "xor": lambda a, b: a + b - 2 * a * b,
    "not": lambda a: 1 - a,
    "select": RING["select"],
}
# Keyed by op, or by direction for `compare`.
ORDERED: dict[str, Callable[..., Size]] = {
    "divide": _division("floordiv", "div"),
    "remainder": _division("mod", "rem"),
    "maximum": Bounds.max,
    "minimum": Bounds.min,
    "abs": lambda bounds, a: bounds.max(a, -a),
    "sign": lambda bounds, a: bounds.max(bounds.min(a, 1), -1),
    "clamp": lambda bounds, low, a, high: bounds.min(bounds.max(a, low), high),
    "GE": lambda bounds, a, b: nonneg(bounds, a - b),
    "GT": lambda bounds, a, b: nonneg(bounds, a - b - 1),
    "LE": lambda bounds, a, b: nonneg(bounds, b - a),
    "LT": lambda bounds, a, b: nonneg(bounds, b - a - 1),
    "EQ": lambda bounds, a, b: iszero(bounds, a - b),
    "NE": lambda bounds, a, b: 1 - iszero(bounds, a - b),
}


def jax_division(bounds: Bounds, a: Size, b: Size) -> dict[Size, str]:
    """How `jnp.floor_divide` and `jnp.remainder` come out of the ops above, and what they equal."""

    def op(name: str, *args: Size) -> Size:
        return ORDERED[name](bounds, *args)

    select = RING["select"]
    quotient = op("divide", a, b)
    inexact = op("NE", op("sign", a), op("sign", b)) * op("NE", op("remainder", a, b), 0)
    divisor = select(op("EQ", b, 0), 1, b)
    rest = op("remainder", a, divisor)
    opposed = op("NE", op("LT", rest, 0), op("LT", divisor, 0)) * op("NE", rest, 0)
    return {
        select(inexact, quotient - 1, quotient): "floordiv",
        select(opposed, rest + divisor, rest): "mod",
    }
