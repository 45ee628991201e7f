"""`cond` and `scan` on a batch. Their bodies keep packed rows packed, and sums summed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from polyshape.bucketing import arrays
from polyshape.bucketing.rules.control import switch
from polyshape.lowering import compat
from polyshape.lowering.dims import Expr, Shape
from polyshape.lowering.types import Array, Equation, Jaxpr, Var
from polyshape.ragged.frame import Frame
from polyshape.ragged.values import Form, Value, chosen, ragged_axes, usual_form


class Runner(Protocol):
    """What is needed here of the `BatchInterpreter`."""

    has_sums: bool

    def run(self, frame: Frame, closed: Jaxpr, operands: Sequence[Value]) -> list[Value]: ...
    def is_per_example(self, frame: Frame, eqn: Equation) -> bool: ...


def _may_be_summed(runner: Runner, frame: Frame, v: Var) -> bool:
    """Such a result leaves a body both ways, and the way that nothing uses is dropped later."""
    is_static = not ragged_axes(frame.shape_of(v.aval))
    return runner.has_sums and is_static and arrays.is_differentiable(v.aval.dtype)


def _with_sum(frame: Frame, shape: Shape, form: Form, data: Array, total: Array) -> Value:
    made = Value(frame, shape, form, data)
    made.summing = None if total is None else lambda: total
    return made


def _sum_if_any(x: Value) -> Array:
    """A sum that has moved through a product is zero times that factor, if no example is live."""
    total = x.held(Form.SUMMED)
    return total if x.frame.live is None else arrays.where(x.frame.count() > 0, total, 0)


def cond(runner: Runner, frame: Frame, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    index, *given = operands
    branches = eqn.params["branches"]

    def run(jaxpr: Jaxpr, live: Array = None) -> list[Value]:
        inner = frame.within(live)
        return runner.run(inner, jaxpr, [x.within(inner) for x in given])

    if not index.is_shared:
        taken = arrays.clamped(index.held(Form.LANES), np.int32(len(branches) - 1))
        outcomes = [run(jaxpr, taken == i) for i, jaxpr in enumerate(branches)]
        return [_selected(frame, taken, each) for each in zip(*outcomes, strict=True)]

    def branch(jaxpr: Jaxpr) -> list[tuple[Array, Array]]:
        return [
            (
                x.held(usual_form(x.shape)),
                x.held(Form.SUMMED) if _may_be_summed(runner, frame, v) else None,
            )
            for x, v in zip(run(jaxpr), eqn.outvars, strict=True)
        ]

    found = switch(eqn.params, index.data, [functools.partial(branch, x) for x in branches])
    shapes = (frame.shape_of(v.aval) for v in eqn.outvars)
    return [
        _with_sum(frame, s, usual_form(s), *pair) for s, pair in zip(shapes, found, strict=True)
    ]


def _selected(frame: Frame, taken: Array, outcomes: Sequence[Value]) -> Value:
    """Each example's value from its own branch. Each branch sums the examples that took it."""
    made = outcomes[0].within(frame)
    for i, other in enumerate(outcomes[1:], 1):
        made = chosen(taken == i, other, made, frame)
    made.summing = lambda: functools.reduce(lax.add, map(_sum_if_any, outcomes))
    return made


