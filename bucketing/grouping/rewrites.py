"""Pairs of ops that XLA rewrites in a way that changes where NaN and infinities arise.

Under `jax.jit`, `log(exp(x))` may be `x`, even where `exp` overflows. Which rewrites apply depends
on XLA's version, so both ops of such a pair stay with XLA. One pair is too common for that:
`x * mask`, which XLA turns into a `select`. The kernel does the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np


def is_mask(eqn: Any) -> bool:
    """Whether it makes floats of truth values."""
    return _name(eqn) == "convert_element_type" and eqn.invars[0].aval.dtype == np.bool_


def is_rewritten(eqn: Any, makers: Sequence[Any]) -> bool:
    """`makers` has, for each operand, the op that computes it; None if it is broadcast or given."""
    name, names = eqn.primitive.name, [*map(_name, makers)]
    if name == "log":
        return names[0] in ("exp", "pow", "sqrt", "rsqrt")
    if name == "div":
        return names[1] in ("exp", "pow")
    if name == "mul":
        return names == ["exp", "exp"]
    if name == "sqrt" and names[0] == "mul":
        return makers[0].invars[0] is makers[0].invars[1]
    return name == "sqrt" and names[0] in ("square", "integer_pow")


def _name(eqn: Any) -> str | None:
    return None if eqn is None else eqn.primitive.name
