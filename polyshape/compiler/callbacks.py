"""The pass that stops an export at a callback, which cannot be saved."""

from __future__ import annotations

from polyshape.bucketing import survey
from polyshape.compiler.job import Job
from polyshape.frontend import frames
from polyshape.frontend.reporting import is_branching, kept_callbacks
from polyshape.ir.variant import Variant
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Equation, Jaxpr


def refuse_callbacks(job: Job, variant: Variant) -> Variant:
    """The pass that stops at a callback which `reporting` has left."""
    eqns = _find(job.trace.jaxpr, kept_callbacks(job.options.strip_debug), set())
    if not eqns:
        return variant
    name, fixes = eqns[0].primitive.name, [Suggestion("use ps.jit, which runs callbacks.")]
    if name in survey.DEBUG_EFFECTS:
        strip = "leave debug callbacks out with strip_debug=True."
        fixes.insert(0, Suggestion(strip, {"strip_debug": True}))
    if any(map(is_branching, eqns)):
        fixes.append(Suggestion("move the branch out of the shard_map or the kernel around it."))
    else:
        branch = "if it only reports an error, put it in a lax.cond that vmap does not batch."
        fixes.append(Suggestion(branch))
    raise ExportError(
        f"{name} calls back into Python, which cannot be saved.",
        *fixes,
        location=frames.equation_location(*eqns),
    )


def _find(jaxpr: Jaxpr, callbacks: frozenset[str], seen: set[int]) -> list[Equation]:
    """The first callback and the equations around it, innermost first. Empty if there is none."""
    seen.add(id(jaxpr))
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in callbacks:
            return [eqn]
        for inner in survey.subjaxprs(eqn):
            if id(inner) not in seen and (found := _find(inner, callbacks, seen)):
                return [*found, eqn]
    return []
