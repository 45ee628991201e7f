"""What a kernel computes, and the text that native/plan.cc reads it from.

There is one kernel. For each row, it runs up to three stages:

1. a product of `left` and `right`, whose result is in register 0;
2. a *row program* of elementwise ops and of reductions along the row;
3. a product of register 0 and `values`, which is stored in `mixed`.

A dense layer with its activation has the first two, a norm has the second, and attention has all.
A plan holds no capacity: the kernel reads those off its buffers, and the true sizes off a vector.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

# Files hold plans, so a later kernel must still read this version.
VERSION = 1
# In the order of native/ops.h.
OPS = """
    load store constant spread reduce_sum reduce_max reduce_min copy neg abs sqrt rsqrt exp expm1
    log log1p tanh logistic erf erfc is_finite add sub mul div max min eq ne lt le select_n
""".split()

# An int, or else the key of an entry in the vector of true sizes.
Number: TypeAlias = Hashable


class Role(enum.IntEnum):
    BATCH = 0  # The right operand of a product differs along it.
    ROW = 1
    COLUMN = 2
    DEPTH = 3  # The first product sums over it.
    WIDTH = 4  # The columns of the second product.


class BufferView(NamedTuple):
    """Where the elements of an operand are.

    Attributes:
        buffer: Its position among the inputs, and then the outputs. In a ragged batch it may have
            a leading axis of lanes, which the view does not count.
        starts: For each axis of the buffer, the index of the first element.
        moves: For each axis of the plan, the buffer's axis (-1: none) and how far a step goes.
        is_packed: Whether it is a `right` that has been through `packing.pack`.
    """

    buffer: int
    starts: Sequence[Number]
    moves: Sequence[tuple[int, int]]
    is_packed: bool = False


class RowInstruction(NamedTuple):
    """`result = op(a, b, c)`, on registers that are wide (a row each) or narrow (one value).

    For `load`, `a` is a view; for `constant`, the bits of a float. `store` writes `result` to the
    view `a`. A reduction makes a wide register narrow, and `spread` does the reverse.
    """

    op: str
    is_wide: bool
    result: int
    a: int
    b: int = 0
    c: int = 0


class KernelPlan(NamedTuple):
    """The axes with their true sizes, and the stages. An absent product's views are -1."""

    axes: Sequence[tuple[Role, Number]]
    views: Sequence[BufferView]
    program: Sequence[RowInstruction]
    left: int = -1
    right: int = -1
    values: int = -1
    mixed: int = -1


def write(plans: Sequence[KernelPlan]) -> tuple[str, list[Number]]:
    """The text of plans that run side by side, and the keys of the vector that goes with it."""
    keys: dict[Number, int] = {}

    def number(n: Number) -> int:
        return n if isinstance(n, int) else -1 - keys.setdefault(n, len(keys))

    def integers(plan: KernelPlan) -> Iterator[int]:
        yield len(plan.axes)
        for role, size in plan.axes:
            yield from (role, number(size))
        yield len(plan.views)
        for view in plan.views:
            yield from (view.buffer, view.is_packed, len(view.starts), *map(number, view.starts))
            for move in view.moves:
                yield from move
        yield from (plan.left, plan.right, plan.values, plan.mixed)
        yield 1 + max((instruction.result for instruction in plan.program), default=0)
        yield len(plan.program)
        for op, *fields in plan.program:
            yield from (OPS.index(op), *fields)  # type: ignore[misc]

    listed = [VERSION, *(n for plan in plans for n in integers(plan))]
    return " ".join(str(int(n)) for n in listed), list(keys)
