"""The kernel as an op of JAX: called outright, or offered in a module that will be saved.

An offer is a custom call that takes the kernel's operands, and then the same results as plain
StableHLO computes them. Refinement keeps one of the two, and the other is dead code. So one file
runs with kernels, without them, and on a GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from polyshape.kernels import library
from polyshape.lowering import compat
from polyshape.lowering.rules.offers import KERNEL, OFFER
from polyshape.lowering.types import Array, AxisData, IrModule, IrOp, IrValue

# As in native/binding.h.
_IDLE = np.int32(-(2**31))

_offer_p = core.Primitive("polyshape_offer")
_offer_p.multiple_results = True
_offer_p.def_abstract_eval(lambda *avals, plans, count: avals[-count:])


def call(
    plans: str, sizes: Array, inputs: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[Array]:
    """Runs the kernel. The padding of the results is not written."""
    library.load()
    return list(jax.ffi.ffi_call(KERNEL, results)(sizes, *inputs, plans=plans))


def offer(
    plans: str, sizes: Array, inputs: Sequence[Array], plain: Sequence[Array], live: Array = None
) -> list[Array]:
    """In a lane that is not `live`, the kernel does nothing."""
    live = np.True_ if live is None else live
    return list(_offer_p.bind(live, sizes, *inputs, *plain, plans=plans, count=len(plain)))


def _lower(_: object, _live: IrValue, *operands: IrValue, plans: str, count: int) -> Any:
    types = [x.type for x in operands[-count:]]
    return stablehlo.CustomCallOp(
        types, operands, OFFER, backend_config=ir.StringAttr.get(plans)
    ).results


def _batch(
    axis_data: AxisData,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    plans: str,
    count: int,
) -> Any:
    """For a ragged batch. Inputs that all lanes share stay without an axis of lanes."""
    (live, *operands), (live_axis, *axes) = operands, axes
    if all(axis is None for axis in axes):
        return _offer_p.bind(np.True_, *operands, plans=plans, count=count), [None] * count
    moved = []
    for i, (x, axis) in enumerate(zip(operands, axes, strict=True)):
        if axis is not None:
            x = jnp.moveaxis(x, axis, 0)
        elif i == 0 or i >= len(operands) - count:
            x = jnp.broadcast_to(x, (axis_data.size, *x.shape))
        moved.append(x)
    if live_axis is not None:
        moved[0] = jnp.where(live[:, None], moved[0], _IDLE)
    return _offer_p.bind(np.True_, *moved, plans=plans, count=count), [0] * count


compat.register_lowering(_offer_p, _lower)
batching.fancy_primitive_batchers[_offer_p] = _batch


def decline_offers(module: IrModule) -> None:
    """Leaves only the plain form in a module."""
    offers = []

    def visit(op: IrOp) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == OFFER:
            offers.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for op in offers:
        for result, plain in zip(op.results, list(op.operands)[-len(op.results) :], strict=True):
            result.replace_all_uses_with(plain)
        op.erase()
