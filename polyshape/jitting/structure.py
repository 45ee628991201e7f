"""All that `ps.jit` knows of a call, apart from its arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from polyshape.inputs.arguments import Parameters
from polyshape.inputs.metadata import AxisOf, replaced
from polyshape.inputs.statics import static_key
from polyshape.inputs.trees import Node, label
from polyshape.lowering import compat
from polyshape.lowering.errors import SpecError, Suggestion


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A call's tree and its static values.

    Attributes:
        arrays: The positions of the arrays among the leaves, and `statics` those of the others.
        follows_axes: Whether its static data holds an `AxisOf`.
    """

    root: Node
    treedef: Any
    arrays: Sequence[int]
    statics: Sequence[int]
    follows_axes: bool = False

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

    def following(self, shapes: Sequence[tuple[int, ...]]) -> Structure | None:
        """This, with each int in a class's static data that is the size of an axis as that axis.

        It stands for the same call as before. None if there is no such int.
        """
        axes: dict[int, AxisOf] = {}
        for i, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                axes.setdefault(size, AxisOf(i, axis))

        def follow(x: Any) -> Any:
            return axes.get(x, x) if type(x) is int else x

        def mapped(node: Node) -> Node:
            return (
                node
                if node.is_leaf
                else dataclasses.replace(
                    dataclasses.replace(node, children=()).map_metadata(follow),
                    children=tuple(map(mapped, node.children)),
                )
            )

        objects = (node.value for _, node in self.root.walk() if node.kind == "object")
        if all(replaced(value, follow) is value for value in objects):
            return None
        treedef = compat.map_node_data(self.treedef, lambda data: replaced(data, follow))
        return Structure(mapped(self.root), treedef, self.arrays, self.statics, True)

    def identity(self) -> Hashable:
        """Equal for two calls that may share traces, such as one of NumPy and one of JAX arrays."""
        nodes = (node for _, node in self.root.walk())
        return self.treedef, *((n.kind, static_key(n.keys), n.snapshot) for n in nodes)
