"""All that `ps.jit` knows of a call, apart from its arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from polyshape.inputs.arguments import Parameters
from polyshape.inputs.statics import static_key
from polyshape.inputs.trees import Node, label
from polyshape.lowering.errors import SpecError, Suggestion


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A call's tree and its static values.

    Attributes:
        arrays: The positions of the arrays among the leaves, and `statics` those of the others.
    """

    root: Node
    treedef: Any
    arrays: Sequence[int]
    statics: Sequence[int]

    @staticmethod
    def of(parameters: Parameters, call: tuple[Any, Any]) -> Structure:
        root, arrays, statics = parameters.describe(call), [], []
        for i, (path, node) in enumerate(root.leaves()):
            if node.kind == "array":
                arrays.append(i)
                continue
            statics.append(i)
            try:
                hash(node.value)
            except TypeError as error:
                raise SpecError(
                    f"The static argument {label(path)} must be hashable: {error}.",
                    Suggestion("pass a tuple or a frozen dataclass."),
                ) from None
        return Structure(root, jax.tree.structure(call), arrays, statics)

    def identity(self) -> Hashable:
        """Equal for two calls that may share traces, such as one of NumPy and one of JAX arrays."""
        nodes = (node for _, node in self.root.walk())
        return self.treedef, *((n.kind, static_key(n.keys), n.snapshot) for n in nodes)
