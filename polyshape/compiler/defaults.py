"""Chooses the default bucket policy from how much arithmetic a call does.

Finer buckets trade compiles for padding. That pays only where a call takes long enough for its
padding to matter, and not at all where the kernels do the work, since they compute no padding.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.bucketing.policies import Policy, power_of_two, two_bit
from polyshape.ir.trace import Trace
from polyshape.ir.variant import Variant
from polyshape.kernels.grouping import work
from polyshape.lowering.dims import evaluate

# Multiply-adds at the example's sizes, each raised to a typical size: milliseconds of a CPU.
HEAVY = 500_000_000
# Coarse buckets multiply XLA's part by about two for each dimension.
_MOST_WITH_XLA = 0.01
# XLA's part may grow faster than the kernels', so it is weighed at this size too.
_LARGE_SIZE = 256


def _multiply_adds(trace: Trace, example: Mapping[str, int]) -> int:
    variables = trace.variables
    sizes = {
        name: max(v.at(max({**trace.point, **example}[v.dim], work.TYPICAL_SIZE)), v.low)
        for name, v in variables.items()
    }
    sizes |= dict.fromkeys(trace.computed, work.TYPICAL_SIZE)
    total = 0
    for eqn in survey.equations(trace.jaxpr):
        with contextlib.suppress(ZeroDivisionError):
            total += evaluate(survey.multiply_adds(eqn), sizes)
    return total


def default_policy(traces: Sequence[Trace], example: Mapping[str, int]) -> Policy:
    """Without the kernels."""
    is_heavy = max(_multiply_adds(trace, example) for trace in traces) >= HEAVY
    return two_bit() if is_heavy else power_of_two()


def suits_coarse_buckets(trace: Trace, variant: Variant) -> bool:
    """Whether the kernels leave so little to XLA that its padding hardly matters.

    A cache that grows is copied by XLA at every step, which counts for more the longer it is.
    """
    if not variant.kernel_share or "growing" in variant.programs:
        return False
    counted = variant.work
    return all(
        counted.with_xla(sizes) <= _MOST_WITH_XLA * counted.in_kernels.at(sizes)
        for sizes in (trace.typical_sizes(), trace.typical_sizes(_LARGE_SIZE))
    )
