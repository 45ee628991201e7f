"""Chooses the default bucket policy from how much arithmetic a call does.

Finer buckets trade compiles for padding. That pays only where a call takes long enough for its
padding to matter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.bucketing.policies import Policy, power_of_two, two_bit
from polyshape.lowering.dims import evaluate
from polyshape.tracing.trace import Trace

# Multiply-adds at the example's sizes, each raised to `_TYPICAL_SIZE`: milliseconds of a CPU.
HEAVY = 500_000_000
_TYPICAL_SIZE = 32


def _multiply_adds(trace: Trace, example: Mapping[str, int]) -> int:
    variables = trace.region.variables
    sizes = {
        name: max(v.at(max(example[v.dim], _TYPICAL_SIZE)), v.low) for name, v in variables.items()
    }
    sizes |= dict.fromkeys(trace.observer.computed, _TYPICAL_SIZE)
    total = 0
    for eqn in survey.equations(trace.jaxpr):
        with contextlib.suppress(ZeroDivisionError):
            total += evaluate(survey.multiply_adds(eqn), sizes)
    return total


def default_policy(traces: Sequence[Trace], example: Mapping[str, int]) -> Policy:
    return two_bit() if max(_multiply_adds(t, example) for t in traces) >= HEAVY else power_of_two()
