"""Bucket policies. A plain list of sizes is one too."""

from polyshape.bucketing.policies import exact, linear, power_of_two, two_bit

__all__ = ["exact", "linear", "power_of_two", "two_bit"]
