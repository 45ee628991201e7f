"""Differentiates a program's jaxpr, whose rules may ask about sizes what the function has not.

The transpose of a real FFT asks whether its length is even. Then the examples are split by that
question, and each side gets a program for which it is settled.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.frontend import frames
from polyshape.frontend.raising import checked
from polyshape.frontend.search import uncovered
from polyshape.frontend.symbolic import patches, selection
from polyshape.frontend.symbolic.observer import Observer
from polyshape.frontend.symbolic.region import Region
from polyshape.frontend.symbolic.tracing import MAX_RETRACES, aliases_of
from polyshape.ir.checks import Check
from polyshape.ir.sizes import Guard
from polyshape.ir.trace import Trace
from polyshape.ir.wording import in_users_words
from polyshape.lowering import compat
from polyshape.lowering.dims import Size
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Aval
from polyshape.ragged.frame import Frame, along, meet
from polyshape.ragged.program import ONE_AT_A_TIME, Program
from polyshape.ragged.values import Form, Value, usual_form

# Binds the op: to a program, its batch and its inputs.
Bind: TypeAlias = Callable[[Program, Sequence[Array], Sequence[Array]], list[Array]]


class Unsettled(Exception):
    """The derivative is right only under `guard`, if there is one, and with these aliases."""

    def __init__(self, guard: Guard | None, aliases: Mapping[Size, Size]) -> None:
        super().__init__(guard)
        self.guard, self.aliases = guard, aliases


@contextlib.contextmanager
def deriving(program: Program) -> Iterator[None]:
    """Watches what JAX's rules and the user's ask about sizes. Raises `Unsettled`."""
    trace, failure = program.trace, None
    watching = Observer.resuming(trace)
    watching.aliases += trace.aliases.items()
    try:
        with (
            jax.check_tracer_leaks(False),  # The linear jaxpr outlives the trace that made it.
            patches.applied(),
            patches.for_users(),
            watching.running(),
            selection.own_caches(apart=True),  # What JAX has cached would hide its questions.
            compat.with_meshes(program.mesh, compat.current_meshes()[1]),
            in_users_words(trace.variables),
        ):
            yield
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        if (news := watching.news(error)) is None:
            raise
        failure = Guard(news, frames.error_location(error))
    for _, cause, location in watching.doubts.listed():
        raise ExportError(
            f"The derivative needs a concrete size: {frames.summary(cause)}",
            ONE_AT_A_TIME,
            location=location,
        )
    region = Region(program.dims, trace.facts, trace.point, ())
    learnt = (fact for fact in watching.facts[len(trace.facts) :])
    guard = next((fact for fact in learnt if not region.implies(fact.condition)), failure)
    if guard is not None:
        raise Unsettled(guard, trace.aliases)
    if aliases_of(watching) != trace.aliases:
        raise Unsettled(None, aliases_of(watching))


def by_cases(bind: Bind, program: Program, open_question: Unsettled) -> Callable[..., list[Array]]:
    """A function of the op's operands that equals it, and binds it to programs that know more."""
    guard, trace = open_question.guard, program.trace
    whole = dataclasses.replace(program, outer=0)
    cases = [dataclasses.replace(trace, aliases=open_question.aliases)]
    if guard is not None:
        if not guard.condition.names <= program.dims.keys() or len(trace.facts) > MAX_RETRACES:
            raise ExportError(
                f"The derivative is right only where {guard.condition}.",
                Suggestion("keep a mask and use jnp.where, in place of a selection."),
                ONE_AT_A_TIME,
                location=guard.location,
            )
        cases = []
        for side in guard, Guard(guard.condition.negated(), guard.location):
            met = (fact.condition for fact in (*trace.guards, side))
            if (point := uncovered(program.dims, [[c.negated()] for c in met])) is not None:
                more = {"facts": (*trace.facts, side), "guards": (*trace.guards, side)}
                cases.append(dataclasses.replace(trace, point={**trace.point, **point}, **more))  # type: ignore[arg-type]

    def on_one_block(*operands: Array) -> list[Array]:
        batch, inputs = whole.split(operands)
        frame = whole.frame(batch)
        sides = [
            batch[0] & meet((g.condition for g in case.guards), frame.sizes, frame.examples)
            for case in cases
        ]
        if guard is not None and len(cases) < 2:  # The search may have missed the other side.
            check = Check(f"The derivative needs {guard.condition}.", guard.location)
            sides = checked([check], (batch[0] & ~sides[0]).any().astype(np.int32), sides)
        outcomes = [
            _in_one_case(bind, whole, case, frame, [members, *batch[1:]], inputs)
            for case, members in zip(cases, sides, strict=True)
        ]
        results, counts = (zip(*each, strict=True) for each in zip(*outcomes, strict=True))
        defined = [_chosen(sides, each) for each in counts]
        frame.variables |= zip(whole.defined, defined, strict=True)
        made = zip(whole.jaxpr.out_avals, whole.outputs, results, strict=True)
        return [*(_merged(frame, sides, *each) for each in made), *defined]

    for _ in range(program.outer):
        on_one_block = jax.vmap(on_one_block)
    return on_one_block


