"""cuDNN's fused attention, forward and backward. It gets the true lengths, and skips the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing.operand import Operand
from polyshape.bucketing.site import Site, rule
from polyshape.lowering.types import Array

# Among the operands. The backward op has three more: the log-sums, the output and its cotangent.
_BIAS, _LENGTHS, _OFFSETS, _PAGES, _LOG_SUMS = 3, (4, 5), 6, 8, 10
# Both masks are aligned with the first query and the first key, so padding at the end moves none.
_WITH_LENGTHS = {"NO_MASK": "PADDING", "CAUSAL": "PADDING_CAUSAL"}
# A padded row's weights come out as 0, whatever the bias that it shares with real rows.
_HUGE = 1e30


@rule(
    "dot_product_attention_fwd_wrapper",
    "dot_product_attention_bwd_wrapper",
    limit="heads; anything with dropout, ALiBi, `score_mod`, offsets or pages",
)
def attention(site: Site, *operands: Operand, mask_type: Any, layout: int, **params: Any) -> Any:
    if params["dropout_rate"] > 0:
        site.refuse("draws a dropout mask that depends on the shape")
    is_plain = operands[_OFFSETS].ndim == operands[_PAGES].ndim == 1 and not params.get("score_mod")
    if not is_plain or mask_type.name == "ALIBI":
        site.refuse("has no padded form with ALiBi, score_mod, offsets or pages")
    steps, heads = (2, 1) if layout else (1, 2)
    site.require_unpadded("heads", *(x.shape[axis] for x in operands[:3] for axis in (heads, 3)))

    # cuDNN reads whole tiles, and a weight of 0 would not keep a NaN out.
    data = [x.masked(_HUGE if i == _LOG_SUMS else 0) for i, x in enumerate(operands)]
    rows = jnp.arange(data[0].shape[0], dtype=np.int32)
    is_real = rows < site.value(operands[0].shape[0])
    for i, x in zip(_LENGTHS, operands, strict=False):
        length = jnp.maximum(site.value(x.shape[steps]), 1)
        if mask_type.name not in _WITH_LENGTHS:
            length = jnp.minimum(length, data[i])
        data[i] = jnp.where(is_real, length, 1).astype(np.int32)
    padding = type(mask_type)[_WITH_LENGTHS.get(mask_type.name, mask_type.name)]
    return _with_lanes(lambda *arrays: site.bind(*arrays, mask_type=padding))(*data)


def _with_lanes(op: Callable[..., list[Array]]) -> Callable[..., Any]:
    """The op, for which lanes are more rows. JAX's own rule takes only some operands with lanes."""
    mapped = jax.custom_batching.custom_vmap(op)

    @mapped.def_vmap
    def as_rows(lanes: Any, has_lanes: Sequence[bool], *arrays: Array) -> Any:
        shapes = [x.shape[1:] if has else x.shape for x, has in zip(arrays, has_lanes, strict=True)]
        rows = shapes[0][0]

        def merged(x: Array, shape: tuple[Any, ...]) -> Array:
            if shape == (0,):  # It is not used.
                return jnp.zeros(0, x.dtype)
            return jnp.broadcast_to(x, (lanes, rows, *shape[1:])).reshape(lanes * rows, *shape[1:])

        results = [x.reshape(lanes, rows, *x.shape[1:]) for x in op(*map(merged, arrays, shapes))]
        if len(results) > _BIAS and shapes[_BIAS][0] != rows:  # The gradient of a shared bias.
            results[_BIAS] = results[_BIAS].sum(1, keepdims=True)
        return results, [True] * len(results)

    return mapped
