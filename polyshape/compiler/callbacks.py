"""Callbacks in an export: those in a branch become checks, and any other stops it.

A trace is run again with a code (see `ir/checks.py`) as an ordinary value, which goes through its
branches and loops and is its last result. So the passes need no rule for it: padding reaches it no
more than any other result, and under `vmap` each lane has its own.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from polyshape.bucketing import arrays, custom, survey
from polyshape.bucketing.rules.control import switch
from polyshape.compiler.job import Job
from polyshape.frontend import frames, replay
from polyshape.frontend.replay import Parameters
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.ir.checks import Check, Raiser
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

# The code before any check can have been reached.
_CLEAR = np.int32(0)
# The code after some ops, and their results.
Coded: TypeAlias = tuple[Array, list[Array]]
# The equations that one is inside of, innermost first.
Around: TypeAlias = Sequence[Equation]


def refuse_callbacks(job: Job, variant: Variant) -> Variant:
    """The pass that stops at a callback which `with_checks` has left."""
    eqns = _find(job.trace.jaxpr, _kept(job.options.strip_debug), set())
    if not eqns:
        return variant
    name, fixes = eqns[0].primitive.name, [Suggestion("use ps.jit, which runs callbacks.")]
    if name in survey.DEBUG_EFFECTS:
        strip = "leave debug callbacks out with strip_debug=True."
        fixes.insert(0, Suggestion(strip, {"strip_debug": True}))
    if any(map(_is_branching, eqns)):
        fixes.append(Suggestion("move the branch out of the shard_map or the kernel around it."))
    else:
        branch = "if it only reports an error, put it in a lax.cond that vmap does not batch."
        fixes.append(Suggestion(branch))
    raise ExportError(
        f"{name} calls back into Python, which cannot be saved.",
        *fixes,
        location=frames.equation_location(*eqns),
    )


def _find(jaxpr: Jaxpr, callbacks: frozenset[str], seen: set[int]) -> list[Equation]:
    """The first callback and the equations around it, innermost first. Empty if there is none."""
    seen.add(id(jaxpr))
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in callbacks:
            return [eqn]
        for inner in survey.subjaxprs(eqn):
            if id(inner) not in seen and (found := _find(inner, callbacks, seen)):
                return [*found, eqn]
    return []


def with_checks(trace: Trace, strip_debug: bool) -> Trace:
    """The trace with a check for each callback in a branch; itself, if it has no callback."""
    if not _find(trace.jaxpr, _kept(strip_debug), set()):
        return trace
    coder = _Coder(_kept(strip_debug))

    def checked(*args: Array) -> list[Array]:
        code, results = coder.run(trace.jaxpr, (), _CLEAR, args)
        return [*results, code] if coder.checks else results

    with resumed(trace):
        jaxpr = compat.plain_jaxpr(jax.jit(checked).trace(*trace.jaxpr.in_avals))
    return dataclasses.replace(trace, jaxpr=jaxpr, checks=tuple(coder.checks), original=trace)


def _kept(strip_debug: bool) -> frozenset[str]:
    return frozenset(survey.CALLBACKS) - frozenset(survey.DEBUG_EFFECTS if strip_debug else ())


def _is_branching(eqn: Equation) -> bool:
    return eqn.primitive.name == "cond" and eqn.params.get("branches_platforms") is None


def _checks_of(eqn: Equation, around: Around) -> tuple[Check, ...]:
    """The errors that a callback stands for. Of several, its first operand is the position."""
    fn = getattr(eqn.params.get("callback"), "callback_func", None)
    if isinstance(fn, Raiser):
        return fn.checks
    reasons = [
        f"The call took a branch with a {eqn.primitive.name}, which calls back into Python. "
        "An exported model cannot run it; ps.jit can."
    ]
    if inspect.isfunction(fn) and (fn.__module__, fn.__name__) == ("equinox._errors", "raises"):
        messages = inspect.getclosurevars(fn).nonlocals.get("msgs", ())
        reasons = [f"A check in the function failed: {text}" for text in messages] or reasons
    location = frames.equation_location(eqn, *around, skipping="equinox")
    return tuple(Check(r.encode(errors="backslashreplace").decode(), location) for r in reasons)


def _typed(values: Sequence[Array], atoms: Sequence[Var]) -> list[Array]:
    """With the weak types that they had in the trace."""
    return [
        compat.with_weak_type(x, v.aval.weak_type) if hasattr(v.aval, "weak_type") else x
        for x, v in zip(values, atoms, strict=True)
    ]


class _Coder:
    """Runs jaxprs under a JAX trace. Its methods take the code so far."""

    def __init__(self, callbacks: frozenset[str]) -> None:
        self.checks: list[Check] = []
        self._callbacks = callbacks
        self._starts: dict[tuple[Check, ...], int] = {}
        self._with_callbacks = survey.Survey(frozenset(), callbacks)
        self._with_loops = survey.Survey(frozenset(), frozenset({"while"}))

    def run(self, closed: Jaxpr, around: Around, code: Array, args: Sequence[Array]) -> Coded:
        jaxpr, _ = compat.open_jaxpr(closed)
        has_failed = False

        def step(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
            nonlocal code, has_failed
            if has_failed:
                return [None] * len(eqn.outvars)
            traceback = next((e.source_info.traceback for e in (eqn, *around) if _is_own(e)), None)
            with source_info_util.user_context(traceback):
                if eqn.primitive.name in self._callbacks and any(map(_is_branching, around)):
                    number = self._number(_checks_of(eqn, around), operands)
                    code, has_failed = lax.select(code == 0, number, code), True
                    return [None] * len(eqn.outvars)
                code, results = self._step(eqn, (eqn, *around), code, operands)
                return _typed(results, eqn.outvars)

        results = replay.evaluate(_live(closed), _typed(args, jaxpr.invars), step)
        if has_failed:
            results = [arrays.zeros(v.aval.shape, v.aval.dtype) for v in jaxpr.outvars]
        return code, _typed(results, jaxpr.outvars)

    def _number(self, checks: tuple[Check, ...], operands: Sequence[Array]) -> Array:
        if checks not in self._starts:
            self._starts[checks] = len(self.checks) + 1
            self.checks += checks
        start = np.int32(self._starts[checks])
        if len(checks) == 1:
            return start
        return start + jnp.asarray(operands[0], np.int32) % np.int32(len(checks))

    def _step(self, eqn: Equation, around: Around, code: Array, operands: Sequence[Array]) -> Coded:
        name, params = eqn.primitive.name, eqn.params
        # What follows a failed check gets zeros, on which a loop might never end. So it needs the
        # code too.
        has_loop = code is not _CLEAR and (name == "while" or self._with_loops.uses(eqn).marked)
        if (has_loop or self._with_callbacks.uses(eqn).marked) and not custom.rule_for(eqn):
            if name == "cond":
                branches = [functools.partial(self.run, x, around) for x in params["branches"]]
                code, results = switch(params, operands[0], branches, code, operands[1:])
                return code, results
            if name == "while":
                return self._while(params, around, code, operands)
            if name == "scan":
                body = functools.partial(self.run, params["jaxpr"], around)
                return replay.scan(params, operands, body, code)
            if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
                operands = lax.optimization_barrier(operands)
            if name in replay.CALLS:
                jaxpr, args = replay.called(eqn, operands)
                return self.run(jaxpr, around, code, args)
        return code, [*replay.bind(eqn, operands, params)]

    def _while(
        self, params: Parameters, around: Around, code: Array, operands: Sequence[Array]
    ) -> Coded:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def state_at(code: Array, carry: list[Array]) -> tuple[Array, Array, list[Array]]:
            args = [*operands[:first], *carry]
            code, (going,) = self.run(params["cond_jaxpr"], around, code, args)
            return code, going, carry

        def step(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
            code, going, carry = state
            args = [*operands[first:second], *carry]
            code, after = self.run(params["body_jaxpr"], around, code, args)
            if going.ndim:  # Under `vmap` there is a predicate per lane.
                after = [
                    lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
                    for new, old in zip(after, carry, strict=True)
                ]
            return state_at(code, after)

        initial = state_at(code, list(operands[second:]))
        code, _, carry = lax.while_loop(lambda s: (s[0] == 0) & s[1].any(), step, initial)
        return code, carry


def _is_own(eqn: Equation) -> bool:
    """Whether it has a line outside JAX. If not, new ops are attributed to its caller's."""
    return next(compat.user_frames(eqn.source_info.traceback), None) is not None


