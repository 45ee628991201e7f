"""Runs a plan on a batch that is in several blocks, or on a mesh."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from polyshape.bucketing import arrays
from polyshape.bucketing.extents import values_of
from polyshape.frontend import meshes
from polyshape.lowering.dims import Shape
from polyshape.lowering.types import Array
from polyshape.ragged.plan import Block, Plan
from polyshape.ragged.stacking import cut_apart
from polyshape.ragged.values import Form, ragged_axes, usual_form


def run(plan: Plan) -> Any:
    arrays = plan.shared, plan.whole()
    typed = [
        s for x in jax.tree.leaves(arrays) if meshes.is_explicit((s := jax.typeof(x).sharding).mesh)
    ]
    if not typed:
        return plan.build(*_in_blocks(plan, *arrays))
    # The ops that lay out a batch have no shardings, so XLA has to choose them.
    split = [
        jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves((arrays[1].sizes, arrays[1].data))
    ]
    mesh, axes = typed[0].mesh, next(filter(None, split), None)
    has_even_rows = plan.batch.block != plan.batch.examples
    specs = [
        jax.P(axes) if has_even_rows or usual_form(shape) is Form.LANES else jax.P()
        for shape in plan.results.shapes
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        untyped = jax.sharding.auto_axes(
            lambda *given: _in_blocks(plan, *given), out_sharding=(specs, jax.P(axes))
        )
        return plan.build(*untyped(*arrays))


def _in_blocks(plan: Plan, shared: Any, whole: Block) -> Any:
    examples, block = plan.batch.examples, plan.batch.block
    if examples == block:
        return plan.run(shared, whole)
    if block % examples == 0:
        return plan.run(shared, _own_part(plan, whole))
    if examples % block:
        raise cut_apart(examples, block)
    count = examples // block
    apart = jax.tree.map(lambda x: x.reshape(count, x.shape[0] // count, *x.shape[1:]), whole)
    found = jax.vmap(plan.run, (None, 0))(shared, apart)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), found)


def _own_part(plan: Plan, whole: Block) -> Block:
    """`shard_map` has cut one block's rows evenly. Each device fetches those of its examples."""
    examples, block = plan.batch.examples, plan.batch.block
    mesh = jax.sharding.get_abstract_mesh()
    varying = jax.typeof(jax.tree.leaves(whole.sizes)[0]).mat.varying
    axes = tuple(name for name in mesh.manual_axes if name in varying or not varying)
    axes = tuple(name for name in axes if mesh.shape[name] > 1)
    if len(axes) != 1 or mesh.shape[axes[0]] * examples != block:
        raise cut_apart(examples, block)
    sizes = {n: lax.all_gather(each[0], axes, tiled=True) for n, each in whole.sizes.items()}
    is_before = lax.iota(np.int32, block) < lax.axis_index(axes) * examples

    def own(x: Array, shape: Shape) -> Array:
        if usual_form(shape) is Form.LANES:
            return x
        start = jnp.where(is_before, values_of(shape[ragged_axes(shape)[0]], sizes), 0).sum(
            dtype=np.int32
        )
        rows = lax.all_gather(x, axes, tiled=True)
        return arrays.take(rows, 0, start + lax.iota(np.int32, rows.shape[0]))

    return whole._replace(
        data=[*map(own, whole.data, (spec.shape for spec in plan.batch.specs.values()))]
    )
