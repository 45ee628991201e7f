"""Drops the ops that `jax.jit` would never run."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend import core
from jax.interpreters import partial_eval

from polyshape.lowering import compat
from polyshape.lowering.types import Equation, Jaxpr, Var


def live_part(closed: Jaxpr) -> Jaxpr:
    """`jax.jit` drops a pure callback whose result is not used, and so never raises there."""
    jaxpr, consts = compat.open_jaxpr(closed)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    used = {x for eqn in live.eqns for x in eqn.invars if isinstance(x, core.Var)}
    used |= {x for x in live.outvars if isinstance(x, core.Var)}
    eqns = [_without_dead_carry(e, used) if e.primitive.name == "while" else e for e in live.eqns]
    return compat.rebuild_jaxpr(closed, consts, eqns, jaxpr.outvars)


def _without_dead_carry(eqn: Equation, used: set[Var]) -> Equation:
    """A `while` that hands on unchanged what nothing needs. JAX leaves that to XLA."""

    def needed(closed: Jaxpr, outputs: Sequence[bool], kept: Sequence[bool]) -> list[bool]:
        _, inputs = partial_eval.dce_jaxpr(compat.open_jaxpr(closed)[0], outputs)
        return [a or b for a, b in zip(kept, inputs[len(inputs) - len(kept) :], strict=True)]

    body = eqn.params["body_jaxpr"]
    live = needed(eqn.params["cond_jaxpr"], [True], [v in used for v in eqn.outvars])
    while (more := needed(body, live, live)) != live:
        live = more
    jaxpr, consts = compat.open_jaxpr(body)
    carry = zip(jaxpr.invars[eqn.params["body_nconsts"] :], jaxpr.outvars, live, strict=True)
    results = [new if is_live else old for old, new, is_live in carry]
    pruned = compat.rebuild_jaxpr(body, consts, jaxpr.eqns, results)
    return eqn.replace(params=eqn.params | {"body_jaxpr": pruned})
