"""Copies the NumPy arrays that a jaxpr closes over.

A jaxpr refers to such an array and does not own it. `ps.jit` reads the jaxpr again for each new
bucket, when the array may have changed, while numbers that Python derived from it have not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend import core

from polyshape.compiler.masking import LARGE_CONSTANT
from polyshape.lowering import compat
from polyshape.runtime.arrays.weights import on_device


def with_own_constants(jaxpr: Any, place: Callable[[Any], Any] = on_device) -> Any:
    """`jaxpr`, out of reach of later changes to any array. `place` copies the large ones."""
    copies: dict[int, Any] = {}

    def own(x: Any) -> Any:
        if id(x) not in copies:
            copies[id(x)] = copy(x)
        return copies[id(x)]

    def copy(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return place(x) if x.size >= LARGE_CONSTANT else x.copy()
        if isinstance(x, core.Literal) and isinstance(x.val, np.ndarray):
            return core.Literal(x.val.copy(), x.aval)
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            body, consts = compat.open_jaxpr(x)
            eqns = [
                eqn.replace(
                    invars=[*map(own, eqn.invars)],
                    params={name: inner(value) for name, value in eqn.params.items()},
                )
                for eqn in body.eqns
            ]
            return compat.rebuild_jaxpr(x, [*map(own, consts)], eqns, [*map(own, body.outvars)])
        return x

    def inner(parameter: Any) -> Any:
        if type(parameter) is tuple:
            return tuple(map(inner, parameter))
        return own(parameter) if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr) else parameter

    return own(jaxpr)
