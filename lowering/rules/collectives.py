"""Per-device regions (`shard_map`) and the collectives inside them."""

from __future__ import annotations

import math
from typing import Any

from jaxlib.mlir.dialects import sdy

from polyshape.lowering.program import Value
from polyshape.lowering.site import Site, rule


def _group_size(site: Site) -> int:
    size: int = site.attribute("replica_groups").type.shape[1]
    return size


@rule("all_reduce", "collective_permute", "collective_broadcast", "cross-replica-sum")
def same_shape(site: Site, *operands: Value) -> list[Value]:
    return site.emit([x.dims for x in operands])


@rule("all_gather", "reduce_scatter", "all_to_all")
def resized(site: Site, *operands: Value) -> list[Value]:
    split, joined = {
        "stablehlo.all_gather": (None, "all_gather_dim"),
        "stablehlo.reduce_scatter": ("scatter_dimension", None),
        "stablehlo.all_to_all": ("split_dimension", "concat_dimension"),
    }[site.name]
    shapes = [list(x.dims) for x in operands]
    for shape in shapes:
        if split:
            shape[site.scalar(split)] //= _group_size(site)
        if joined:
            shape[site.scalar(joined)] *= _group_size(site)
    return site.emit(shapes)


def _shard_counts(site: Site, name: str) -> list[list[int]]:
    """For each sharding in the attribute, into how many pieces the manual axes cut each axis."""
    manual = set(sdy.ManualAxesAttr(site.attribute("manual_axes")))
    counts = []
    for entry in sdy.TensorShardingPerValueAttr(site.attribute(name)).shardings:
        sharding = sdy.TensorShardingAttr(entry)
        mesh: Any = sharding.mesh_or_ref
        if hasattr(mesh, "value"):
            mesh = site.lifter.symbols[mesh.value].attributes["mesh"]
        sizes = {a.name: a.size for a in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}
        counts.append(
            [
                math.prod(
                    sizes[axis.name]
                    for axis in map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dimension).axes)
                    if axis.name in manual
                )
                for dimension in sharding.dimension_shardings
            ]
        )
    return counts


@rule("sdy.manual_computation")
def manual_computation(site: Site, *operands: Value) -> list[Value]:
    local = []
    for x, counts in zip(operands, _shard_counts(site, "in_shardings"), strict=True):
        if math.prod(counts) == 1:
            local.append(Value(x.shape, x.element, x.known))
        else:
            local.append(
                Value(tuple(d // n for d, n in zip(x.dims, counts, strict=True)), x.element)
            )
    body = site.region(0, local)
    shapes = [
        [d * n for d, n in zip(x.dims, counts, strict=True)]
        for x, counts in zip(body.returned, _shard_counts(site, "out_shardings"), strict=True)
    ]
    return site.emit(shapes, regions=[body])