def _live(closed: Jaxpr) -> Jaxpr:
    """`jax.jit` drops a pure callback whose result is not used, and so never raises there."""
    jaxpr, consts = compat.open_jaxpr(closed)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    used = {x for eqn in live.eqns for x in eqn.invars if isinstance(x, core.Var)}
    used |= {x for x in live.outvars if isinstance(x, core.Var)}
    eqns = [_without_dead_carry(e, used) if e.primitive.name == "while" else e for e in live.eqns]
    return compat.rebuild_jaxpr(closed, consts, eqns, jaxpr.outvars)


def _without_dead_carry(eqn: Equation, used: set[Var]) -> Equation:
    """A `while` that hands on unchanged what nothing needs. JAX leaves that to XLA."""

    def needed(closed: Jaxpr, outputs: Sequence[bool], kept: Sequence[bool]) -> list[bool]:
        _, inputs = partial_eval.dce_jaxpr(compat.open_jaxpr(closed)[0], outputs)
        return [a or b for a, b in zip(kept, inputs[len(inputs) - len(kept) :], strict=True)]

    body = eqn.params["body_jaxpr"]
    live = needed(eqn.params["cond_jaxpr"], [True], [v in used for v in eqn.outvars])
    while (more := needed(body, live, live)) != live:
        live = more
    jaxpr, consts = compat.open_jaxpr(body)
    carry = zip(jaxpr.invars[eqn.params["body_nconsts"] :], jaxpr.outvars, live, strict=True)
    results = [new if is_live else old for old, new, is_live in carry]
    pruned = compat.rebuild_jaxpr(body, consts, jaxpr.eqns, results)
    return eqn.replace(params=eqn.params | {"body_jaxpr": pruned})
