"""Finds narrow weights behind the ops that widen, shift and scale them.

    w = (q.astype(float32) - zero) * scale

A product with `w` reads `q`, and takes those steps in registers. Unless something else uses `w`, it
is never made.
"""

from __future__ import annotations

import jax.numpy as jnp

from polyshape.kernels.grouping import programs, view_rules
from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.views import Decoded, StridedView
from polyshape.lowering.types import DType, Equation, Var

# As in native/plan.h.
_MAX_STEPS = 8
# For each op, the sides on which the weights may stand.
_SIDES = {"mul": (0, 1), "add": (0, 1), "sub": (0,), "div": (0,)}
# Sums of bytes in these types never wrap around, so they are the same in floats.
_INTEGERS = (jnp.int16, jnp.int32)
_MAX_ZERO_POINT = 256


def decoded_results(facts: ArrayFacts, eqn: Equation) -> dict[Var, Decoded]:
    name = eqn.primitive.name
    if name == "convert_element_type":
        found = [_converted(facts, eqn)]
    elif name in _SIDES:
        found = [next(filter(None, (_after_step(facts, eqn, i) for i in _SIDES[name])), None)]
    elif (rule := view_rules.RULES.get(name)) and (source := facts.decoded.get(eqn.invars[0])):
        found = [
            source.viewed(lambda view, i=i: rule(facts, eqn, view)[i])  # type: ignore[misc]
            for i in range(len(eqn.outvars))
        ]
    else:
        return {}
    pairs = zip(eqn.outvars, found, strict=True)
    return {var: x for var, x in pairs if x and 0 < len(x.steps) <= _MAX_STEPS}


def _weights(facts: ArrayFacts, atom: Var) -> Decoded | None:
    found = facts.as_weights(atom)
    base = found.view.base
    is_weight = facts.is_given(base) and base.aval.ndim > 1 and not found.view.repeats
    return found if is_weight and base.aval.dtype in (*programs.FLOATS, *programs.BYTES) else None


def _rounded(x: Decoded, dtype: DType) -> Decoded:
    op = programs.rounding(dtype)
    return x._replace(steps=(*x.steps, (op, None))) if op else x


def _converted(facts: ArrayFacts, eqn: Equation) -> Decoded | None:
    (atom,), dtype = eqn.invars, eqn.outvars[0].aval.dtype
    source = _weights(facts, atom)
    if source is None or dtype not in programs.FLOATS or eqn.outvars[0] in facts.views:
        return facts.decoded.get(atom) if programs.widens(atom.aval.dtype, dtype) else None
    return source if programs.widens(atom.aval.dtype, dtype) else _rounded(source, dtype)


def _after_step(facts: ArrayFacts, eqn: Equation, side: int) -> Decoded | None:
    (result,), name = eqn.outvars, eqn.primitive.name
    source, other = _weights(facts, eqn.invars[side]), eqn.invars[1 - side]
    if source is None or facts.shape(eqn.invars[side]) != facts.shape(result):
        return None
    view = facts.broadcast_view(other, result)
    is_narrow = source.steps or source.view.base.aval.dtype != jnp.float32
    if not is_narrow or not view.repeats:
        return None
    is_shift = name in ("add", "sub") and not source.steps and _is_byte(facts, view)
    if result.aval.dtype in programs.FLOATS or (result.aval.dtype in _INTEGERS and is_shift):
        return _rounded(source._replace(steps=(*source.steps, (name, view))), result.aval.dtype)
    return None


def _is_byte(facts: ArrayFacts, view: StridedView) -> bool:
    if (value := facts.literal(view.base)) is not None:
        return value.dtype == jnp.int32 and abs(int(value)) <= _MAX_ZERO_POINT
    return view.base.aval.dtype in programs.BYTES
