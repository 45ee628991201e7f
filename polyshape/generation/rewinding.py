"""Takes a state back to what it was after fewer tokens.

An array that only ever gets a row for each token is cut. Any other has to have been copied at that
point, in a *mark*.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from polyshape.generation.pool import Cursor
from polyshape.runtime.arrays.padded import Padded, own_copy

# The arrays that cannot be cut, by their positions in the state.
Mark: TypeAlias = Mapping[int, Padded]


@dataclasses.dataclass(frozen=True)
class Rewinder:
    """For one step function.

    Attributes:
        axes: For each array of the state, the one along which it can be cut, if there is one.
    """

    axes: Sequence[int | None]

    @property
    def needs_marks(self) -> bool:
        return None in self.axes

    def mark(self, cursor: Cursor) -> Mark:
        kept = (i for i, axis in enumerate(self.axes) if axis is None)
        if cursor.pool is None:
            return {i: own_copy(cursor.state[i], ()) for i in kept}
        return {i: cursor.pool.read(cursor, i) for i in kept}

    def rewind(self, cursor: Cursor, fed: int, mark: Mark) -> None:
        """`mark` is from when it had been `fed` so many tokens."""
        if any(x.shape != cursor.shapes[i] for i, x in mark.items()):
            cursor.leave()
        shapes = [
            mark[i].shape if axis is None else _shorter(shape, axis, cursor.fed - fed)
            for i, (shape, axis) in enumerate(zip(cursor.shapes, self.axes, strict=True))
        ]
        cursor.shapes, cursor.fed, cursor.is_spoiled = tuple(shapes), fed, False
        if cursor.pool is not None:
            for i, x in mark.items():
                cursor.pool.write(cursor, i, x)
            return
        arrays = (mark.get(i, x) for i, x in enumerate(cursor.state))
        cursor.state = [Padded(x.data, shape) for x, shape in zip(arrays, shapes, strict=True)]
        cursor.is_shared = True


def _shorter(shape: tuple[int, ...], axis: int, by: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] - by, *shape[axis + 1 :])
