"""The passes `batch` and `slots`: programs that run requests of different sizes together."""

from __future__ import annotations

import dataclasses

import jax

from polyshape.bucketing import survey
from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.extents import from_jax
from polyshape.bucketing.rows import Rows
from polyshape.bucketing.rules.computed import UNBOUNDED
from polyshape.compiler import appending
from polyshape.compiler.grouping import for_slots
from polyshape.compiler.growth import with_room
from polyshape.compiler.job import Job
from polyshape.compiler.masking import masked
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.steps import is_step
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import Condition, names, product, var

# An argument without rows is copied to each of them, so it may have this many elements at most.
_MAX_SHARED = 1024
# Each proof reads the whole jaxpr, so only the first few dimensions are tried for rows.
_MAX_CANDIDATES = 8


def _can_have_lanes(job: Job) -> bool:
    trace = job.trace
    dtypes = [aval.dtype for aval in (*trace.jaxpr.in_avals, *trace.jaxpr.out_avals)]
    return not (
        (trace.fixed and not trace.generalised)
        or any(job.baked)
        or UNBOUNDED + 1 in trace.computed.values()
        or survey.changes_under_vmap(trace.jaxpr)
        or any(is_key(dtype) or dtype == jax.dtypes.float0 for dtype in dtypes)
    )


def _lanes(job: Job) -> str:
    """A name for the variable that counts them."""
    lanes = "lanes"
    while lanes in job.trace.dims or lanes in job.signature.dims:
        lanes += "_"
    return lanes


def slots(job: Job, variant: Variant) -> Variant:
    """For a decoder's step, adds the program that a `Generator` runs on its slots."""
    if not is_step(job.signature, variant.result):
        return variant
    tokens, *_ = job.signature.arrays.values()
    variant = dataclasses.replace(
        variant,
        moved=appending.moved_results(job.trace, names(*tokens.shape)),
        has_narrow_sums=appending.has_narrow_sums(job.trace),
    )
    if not _can_have_lanes(job) or variant.deferred:
        return variant
    program = with_room(for_slots(job, variant), lanes=_lanes(job), may_idle=True)
    return variant.with_programs("stepping", program)


def batch(job: Job, variant: Variant) -> Variant:
    """For `map`. A lane is one row if rows are independent, and else one request."""
    trace = job.trace
    if not _can_have_lanes(job):
        return variant
    rows = next(
        (name for name in job.padded[:_MAX_CANDIDATES] if _has_independent_rows(job, name)), None
    )
    baked = {}
    if rows is not None:
        counts = (product(spec.shape) for spec in job.signature.arrays.values())
        shared = [count for count in counts if trace.variables[rows].dim not in names(count)]
        if all(isinstance(count, int) and count <= _MAX_SHARED for count in shared):
            baked = {rows: trace.variables[rows].at(1)}
    batched = masked(job, job.padded, baked, schedule=job.schedule, lanes=_lanes(job))
    return dataclasses.replace(variant, rows=rows).with_programs("batched", batched)


def _has_independent_rows(job: Job, name: str) -> bool:
    trace, signature = job.trace, job.signature
    if trace.generalised and name in (*trace.generalised.dims, *trace.generalised.free):
        return False
    dim = signature.dims[trace.variables[name].dim]
    asked = trace.facts if trace.generalised else trace.guards
    conditions = (*signature.constraints, *(guard.condition for guard in asked))
    # Every count of rows from 1 up must be one that this variant takes.
    if dim.low > 1 or dim.multiple_of > 1 or dim.sizes or trace.computed:
        return False
    if any(dim.name in c.names and c != Condition.of(var(dim.name), ">", 0) for c in conditions):
        return False
    rows = Rows(dim.name, lambda size: in_dimensions(from_jax(size), trace.variables))
    return rows.independent(trace.jaxpr)
