"""Capacities for `ps.Padded` arguments: they keep the one they have for as long as it will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polyshape.ir.package import Package
from polyshape.ir.sizes import in_dimensions
from polyshape.ir.variant import Variant
from polyshape.lowering.dims import evaluate, names
from polyshape.runtime.arrays.padded import Padded


def is_free(package: Package, name: str) -> bool:
    """Whether a dimension's bucket may be chosen without regard to the others."""
    tied = any(policy.per == name for policy in package.policies.values())
    tied = tied or package.policies[name].kind in ("joint", "budget", "exact")
    return not tied and name not in package.pinned and name not in package.built_in


def _bucket(package: Package, name: str, size: int, extra: int = 0) -> int:
    return package.policies[name].capped(size, package.signature.dims[name].high + extra)


def held_capacities(package: Package, arrays: Sequence[Any]) -> dict[str, int]:
    """For some dimensions, the capacity that `Padded` arguments have already."""
    held: dict[str, int] = {}
    for x, spec in zip(arrays, package.signature.arrays.values(), strict=True):
        if isinstance(x, Padded):
            held.update(zip(map(str, spec.shape), x.capacity, strict=True))
    return {n: size for n, size in held.items() if n in package.policies and is_free(package, n)}


def held_buckets(package: Package, variant: Variant, held: Mapping[str, int]) -> dict[str, int]:
    """Those of the held capacities that are buckets.

    A dimension that a result is longer in goes by its true size instead. Its capacity would
    otherwise grow each time that the result is passed back in.
    """
    if not held:
        return {}
    sizes = (in_dimensions(n, variant.variables) for spec in variant.outputs for n in spec.shape)
    longer = names(*(size for size in sizes if str(size) not in held))
    return {
        name: size
        for name, size in held.items()
        if name not in longer and _bucket(package, name, size) == size
    }


def room_to_grow(
    package: Package,
    variant: Variant,
    sizes: Mapping[str, int],
    capacities: Mapping[str, int],
    held: Mapping[str, int],
) -> dict[str, int] | None:
    """Capacities for the variant's growing program, at which each axis ends up at a bucket."""
    if variant.growing is None:
        return None
    chosen = dict(capacities)
    for name, amount in variant.growing.grown.items():
        variable, extra = variant.variables[name], evaluate(amount, capacities)
        if extra < 1 or not is_free(package, variable.dim):
            return None
        needed, total = sizes[variable.dim] + extra, held.get(variable.dim, 0)
        if total < needed or _bucket(package, variable.dim, total, extra) != total:
            total = _bucket(package, variable.dim, needed, extra)
        chosen[name] = variable.at(total - extra)
    return chosen
