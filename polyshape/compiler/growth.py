"""The pass `grow`: for axes that a function extends and hands back, as a decoder does its cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.compiler.job import Job
from polyshape.compiler.masking import masked
from polyshape.ir.program import Program
from polyshape.ir.steps import is_step, new_tokens
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import Size, names, var

# An axis that grows by up to this many elements may pass through each size on the way.
_MAX_STAGES = 16


def grow(job: Job, variant: Variant) -> Variant:
    """Adds the program in which such an axis comes back at the capacity that it went in with."""
    if any(job.baked) or not _growing_axes(job):
        return variant
    return variant.with_programs("growing", with_room(job))


def with_room(job: Job, **options: Any) -> Program:
    """The padded program, in which each axis that grows has room for that from the start."""
    axes = _growing_axes(job)
    grown: dict[Size, Size] = {}
    for size, more in axes.values():
        stages = more if isinstance(more, int) and more <= _MAX_STAGES else 1
        grown |= {size + stage: size + more for stage in range(stages)}
    program = masked(job, job.padded, {}, schedule=job.schedule, grown=grown, **options)
    return dataclasses.replace(program, grown={name: more for name, (_, more) in axes.items()})


def _longer_results(job: Job) -> Iterator[tuple[Size, Size]]:
    """The size of an argument's axis and the difference, where a result differs only in that."""
    jaxpr = job.trace.jaxpr
    taken = jaxpr.in_avals[len(jaxpr.in_avals) - len(job.signature.arrays) :]
    arguments, results = (
        dict.fromkeys(tuple(map(from_jax, aval.shape)) for aval in avals)
        for avals in (taken[::-1], jaxpr.out_avals)
    )
    for before in arguments:
        for after in (shape for shape in results if len(shape) == len(before)):
            changed = [(a, b - a) for a, b in zip(before, after, strict=True) if a != b]
            if len(changed) == 1:
                yield changed[0]


def _joined_results(job: Job) -> Iterator[tuple[Size, Size]]:
    """The same for the first piece of a concatenation whose size some result has."""
    returned = {from_jax(dim) for aval in job.trace.jaxpr.out_avals for dim in aval.shape}
    for eqn in survey.equations(job.trace.jaxpr):
        if eqn.primitive.name == "concatenate" and len(eqn.invars) == 2:
            size, amount = (from_jax(v.aval.shape[eqn.params["dimension"]]) for v in eqn.invars)
            if size + amount in returned:
                yield size, amount


def _growing_axes(job: Job) -> dict[str, tuple[Size, Size]]:
    """By variable: the size of an argument's axis, and the amount that is added to it.

    Of two dynamic axes that are joined, the cache is a step's state, or the donated one. Failing
    that it is the first, unless the example has the other over twice as long.
    """
    trace = job.trace
    if trace.fixed:
        return {}
    taken = {from_jax(dim) for aval in trace.jaxpr.in_avals for dim in aval.shape}
    joined = list(_joined_results(job))
    candidates = (*joined, *_longer_results(job))
    pairs = [(min(names(a)), a, b) for a, b in candidates if a in taken and len(names(a)) == 1]
    specs = job.signature.arrays.items()
    donated = names(
        *(size for path, spec in specs if path[0] in job.options.donated for size in spec.shape)
    )

    new = is_step(job.signature, trace.result) and new_tokens(job.signature)

    def likelihood(pair: tuple[str, Size, Size]) -> tuple[bool, bool, int]:
        dim = trace.variables[pair[0]].dim
        return (
            dim != new,
            dim in donated,
            job.example.get(dim, 0) * (2 if pair[1:] in joined else 1),
        )

    pairs.sort(key=likelihood, reverse=True)
    found: dict[str, tuple[Size, Size]] = {}
    for name, size, amount in pairs:
        if (
            name in job.padded
            and size == trace.symbols.sizes[trace.variables[name].dim]
            and isinstance(size - var(name), int)
            and _is_sum_of(amount, taken)
            and names(amount).isdisjoint([name, *found])
            and all(name not in names(other) for _, other in found.values())
        ):
            found.setdefault(name, (size, amount))
    return found


def _is_sum_of(amount: Size, taken: set[Size]) -> bool:
    """Whether it is a positive number, plus some of the axes that the function takes."""
    for size in taken:
        if len(names(size)) == 1 and names(size) <= names(amount) and _is_plain(size):
            return amount == size or _is_sum_of(amount - size, taken - {size})
    return isinstance(amount, int) and amount > 0


def _is_plain(size: Size) -> bool:
    """Whether the capacity is the size itself at its variable's capacity."""
    return any(isinstance(size - var(name), int) for name in names(size))
