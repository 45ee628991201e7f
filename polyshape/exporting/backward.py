"""The backward pass as a function to export. Gradients are taken before masking."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from polyshape.inputs import trees
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.lowering.dims import names, substitute, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.runtime.inline import is_differentiable
from polyshape.runtime.variant import Variant
from polyshape.tracing.function import Function


def cotangents(variant: Variant) -> tuple[ArraySpec, ...]:
    """The float results' shapes, in terms of the user's dimensions."""
    specs = [*filter(is_differentiable, variant.outputs)]
    if any(names(*spec.shape) & variant.computed.keys() for spec in specs):
        raise ExportError(
            "A result has a data-dependent size, so there is no backward program to store.",
            Suggestion("export the gradient itself: ps.export(jax.grad(loss), ...)."),
        )
    dims = {n: (var(v.dim) - v.offset) // v.step for n, v in variant.variables.items()}
    return tuple(ArraySpec(tuple(substitute(d, dims) for d in s.shape), s.dtype) for s in specs)


def pullback(forward: Function, variant: Variant) -> Function:
    """`(params, *arrays, *cotangents)` to the cotangents of the float weights and arrays.

    It takes only the sizes at which `variant` applies.
    """
    specs = [*forward.signature.arrays.values(), *cotangents(variant)]
    chosen = [i for i, spec in enumerate(forward.specs) if is_differentiable(spec)]

    def backward(params: Sequence[Any], *args: Any) -> list[Any]:
        inputs = dict(enumerate([*params, *args][: len(forward.specs)]))

        def floats(*varied: Any) -> list[Any]:
            _, outputs = forward([*(inputs | dict(zip(chosen, varied, strict=True))).values()])
            return [*filter(is_differentiable, map(jax.numpy.asarray, outputs))]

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
