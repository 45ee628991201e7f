"""Has a trace report what only its run can tell: which check has failed, and its counts.

The trace is run again with a `Report` as an ordinary value, which goes through its branches and
loops and follows its results. So the passes need no rule for it: padding reaches it no more than
any other result, and under `vmap` each lane has its own.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from polyshape.bucketing import arrays, custom, survey
from polyshape.bucketing.extents import from_jax, holds, to_jax
from polyshape.bucketing.rules.computed import UNBOUNDED, defined
from polyshape.bucketing.rules.control import switch
from polyshape.frontend import frames, replay
from polyshape.frontend.liveness import live_part
from polyshape.frontend.replay import Parameters
from polyshape.frontend.symbolic.scoping import scoped
from polyshape.frontend.symbolic.tracing import resumed
from polyshape.ir.checks import STOPPED, Check, Raiser
from polyshape.ir.trace import Trace
from polyshape.ir.wording import shown
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, names
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Equation, Extent, Jaxpr, Var

# The code before any check can have been reached.
_CLEAR = np.int32(0)
# The equations that one is inside of, innermost first.
Around: TypeAlias = Sequence[Equation]
_ON_SIZES = ("define_size", "need_room", "require")
# These are effects where the function closes over a `jax.Ref`.
_WRITES = ("swap", "addupdate")
CUT_A_FIXED_ARRAY = Suggestion(
    "cut an array of fixed size, as in jnp.arange(100)[:count], or pass length= or size=."
)


class Report(NamedTuple):
    """What a run has found so far.

    Attributes:
        code: See `ir/checks.py`.
        counts: For each data-dependent variable, the largest value that it has needed, or 0.
    """

    code: Array
    counts: dict[str, Array]

    def failing(self, is_right: Array, code: Array) -> Report:
        """The first failure is kept."""
        return self._replace(
            code=jnp.where((self.code == 0) & ~is_right, np.int32(code), self.code)
        )


# The report after some ops, and their results.
Reported: TypeAlias = tuple[Report, list[Array]]


def reporting(trace: Trace, callbacks: Collection[str] = ()) -> Trace:
    """The trace with its report after its results; itself, if it has nothing to report.

    Each of these `callbacks` becomes a check, if it is in a branch.
    """
    reported = {*callbacks, *_ON_SIZES}
    if not trace.computed and not any(survey.runs_any(e, reported) for e in trace.jaxpr.eqns):
        return trace
    with resumed(trace):
        jaxpr, reporter = with_report(trace, trace.jaxpr, callbacks)
    made = {*defined(jaxpr)} - trace.tied
    open_ended = (name for name in made if trace.computed[name] == UNBOUNDED + 1)
    if reporter.early_effect is not None and any(open_ended):
        raise ExportError(
            "A size that no shape bounds may take a second run, which would repeat this effect.",
            Suggestion("move the effect after the last such size, or out of the function."),
            CUT_A_FIXED_ARRAY,
            location=frames.equation_location(*reporter.early_effect),
        )
    return dataclasses.replace(
        trace,
        jaxpr=jaxpr,
        checks=tuple(reporter.checks),
        deferred=tuple(g for g in trace.deferred if g.condition.names.isdisjoint(trace.inner)),
        sized=() if reporter.early_effect else tuple(_worth_a_room(trace, jaxpr, made)),
        may_repeat=reporter.early_effect is None,
        original=trace,
    )


def _worth_a_room(trace: Trace, jaxpr: Jaxpr, made: Collection[str]) -> list[str]:
    """A count that is only a number costs nothing at its limit."""
    in_shapes = names(*survey.int32_sizes(jaxpr), *trace.computed.values())
    return [
        name
        for name, limit in trace.computed.items()
        if name in made and (name in in_shapes or limit == UNBOUNDED + 1)
    ]


def with_report(trace: Trace, jaxpr: Jaxpr, callbacks: Collection[str]) -> tuple[Jaxpr, Reporter]:
    """The jaxpr with its code after its results, if it has checks, and then the counts."""
    has_refs = any(isinstance(x, jax.Ref) for x in compat.open_jaxpr(jaxpr)[1])
    reporter = Reporter(trace, callbacks, _WRITES if has_refs else ())

    def reported(*args: Array) -> list[Array]:
        start = Report(_CLEAR, dict.fromkeys(trace.computed, np.int32(0)))
        (code, counts), results = reporter.run(jaxpr, (), start, args)
        return [*results, *[code] * bool(reporter.checks), *map(counts.get, trace.computed)]

    return compat.plain_jaxpr(jax.jit(reported).trace(*jaxpr.in_avals)), reporter


def kept_callbacks(strip_debug: bool) -> frozenset[str]:
    return frozenset(survey.CALLBACKS) - frozenset(survey.DEBUG_EFFECTS if strip_debug else ())


def is_branching(eqn: Equation) -> bool:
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


def _must_have_elements(eqn: Equation) -> list[Extent]:
    """The axes that JAX refuses to be empty where it knows their sizes, unless the result is."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("argmax", "argmin"):
        return [eqn.invars[0].aval.shape[axis] for axis in params["axes"]]
    if name in ("gather", "dynamic_slice"):
        pairs = zip(eqn.invars[0].aval.shape, params["slice_sizes"], strict=True)
        return [size for size, width in pairs if from_jax(width) == 1]
    return []


