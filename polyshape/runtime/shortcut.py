"""The commonest call, NumPy arrays by position in a shape seen before, with all decided in advance.

Each Python function on the way costs a twentieth of a tiny call, so there is only one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from polyshape.bucketing import host
from polyshape.inputs.matching import Match
from polyshape.lowering import compat
from polyshape.runtime.engine import Engine
from polyshape.runtime.routing import Route

# From the weights and the arguments to the results, or `DECLINED`.
Shortcut: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]
DECLINED = object()


def shortcut(
    engine: Engine, route: Route, match: Match, constants: Sequence[Any], example: Sequence[Any]
) -> Shortcut | None:
    """Does what `Plan.run` does, for arguments with the shapes of `example`, or declines."""
    plan = route.plan
    if plan is None or plan.corners is None or engine.bundle.vouched.dims:
        return None
    if sorted(match.arrays) != list(range(len(example))):  # One is a static argument.
        return None
    specs = engine.bundle.signature.arrays.values()
    kinds = [
        (i, x.dtype, None if x.shape == target else target, host.corner(x.shape), spec.dtype)
        for i, target, spec in zip(match.arrays, plan.targets, specs, strict=True)
        for x in [example[i]]
    ]
    leading = (*plan.leading, *constants)
    key, real, padded, corners = plan.key, plan.real, plan.padded, plan.corners
    hit, unflatten = engine.executables.hit, route.variant.result.unflatten
    x64, x64_mode, is_debugging = engine.bundle.x64, compat.x64_mode, compat.is_debugging
    single = route.variant.result.root.kind == "array"

    def call(params: Sequence[Any], args: Sequence[Any]) -> Any:
        arrays = [*leading, *params]
        for i, dtype, target, at, canonical in kinds:
            x = args[i]
            if x.dtype is not dtype and x.dtype != dtype:
                return DECLINED
            if target is not None:
                buffer = host.blank(target, canonical)
                buffer[at] = x
                x = buffer
            arrays.append(x)
        if x64_mode.value != x64 or is_debugging() or not (found := hit(key, real, padded)):
            return DECLINED
        route.calls += 1
        outputs = found.call(*arrays)
        if single:
            return np.asarray(outputs[0])[corners[0]].copy()
        cropped = [np.asarray(y)[at].copy() for y, at in zip(outputs, corners)]  # noqa: B905
        return unflatten(cropped, match.donors)

    return call
