"""An embedding lookup, spelled as the kernel's first stage.

The kernel can read a row of a table that is packed for a product, or that is narrow and has scales.
So a tied embedding is held once, and is never widened as a whole.
"""

from __future__ import annotations

import numpy as np
from jax import lax

from polyshape.kernels.grouping.facts import ArrayFacts
from polyshape.kernels.grouping.nodes import Spelled
from polyshape.kernels.grouping.views import StridedView, repeated
from polyshape.kernels.plan import Stage
from polyshape.lowering.types import Equation

_CLAMPING = (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def pick(facts: ArrayFacts, eqn: Equation) -> Spelled | None:
    """For `table[indices]`, where the table is a matrix of weights."""
    (table, indices), (result,), params = eqn.invars, eqn.outvars, eqn.params
    weights, last = facts.as_weights(table), result.aval.ndim - 1
    rows = lax.GatherDimensionNumbers((last,), (0,), (0,))
    if table.aval.ndim != 2 or params["dimension_numbers"] != rows:
        return None
    if not facts.is_given(weights.view.base) or not facts.static_size(table):
        return None
    if indices.aval.dtype != np.int32 or params["slice_sizes"] != (1, table.aval.shape[1]):
        return None
    fill = -1
    if params["mode"] not in _CLAMPING:
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return None
        fill = int(np.array(params["fill_value"], result.aval.dtype).astype("f").view(np.uint32))
    others, summed = repeated(facts.factors(result)), facts.factors(table)[:1]

    def arranged(view: StridedView) -> StridedView:
        return view.with_axes([*others[:last], view.axes[1], view.axes[0]])

    left = facts.view(indices)
    left = left.with_axes([*left.axes[:last], others[last], *repeated(summed)])
    return Spelled(Stage.PICK, left, weights.viewed(arranged), last, summed, fill=fill)
