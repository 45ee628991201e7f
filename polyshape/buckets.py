"""Bucket policies, of which a plain list of sizes is one too; planning; packing."""

from polyshape.bucketing.packing import pack
from polyshape.bucketing.planning import plan
from polyshape.bucketing.policies import (
    budget,
    exact,
    joint,
    linear,
    power_of_four,
    power_of_two,
    three_bit,
    two_bit,
)

__all__ = [
    "budget",
    "exact",
    "joint",
    "linear",
    "pack",
    "plan",
    "power_of_four",
    "power_of_two",
    "three_bit",
    "two_bit",
]
