"""Views: arrays that are another array, read in another order. The kernel reads them in place.

A transpose, a reshape, a broadcast, a slice at a fixed start and a conversion to a wider type each
make a view of a view.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Var


class AxisPart(NamedTuple):
    """`size` elements that lie `step` apart along an axis of the base, or are all one (None)."""

    size: Size
    axis: int | None = None
    step: int = 0


# What makes up one axis, the outermost first. An axis of size 1 has no part.
Parts: TypeAlias = tuple[AxisPart, ...]


class StridedView(NamedTuple):
    """An array in terms of its `base`, a variable or a literal.

    The base's axes are its *factors*: one of size `b*s` that a reshape merged counts as two.
    """

    base: Var
    starts: tuple[int, ...]
    axes: tuple[Parts, ...]

    @staticmethod
    def whole(base: Var, factors: Sequence[Shape]) -> StridedView:
        """`factors` are those of each axis."""
        axes, count = [], 0
        for sizes in factors:
            axes.append(tuple(AxisPart(size, count + i, 1) for i, size in enumerate(sizes)))
            count += len(sizes)
        return StridedView(base, (0,) * count, tuple(axes))

    @property
    def repeats(self) -> bool:
        return any(part.axis is None for parts in self.axes for part in parts)

    def with_axes(self, axes: Iterable[Parts]) -> StridedView:
        return self._replace(axes=tuple(axes))

    def reshaped(self, shape: Shape) -> StridedView | None:
        axes = cut([part for parts in self.axes for part in parts], shape)
        return None if axes is None else self.with_axes(axes)

    def sliced(self, axis: int, start: int, size: Size, step: int = 1) -> StridedView | None:
        """The caller vouches that the slice is within the axis."""
        parts = self.axes[axis]
        if len(parts) != 1:
            return self if not parts else None
        (part,), starts = parts, list(self.starts)
        if part.axis is not None:
            starts[part.axis] += start * part.step
        kept = () if size == 1 else (AxisPart(size, part.axis, part.step * step),)
        return StridedView(
            self.base, tuple(starts), (*self.axes[:axis], kept, *self.axes[axis + 1 :])
        )


class Decoded(NamedTuple):
    """Narrow weights, and the kernel's ops that make an array of them, as in `(q - zero) * scale`.

    All views have the array's shape. An op that only rounds has none.
    """

    view: StridedView
    steps: tuple[tuple[str, StridedView | None], ...] = ()

    def viewed(self, change: Callable[[StridedView], StridedView | None]) -> Decoded | None:
        """With the same change to each view, unless it gives None for one."""
        view = change(self.view)
        steps = tuple((op, x and change(x)) for op, x in self.steps)
        is_whole = all(bool(a) == bool(b) for (_, a), (_, b) in zip(steps, self.steps, strict=True))
        return Decoded(view, steps) if view and is_whole else None


def repeated(factors: Iterable[Shape]) -> list[Parts]:
    """Axes along which all elements are one."""
    return [tuple(map(AxisPart, sizes)) for sizes in factors]


def quotient(a: Size, b: Size) -> Size | None:
    """`a / b`, if it leaves no remainder at any sizes."""
    result = a // b
    return result if result * b == a else None


def cut(parts: Sequence[AxisPart], sizes: Shape) -> list[Parts] | None:
    """Deals consecutive parts out to axes of these sizes, dividing a part where that is needed."""
    rest, axes = joined_parts(parts), []
    for size in reversed(sizes):
        taken: list[AxisPart] = []
        while size != 1:
            if not rest:
                return None
            part = rest.pop()
            if (outer := quotient(size, part.size)) is not None:
                taken.append(part)
                size = outer
            elif isinstance(size, int) and (outer := quotient(part.size, size)) is not None:
                taken.append(part._replace(size=size))
                rest.append(AxisPart(outer, part.axis, part.step * size))
                size = 1
            else:
                return None
        axes.append(tuple(reversed(taken)))
    return None if rest else axes[::-1]


def joined_parts(parts: Sequence[AxisPart]) -> list[AxisPart]:
    """The same elements in as few parts as possible. Only static sizes are joined."""
    joined: list[AxisPart] = []
    for part in parts:
        last = joined[-1] if joined else None
        if (
            last is not None
            and isinstance(last.size, int)
            and isinstance(part.size, int)
            and (last.axis, last.step) == (part.axis, part.step * part.size)
        ):
            joined[-1] = part._replace(size=last.size * part.size)
        else:
            joined.append(part)
    return joined
