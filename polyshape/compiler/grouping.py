"""The passes `group` and `pack`: what the CPU kernels do, and which weights they take packed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import jax

from polyshape.bucketing import survey
from polyshape.bucketing.extents import Capacities
from polyshape.compiler.job import Job
from polyshape.compiler.masking import large_constants
from polyshape.ir.steps import MAX_BATCH
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.kernels.grouping import work
from polyshape.kernels.grouping.schedule import Call, Nested, Schedule


def _capacities(trace: Trace, padded: Collection[str]) -> Capacities:
    return Capacities(trace.symbols.ranges, padded, trace.computed, trace.aliases)


def typical_sizes(trace: Trace, size: int = work.TYPICAL_SIZE) -> dict[str, int]:
    """Not the example's: what runs where should not depend on it.

    A dimension with a `multiple_of` gets that many steps, as each is likely a patch or a frame.
    """
    sizes = {name: min(max(size, v.low), v.high) for name, v in trace.variables.items()}
    return sizes | dict.fromkeys(trace.computed, size)


def work_of(trace: Trace, variant: Variant) -> work.Work:
    """That of the padded program, with the kernels if it has any."""
    capacities = _capacities(trace, variant.padded[0].layout.padded)
    return work.count(variant.schedule or trace.jaxpr, capacities)


def _schedule(job: Job, lanes: int = 1) -> Schedule | None:
    trace = job.trace
    holes = set(map(id, trace.generalised.holes if trace.generalised else ()))
    capacities = _capacities(trace, job.padded)
    return work.worthwhile_schedule(trace.jaxpr, capacities, holes, typical_sizes(trace), lanes)


def group(job: Job, variant: Variant) -> Variant:
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    schedule = _schedule(job) if job.kernels and job.padded and not has_mesh else None
    if schedule is None:
        return variant
    capacities, sizes = _capacities(job.trace, job.padded), typical_sizes(job.trace)
    # A share of 0 would say that nothing is offered.
    share = max(work.count(schedule, capacities).share(sizes), 1e-9)
    return dataclasses.replace(variant, schedule=schedule, kernel_share=share)


def pack(job: Job, variant: Variant) -> Variant:
    """A weight is packed if products alone use it, all in one form. They pack others as they go."""
    schedule = variant.schedule
    if schedule is None:
        return variant
    eqns = [
        s.eqn if isinstance(s, Nested) else s for s in schedule.steps if not isinstance(s, Call)
    ]
    bodies = (body for eqn in eqns for top in survey.subjaxprs(eqn) for body in survey.walk(top))
    used_inside = {id(value) for body in bodies for value, _ in survey.constants(body)}
    by_id = {id(x): var for var, x in schedule.constants.items() if id(x) not in used_inside}
    params = schedule.invars[: len(schedule.invars) - len(job.signature.arrays)]
    weights = [*(by_id.get(id(x)) for x in large_constants(job.trace)), *params]
    packed = {}
    for position, var in enumerate(weights):
        if (form := schedule.form(var)) is not None:
            schedule.pack(var)
            packed[position] = form
    return dataclasses.replace(variant, packed=packed)


def for_slots(job: Job, variant: Variant) -> Variant:
    """The variant with a schedule for many lanes, in which small ops too are worth a kernel."""
    if variant.schedule is None:
        return variant
    other = pack(job, dataclasses.replace(variant, schedule=_schedule(job, MAX_BATCH)))
    return other if other.schedule and other.packed == variant.packed else variant
