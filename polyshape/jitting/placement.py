"""Carries `jax.jit`'s options for arguments and results over to the flat, padded function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from polyshape.inputs import shardings
from polyshape.inputs.signature import Signature
from polyshape.inputs.trees import Node
from polyshape.ir import package
from polyshape.ir.variant import Variant, spec_of

PASSED_ON = ("keep_unused", "device", "backend", "inline", "compiler_options")
SHARDINGS = ("in_shardings", "out_shardings")


def inner_options(
    options: Mapping[str, Any],
    call: Node,
    args: tuple[Any, ...],
    donated: frozenset[str],
    variant: Variant,
) -> dict[str, Any]:
    """`args` has the structure of the positional arguments."""
    layout = variant.padded[0].layout
    leading = layout.position(0)
    inner = {name: options[name] for name in PASSED_ON if name in options}
    inner["donate_argnums"] = tuple(
        i for i, path in enumerate(call.array_paths(), leading) if path[0] in donated
    )
    if "in_shardings" in options:
        given = shardings.of_arguments(options["in_shardings"], call, args)
        inner["in_shardings"] = (
            *[None] * leading,
            *given,
            *(None for _ in layout.arguments[len(given) :]),
        )
    if "out_shardings" in options:
        count = len(variant.outputs)
        given = shardings.of_tree("out_shardings", options["out_shardings"], variant.result, count)
        inner["out_shardings"] = [*given, *[None] * len(variant.computed)]
    return inner


def shard_counts(
    options: Mapping[str, Any], call: Node, args: tuple[Any, ...], signature: Signature
) -> dict[str, int]:
    """For each dimension that `in_shardings` splits, a number that must divide its buckets."""
    if "in_shardings" not in options:
        return {}
    split = []
    for sharding in shardings.of_arguments(options["in_shardings"], call, args):
        mesh = getattr(sharding, "mesh", None) or jax.sharding.get_abstract_mesh()
        if isinstance(sharding, jax.P):
            sharding = jax.NamedSharding(mesh, sharding)
        split.append(package.pieces(spec_of(sharding), mesh.shape))
    return package.shard_counts(signature, split)
