"""The backward pass as a function to export. Gradients are taken before masking."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from polyshape.bucketing.arrays import is_differentiable
from polyshape.compiler import selective
from polyshape.frontend.check.parameters import array_checksum
from polyshape.frontend.check.runs import Runs
from polyshape.frontend.function import Function
from polyshape.frontend.meshes import sharded_like
from polyshape.frontend.symbolic.formulas import Formula
from polyshape.inputs import trees
from polyshape.inputs.signature import ArraySpec, Signature
from polyshape.ir.content import Keys
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Group, Variant
from polyshape.lowering.dims import INT32_MAX, Bounds, Size, names, var
from polyshape.lowering.errors import ExportError, Suggestion
from polyshape.lowering.types import Array, Jaxpr


def checksum(jaxpr: Jaxpr) -> int:
    """Of what a trace computes. Two traces of an unchanged function have the same one."""

    def leaf(x: Any) -> Any:
        if isinstance(x, jax.Array | np.ndarray | np.generic):
            return array_checksum(x)
        # Any other object, such as a function, may be made anew by each trace.
        return repr(x) if isinstance(x, str | enum.Enum | np.dtype | Formula) else type(x)

    return hash(Keys(leaf, placed=False).of(jaxpr))


def check_unchanged(function: Function, trace: Trace, exported: int) -> None:
    """The backward pass calls the function again, and must find the `checksum` of the export."""
    if checksum(Runs(function).again(trace.first).jaxpr) != exported:
        raise ExportError(
            "The function no longer computes what was exported, so its gradient would not be "
            "the model's: a value that it closes over has changed.",
            Suggestion("pass such values as params= or as arguments, or export again."),
        )


def cotangents(variant: Variant, group: Group) -> tuple[ArraySpec, ...]:
    """The shapes of some results, in the user's dimensions. A free size is at its largest."""
    specs = [variant.outputs[i] for i in group]
    if any(names(*spec.shape) & variant.computed.keys() for spec in specs):
        raise ExportError(
            "A result has a data-dependent size, so there is no backward program to store.",
            Suggestion("export the gradient itself: ps.export(jax.grad(loss), ...)."),
        )
    free = (
        variant.lookup.capacities(dict.fromkeys(variant.lookup.dims, INT32_MAX))
        if variant.lookup
        else {}
    )
    ends = {name: (1, largest) for name, largest in free.items()}
    ranges = {name: (v.low, v.high) for name, v in variant.variables.items()}
    bounds = Bounds(ranges, {name: (var(name), var(name)) for name in ranges} | ends)

    def size_of(size: Size) -> Size:
        return in_dimensions(bounds.interval(size)[1], variant.variables)

    return tuple(ArraySpec(tuple(map(size_of, spec.shape)), spec.dtype) for spec in specs)


def pullback(forward: Function, variant: Variant, group: Group, selects: bool) -> Function:
    """`(params, *arrays, *cotangents)` to the cotangents of the float weights and arrays.

    It takes the cotangents of the results in `group`, and the sizes at which `variant` applies.
    If it `selects`, a last argument has a bool for each of them: whether it is differentiated.
    """
    specs = [*forward.signature.arrays.values(), *cotangents(variant, group)]
    if selects:
        specs.append(ArraySpec((len(group),), np.dtype(bool)))
    chosen = [i for i, spec in enumerate(forward.specs) if is_differentiable(spec.dtype)]

    def backward(params: Sequence[Array], *args: Array) -> list[Array]:
        inputs = dict(enumerate([*params, *args][: len(forward.specs)]))

        def floats(*varied: Array) -> list[Array]:
            arrays = inputs | dict(zip(chosen, varied, strict=True))
            # On an explicit mesh, shardings leave the types only after the derivative is taken.
            _, outputs = Function.__call__(forward, [*arrays.values()])
            return [jax.numpy.asarray(outputs[i]) for i in group]

        primals = [inputs[i] for i in chosen]
        if selects and primals:
            outputs, vjp = selective.vjp(floats, primals, args[-1])
        else:
            outputs, vjp = jax.vjp(floats, *primals)
        given = list(args[len(forward.signature.arrays) :][: len(group)])
        if variant.lookup is not None:
            pairs = zip(given, outputs, strict=True)
            given = [jax.lax.slice(x, (0,) * y.ndim, y.shape) for x, y in pairs]
        return list(vjp([*map(sharded_like, given, outputs)]))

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
        origin=forward,
        signature=signature,
        call=root,
        treedef=jax.tree.structure(call),
        params=params,
    )
