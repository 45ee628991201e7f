"""What a kernel computes, and the text that native/plan.cc reads it from.

There is one kernel. For each row, it runs up to three stages:

1. a product of `left` and `right`, or another `Stage`, whose result is in register 0;
2. a *row program* of elementwise ops and of reductions along the row;
3. a product of register 0 and `values`, which is stored in `mixed`.

A dense layer with its activation has the first two, a norm has the second, and attention has all.
A convolution is a product whose rows are `Window`s. Registers are float32, whatever a buffer holds.
A plan holds no capacity: the kernel reads those off its buffers, and the true sizes off a vector.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp

from polyshape.lowering.types import DType

# Files hold plans, so a later kernel must still read this version.
VERSION = 2
# Both in the order of native/ops.h.
TYPES = tuple(map(jnp.dtype, "float32 bool bfloat16 float16 int8 uint8 int32".split()))
OPS = """
    load store constant spread reduce_sum reduce_max reduce_min copy neg abs sqrt rsqrt exp expm1
    log log1p tanh logistic erf erfc is_finite add sub mul div max min eq ne lt le select_n
    round_bfloat16 round_float16 at_least at_most
""".split()

FINISH = ("add", "sub", "mul", "add", "add")

# An int of 0 or more, or else the key of an entry in the vector of true sizes.
Number: TypeAlias = Hashable


class Role(enum.IntEnum):
    BATCH = 0  # The right operand of a product differs along it.
    ROW = 1
    COLUMN = 2
    DEPTH = 3  # The first product sums over it.
    WIDTH = 4  # The columns of the second product.
    WINDOW = 5  # A `Window` slides along it. Only `left` has it.


class Stage(enum.IntEnum):
    """What fills register 0. In the last three, each column of `left` stays apart."""

    PRODUCT = 0
    PICK = 1  # `left` has an index into the depth of `right`.
    SUM = 2  # Over the taps of a window, each times `right` if there is one.
    MAX = 3
    MIN = 4


class Window(NamedTuple):
    """A position along a WINDOW axis is the sum of `steps` along the plan's axes, less `low`.

    The elements are at the multiples of `spread`. Any other position counts as neutral.
    """

    low: Number
    spread: int
    steps: Sequence[int]


class BufferView(NamedTuple):
    """Where the elements of an operand are.

    Attributes:
        buffer: Its position among the inputs, and then the outputs. In a ragged batch it may have
            a leading axis of lanes, which the view does not count.
        starts: For each axis of the buffer, the index of the first element.
        moves: For each axis of the plan, the buffer's axis (-1: none) and how far a step goes.
        is_packed: Whether it is a `right` that has been through `packing.pack`: 1 or 0.
    """

    buffer: int
    starts: Sequence[Number]
    moves: Sequence[tuple[int, int]]
    is_packed: Number = 0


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


class Finish(NamedTuple):
    """What most layers do after their first stage, which the kernel does in one pass.

    Attributes:
        views: An operand or -1 for each of `FINISH`. All but the last are the same for each row.
        limits: The bits of the least and of the greatest result.
    """

    views: Sequence[int]
    limits: Sequence[int]


class KernelPlan(NamedTuple):
    """The axes with their true sizes, and the stages. An absent product's views are -1.

    Attributes:
        fill: What a pick gives past the ends, as the bits of a float. -1: the nearest row.
        steps: The ops that turn an element of `right` into a weight, each with a view or -1.
    """

    axes: Sequence[tuple[Role, Number]]
    views: Sequence[BufferView]
    program: Sequence[RowInstruction]
    left: int = -1
    right: int = -1
    values: int = -1
    mixed: int = -1
    stage: Stage = Stage.PRODUCT
    fill: int = -1
    steps: Sequence[tuple[str, int]] = ()
    windows: Sequence[Window] = ()
    finish: Finish | None = None


class Kept(NamedTuple):
    """What a call does with the workspace. See native/workspace.h.

    Its first input and its first output are then the ticket. Arrays have numbers for names.

    Attributes:
        taken: Further inputs: the name, and whether this is the last use.
        made: Further outputs: the name, the type and the true shape.
        is_last: Whether it ends the run.
    """

    taken: Sequence[tuple[int, bool]]
    made: Sequence[tuple[int, DType, Sequence[Number]]]
    is_last: bool


def write(plans: Sequence[KernelPlan], kept: Kept | None = None) -> tuple[str, list[Number]]:
    """The text of plans that run side by side, and the keys of the vector that goes with it."""
    keys: dict[Number, int] = {}

    def number(n: Number) -> int:
        return n if isinstance(n, int) and n >= 0 else -1 - keys.setdefault(n, len(keys))

    def workspace(kept: Kept) -> Iterator[int]:
        yield from (kept.is_last, len(kept.taken))
        for pair in kept.taken:
            yield from pair
        yield len(kept.made)
        for name, dtype, dims in kept.made:
            yield from (name, TYPES.index(dtype), len(dims), *map(number, dims))

    def integers(plan: KernelPlan) -> Iterator[int]:
        yield len(plan.axes)
        for role, size in plan.axes:
            yield from (role, number(size))
        yield len(plan.views)
        for view in plan.views:
            yield from (view.buffer, number(view.is_packed), len(view.starts))
            yield from map(number, view.starts)
            for move in view.moves:
                yield from move
        yield from (plan.left, plan.right, plan.values, plan.mixed)
        yield 1 + max((instruction.result for instruction in plan.program), default=0)
        yield len(plan.program)
        for op, *fields in plan.program:
            yield from (OPS.index(op), *fields)  # type: ignore[misc]
        yield from (plan.stage, plan.fill, len(plan.steps))
        for op, operand in plan.steps:
            yield from (OPS.index(op), operand)
        yield len(plan.windows)
        for window in plan.windows:
            yield from (number(window.low), window.spread, *window.steps)
        yield from (1, *plan.finish.views, *plan.finish.limits) if plan.finish else (0,)

    listed = [VERSION, kept is not None, *(workspace(kept) if kept else ())]
    listed += (n for plan in plans for n in integers(plan))
    return " ".join(str(int(n)) for n in listed), list(keys)
