"""Finds the arrays of a step's state whose old rows are only moved, and never computed with.

No sample of data can show that: a cache may be rescaled only when a new maximum comes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.frontend import replay
from polyshape.ir.trace import Trace
from polyshape.lowering import compat
from polyshape.lowering.dims import names
from polyshape.lowering.types import Equation, Jaxpr

_MOVES = frozenset(
    """
    concatenate stack unstack split slice dynamic_slice dynamic_update_slice gather scatter pad
    squeeze reshape transpose broadcast_in_dim copy convert_element_type name stop_gradient
    """.split()
)


def moved_results(trace: Trace, of_tokens: Collection[str]) -> list[int]:
    """The positions of the results with no computed part along a dimension of the state."""
    along = {name for name, v in trace.variables.items() if v.dim not in of_tokens}
    computed = _computed(trace.jaxpr, [False] * len(trace.jaxpr.in_avals), along)
    return [i for i, is_computed in enumerate(computed[: len(trace.results)]) if not is_computed]


def _computed(closed: Jaxpr, inputs: Sequence[bool], along: set[str]) -> list[bool]:
    jaxpr, _ = compat.open_jaxpr(closed)
    found = {v for v, is_computed in zip(jaxpr.invars, inputs, strict=True) if is_computed}

    def among(atoms: Sequence[object]) -> list[bool]:
        return [isinstance(x, core.Var) and x in found for x in atoms]

    for eqn in jaxpr.eqns:
        for v, is_computed in zip(
            eqn.outvars, _through(eqn, among(eqn.invars), along), strict=True
        ):
            if is_computed and names(*map(from_jax, getattr(v.aval, "shape", ()))) & along:
                found.add(v)
    return among(jaxpr.outvars)


def _through(eqn: Equation, operands: list[bool], along: set[str]) -> list[bool]:
    name, inner = eqn.primitive.name, [*survey.subjaxprs(eqn)]
    if name in _MOVES:
        return [any(operands)] * len(eqn.outvars)
    is_call = name == "scan" or name in replay.CALLS
    if not is_call or len(inner) != 1:
        return [True] * len(eqn.outvars)
    body, _ = compat.open_jaxpr(inner[0])
    while True:
        results = _computed(inner[0], operands, along)
        # A loop's results come round again, as the inputs that have their types.
        again = {
            v.aval for v, is_computed in zip(body.outvars, results, strict=True) if is_computed
        }
        pairs = zip(body.invars, operands, strict=True)
        more = [is_computed or (name == "scan" and v.aval in again) for v, is_computed in pairs]
        if more == operands:
            return results
        operands = more


def has_narrow_sums(trace: Trace) -> bool:
    """Whether a product or a sum is of floats under 32 bits, so that its order shows."""
    sums = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum")
    eqns = (eqn for eqn in survey.equations(trace.jaxpr) if eqn.primitive.name in sums)
    dtypes = {v.aval.dtype for eqn in eqns for v in (*eqn.invars, *eqn.outvars)}
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)