class Reporter:
    """Runs jaxprs under a JAX trace. Its methods take the report so far.

    Attributes:
        early_effect: An effect that a size can come after, so that a second run would repeat it.
    """

    def __init__(self, trace: Trace, callbacks: Collection[str], writes: Collection[str]) -> None:
        self.checks: list[Check] = []
        self.early_effect: Around | None = None
        self._trace, self._callbacks = trace, callbacks
        self._effect: Around | None = None
        self._starts: dict[tuple[Check, ...], int] = {}
        self._values: dict[str, Array] = {}
        self._with_reports = survey.Survey(frozenset(), frozenset({*callbacks, *_ON_SIZES}))
        self._effects = frozenset((*survey.CALLBACKS, *writes) if trace.computed else ())
        self._with_stops = survey.Survey(frozenset(), self._effects | {"while"})

    def run(self, closed: Jaxpr, around: Around, report: Report, args: Sequence[Array]) -> Reported:
        jaxpr, _ = compat.open_jaxpr(closed)
        has_failed = False

        def step(eqn: Equation, operands: Sequence[Array]) -> list[Array]:
            nonlocal report, has_failed
            if has_failed:
                return [None] * len(eqn.outvars)
            traceback = next((e.source_info.traceback for e in (eqn, *around) if _is_own(e)), None)
            with source_info_util.user_context(traceback):
                if eqn.primitive.name in self._callbacks and any(map(is_branching, around)):
                    number = self._number(_checks_of(eqn, around), operands)
                    code = lax.select(report.code == 0, number, report.code)
                    report, has_failed = report._replace(code=code), True
                    return [None] * len(eqn.outvars)
                report, results = self._step(eqn, (eqn, *around), report, operands)
                return _typed(results, eqn.outvars)

        results = replay.evaluate(live_part(closed), _typed(args, jaxpr.invars), step)
        if has_failed:
            results = [arrays.zeros(v.aval.shape, v.aval.dtype) for v in jaxpr.outvars]
        return report, _typed(results, jaxpr.outvars)

    def _number(self, checks: tuple[Check, ...], operands: Sequence[Array] = ()) -> Array:
        if checks not in self._starts:
            self._starts[checks] = len(self.checks) + 1
            self.checks += checks
        start = np.int32(self._starts[checks])
        if len(checks) == 1:
            return start
        return start + jnp.asarray(operands[0], np.int32) % np.int32(len(checks))

    def _checking(self, report: Report, is_right: Array, why: str, location: str | None) -> Report:
        return report.failing(is_right, self._number((Check(why, location, is_of_size=True),)))

    def _step(
        self, eqn: Equation, around: Around, report: Report, operands: Sequence[Array]
    ) -> Reported:
        name, params = eqn.primitive.name, eqn.params
        if name == "require":
            location = frames.equation_location(*around)
            return self._checking(report, operands[0], params["reason"], location), []
        if name in _ON_SIZES:
            return self._count(eqn, report, operands[0])
        if name in self._effects:
            self._effect = self._effect or (around if eqn.effects else None)
            return report, self._unless_stopped(eqn, report, operands)
        if self._must_enter(eqn, report) and not custom.rule_for(eqn):
            if name == "cond":
                branches = [functools.partial(self.run, x, around) for x in params["branches"]]
                report, results = switch(params, operands[0], branches, report, operands[1:])
                return report, results
            if name in ("while", "scan"):
                return self._loop(eqn, around, report, operands)
            if name == "scoped":
                run = functools.partial(self.run, params["jaxpr"], around)
                report, results = scoped(run, report, operands)
                return report, results
            if name == "remat2" and params["differentiated"] and params["prevent_cse"]:
                operands = lax.optimization_barrier(operands)
            if name in replay.CALLS:
                jaxpr, args = replay.called(eqn, operands)
                return self.run(jaxpr, around, report, args)
        if self._trace.computed and survey.runs_any(eqn, _ON_SIZES):
            raise ExportError(
                f"A data-dependent size is made or checked inside {name}, which cannot report it.",
                Suggestion("select outside it, or keep the mask and use jnp.where."),
                location=frames.equation_location(*around),
            )
        for size in self._may_be_empty(eqn):
            is_needed = jnp.array(
                [jnp.asarray(n) > 0 for n in eqn.outvars[0].aval.shape], bool
            ).all()
            why = f"A selection of 0 elements meets `{name}`, which needs one at least."
            is_right = (jnp.asarray(size) > 0) | ~is_needed
            report = self._checking(report, is_right, why, frames.equation_location(*around))
        return report, [*replay.bind(eqn, operands, params)]

    def _must_enter(self, eqn: Equation, report: Report) -> bool:
        """What follows a failure gets garbage, on which a loop might never end."""
        if report.code is not _CLEAR and (
            eqn.primitive.name == "while" or self._with_stops.uses(eqn).marked
        ):
            return True
        if self._with_reports.uses(eqn).marked:
            return True
        if not self._trace.computed:
            return False
        inner = (each for jaxpr in survey.subjaxprs(eqn) for each in survey.equations(jaxpr))
        return any(each.effects or self._may_be_empty(each) for each in inner)

    def _may_be_empty(self, eqn: Equation) -> list[Extent]:
        computed, bounds = self._trace.computed.keys(), self._trace.scope.bounds
        sizes = ((size, from_jax(size)) for size in _must_have_elements(eqn))
        return [size for size, own in sizes if names(own) & computed and bounds.range(own)[0] < 1]

    def _count(self, eqn: Equation, report: Report, value: Array) -> Reported:
        """Notes what a variable needs, and stops the run if it lacks room or fails a guard."""
        trace, variable = self._trace, eqn.params["variable"]
        name, results = str(variable), []
        self.early_effect = self.early_effect or self._effect
        if eqn.primitive.name == "define_size":
            results = [*replay.as_written(eqn, [value])]
            self._values[name] = results[0]
            if eqn.params.get("is_room"):
                return report, results
        counts = report.counts | {name: lax.max(report.counts[name], value)}
        room = self._values[name] if name in self._values else jnp.asarray(variable)
        report = Report(report.code, counts).failing(value <= room, STOPPED)
        order = [*trace.computed]
        for guard in trace.deferred if results else ():
            counted = guard.condition.names & trace.computed.keys()
            if max(counted, key=order.index) != name or not counted <= self._values.keys():
                continue
            sizes = {
                n: jnp.asarray(to_jax(size, trace.dims), np.int32)
                for n, size in trace.symbols.sizes.items()
            }
            is_right = holds(guard.condition, sizes | self._values)
            if counted.isdisjoint(trace.inner):
                report = report.failing(is_right, STOPPED)
                continue
            needed = Condition(shown(guard.condition.size, {}), guard.condition.op)
            why = f"In a loop or a branch, this line needs {needed}, which the data does not meet."
            report = self._checking(report, is_right, why, guard.location)
        return report, results

    def _unless_stopped(
        self, eqn: Equation, report: Report, operands: Sequence[Array]
    ) -> list[Array]:
        """An effect must not see what a run that has failed goes on to compute."""

        def call() -> list[Array]:
            return [*replay.as_written(eqn, operands)]

        if report.code is _CLEAR or eqn.primitive.name in self._callbacks:
            return call()
        blank = [arrays.zeros(v.aval.shape, v.aval.dtype) for v in eqn.outvars]
        results: list[Array] = lax.cond(report.code == 0, call, lambda: blank)
        return results

    def _loop(
        self, eqn: Equation, around: Around, report: Report, operands: Sequence[Array]
    ) -> Reported:
        if eqn.primitive.name == "while":
            found = self._while(eqn.params, around, report, operands)
        else:
            body = functools.partial(self.run, eqn.params["jaxpr"], around)
            found = replay.scan(eqn.params, operands, body, report)
        if survey.runs_any(eqn, ("define_size", "need_room")):  # Its next step comes after.
            self.early_effect = self.early_effect or self._effect
        return found

    def _while(
        self, params: Parameters, around: Around, report: Report, operands: Sequence[Array]
    ) -> Reported:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]

        def state_at(report: Report, carry: list[Array]) -> tuple[Report, Array, list[Array]]:
            args = [*operands[:first], *carry]
            report, (going,) = self.run(params["cond_jaxpr"], around, report, args)
            return report, going, carry

        def step(state: tuple[Report, Array, list[Array]]) -> tuple[Report, Array, list[Array]]:
            report, going, carry = state
            args = [*operands[first:second], *carry]
            report, after = self.run(params["body_jaxpr"], around, report, args)
            if going.ndim:  # Under `vmap` there is a predicate per lane.
                after = [
                    lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
                    for new, old in zip(after, carry, strict=True)
                ]
            return state_at(report, after)

        initial = state_at(report, list(operands[second:]))
        report, _, carry = lax.while_loop(lambda s: (s[0].code == 0) & s[1].any(), step, initial)
        return report, carry


def _is_own(eqn: Equation) -> bool:
    """Whether it has a line outside JAX. If not, new ops are attributed to its caller's."""
    return next(compat.user_frames(eqn.source_info.traceback), None) is not None
