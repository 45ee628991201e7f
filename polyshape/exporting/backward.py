"""The backward pass as a function to export. Gradients are taken before masking."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import host, survey
from polyshape.bucketing.arrays import is_key
from polyshape.inputs import trees
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.lowering import compat
from polyshape.lowering.dims import names, substitute, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.runtime.backward import Group, is_differentiable
from polyshape.runtime.variant import Variant
from polyshape.tracing.floats import Formula
from polyshape.tracing.function import Function
from polyshape.tracing.trace import Trace, trace_again

_PLAIN = (int, float, str, Formula, compat.DimExpr)


class Witness:
    """What a trace computed. The backward pass calls the function again, and must find the same."""

    def __init__(self, trace: Trace) -> None:
        self._observer = trace.observer
        self._digest = _digest(trace.jaxpr)

    def check(self, function: Function) -> None:
        if _digest(trace_again(function, self._observer)) != self._digest:
            raise ExportError(
                "The function no longer computes what was exported, so its gradient would not be "
                "the model's: a value that it closes over has changed.",
                Suggestion("pass such values as params= or as arguments, or export again."),
            )


def _digest(jaxpr: Any) -> int:
    """A checksum of the ops, their plain parameters, and the constants."""
    facts: list[Any] = []
    values = [c for inner in survey.walk(jaxpr) for c in compat.open_jaxpr(inner)[1]]
    atoms = list(compat.open_jaxpr(jaxpr)[0].outvars)
    for eqn in survey.equations(jaxpr):
        plain = (x for x in jax.tree.leaves(eqn.params) if isinstance(x, _PLAIN))
        facts.append((eqn.primitive.name, *plain, *(v.aval for v in eqn.outvars)))
        atoms += eqn.invars
    for x in (*values, *(atom.val for atom in atoms if isinstance(atom, core.Literal))):
        if isinstance(x, jax.Array):
            x = host.fetch(jax.random.key_data(x) if is_key(x.dtype) else x)
        facts.append(zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data))
    return zlib.crc32(repr(facts).encode())


def cotangents(variant: Variant, group: Group) -> tuple[ArraySpec, ...]:
    """The shapes of some results, in terms of the user's dimensions."""
    specs = [variant.outputs[i] for i in group]
    if any(names(*spec.shape) & variant.computed.keys() for spec in specs):
        raise ExportError(
            "A result has a data-dependent size, so there is no backward program to store.",
            Suggestion("export the gradient itself: ps.export(jax.grad(loss), ...)."),
        )
    dims = {n: (var(v.dim) - v.offset) // v.step for n, v in variant.variables.items()}
    return tuple(ArraySpec(tuple(substitute(d, dims) for d in s.shape), s.dtype) for s in specs)


def pullback(forward: Function, variant: Variant, group: Group) -> Function:
    """`(params, *arrays, *cotangents)` to the cotangents of the float weights and arrays.

    It takes the cotangents of the results in `group`, and the sizes at which `variant` applies.
    """
    specs = [*forward.signature.arrays.values(), *cotangents(variant, group)]
    chosen = [i for i, spec in enumerate(forward.specs) if is_differentiable(spec)]

    def backward(params: Sequence[Any], *args: Any) -> list[Any]:
        inputs = dict(enumerate([*params, *args][: len(forward.specs)]))

        def floats(*varied: Any) -> list[Any]:
            _, outputs = forward([*(inputs | dict(zip(chosen, varied, strict=True))).values()])
            return [jax.numpy.asarray(outputs[i]) for i in group]

        _, vjp = jax.vjp(floats, *(inputs[i] for i in chosen))
        return list(vjp(list(args[len(forward.signature.arrays) :])))

    call: Any = (tuple([0] * len(specs)), {})
    root = trees.describe({f"arg{i:06}": 0 for i in range(len(specs))})
    signature = Signature(
        {path: spec for (path, _), spec in zip(root.leaves(), specs, strict=True)},
        forward.signature.dims,
        (*forward.signature.constraints, *(guard.condition for guard in variant.guards)),
    )
    params, _ = trees.split([0] * len(forward.weights))
    return dataclasses.replace(
        forward,
        fn=backward,
        signature=signature,
        call=root,
        treedef=jax.tree.structure(call),
        params=params,
    )
