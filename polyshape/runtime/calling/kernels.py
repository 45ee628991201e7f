"""Decides, in each process, whether a model runs with the CPU kernels."""

from __future__ import annotations

import dataclasses
from typing import Any

from polyshape.bucketing.policies import power_of_four, power_of_two
from polyshape.ir.package import Package
from polyshape.kernels import library
from polyshape.runtime.arrays.placement import Placement


def why_no_kernels(wanted: bool, platform: str, is_sharded: bool) -> str:
    """Empty if they can run."""
    if not wanted:
        return "kernels=False"
    if platform != "cpu" or is_sharded:
        return "they run on one CPU device only"
    return library.why_missing()


def with_kernels(package: Package, device: Any, wanted: bool) -> Package:
    """The package as it runs on this device, with the default buckets that suit that."""
    placement = Placement(package, device)
    why = why_no_kernels(wanted, placement.platform, placement.mesh is not None)
    if placement.platform != "cpu":  # There padding is cheap, and a compile is dear.
        wide = dict.fromkeys(package.defaults.keys() - _divisors(package), power_of_two())
        package = dataclasses.replace(package, policies={**package.policies, **wide})
    return with_coarse_buckets(dataclasses.replace(package, why_no_kernels=why))


def _divisors(package: Package) -> set[str | None]:
    """A budget is divided by a dimension's bucket, so a wider one there would refuse calls."""
    return {policy.per for policy in package.policies.values()}


def with_coarse_buckets(package: Package) -> Package:
    divisors = _divisors(package)
    coarse = {name: fine for name, fine in package.coarse.items() if name not in divisors}
    chosen = dict.fromkeys(() if package.why_no_kernels else coarse, power_of_four())
    return dataclasses.replace(package, coarse=coarse, policies={**package.policies, **chosen})
