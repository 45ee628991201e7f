"""Chooses the default bucket policy from how much arithmetic a call does.

Finer buckets trade compiles for padding. That pays only where a call takes long enough for its
padding to matter. The finest need executables that are cheap to hold, as those of one layer are.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from polyshape.bucketing import survey
from polyshape.bucketing.policies import Policy, power_of_two, three_bit, two_bit
from polyshape.inputs.dim import Dim
from polyshape.ir.package import Package
from polyshape.ir.trace import Trace
from polyshape.lowering.dims import evaluate

# Multiply-adds at the example's sizes, each raised to `_TYPICAL_SIZE`: milliseconds of a CPU.
HEAVY = 500_000_000
_TYPICAL_SIZE = 32
MAX_FINE_BUCKETS = 384
# How many a dimension with no `max` is taken to use.
_TYPICAL_BUCKETS = 12


def _multiply_adds(trace: Trace, example: Mapping[str, int]) -> int:
    variables = trace.variables
    sizes = {
        name: max(v.at(max({**trace.point, **example}[v.dim], _TYPICAL_SIZE)), v.low)
        for name, v in variables.items()
    }
    sizes |= dict.fromkeys(trace.computed, _TYPICAL_SIZE)
    total = 0
    for eqn in survey.equations(trace.jaxpr):
        with contextlib.suppress(ZeroDivisionError):
            total += evaluate(survey.multiply_adds(eqn), sizes)
    return total


def _count(policy: Policy, dim: Dim) -> int:
    if policy.per is not None:
        return 1
    if not dim.bounded:
        return _TYPICAL_BUCKETS
    return len([*itertools.islice(policy.between(dim.low, dim.high), MAX_FINE_BUCKETS + 1)])


def default_policy(
    package: Package, chosen: Collection[str], traces: Sequence[Trace], example: Mapping[str, int]
) -> Policy:
    """For the dimensions whose policy is not `chosen` already."""
    if max(_multiply_adds(trace, example) for trace in traces) < HEAVY:
        return power_of_two()
    small = all(variant.padded and variant.padded[0].rolled for variant in package.variants)
    count = math.prod(
        _count(package.policies[name] if name in chosen else three_bit(), dim)
        for name, dim in package.signature.dims.items()
    )
    return three_bit() if small and count <= MAX_FINE_BUCKETS else two_bit()
