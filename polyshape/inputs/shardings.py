"""Spreads `in_shardings` and `out_shardings`, which are pytree prefixes, over the arrays."""

from __future__ import annotations

from typing import Any

import jax

from polyshape.inputs.trees import Node, Tree
from polyshape.lowering.errors import SpecError
from polyshape.lowering.types import Sharding


def _per_array(option: str, prefix: Any, root: Node, tree: Any) -> list[Sharding]:
    entries: list[Sharding] = []

    def extend(entry: Any, subtree: Any) -> None:
        entries.extend([entry] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(extend, prefix, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise SpecError(f"{option} does not match the structure it describes: {error}") from None
    kinds = [node.kind for _, node in root.leaves()]
    return [entry for entry, kind in zip(entries, kinds, strict=True) if kind == "array"]


def of_tree(option: str, prefix: Any, tree: Tree, count: int) -> list[Sharding]:
    """One entry for each of a tree's `count` arrays."""
    return _per_array(option, prefix, tree.root, tree.unflatten([0] * count))


def of_arguments(prefix: Any, call: Node, args: tuple[Any, ...]) -> list[Sharding]:
    """One entry for each array of a call. `args` has the structure of its positional arguments."""
    if len(args) != len(call.keys):
        raise SpecError("As in jax.jit, in_shardings cannot be used with keyword arguments.")
    dynamic = [i for i, node in enumerate(call.children) if node.kind != "static"]
    root = Node("tuple", tuple(dynamic), tuple(call.children[i] for i in dynamic))
    prefix = tuple(prefix) if isinstance(prefix, list) else prefix
    return _per_array("in_shardings", prefix, root, tuple(args[i] for i in dynamic))
