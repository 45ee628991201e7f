"""Finds the axes that a function extends and hands back, as a decoder does with its cache."""

from __future__ import annotations

from collections.abc import Collection

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.lowering.dims import Size, names, var
from polyshape.tracing.trace import Trace


def growing_axes(trace: Trace, padded: Collection[str]) -> dict[str, tuple[Size, Size]]:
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
            and size == trace.region.sizes[trace.region.variables[name].dim]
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
