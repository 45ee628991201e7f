"""Chooses the executable for given sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from polyshape.bucketing.policies import NoBucket
from polyshape.lowering.dims import evaluate
from polyshape.runtime.bundle import Bundle
from polyshape.runtime.engine import Recipe
from polyshape.runtime.placement import Placement
from polyshape.runtime.plan import Plan, capacities_at
from polyshape.runtime.program import Program
from polyshape.runtime.variant import Variant


@dataclasses.dataclass(eq=False, slots=True)
class Route:
    """How calls of one exact shape are served.

    Attributes:
        plan: None if no bucket holds the call, which then runs `step` rows at a time.
        promoted: The plan without padding, once that has been judged worth a compile.
        wasted: The seconds that padding is estimated to have cost.
        is_quick: Whether its last call took no longer than any call does.
    """

    sizes: Mapping[str, int]
    variant: Variant
    plan: Plan | None
    step: int = 0
    promoted: Plan | None = None
    wasted: float = 0.0
    is_quick: bool = False
    calls: int = 0


class Router:
    def __init__(self, bundle: Bundle, placement: Placement) -> None:
        self._bundle = bundle
        self._placement = placement

    def route(
        self,
        sizes: Mapping[str, int],
        *,
        unpadded: bool = False,
        growing: bool = False,
        held: Mapping[str, int] | None = None,
    ) -> Route:
        """Args:
        sizes: Those of the dimensions.
        unpadded: Whether to use the exact program, if there is one.
        growing: Whether results should come back at the arguments' capacities.
        held: For some dimensions, the capacity that `Padded` arguments have already.
        """
        bundle = self._bundle
        traced = bundle.traced_sizes(sizes)
        variant = bundle.variant(traced)
        unpadded = unpadded or all(
            bundle.policies[v.dim].kind == "exact" for v in variant.variables.values()
        )
        if isinstance(variant.exact, Program) and (unpadded or not variant.padded):
            recipe = Recipe(variant, variant.exact, tuple(variant.values(traced).items()))
            return Route(sizes, variant, self.plan(recipe, sizes))
        try:
            buckets = bundle.buckets(traced)
        except NoBucket:
            step = self.most_rows(variant, traced)
            if not step:
                raise
            return Route(sizes, variant, None, step)
        held = {n: size for n, size in (held or {}).items() if self._is_free(n)}
        buckets |= {n: size for n, size in held.items() if self._bucket(n, size, 0) == size}
        capacities = capacities_at(variant, variant.padded[0].layout, traced, buckets)
        program = next(p for p in variant.padded if p.baked.items() <= capacities.items())
        if growing and variant.growing is not None:
            program, capacities = self._grow(variant, traced, capacities, held) or (
                program,
                capacities,
            )
        return Route(
            sizes, variant, self.plan(Recipe(variant, program, (*capacities.items(),)), sizes)
        )

    def _is_free(self, name: str) -> bool:
        """Whether a dimension's bucket may be chosen without regard to the others."""
        bundle = self._bundle
        tied = any(policy.per == name for policy in bundle.policies.values())
        tied = tied or bundle.policies[name].kind in ("joint", "budget", "exact")
        return not tied and name not in bundle.pinned and name not in bundle.built_in()

    def _bucket(self, name: str, size: int, extra: int) -> int:
        high = self._bundle.signature.dims[name].high
        return self._bundle.policies[name].capped(size, high + extra)

    def _grow(
        self,
        variant: Variant,
        sizes: Mapping[str, int],
        capacities: Mapping[str, int],
        held: Mapping[str, int],
    ) -> tuple[Program, dict[str, int]] | None:
        """Capacities at which each growing axis ends up at a bucket."""
        assert variant.growing is not None
        chosen = dict(capacities)
        for name, amount in variant.growing.grown.items():
            variable, extra = variant.variables[name], evaluate(amount, capacities)
            if extra < 1 or not self._is_free(variable.dim):
                return None
            needed, have = sizes[variable.dim] + extra, held.get(variable.dim, 0)
            keep = have >= needed and self._bucket(variable.dim, have, extra) == have
            total = have if keep else self._bucket(variable.dim, needed, extra)
            chosen[name] = variable.at(total - extra)
        return variant.growing, chosen

    def most_rows(self, variant: Variant, sizes: Mapping[str, int]) -> int:
        """How many independent rows a bucket can hold at these other sizes."""
        if variant.rows is None:
            return 0
        name = variant.variables[variant.rows].dim
        fits, fails = 0, sizes[name]
        while fails - fits > 1:
            middle = (fits + fails) // 2
            try:
                self._bundle.buckets({**sizes, name: middle})
                fits = middle
            except NoBucket:
                fails = middle
        return fits

    def crops(self, sizes: Mapping[str, int]) -> dict[int, list[int | None]]:
        return {
            i: [None if size is None else evaluate(size, sizes) for size in crop]
            for i, crop in enumerate(self._bundle.vouched.crops)
        }

    def plan(self, recipe: Recipe, sizes: Mapping[str, int]) -> Plan:
        bundle, placement, capacities = self._bundle, self._placement, dict(recipe.capacities)
        shapes = [spec.at(sizes) for spec in bundle.signature.arrays.values()]
        targets = None
        if placement.mesh is not None:
            arguments, _ = placement.ports(recipe.variant, recipe.program, capacities)
            targets = [struct.shape for struct in arguments[len(arguments) - len(shapes) :]]
        return Plan(
            recipe.variant,
            recipe.program.layout,
            bundle.traced_sizes(sizes),
            capacities,
            shapes,
            recipe,
            bundle.vouched.fills,
            self.crops(sizes),
            targets,
            placement.place if placement.explicit else None,
        )