def scan(runner: Runner, frame: Frame, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    """Over a ragged length it runs to the capacity, and an example is live until its own end."""
    params, body = eqn.params, eqn.params["jaxpr"]
    fixed, carried = compat.scan_counts(params, operands)
    consts, initial, xs = operands[:fixed], operands[fixed:][:carried], operands[fixed + carried :]
    length = frame.capacities.size(params["length"])
    is_ragged = isinstance(length, Expr)
    is_shared = (
        [False] * carried if is_ragged else _shared(runner, frame, body, operands, fixed, carried)
    )
    forms = [
        Form.SHARED if flag else usual_form(x.shape)
        for flag, x in zip(is_shared, initial, strict=True)
    ]
    may_sum = [_may_be_summed(runner, frame, v) for v in eqn.outvars]
    adds_up = [
        may_sum[i] and not is_shared[i] and _only_adds(body, fixed, i) for i in range(carried)
    ]
    sources = [Form.LANES if is_ragged else x.form for x in xs]
    ends: list[Form] = []

    def step(carry: Any, row: Any) -> Any:
        (state, totals), (i, slices) = carry, row
        going = i < frame.value(length) if is_ragged else None
        inner = frame.within(going)
        old = [Value(inner, x.shape, f, a) for x, f, a in zip(initial, forms, state, strict=True)]
        taken = [_zero(inner, x) if flag else x for flag, x in zip(adds_up, old, strict=True)]
        taken += [
            Value(inner, x.shape[1:], f, a) for x, f, a in zip(xs, sources, slices, strict=True)
        ]
        results = runner.run(inner, body, [*(x.within(inner) for x in consts), *taken])
        state, ys = [], results[carried:]
        for k, (before, new) in enumerate(zip(old, results, strict=False)):
            if adds_up[k]:
                totals = [*totals[:k], totals[k] + _sum_if_any(new), *totals[k + 1 :]]
                new = Value(inner, new.shape, Form.LANES, before.data + new.held(Form.LANES))
            state.append(
                (new if going is None else chosen(going, new, before, inner)).held(forms[k])
            )
        ends[:] = [Form.LANES if is_ragged else y.form for y in ys]
        made = zip(ys, ends, may_sum[carried:], strict=True)
        return (state, totals), [(y.held(f), _sum_if_any(y) if s else None) for y, f, s in made]

    state = [x.held(form) for x, form in zip(initial, forms, strict=True)]
    totals = [
        x.held(Form.SUMMED) if flag else None for x, flag in zip(initial, adds_up, strict=True)
    ]
    slices = [_steps_first(x.held(form), form) for x, form in zip(xs, sources, strict=True)]
    rows = lax.iota(np.int32, frame.capacity(length)), slices
    unroll = params["unroll"] if isinstance(params["unroll"], int) else 1
    (state, totals), ys = lax.scan(step, (state, totals), rows, None, params["reverse"], unroll)
    made = [*zip(forms, state, totals, strict=True)]
    made += [
        (form, _steps_first(y, form), total) for form, (y, total) in zip(ends, ys, strict=True)
    ]
    return [
        _with_sum(frame, frame.shape_of(v.aval), *each)
        for v, each in zip(eqn.outvars, made, strict=True)
    ]


def _steps_first(data: Array, form: Form) -> Array:
    """It also goes back."""
    return jnp.swapaxes(data, 0, 1) if form is Form.LANES else data


def _zero(frame: Frame, like: Value) -> Value:
    return Value(frame, like.shape, Form.SHARED, arrays.zeros(like.shape, like.dtype))


def _shared(
    runner: Runner, frame: Frame, body: Jaxpr, operands: Sequence[Value], fixed: int, carried: int
) -> list[bool]:
    """Which carries stay the same in all examples, as a counter does."""
    jaxpr, _ = compat.open_jaxpr(body)
    differing = {v for v, x in zip(jaxpr.invars, operands, strict=True) if not x.is_shared}

    def differs(atom: Var) -> bool:
        return isinstance(atom, core.Var) and atom in differing

    carry = [*zip(jaxpr.invars[fixed:][:carried], jaxpr.outvars, strict=False)]
    while True:
        for eqn in jaxpr.eqns:
            if any(map(differs, eqn.invars)) or runner.is_per_example(frame, eqn):
                differing.update(eqn.outvars)
        more = {old for old, new in carry if differs(new)} - differing
        if not more:
            return [not differs(old) for old, _ in carry]
        differing |= more


def _only_adds(body: Jaxpr, fixed: int, position: int) -> bool:
    """Whether the body does nothing with a carry but add to it, as with a weight's gradient."""
    jaxpr, _ = compat.open_jaxpr(body)
    v = jaxpr.invars[fixed + position]
    while True:
        users = [eqn for eqn in jaxpr.eqns for atom in eqn.invars if atom is v]
        places = [i for i, atom in enumerate(jaxpr.outvars) if atom is v]
        if not users:
            return places == [position]
        if places or len(users) > 1 or users[0].primitive.name != "add_any":
            return False
        (v,) = users[0].outvars
