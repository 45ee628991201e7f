"""Runs an op by its mask rule, in a lane for each example. That works for any op with a rule."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from polyshape.bucketing import arrays, survey
from polyshape.bucketing.extents import Extents
from polyshape.bucketing.interpreter import Interpreter
from polyshape.bucketing.operand import Operand
from polyshape.bucketing.rules.loops import NEED_REAL_DATA
from polyshape.lowering.types import Array, Equation
from polyshape.ragged.frame import Frame
from polyshape.ragged.values import Form, Value


def masked(extents: Extents, eqn: Equation, operands: Sequence[Operand]) -> list[Operand]:
    """The results of one equation under the mask transform."""
    env = {v: x for v, x in zip(eqn.invars, operands, strict=True) if isinstance(v, core.Var)}
    Interpreter(extents, {}).step(eqn, env)
    return [env[v] for v in eqn.outvars]


def needs_real_data(frame: Frame, eqn: Equation) -> bool:
    """Whether it must not run in an example that is not live, and some may not be."""
    return frame.live is not None and survey.runs_any(eqn, NEED_REAL_DATA - {"while"})


def in_lanes(frame: Frame, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    shapes = [frame.shape_of(v.aval) for v in eqn.outvars]
    in_turn = survey.runs_any(eqn, survey.CALLBACKS) or survey.differs_in_lanes(eqn)
    in_turn = in_turn or needs_real_data(frame, eqn)
    spread = [
        None if x.is_shared else x.data if x.form is Form.LANES else x.held(Form.LANES)
        for x in operands
    ]
    layouts: list[Any] = []

    def one(variables: dict[str, Array], given: Sequence[Array], live: Array) -> list[Array]:
        extents, wrapped = Extents(frame.capacities, frame.dims, variables, live), []
        for x, data in zip(operands, given, strict=True):
            wrapped.append(Operand(extents, x.data if data is None else data, x.shape, x.layout))
            wrapped[-1].is_mask = x.is_mask
        made = masked(extents, eqn, wrapped)
        layouts[:] = [result.layout for result in made]
        return [result.data for result in made]

    def if_live(lane: tuple[dict[str, Array], Sequence[Array], Array]) -> list[Array]:
        variables, given, live = lane
        if frame.live is None:
            return one(variables, given, None)
        types = zip(shapes, eqn.outvars, strict=True)
        blank = [arrays.zeros(frame.lanes_shape(shape)[1:], v.aval.dtype) for shape, v in types]
        results: list[Array] = lax.cond(live, lambda: one(variables, given, None), lambda: blank)
        return results

    results = None
    if not in_turn:
        with contextlib.suppress(NotImplementedError):  # JAX has no batching rule for some op.
            results = jax.vmap(one, axis_size=frame.examples)(frame.variables, spread, frame.live)
    if results is None:
        live = lax.full((frame.examples,), True) if frame.live is None else frame.live
        results = lax.map(if_live, (frame.variables, spread, live))
    found = zip(shapes, results, layouts, strict=True)
    return [Value(frame, shape, Form.LANES, data, layout) for shape, data, layout in found]
