"""Ops whose result has its operands' shape, and the folding of those on integers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.program import Ramp, Value
from polyshape.lowering.rules.integers import LIMITS, LOGICAL, ORDERED, RING, fits, foldable
from polyshape.lowering.site import OpSite, rule

ELEMENTWISE = """
    abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide
    exponential exponential_minus_one floor imag is_finite log log_plus_one logistic maximum
    minimum multiply negate not or popcnt power real reduce_precision remainder round_nearest_afz
    round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign
    sine sqrt subtract tan tanh xor uniform_quantize uniform_dequantize map exp2 log2 fma
""".split()
# Serialisation turns most CHLO ops into composites; modules built by hand may hold them as is.
CHLO_ELEMENTWISE = """
    acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf
    is_neg_inf is_pos_inf lgamma next_after polygamma sinh square tan zeta
""".split()


def common_shape(operands: Sequence[Value]) -> Shape:
    """The shape that the operands share. Scalars (`select`, `clamp`) are passed over."""
    shapes = [x.dims for x in operands if x.dims]
    if not shapes or all(shape == shapes[0] for shape in shapes):
        return shapes[0] if shapes else ()
    return tuple(
        next((d for d in axis if isinstance(d, int)), axis[0]) for axis in zip(*shapes, strict=True)
    )


@rule(*ELEMENTWISE, *(f"chlo.{name}" for name in CHLO_ELEMENTWISE))
def elementwise(site: OpSite, *operands: Value) -> list[Value]:
    name = site.name.removeprefix("stablehlo.")
    shapes = [common_shape(operands)]
    if name == "convert" and site.results(shapes)[0].element == operands[0].element:
        return [operands[0]]  # Only a cast between a static and a dynamic type.
    (result,) = site.emit(shapes)
    if result.element not in LIMITS:
        return [result]
    if all(x.known is not None for x in operands) and foldable(result):
        fn = _scalar_function(site, name, operands, result)
        if fn is not None:
            folded = np.frompyfunc(fn, len(operands), 1)(*(x.known for x in operands))
            result.known = np.array(folded, object)
    if result.element != "i1":
        result.ramps = _combine_ramps(name, operands, result)
    return [result]


def _scalar_function(
    site: OpSite, name: str, operands: Sequence[Value], result: Value
) -> Callable[..., Size] | None:
    bounds = site.lifter.bounds
    if name != "compare" and operands[-1].element == "i1" == result.element:
        return LOGICAL.get(name)
    if name in RING:
        return RING[name]
    if name == "compare":
        name = stablehlo.ComparisonDirectionAttr(site.attribute("comparison_direction")).value
    elif name not in ORDERED and name != "convert":
        return None
    columns = [site.sizes(x, "operand") for x in operands]
    # By zero, the result is left to the implementation.
    divisors = columns[1] if name in ("divide", "remainder") else ()
    if not site.lifter.assume(*(bounds.max(d, -d) - 1 for d in divisors)):
        return None
    if not all(fits(site, x.element, *column) for x, column in zip(operands, columns, strict=True)):
        return None
    if name == "convert":
        return (lambda a: ORDERED["NE"](bounds, a, 0)) if result.element == "i1" else (lambda a: a)
    return functools.partial(ORDERED[name], bounds)


def ramp_of(value: Value) -> Ramp | None:
    """The single ramp that gives all of `value`'s elements, if there is one."""
    if value.known is not None and value.known.size == 1:
        return Ramp(value.known.item(), (0,) * len(value.dims))
    return value.ramps[0] if value.ramps and len(value.ramps) == 1 else None


def _combine_ramps(name: str, operands: Sequence[Value], result: Value) -> tuple[Ramp] | None:
    if not result.dims or name not in ("add", "subtract", "multiply", "convert"):
        return None
    ramps = [ramp for x in operands if (ramp := ramp_of(x)) is not None]
    if len(ramps) < len(operands):
        return None
    if name == "convert":  # Narrowing commutes with wrapping around; widening does not.
        return (ramps[0],) if result.element == "i32" else None
    a, b = ramps
    if name != "multiply":
        return (Ramp(RING[name](a.start, b.start), tuple(map(RING[name], a.steps, b.steps))),)
    for scale, other in ((a, b), (b, a)):
        if all(step == 0 for step in scale.steps):
            return (Ramp(scale.start * other.start, tuple(scale.start * s for s in other.steps)),)
    return None
