"""The pass `grow`: for axes that a function extends and hands back, as a decoder does its cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.compiler.job import Job
from polyshape.compiler.masking import masked
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import Size, names, var


def grow(job: Job, variant: Variant) -> Variant:
    """Adds the program in which such an axis comes back at the capacity that it went in with."""
    axes = _growing_axes(job.trace, job.padded)
    if not axes or job.trace.fixed or any(job.baked):
        return variant
    grown = {size: size + more for size, more in axes.values()}
    program = masked(job, job.padded, {}, schedule=variant.schedule, grown=grown)
    amounts = {name: more for name, (_, more) in axes.items()}
    return dataclasses.replace(variant, growing=dataclasses.replace(program, grown=amounts))


def _growing_axes(trace: Trace, padded: Collection[str]) -> dict[str, tuple[Size, Size]]:
    """By variable: the size of an argument's axis, and the amount that is appended to it."""
    taken, returned = (
        {from_jax(dim) for aval in avals for dim in aval.shape}
        for avals in (trace.jaxpr.in_avals, trace.jaxpr.out_avals)
    )
    found: dict[str, tuple[Size, Size]] = {}
    for eqn in survey.equations(trace.jaxpr):
        if eqn.primitive.name != "concatenate" or len(eqn.invars) != 2:
            continue
        size, amount = (from_jax(v.aval.shape[eqn.params["dimension"]]) for v in eqn.invars)
        if size not in taken or size + amount not in returned or len(names(size)) != 1:
            continue
        (name,) = names(size)
        if (
            name in padded
            and size == trace.symbols.sizes[trace.variables[name].dim]
            and isinstance(size - var(name), int)
            and (isinstance(amount, int) or (amount in taken and _is_plain(amount)))
            and names(amount).isdisjoint([name, *found])
            and all(name not in names(other) for _, other in found.values())
        ):
            found.setdefault(name, (size, amount))
    return found


def _is_plain(size: Size) -> bool:
    """Whether the capacity is the size itself at its variable's capacity."""
    return any(isinstance(size - var(name), int) for name in names(size))
