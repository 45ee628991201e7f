"""`shard_map`, which `pmap` is too, and the collectives inside it.

Each shard is a padded array of its own, and all have the same true sizes. So where a padded axis is
split, its padding is first dealt out among the shards.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from polyshape.bucketing.operand import Operand, regroup
from polyshape.bucketing.site import Site, rule
from polyshape.lowering import compat
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array, Jaxpr

# These need types that say what differs between shards, which a masked body does without.
TYPED = ("pvary", "psum_invariant", "all_gather_invariant")


def _regrouped(
    site: Site, data: Array, whole: Shape, shard: Shape, counts: Sequence[int], apart: bool
) -> Array:
    for axis, (size, part, count) in enumerate(zip(whole, shard, counts, strict=False)):
        if count > 1 and site.is_padded(size):
            have, want = ((size,), (count, part)) if apart else ((count, part), (size,))
            data = regroup(site.extents, data, axis, have, want)
    return data


@rule("shard_map")
def shard_map(
    site: Site,
    *operands: Operand,
    jaxpr: Jaxpr,
    mesh: Any,
    newly_manual_axes: frozenset[str],
    check_vma: bool,
    **_: object,
) -> list[Array]:
    body, extents = compat.open_jaxpr(jaxpr)[0], site.extents
    in_specs, out_specs = (site.eqn.params[key] for key in ("in_specs", "out_specs"))

    def counts(spec: jax.P) -> list[int]:
        each = (axes if isinstance(axes, tuple) else (axes,) for axes in spec)
        return [math.prod(mesh.shape[a] for a in axes if a in newly_manual_axes) for axes in each]

    def on_one_shard(known: tuple[dict[str, Array], Array], *shards: Array) -> tuple[Array, ...]:
        with extents.elsewhere(*known):
            return tuple(site.interpreter.call_nested(jaxpr, *shards))

    dealt = (
        _regrouped(site, x.data, x.shape, site.interpreter.shape_of(v.aval), counts(spec), True)
        for x, v, spec in zip(operands, body.invars, in_specs, strict=True)
    )
    # It has been differentiated already, so nothing needs to know what differs between shards.
    results = jax.shard_map(
        on_one_shard,
        mesh=mesh,
        in_specs=(jax.P(), *in_specs),
        out_specs=tuple(out_specs),
        axis_names=newly_manual_axes,
        check_vma=False,
    )((extents.variables, extents.live), *dealt)
    return [
        _regrouped(site, x, shape, site.interpreter.shape_of(v.aval), counts(spec), False)
        for x, shape, v, spec in zip(results, site.shapes, body.outvars, out_specs, strict=True)
    ]


@rule(*"psum pmax pmin ppermute pbroadcast".split())
def across_shards(site: Site, *operands: Operand, **_: object) -> Any:
    """These combine or move whole arrays, element by element."""
    return site.bind(*(x.data for x in operands))


@rule("psum_invariant")
def psum_invariant(site: Site, *operands: Operand, axes: Sequence[str]) -> list[Array]:
    return [lax.psum(x.data, axes) for x in operands]


@rule("pvary")
def pvary(site: Site, *operands: Operand, **_: object) -> list[Operand]:
    return list(operands)


@rule("all_gather", "all_gather_invariant")
def all_gather(
    site: Site, x: Operand, *, all_gather_dimension: int, axis_size: int, tiled: bool, **_: object
) -> Array:
    axis, params = all_gather_dimension, site.eqn.params
    groups = params.get("axis_index_groups")
    data = lax.all_gather(
        x.data, params["axis_name"], axis_index_groups=groups, axis=axis, tiled=tiled
    )
    if not tiled or not x.padded_axes([axis]):
        return data
    return regroup(site.extents, data, axis, (axis_size, x.shape[axis]), (site.shape[axis],))


@rule("reduce_scatter")
def reduce_scatter(
    site: Site, x: Operand, *, scatter_dimension: int, axis_size: int, tiled: bool, **_: object
) -> Array:
    data, axis = x.data, scatter_dimension
    if tiled and x.padded_axes([axis]):
        data = regroup(site.extents, data, axis, (x.shape[axis],), (axis_size, site.shape[axis]))
    return site.bind(data)


@rule("all_to_all", limit="the axes that it splits and joins")
def all_to_all(site: Site, x: Operand, *, split_axis: int, concat_axis: int, **_: object) -> Array:
    site.require_unpadded(
        "axes that it splits and joins", x.shape[split_axis], x.shape[concat_axis]
    )
    return site.bind(x.data)
