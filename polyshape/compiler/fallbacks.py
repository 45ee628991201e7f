"""Chooses what to give up when a pass fails for an expected reason."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping

from jax.extend import core
from jax.interpreters import partial_eval

from polyshape.bucketing import survey
from polyshape.bucketing.site import Unpaddable
from polyshape.compiler.job import CannotLower, Job, NeedsEachSize, NotSymbolic
from polyshape.compiler.masking import Masked, masked
from polyshape.compiler.modules import lower_program
from polyshape.frontend import frames
from polyshape.frontend.symbolic.tracing import fewest, resumed
from polyshape.ir.program import Program
from polyshape.ir.sizes import Report, retraced
from polyshape.ir.trace import Trace
from polyshape.lowering import compat
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Jaxpr

MAX_BAKED = 256


def without_padding(job: Job, error: Unpaddable) -> Job:
    """The job in which the variables of an op that has no padded form are not padded."""
    trace, location = job.trace, frames.equation_location(*error.eqns)
    if error.eqns and (pruned := _without_unused(trace, error.eqns[0].primitive)):
        return dataclasses.replace(job, trace=pruned)
    if error.variables & trace.computed.keys():
        raise ExportError(
            f"{error.reason}, and that size depends on data, so it cannot be compiled for.",
            Suggestion("return the array, and apply the op in a second call."),
            location=location,
        )
    if not job.options.platforms or trace.generalised:
        blamed = {trace.variables[name].dim for name in error.variables}
        own = {*trace.generalised.dims, *trace.generalised.free} if trace.generalised else set()
        if trace.generalised and not blamed.isdisjoint(trace.generalised.free):
            blamed = {*blamed, *trace.generalised.dims} - set(trace.generalised.free)
        if not job.options.platforms:
            raise NeedsEachSize(
                dict.fromkeys(blamed, Report(error.strategy, error.reason, location))
            )
        if blamed & own or not error.variables & set(job.padded):
            raise _each_size(job, blamed & own, error.reason, location)
    if not job.padded:
        raise CannotLower(error, location) from None
    # An op with an inner program of exact sizes can only be copied with all of them exact.
    guilty = error.variables if error.variables & set(job.padded) else job.padded
    return _exact(job, dict.fromkeys(guilty, Report("exact", error.reason, location)))


def _without_unused(trace: Trace, primitive: object) -> Trace | None:
    """The trace without the ops that `jax.jit` drops, if one of them is this primitive.

    Libraries leave such ops behind when they validate an argument that turns out to be a tracer.
    """

    def count(jaxpr: Jaxpr) -> int:
        return sum(eqn.primitive is primitive for eqn in survey.equations(jaxpr))

    jaxpr, consts = compat.open_jaxpr(trace.jaxpr)
    with resumed(trace):
        live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    # A template takes each of its holes as an input, so they stay even if nothing uses them.
    found = (pair for inner in survey.walk(trace.jaxpr) for pair in survey.constants(inner))
    holes = {x: core.Var(aval) for x, aval in found if isinstance(x, survey.Hole)}
    constvars = [*jaxpr.constvars, *holes.values()]
    pruned = compat.rebuild_jaxpr(
        trace.jaxpr, [*consts, *holes], live.eqns, live.outvars, constvars=constvars
    )
    if count(pruned) >= count(trace.jaxpr):
        return None
    return dataclasses.replace(trace, jaxpr=pruned, original=trace.first)


def _each_size(job: Job, dims: Collection[str], reason: str, location: str | None) -> Exception:
    """For a template that cannot be padded along these dimensions, or else along any."""
    assert job.trace.generalised is not None
    report = Report("traced", reason, location)
    return NeedsEachSize(
        dict.fromkeys(dims or job.trace.generalised.dims or retraced(job.trace.fixed), report)
    )


def _exact(job: Job, reports: Mapping[str, Report]) -> Job:
    earlier = {name: r for name, r in job.fallbacks.items() if r.strategy != "baked"}
    return dataclasses.replace(job, fallbacks={**reports, **earlier}, baked=({},))


def without_symbols(job: Job, failure: NotSymbolic) -> Job:
    """The job that lowers at each bucket's static size, or else makes the variables exact."""
    # With numbers for all capacities, JAX has no excuse: what is raised then is a bug of ours.
    with contextlib.suppress(Unpaddable, NotImplementedError):
        Masked(job, job.padded, {}).static_jaxpr()
    report = Report(
        "baked", f"symbolic lowering or refinement failed ({failure})", failure.location
    )
    if job.trace.generalised:
        raise _each_size(job, (), report.reason, report.location)
    chosen = [] if any(job.baked) else _to_bake(job)
    dims = [job.signature.dims[job.trace.variables[name].dim] for name in chosen]
    unbounded = [
        dataclasses.replace(dim, max=max(job.buckets[dim.name], 128))
        for dim in dims
        if not dim.bounded
    ]
    fix = None
    if unbounded:
        verb = "give the buckets an end, so that each can be lowered:"
        fix = job.signature.suggest(verb, *unbounded)
    elif chosen:
        options = [_capacities(job, name) for name in chosen]
        if math.prod(map(len, options)) <= MAX_BAKED:
            baked = [dict(zip(chosen, each, strict=True)) for each in itertools.product(*options)]
            fallbacks = {**job.fallbacks, **dict.fromkeys(chosen, report)}
            return dataclasses.replace(job, fallbacks=fallbacks, baked=baked)
        fix = Suggestion(f"use at most {MAX_BAKED} combinations of buckets.")
    reason = f"{report.reason}; {fix.text}" if fix else report.reason
    job = _exact(job, dict.fromkeys(job.padded, Report("exact", reason, report.location)))
    return dataclasses.replace(job, failure=NotSymbolic(failure.error, failure.location, fix))


def _to_bake(job: Job) -> list[str]:
    """The fewest variables with whose capacities as numbers the program lowers, if any do."""
    capacities = job.capacities(job.padded)

    def works(names: set[str]) -> Program | None:
        baked = {name: capacities[name] for name in sorted(names)}
        try:
            return lower_program(job, masked(job, job.padded, baked))
        except (NotSymbolic, Unpaddable):
            return None

    def is_unbounded(name: str) -> bool:
        return not job.signature.dims[job.trace.variables[name].dim].bounded

    chosen, sample = fewest(sorted(job.padded, key=is_unbounded), works)
    return [] if sample is None else sorted(chosen)


def _capacities(job: Job, name: str) -> list[int]:
    """All those of a variable, or else more than `MAX_BAKED` of them."""
    variable = job.trace.variables[name]
    dim, policy = job.signature.dims[variable.dim], job.policies[variable.dim]
    buckets = policy.between(variable.size(variable.low), dim.high)
    if dim.sizes:
        buckets = (policy.capped(size, dim.high) for size in dim.sizes)
    return sorted({variable.at(b) for b in itertools.islice(buckets, MAX_BAKED + 1)} - {0})
