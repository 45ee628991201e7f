"""Decides whether passing a Python scalar for an array, or the reverse, can change a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from polyshape.bucketing import survey
from polyshape.frontend import frames
from polyshape.frontend.check.runs import Runs
from polyshape.frontend.function import Function
from polyshape.ir.trace import Trace
from polyshape.lowering.types import DType


def _kind(dtype: DType) -> int:
    kinds = (jnp.integer, jnp.inexact)
    return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), -1)


def weak_matters(runs: Runs, traces: Sequence[Trace]) -> list[bool]:
    """For each array argument. Weakness shows only against another dtype of the same kind."""
    dtypes = {
        v.aval.dtype
        for trace in traces
        for eqn in survey.equations(trace.jaxpr)
        for v in (*eqn.invars, *eqn.outvars)
        if hasattr(v.aval, "dtype")
    }
    function = runs.function
    specs = list(function.signature.arrays.values())
    exposed = [
        _kind(spec.dtype) >= 0
        and any(d != spec.dtype and _kind(d) == _kind(spec.dtype) for d in dtypes)
        for spec in specs
    ]
    scalars = {i for i, spec in enumerate(specs) if exposed[i] and not spec.shape}
    if scalars:
        runs.leave()
    # Promotion is monotone, so if all weak and all strong agree, every mixture does.
    if scalars and all(
        _computation(function, scalars, trace.point, True)
        == _computation(function, scalars, trace.point, False)
        for trace in traces
    ):
        return [matters and i not in scalars for i, matters in enumerate(exposed)]
    return exposed


def _computation(
    function: Function, scalars: set[int], sizes: Mapping[str, int], weak: bool
) -> Any:
    """The ops and their dtypes, conversions aside, when the scalars are all weak or all strong."""
    specs = [
        jax.ShapeDtypeStruct(s.at(sizes), s.dtype, weak_type=weak if i in scalars else s.weak_type)
        for i, s in enumerate(function.specs, -len(function.weights))
    ]
    try:
        jaxpr = jax.make_jaxpr(lambda *arrays: function(arrays)[1])(*specs)
    except Exception as error:  # The user's code refuses these types, which is a difference.
        if frames.is_our_bug(error):
            raise
        return error
    ops = [
        (eqn.primitive.name, [getattr(v.aval, "dtype", None) for v in eqn.outvars])
        for eqn in survey.equations(jaxpr)
        if eqn.primitive.name != "convert_element_type"
    ]
    return ops, [aval.dtype for aval in jaxpr.out_avals]
