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
from jax.interpreters import batching, partial_eval
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from polyshape.kernels import library
from polyshape.lowering import compat
from polyshape.lowering.rules.offers import KERNEL, OFFER
from polyshape.lowering.types import (
    Array,
    AxisData,
    Equation,
    IrModule,
    IrOp,
    IrValue,
    LoweringContext,
)

# As in native/binding.h.
_IDLE = np.int32(-(2**31))

_call_p, _offer_p = core.Primitive(KERNEL), core.Primitive("polyshape_offer")
_call_p.multiple_results = _offer_p.multiple_results = True
_call_p.def_abstract_eval(lambda *_, plans, results, must_run: results)
_offer_p.def_abstract_eval(lambda *avals, plans, count, must_run: avals[-count:])


def call(
    plans: str,
    sizes: Array,
    inputs: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    must_run: bool = False,
) -> list[Array]:
    """Runs the kernel. The padding of the results is not written.

    A call that uses the workspace `must_run`: it is never dropped, merged or moved out of a loop.
    """
    library.load()
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    return list(_call_p.bind(sizes, *inputs, plans=plans, results=avals, must_run=must_run))


def offer(
    plans: str,
    sizes: Array,
    inputs: Sequence[Array],
    plain: Sequence[Array],
    live: Array = None,
    must_run: bool = False,
) -> list[Array]:
    """In a lane that is not `live`, the kernel does nothing."""
    operands = np.True_ if live is None else live, sizes, *inputs, *plain
    return list(_offer_p.bind(*operands, plans=plans, count=len(plain), must_run=must_run))


def _lower_call(
    ctx: LoweringContext, *operands: IrValue, plans: str, results: object, must_run: bool
) -> Any:
    return jax.ffi.ffi_lowering(KERNEL, has_side_effect=must_run)(ctx, *operands, plans=plans)


def _lower_offer(
    _: object, _live: IrValue, *operands: IrValue, plans: str, count: int, must_run: bool
) -> Any:
    types, config = [x.type for x in operands[-count:]], ir.StringAttr.get(plans)
    return stablehlo.CustomCallOp(
        types, operands, OFFER, backend_config=config, has_side_effect=must_run or None
    ).results


def _if_needed(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Equation | None]:
    """An effect would keep it too, but would take each call of the program through Python."""
    eqn = rest[-1]  # Newer versions of JAX pass more before it.
    is_needed = any(used) or eqn.params["must_run"]
    return [is_needed] * len(eqn.invars), eqn if is_needed else None


def _batch(
    axis_data: AxisData,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    **params: Any,
) -> Any:
    """For a ragged batch. Inputs that all lanes share stay without an axis of lanes."""
    (live, *operands), (live_axis, *axes), count = operands, axes, params["count"]
    if all(axis is None for axis in axes):
        return _offer_p.bind(np.True_, *operands, **params), [None] * count
    moved = []
    for i, (x, axis) in enumerate(zip(operands, axes, strict=True)):
        if axis is not None:
            x = jnp.moveaxis(x, axis, 0)
        elif i == 0 or i >= len(operands) - count:
            x = jnp.broadcast_to(x, (axis_data.size, *x.shape))
        moved.append(x)
    if live_axis is not None:
        moved[0] = jnp.where(live[:, None], moved[0], _IDLE)
    return _offer_p.bind(np.True_, *moved, **params), [0] * count


compat.register_lowering(_call_p, _lower_call)
compat.register_lowering(_offer_p, _lower_offer)
partial_eval.dce_rules[_call_p] = partial_eval.dce_rules[_offer_p] = _if_needed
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
