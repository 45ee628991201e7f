"""Pairs of ops that XLA rewrites in a way that changes where NaN and infinities arise.

Under `jax.jit`, `log(exp(x))` may be `x`, even where `exp` overflows. Which rewrites apply depends
on XLA's version, so both ops of such a pair stay with XLA. One pair is too common for that:
`x * mask`, which XLA turns into a `select`. The kernel does the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from polyshape.bucketing.survey import Hole

_POWERS = ("square", "integer_pow", "pow")
CONSUMERS = (*_POWERS, "log", "div", "mul", "sqrt")
# An op's neutral value, and the sides on which it is one.
_NEUTRAL = {"mul": (1, (0, 1)), "div": (1, (1,)), "add": (0, (0, 1)), "sub": (0, (1,))}


def is_mask(eqn: Any) -> bool:
    """Whether it makes floats of truth values."""
    return _name(eqn) == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_


def unchanged_operand(eqn: Any) -> int | None:
    """Which operand `x * 1`, `x + 0` and the like hand on. XLA drops them before all else."""
    neutral, sides = _NEUTRAL.get(eqn.primitive.name, (0, ()))
    for side in sides:
        other, kept, result = eqn.invars[side], eqn.invars[1 - side].aval, eqn.outvars[0].aval
        if isinstance(other, core.Literal) and not isinstance(other.val, Hole):
            is_alike = kept == result and result.dtype == np.float32
            if is_alike and np.ndim(other.val) == 0 and other.val == neutral:
                return 1 - side
    return None


def is_rewritten(eqn: Any, makers: Sequence[Any], follows_rewrite: bool) -> bool:
    """Whether one of `CONSUMERS` must stay with XLA, and its makers too.

    Args:
        makers: For each operand, the op that computes it; None if it is broadcast or given.
        follows_rewrite: Whether one of them is itself rewritten, which may lead to more.
    """
    name, names = eqn.primitive.name, [*map(_name, makers)]
    are_exps = [each in ("exp", "exp2") for each in names]
    if name in _POWERS:
        return follows_rewrite or are_exps[0]
    if name == "log":
        return follows_rewrite or are_exps[0] or names[0] in ("pow", "sqrt", "rsqrt")
    if name == "div":
        return follows_rewrite or are_exps[1] or names[1] == "pow"
    if name == "mul":
        return follows_rewrite or all(are_exps)
    if names[0] == "mul":
        return follows_rewrite or makers[0].invars[0] is makers[0].invars[1]
    return follows_rewrite or names[0] in _POWERS


def _name(eqn: Any) -> str | None:
    return None if eqn is None else eqn.primitive.name