def _in_one_case(
    bind: Bind,
    whole: Program,
    case: Trace,
    frame: Frame,
    batch: Sequence[Array],
    inputs: Sequence[Array],
) -> tuple[list[Value], list[Array]]:
    """The results of `whole` in the members of a case, and the variables that it defines."""
    part = dataclasses.replace(whole, trace=case, is_partial=True)
    inner = part.frame(batch)

    def forms(types: Sequence[Aval], given: Sequence[Form]) -> tuple[Form, ...]:
        pairs = zip(types, given, strict=True)
        return tuple(usual_form(inner.shape_of(a)) if f is Form.PACKED else f for a, f in pairs)

    taken, made = whole.jaxpr.in_avals, whole.jaxpr.out_avals
    part = dataclasses.replace(
        part, inputs=forms(taken, whole.inputs), outputs=forms(made, whole.outputs)
    )
    values = (
        Value(frame, frame.shape_of(a), form, x)
        for a, form, x in zip(taken, whole.inputs, inputs, strict=True)
    )
    given = (
        x.data if x.is_shared else _in_lanes(x, inner, a).held(form)
        for x, a, form in zip(values, taken, part.inputs, strict=True)
    )
    found = bind(part, batch, [*given])
    inner.variables |= zip(whole.defined, found[len(made) :], strict=True)
    results = zip(made, part.outputs, found, strict=False)
    return [Value(inner, inner.shape_of(a), form, x) for a, form, x in results], found[len(made) :]


def _in_lanes(x: Value, frame: Frame, aval: Aval) -> Value:
    """A value as another frame holds it. That is rare, so it need not stay packed."""
    shape = frame.shape_of(aval)
    return Value(frame, shape, Form.LANES, arrays.fit(x.held(Form.LANES), frame.lanes_shape(shape)))


def _chosen(sides: Sequence[Array], each: Sequence[Array]) -> Array:
    """From arrays with a leading axis of examples, each example's from its own case."""
    first, *other = each
    if not other or first.dtype == jax.dtypes.float0:
        return first
    return lax.select(along(sides[0], first, 0), first, other[0])


def _merged(
    frame: Frame, sides: Sequence[Array], aval: Aval, form: Form, each: Sequence[Value]
) -> Array:
    if form is Form.SUMMED:
        return functools.reduce(lax.add, (x.data for x in each))
    if form is Form.SHARED:
        return lax.select(sides[0].any(), each[0].data, each[-1].data)
    lanes = _chosen(sides, [_in_lanes(x, frame, aval).data for x in each])
    return Value(frame, frame.shape_of(aval), Form.LANES, lanes).cleaned(form)
