"""Pairs of ops that XLA rewrites in a way that changes where NaN and infinities arise.

Under `jax.jit`, `log(exp(x))` may be `x`, even where `exp` overflows. Which rewrites apply depends
on XLA's version, so both ops of such a pair stay with XLA. One pair is too common for that:
`x * mask`, which XLA turns into a `select`. The kernel does the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend import core

from polyshape.bucketing.survey import Hole
from polyshape.kernels.grouping.programs import FLOATS
from polyshape.lowering.types import Equation, Var

_POWERS = ("square", "integer_pow", "pow")
CONSUMERS = (*_POWERS, "log", "div", "mul", "sqrt", "add", "add_any")
# XLA multiplies by the reciprocal of a constant divisor. That of a larger one than this is 0.
_MAX_DIVISOR = 2.0**126
# An op's neutral value, and the sides on which it is one.
_NEUTRAL = {"mul": (1, (0, 1)), "div": (1, (1,)), "add": (0, (0, 1)), "sub": (0, (1,))}


def unchanged_operand(eqn: Equation, atoms: Sequence[Var]) -> int | None:
    """Which operand `x * 1`, `x + 0` and the like hand on. XLA drops them before all else.

    `atoms` stand for the operands, with literals where a caller passed some.
    """
    neutral, sides = _NEUTRAL.get(eqn.primitive.name, (0, ()))
    for side in sides:
        if _number(atoms[side]) == neutral and eqn.invars[1 - side].aval == eqn.outvars[0].aval:
            return 1 - side
    return None


def is_rewritten(eqn: Equation, makers: Sequence[Equation], follows_rewrite: bool) -> bool:
    """Whether one of `CONSUMERS` must stay with XLA, and its makers too.

    Args:
        makers: For each operand, the op that computes it; None if it is broadcast or given.
        follows_rewrite: Whether one of them is itself rewritten, which may lead to more.
    """
    name, names = eqn.primitive.name, [*map(_name, makers)]
    are_exps = [each in ("exp", "exp2") for each in names]
    if name in ("add", "add_any"):  # `a * 0.5 + b * 0.5` becomes `(a + b) * 0.5`.
        first, second = map(_factor, makers)
        return first is not None and first == second and abs(math.frexp(first)[0]) == 0.5
    if name in _POWERS:
        return follows_rewrite or are_exps[0]
    if name == "log":
        return follows_rewrite or are_exps[0] or names[0] in ("pow", "sqrt", "rsqrt")
    if name == "div":
        is_huge = abs(_number(eqn.invars[1]) or 0) > _MAX_DIVISOR
        return follows_rewrite or are_exps[1] or names[1] == "pow" or is_huge
    if name == "mul":
        return follows_rewrite or all(are_exps)
    if names[0] == "mul":
        return follows_rewrite or makers[0].invars[0] is makers[0].invars[1]
    return follows_rewrite or names[0] in _POWERS


def _number(atom: Var) -> float | None:
    """The value of a literal that is a float."""
    is_known = not isinstance(atom, core.Var) and not isinstance(atom.val, Hole)
    is_number = is_known and atom.aval.dtype in FLOATS and not atom.aval.shape
    return float(atom.val) if is_number else None


def _factor(eqn: Equation) -> float | None:
    """The constant by which an op multiplies."""
    return (_number(eqn.invars[0]) or _number(eqn.invars[1])) if _name(eqn) == "mul" else None


def _name(eqn: Equation) -> str | None:
    return None if eqn is None else eqn.primitive.name
