"""The passes `group` and `pack`: what the CPU kernels do, and which weights they take packed."""

from __future__ import annotations

import dataclasses

from polyshape.bucketing import survey
from polyshape.compiler.job import Job
from polyshape.compiler.masking import large_constants
from polyshape.ir.steps import MAX_BATCH
from polyshape.ir.variant import Variant
from polyshape.kernels.grouping import report, work
from polyshape.kernels.grouping.running import Flag
from polyshape.kernels.grouping.schedule import PlainStep


def group(job: Job, variant: Variant) -> Variant:
    trace, schedule = job.trace, job.schedule
    counted = schedule or trace.jaxpr, trace.capacities(job.padded), trace.typical_sizes()
    variant = dataclasses.replace(variant, work=work.count(*counted))
    if schedule is None and variant.work.products.at(counted[2]) < work.LEAST_IN_ALL:
        return variant
    share, left = report.shares(*counted)
    # A share of 0 would say that nothing is offered.
    share = 0.0 if schedule is None else max(share, 1e-9)
    return dataclasses.replace(variant, kernel_share=share, left_to_xla=left)


def pack(job: Job, variant: Variant) -> Variant:
    """A weight is packed if the kernels alone use it, all in one form. They pack others as they go.

    Under `ps.jit` any argument may be a weight, and a flag says whether it has come packed.
    """
    schedule, is_jit = job.schedule, not job.options.platforms
    if schedule is None:
        return variant
    eqns = [step.eqn for step in schedule.steps if isinstance(step, PlainStep)]
    bodies = (body for eqn in eqns for top in survey.subjaxprs(eqn) for body in survey.walk(top))
    used_inside = {id(value) for body in bodies for value, _ in survey.constants(body)}
    by_id = {id(x): var for var, x in schedule.constants.items() if id(x) not in used_inside}
    count = len(schedule.invars) - (0 if is_jit else len(job.signature.arrays))
    weights = [*(by_id.get(id(x)) for x in large_constants(job.trace)), *schedule.invars[:count]]
    packed = {i: form for i, var in enumerate(weights) if (form := schedule.form(var)) is not None}
    schedule.pack({weights[i]: Flag(n) if is_jit else 1 for n, i in enumerate(packed)})
    return dataclasses.replace(variant, packed=packed)


def for_slots(job: Job, variant: Variant) -> Job:
    """The job with a schedule for many lanes, in which small ops too are worth a kernel."""
    other = dataclasses.replace(job, lanes=MAX_BATCH)
    fits = job.schedule and other.schedule and pack(other, variant).packed == variant.packed
    return other if fits else job
