"""Notices when a mutable NNX object that a function closes over has changed since it was traced."""

from __future__ import annotations

from collections.abc import Container

import jax

from polyshape.frontend.function import SPLIT_AND_MERGE, has_changed, is_mutable, snapshot
from polyshape.inputs.places import places
from polyshape.lowering.errors import ExportError, Suggestion


class Captured:
    """The NNX objects that a function can reach, as they were when this was made.

    Args:
        traced: By id, the arrays that its traces hold. Reaching an object is not yet using it.
    """

    def __init__(self, fn: object, traced: Container[int]) -> None:
        reached = places([fn], enters=lambda place: not is_mutable(place.value))
        objects = {id(x): x for _, _, x, _ in reached if is_mutable(x)}.values()
        self._watched = [(x, snapshot([x])) for x in objects]
        self._traced = traced

    def _is_unused(self, leaf: object) -> bool:
        """JAX would have made a copy of anything but its own arrays."""
        return isinstance(leaf, jax.Array) and id(leaf) not in self._traced

    def check(self) -> None:
        for x, before in self._watched:
            if not has_changed([x], before):
                continue
            if before[0] and all(map(self._is_unused, before[0])):
                self._watched = [entry for entry in self._watched if entry[0] is not x]
                continue
            raise ExportError(
                "The function closes over an NNX object that has changed since it was traced, "
                "and the compiled code still holds the old state.",
                Suggestion("pass the object as an argument."),
                SPLIT_AND_MERGE,
            )
