"""Chooses between a kernel and the plain form that is offered with it."""

from __future__ import annotations

from collections.abc import Sequence

from polyshape.lowering.program import Text, Value
from polyshape.lowering.site import OpSite, rule

# The targets of two custom calls: the one that a saved module has, and the one that XLA runs.
OFFER = "polyshape.offer"
KERNEL = "polyshape_kernel"


@rule(f"@{OFFER}")
def offer(site: OpSite, *operands: Value) -> Sequence[Value]:
    count = len(site.outputs)
    if not 0 < count < len(operands):
        raise site.error("it has no plain form")
    inputs, plain = operands[:-count], operands[-count:]
    if not site.lifter.kernels:
        return plain
    results = [x.fresh() for x in plain]
    attributes = {
        "call_target_name": (f'"{KERNEL}"',),
        "api_version": ("4 : i32",),
        "backend_config": (f"{{plans = {site.attribute('backend_config')}}}",),
        "operand_layouts": _row_major(inputs),
        "result_layouts": _row_major(results),
    }
    effect = site.attribute("has_side_effect")
    must_run = effect is not None and effect.value
    return site.emit(
        results=results, operands=inputs, attributes=attributes, effectful=must_run, is_named=True
    )


def _row_major(values: Sequence[Value]) -> Text:
    def layout(rank: int) -> str:
        return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"

    return (f"[{', '.join(layout(len(x.dims)) for x in values)}]",)
