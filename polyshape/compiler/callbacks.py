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
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from polyshape.bucketing import arrays, custom, survey
from polyshape.bucketing.rules import control
from polyshape.bucketing.site import RULES
from polyshape.compiler.job import Job
from polyshape.frontend import frames
from polyshape.frontend.replay import bind
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.ir.checks import Check, Raiser
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion

# The code before any check can have been reached.
_CLEAR = np.int32(0)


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


def _find(jaxpr: Any, callbacks: frozenset[str], seen: set[int]) -> list[Any]:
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
    rewriter = _Rewriter(_kept(strip_debug))

    def checked(*args: Any) -> list[Any]:
        code, results = rewriter.run(trace.jaxpr, (), _CLEAR, args)
        return [*results, code] if rewriter.checks else results

    with resumed(trace):
        jaxpr = compat.plain_jaxpr(jax.jit(checked).trace(*trace.jaxpr.in_avals))
    return dataclasses.replace(trace, jaxpr=jaxpr, checks=tuple(rewriter.checks), original=trace)


def _kept(strip_debug: bool) -> frozenset[str]:
    return frozenset(survey.CALLBACKS) - frozenset(survey.DEBUG_EFFECTS if strip_debug else ())


def _is_branching(eqn: Any) -> bool:
    return eqn.primitive.name == "cond" and eqn.params.get("branches_platforms") is None


def _checks_of(eqn: Any, around: Sequence[Any]) -> tuple[Check, ...]:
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


