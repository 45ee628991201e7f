"""All that `ps.jit` knows of a call, apart from its arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from polyshape.inputs import leaves
from polyshape.inputs.arguments import Parameters
from polyshape.inputs.metadata import AxisOf, replaced
from polyshape.inputs.statics import static_key
from polyshape.inputs.trees import Node, label
from polyshape.lowering import compat
from polyshape.lowering.errors import SpecError, Suggestion
from polyshape.lowering.types import TreeDef


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A call's tree and its static values.

    Attributes:
        arrays: The positions of the arrays among the leaves, and `statics` those of the others.
        scalars: Those of `arrays` that are Python scalars of modules.
        follows_axes: Whether its static data holds an `AxisOf`.
    """

    root: Node
    treedef: TreeDef
    arrays: Sequence[int]
    statics: Sequence[int]
    scalars: leaves.Positions = leaves.NONE
    follows_axes: bool = False

    @staticmethod
    def of(
        parameters: Parameters, call: tuple[Any, Any], scalars: leaves.Positions | None = None
    ) -> Structure:
        """By default, all `scalars` are traced that may be."""
        root, arrays, statics = parameters.describe(call), [], []
        if scalars is None:
            scalars = leaves.scalars(root)
        root = leaves.tracing(root, scalars)
        for i, (path, node) in enumerate(root.leaves()):
            if node.kind == "array":
                arrays.append(i)
                continue
            statics.append(i)
            if node.state is not None:  # Not declared static: `leaves.refuse_objects` judges it.
                continue
            try:
                hash(node.value)
            except TypeError as error:
                raise SpecError(
                    f"The static argument {label(path)} must be hashable: {error}.",
                    Suggestion("pass a tuple or a frozen dataclass."),
                ) from None
        return Structure(root, jax.tree.structure(call), arrays, statics, scalars)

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
        return dataclasses.replace(self, root=mapped(self.root), treedef=treedef, follows_axes=True)

    def identity(self) -> Hashable:
        """Equal for two calls that may share traces, such as one of NumPy and one of JAX arrays."""
        nodes = (node for _, node in self.root.walk())
        return self.treedef, *(
            (n.kind, n.is_setting, static_key(n.keys), n.snapshot, n.state) for n in nodes
        )
