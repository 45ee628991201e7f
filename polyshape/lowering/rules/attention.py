"""cuDNN's fused attention. JAX gives it no result shapes, and writes sizes into its JSON."""

from __future__ import annotations

import re

from jaxlib.mlir import ir

from polyshape.lowering.dims import Shape
from polyshape.lowering.program import Value
from polyshape.lowering.site import OpSite, rule

_TARGETS = [
    f"@__cudnn$fmha{bias}Softmax{dropout}{backward}"
    for bias in ("", "ScaleBias")
    for dropout in ("", "Dropout")
    for backward in ("", "Backward")
]
# The shape of the scores, in the printed attribute, where a quotation mark is \22.
_SCORES = re.compile(r"(.*?\\22dimensions\\22: \[).*?(\].*)")


@rule(*_TARGETS)
def attention(site: OpSite, *operands: Value) -> list[Value]:
    if not any(site.lifter.declared(x.type).dynamic for x in site.op.operands):
        return site.emit(None)
    # Results have the heads before the steps. Their layout tells whether the operands do too.
    heads_first = ir.DenseIntElementsAttr(site.attribute("result_layouts")[0])[1] == 2
    order = (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
    query, key, value = (tuple(x.dims[axis] for axis in order) for x in operands[:3])
    shapes: list[Shape] = [(*query[:3], value[3]), query[:3]]
    if site.scalar("call_target_name").endswith("Backward"):
        shapes = [query, key, value, operands[5].dims]  # The last is the bias, if there is one.
    found = _SCORES.fullmatch(str(site.attribute("backend_config")))
    if found is None:
        raise site.error("its configuration has no shape for the scores")
    scores = [part for size in (*query[:3], key[2]) for part in ("\\22, \\22", size)][1:]
    config = found[1], "\\22", *scores, "\\22", found[2]
    workspace = (0,)
    return site.emit(
        [*shapes[: len(site.outputs) - 1], workspace], attributes={"backend_config": config}
    )
