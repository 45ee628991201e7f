"""The ops that the kernel can compute."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from polyshape.kernels.grouping.views import AxisPart, Decoded, StridedView
from polyshape.kernels.plan import Stage
from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import Equation, Var


class Kind(enum.Enum):
    ELEMENTWISE = "each element follows from the same element of the operands"
    REDUCTION = "it reduces the last axes"
    PRODUCT = "a dot_general, a sum along outer axes (a product with ones), or a `Spelled` op"
    JOIN = "it concatenates or stacks operands of one shape"


class WindowView(NamedTuple):
    """A `plan.Window` along the part `extent` of the left operand. `position` has its steps."""

    extent: AxisPart
    position: StridedView
    low: Size
    spread: int


class Spelled(NamedTuple):
    """A convolution, a pooling or a gather as the kernel's first stage.

    Its views have the axes of the result, and then those that it sums over.

    Attributes:
        columns: The axis of the result that is the stage's columns.
        summed: The factors of each further axis.
    """

    stage: Stage
    left: StridedView
    right: Decoded | None
    columns: int
    summed: Sequence[Shape]
    windows: Sequence[WindowView] = ()
    fill: int = -1


@dataclasses.dataclass(eq=False)
class KernelNode:
    """An op that the kernel can compute.

    Attributes:
        operands: An elementwise op's are broadcast to the result's shape.
        follows: The kinds of node that it is computed from by elementwise ops alone. A product
            with weights does not count.
        numbers: A product's `dimension_numbers`.
        weights: How to read each of its operands as the right one.
        mask: For `x * mask`, which operand the mask is. See `rewrites`.
    """

    eqn: Equation
    kind: Kind
    operands: Sequence[StridedView] = ()
    follows: frozenset[Kind] = frozenset()
    numbers: Any = None
    weights: Sequence[Decoded] = ()
    spelled: Spelled | None = None
    mask: int | None = None

    @property
    def var(self) -> Var:
        return self.eqn.outvars[0]

    @property
    def is_pick(self) -> bool:
        return self.spelled is not None and self.spelled.stage is Stage.PICK
