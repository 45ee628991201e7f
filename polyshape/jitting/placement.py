"""Carries `jax.jit`'s options for arguments and results over to the flat, padded function."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from polyshape.inputs.trees import Node
from polyshape.lowering.errors import SpecError
from polyshape.runtime.variant import Variant

PASSED_ON = ("keep_unused", "device", "backend", "inline", "compiler_options")
SHARDINGS = ("in_shardings", "out_shardings")


def _per_array(option: str, prefix: Any, root: Node, tree: Any) -> list[Any]:
    """A pytree prefix of shardings, as one entry for each array of `tree`."""
    entries: list[Any] = []

    def extend(entry: Any, subtree: Any) -> None:
        entries.extend([entry] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(extend, prefix, tree, is_leaf=lambda x: x is None)
    except ValueError as error:
        raise SpecError(f"{option} does not match the structure it describes: {error}") from None
    kinds = [node.kind for _, node in root.leaves()]
    return [entry for entry, kind in zip(entries, kinds, strict=True) if kind == "array"]


def inner_options(
    options: Mapping[str, Any],
    call: Node,
    args: tuple[Any, ...],
    donated: frozenset[str],
    variant: Variant,
    leading: int,
) -> dict[str, Any]:
    """`args` has the structure of the positional arguments; `leading` inputs come before them."""
    inner = {name: options[name] for name in PASSED_ON if name in options}
    paths = [path for path, node in call.leaves() if node.kind == "array"]
    inner["donate_argnums"] = tuple(
        i for i, path in enumerate(paths, leading) if path[0] in donated
    )
    if "in_shardings" in options:
        if len(args) != len(call.keys):
            raise SpecError("As in jax.jit, in_shardings cannot be used with keyword arguments.")
        dynamic = [i for i, node in enumerate(call.children) if node.kind != "static"]
        root = Node("tuple", tuple(dynamic), tuple(call.children[i] for i in dynamic))
        prefix = options["in_shardings"]
        prefix = tuple(prefix) if isinstance(prefix, list) else prefix
        shardings = _per_array("in_shardings", prefix, root, tuple(args[i] for i in dynamic))
        inner["in_shardings"] = (*[None] * leading, *shardings)
    if "out_shardings" in options:
        result = variant.result.unflatten([0] * len(variant.outputs))
        shardings = _per_array(
            "out_shardings", options["out_shardings"], variant.result.root, result
        )
        inner["out_shardings"] = [*shardings, *[None] * len(variant.computed)]
    return inner
