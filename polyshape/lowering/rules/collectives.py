"""Per-device regions (`shard_map`) and the collectives inside them."""

from __future__ import annotations

import math
from typing import Any

from jaxlib.mlir.dialects import sdy, stablehlo

from polyshape.lowering.program import Value
from polyshape.lowering.site import OpSite, rule


def _mesh_sizes(site: OpSite, mesh: Any) -> dict[str, int]:
    if hasattr(mesh, "value"):
        mesh = site.lifter.symbols[mesh.value].attributes["mesh"]
    return {a.name: a.size for a in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes)}


def _group_size(site: OpSite) -> int:
    """Groups are listed in a table, or named by the mesh axes that they span."""
    groups = site.attribute("replica_groups")
    if hasattr(groups.type, "shape"):
        return int(groups.type.shape[1])
    ops: Any = stablehlo
    groups = ops.ReplicaGroupMeshAxesAttr(groups)
    sizes = _mesh_sizes(site, groups.mesh)
    return math.prod(
        ops.SubAxisInfoAttr(axis.sub_axis_info).size if axis.sub_axis_info else sizes[axis.name]
        for axis in map(ops.AxisRefAttr, groups.axes)
    )


@rule("all_gather", "reduce_scatter", "all_to_all")
def resized(site: OpSite, *operands: Value) -> list[Value]:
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


def _shard_counts(site: OpSite, name: str) -> list[list[int]]:
    """For each sharding in the attribute, into how many pieces the manual axes cut each axis."""
    manual = set(sdy.ManualAxesAttr(site.attribute("manual_axes")))
    counts = []
    for entry in sdy.TensorShardingPerValueAttr(site.attribute(name)).shardings:
        sharding = sdy.TensorShardingAttr(entry)
        sizes = _mesh_sizes(site, sharding.mesh_or_ref)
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
def manual_computation(site: OpSite, *operands: Value) -> list[Value]:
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