def _typed(values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
    """With the weak types that they had in the trace."""
    return [
        compat.with_weak_type(x, v.aval.weak_type) if hasattr(v.aval, "weak_type") else x
        for x, v in zip(values, atoms, strict=True)
    ]


class _Rewriter:
    """Runs jaxprs under a JAX trace.

    Its methods take `around`, the equations that they are inside of, innermost first, and the code
    so far. They return the new code and the results.
    """

    def __init__(self, callbacks: frozenset[str]) -> None:
        self.checks: list[Check] = []
        self._callbacks = callbacks
        self._starts: dict[tuple[Check, ...], int] = {}
        self._with_callbacks = survey.Survey(frozenset(), callbacks)
        self._with_loops = survey.Survey(frozenset(), frozenset({"while"}))

    def run(
        self, closed: Any, around: Sequence[Any], code: Any, args: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        jaxpr, consts = compat.open_jaxpr(closed)
        # `jax.jit` drops a pure callback whose result is not used, and so never raises there.
        live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        used = {x for eqn in live.eqns for x in eqn.invars if isinstance(x, core.Var)}
        used |= {x for x in live.outvars if isinstance(x, core.Var)}
        env = dict(zip(jaxpr.constvars, consts, strict=True))
        env |= zip(jaxpr.invars, _typed(args, jaxpr.invars), strict=True)

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else env[atom]

        for eqn in live.eqns:
            if eqn.primitive.name == "while":
                eqn = _without_dead_carry(eqn, [v in used for v in eqn.outvars])
            operands = [*map(read, eqn.invars)]
            stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
            traceback = next((e.source_info.traceback for e in (eqn, *around) if _is_own(e)), None)
            with source_info_util.user_context(traceback, name_stack=stack), eqn.ctx.manager:
                if eqn.primitive.name in self._callbacks and any(map(_is_branching, around)):
                    blank = [arrays.zeros(v.aval.shape, v.aval.dtype) for v in jaxpr.outvars]
                    number = self._number(_checks_of(eqn, around), operands)
                    return lax.select(code == 0, number, code), _typed(blank, jaxpr.outvars)
                code, results = self._step(eqn, (eqn, *around), code, operands)
                env |= zip(eqn.outvars, _typed(results, eqn.outvars), strict=True)
        return code, _typed([*map(read, jaxpr.outvars)], jaxpr.outvars)

    def _number(self, checks: tuple[Check, ...], operands: Sequence[Any]) -> Any:
        if checks not in self._starts:
            self._starts[checks] = len(self.checks) + 1
            self.checks += checks
        start = np.int32(self._starts[checks])
        if len(checks) == 1:
            return start
        return start + jnp.asarray(operands[0], np.int32) % np.int32(len(checks))

    def _step(self, eqn: Any, around: Sequence[Any], code: Any, operands: Sequence[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        # What follows a failed check gets zeros, on which a loop might never end. So it needs the
        # code too.
        has_loop = code is not _CLEAR and (name == "while" or self._with_loops.uses(eqn).marked)
        if (has_loop or self._with_callbacks.uses(eqn).marked) and not custom.rule_for(eqn):
            if name == "cond":
                return self._cond(params, around, code, operands)
            if name == "while":
                return self._while(params, around, code, operands)
            if name == "scan":
                return self._scan(params, around, code, operands)
            if (call := _as_call(eqn, operands)) is not None:
                return self.run(call[0], around, code, call[1])
        return code, bind(eqn, operands, params)

    def _cond(self, params: Any, around: Sequence[Any], code: Any, operands: Sequence[Any]) -> Any:
        branches = [functools.partial(self.run, jaxpr, around) for jaxpr in params["branches"]]
        platforms = params.get("branches_platforms")
        if platforms is None:
            return lax.switch(operands[0], branches, code, operands[1:])
        pairs = zip(platforms, branches, strict=True)
        by_platform = {name: fn for names, fn in pairs for name in names or ["default"]}
        return lax.platform_dependent(code, operands[1:], **by_platform)

    def _while(self, params: Any, around: Sequence[Any], code: Any, operands: Sequence[Any]) -> Any:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def state_at(code: Any, carry: list[Any]) -> tuple[Any, Any, list[Any]]:
            code, (going,) = self.run(
                params["cond_jaxpr"], around, code, [*operands[:first], *carry]
            )
            return code, going, carry

        def step(state: tuple[Any, Any, list[Any]]) -> tuple[Any, Any, list[Any]]:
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

    def _scan(self, params: Any, around: Sequence[Any], code: Any, operands: Sequence[Any]) -> Any:
        fixed, carried = compat.scan_counts(params, operands)

        def step(state: tuple[Any, list[Any]], row: list[Any]) -> Any:
            args = [*operands[:fixed], *state[1], *row]
            code, results = self.run(params["jaxpr"], around, state[0], args)
            return (code, results[:carried]), results[carried:]

        initial, xs = list(operands[fixed : fixed + carried]), list(operands[fixed + carried :])
        options = (params[key] for key in ("length", "reverse", "unroll"))
        (code, carry), ys = lax.scan(step, (code, initial), xs, *options)
        return code, [*carry, *ys]


def _is_own(eqn: Any) -> bool:
    """Whether it has a line outside JAX. If not, new ops are attributed to its caller's."""
    return next(compat.user_frames(eqn.source_info.traceback), None) is not None


def _without_dead_carry(eqn: Any, used: Sequence[bool]) -> Any:
    """A `while` that hands on unchanged what nothing needs. JAX leaves that to XLA."""

    def needed(closed: Any, outputs: Sequence[bool], kept: Sequence[bool]) -> list[bool]:
        _, inputs = partial_eval.dce_jaxpr(compat.open_jaxpr(closed)[0], outputs)
        return [a or b for a, b in zip(kept, inputs[len(inputs) - len(kept) :], strict=True)]

    body = eqn.params["body_jaxpr"]
    live = needed(eqn.params["cond_jaxpr"], [True], used)
    while (more := needed(body, live, live)) != live:
        live = more
    jaxpr, consts = compat.open_jaxpr(body)
    carry = zip(jaxpr.invars[eqn.params["body_nconsts"] :], jaxpr.outvars, live, strict=True)
    results = [new if is_live else old for old, new, is_live in carry]
    pruned = compat.rebuild_jaxpr(body, consts, jaxpr.eqns, results)
    return eqn.replace(params=eqn.params | {"body_jaxpr": pruned})


def _as_call(eqn: Any, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """The jaxpr that an equation only calls, and its arguments. Derivatives are taken by now."""
    name, params = eqn.primitive.name, eqn.params
    if name == "linear_call":
        return params["callee"], operands
    if name == "custom_linear_solve":
        counts = params["const_lengths"]
        own = operands[counts.matvec + counts.vecmat :][: counts.solve]
        return params["jaxprs"].solve, [*own, *operands[sum(counts) :]]
    if name == "remat2":
        is_fenced = params["differentiated"] and params["prevent_cse"]
        return params["jaxpr"], lax.optimization_barrier(operands) if is_fenced else operands
    if name in RULES and RULES[name].fn in (control.call, control.jit):
        return survey.subjaxprs(eqn)[0], operands
    return None
