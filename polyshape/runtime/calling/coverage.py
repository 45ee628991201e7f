"""A few sizes that between them reach every executable of a package."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from polyshape.lowering.dims import Condition, var
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.runtime.calling.runner import Runner

MAX_POINTS = 100_000
FEWER = Suggestion("lower a max, use fewer or joint buckets, or call the shapes that matter.")


def points(dims: Collection[str], options: Sequence[Sequence[int]]) -> Iterator[dict[str, int]]:
    """Each combination of one size for each dimension."""
    if math.prod(map(len, options)) > MAX_POINTS:
        raise SpecError(f"warmup would go through more than {MAX_POINTS} shapes.", FEWER)
    return (dict(zip(dims, point, strict=True)) for point in itertools.product(*options))


def sizes_to_try(runner: Runner, name: str, growing: bool = False, empty: bool = True) -> list[int]:
    """Sizes of a dimension that between them reach each of its executables."""
    package, policy = runner.package, runner.plan.policies[name]
    dim = package.signature.dims[name]
    if name in package.pinned:
        return [package.pinned[name]]
    guards = [g for v in (*package.variants, *package.refusals) for g in v.guards]  # type: ignore[attr-defined]
    conditions = [*(guard.condition for guard in guards), *package.signature.constraints]
    if not empty and dim.min == 0 and not dim.sizes:
        dim = dataclasses.replace(dim, min=1)
        conditions = [c for c in conditions if c != Condition.of(var(name), ">=", 1)]
    irregular = any(name in c.names for c in conditions if c.names <= package.signature.dims.keys())
    for v in package.variants:
        report, program = v.reports.get(name), v.program("growing") if growing else None
        irregular |= report is not None and report.strategy in ("retraced", "exact", "traced")
        irregular |= program is not None and any(v.variables[n].dim == name for n in program.grown)
    if policy.kind == "budget" and not irregular:
        return [dim.low]
    if limit := package.signature.limits[name]:
        dim = dataclasses.replace(dim, max=limit) if irregular and not dim.sizes else dim
    if not dim.bounded and policy.kind != "budget":
        limited = dataclasses.replace(dim, max=max(dim.low, 512 * dim.multiple_of))
        raise SpecError(
            f"warmup and precompile need a last bucket, but {name!r} has no max.",
            package.signature.suggest("export with", limited),
            Suggestion(f'give it a list of buckets, such as buckets={{"{name}": [1, 2, 4, 8]}}.'),
        )
    if dim.sizes or irregular:
        high = min(dim.high, policy.values[0]) if policy.kind == "budget" else dim.high
        return list((dim.sizes or range(dim.low, high + 1, dim.multiple_of))[: MAX_POINTS + 1])
    buckets = set(itertools.islice(policy.between(dim.low, dim.high), MAX_POINTS + 1))
    if runner.plan.fine[name] != policy:
        buckets.update(runner.plan.fine[name].between(dim.low, dim.high))
    return [bucket - bucket % dim.multiple_of for bucket in sorted(buckets)]


def fewest_executables(runner: Runner, options: Sequence[Sequence[int]]) -> int:
    """As many as these sizes of each dimension are sure to need. It traces and tries nothing."""
    package, count = runner.package, 1
    if package.refusals or package.signature.constraints:
        return count
    reports = [item for variant in package.variants for item in variant.reports.items()]
    per_size = {name for name, report in reports if report.strategy in ("exact", "traced")}
    for name, sizes in zip(package.signature.dims, options, strict=True):
        is_always = all(name in variant.reports for variant in package.variants)
        if (name in per_size and is_always) or runner.plan.policies[name].kind == "exact":
            count *= len(sizes)
        elif runner.plan.is_free(name) and runner.plan.fine[name] == runner.plan.policies[name]:
            count *= len({runner.plan.alone(name, size) for size in sizes})
    return count
