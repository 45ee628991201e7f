"""Lifting: one walk over a dynamic module that gives every value a symbolic shape.

Integer arithmetic on dimensions is followed symbolically (`Value.known`), but only shape operands
consume the result. Where the program uses such a number as data, its own ops stay, with their own
overflow behaviour.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jaxlib.mlir import ir

from polyshape.lowering.dims import Bounds, Condition, Ranges, Shape, Size
from polyshape.lowering.errors import RefinementError
from polyshape.lowering.program import (
    Block,
    Instruction,
    Routine,
    Value,
    dense_attribute,
    source_line,
)
from polyshape.lowering.types import IrBlock, IrModule, IrOp, IrType, IrValue


class Declared(NamedTuple):
    """A type as the source module writes it; dynamic sizes and absent bounds are negative."""

    shape: tuple[int, ...] | None
    element: str
    dynamic: bool = False
    bounds: tuple[int, ...] = ()


class SizeCheck(NamedTuple):
    """A condition that valid sizes meet. `{0}`, `{1}`... in `message` stand for `inputs`."""

    condition: Condition
    message: str
    inputs: Sequence[Size]
    op: IrOp


class Lifter:
    """The state of lifting one module.

    Args:
        lift_op: Appends the static form of one op to a block, as `site.lift_op` does.

    Attributes:
        kernels: Whether to take the kernels that the module offers.
        checks: Assertions and bounds, to be tested at each binding.
        assumptions: Sizes that the lifted form takes to be non-negative. At a binding where one
            is not, the module is lifted again with numbers.
    """

    def __init__(
        self, module: IrModule, ranges: Ranges, lift_op: Callable[..., None], kernels: bool = False
    ) -> None:
        self._lift_op = lift_op
        self.module = module
        self.kernels = kernels
        self.symbols = {
            ir.StringAttr(op.attributes["sym_name"]).value: op.operation
            for op in module.body.operations
        }
        self.bounds = Bounds(ranges)
        self.checks: list[SizeCheck] = []
        self.assumptions: set[Size] = set()
        self.summaries: dict[str, str | None] = {}
        self._declared: dict[IrType, Declared] = {}
        self._functions: dict[IrOp, Routine] = {}
        self._active: set[str] = set()
        self._count = 0

    def declared(self, kind: IrType) -> Declared:
        found = self._declared.get(kind)
        if found is None:
            found = self._declared[kind] = _read_type(kind)
        return found

    def check_bounds(self, shape: Shape, bounds: Sequence[int], op: IrOp) -> None:
        for axis, (size, bound) in enumerate(zip(shape, bounds, strict=False)):
            if bound >= 0:
                message = f"Axis {axis} has size {{0}}, past the module's bound of {bound}."
                self.require(Condition.of(size, "<=", bound), message, [size], op)

    def require(self, condition: Condition, message: str, inputs: Sequence[Size], op: IrOp) -> None:
        self.checks.append(SizeCheck(condition, message, inputs, op))

    def assume(self, *sizes: Size) -> bool:
        """Takes the sizes to be non-negative, unless one is known not to be."""
        ranges = [self.bounds.range(size) for size in sizes]
        if any(high < 0 for _, high in ranges):
            return False
        self.assumptions.update(s for s, (low, _) in zip(sizes, ranges, strict=True) if low < 0)
        return True

    def symbol(self, hint: str) -> str:
        """A new symbol name. The source's text is reduced to characters that need no quoting."""
        self._count += 1
        return f"{re.sub(r'[^A-Za-z0-9_.]', '_', hint).lstrip('0123456789.')}_{self._count}"

    def function(self, name: str, arguments: Sequence[Value], *, prune: bool = False) -> Routine:
        """The function `name`, specialised to the arguments. `prune` drops those it ignores."""
        key = (
            name,
            prune,
            *((a.shape, None if a.known is None else tuple(a.known.flat)) for a in arguments),
        )
        if key not in self._functions:
            source = self.symbols[name]
            if name in self._active or not len(source.regions[0].blocks):
                raise RefinementError(
                    f"Cannot refine the function {name!r}: it is recursive or has no body.",
                    location=source_line(source),
                )
            self._active.add(name)
            inner = [Value(a.shape, a.element, a.known) for a in arguments]
            body = self.block(source.regions[0].blocks[0], inner, {})
            self._active.remove(name)
            live: set[Value] = set()
            body.prune(live)
            kept = [i for i, a in enumerate(inner) if a in live or not prune]
            body.arguments = [inner[i] for i in kept]
            self._functions[key] = Routine(self.symbol(name), body, kept, source)
        return self._functions[key]

    def entry(self, arguments: Sequence[Value], dropped: Collection[int]) -> Routine:
        """Lifts `main`. The `dropped` arguments are constants, or carry only a shape."""
        main = self.function("main", arguments)
        body = main.body
        live = {value for node in body.walk() for value in node.operands}
        constants = []
        for value in (body.arguments[i] for i in dropped if body.arguments[i] in live):
            literal = ("" if value.known is None else value.known.item(),)
            attributes = {"value": dense_attribute(value, literal)}
            constants.append(
                Instruction("stablehlo.constant", [], [value], main.source, attributes, False)
            )
        kept = [i for i in main.kept if i not in dropped]
        block = Block([body.arguments[i] for i in kept], constants + body.nodes)
        return Routine("main", block, kept, main.source)

    def block(self, source: IrBlock, arguments: list[Value], env: dict[IrValue, Value]) -> Block:
        block = Block(arguments, [])
        env.update(zip(source.arguments, arguments, strict=True))
        for view in source.operations:
            self._lift_op(self, view.operation, env, block)
        return block


def _read_type(kind: IrType) -> Declared:
    if not isinstance(kind, ir.RankedTensorType):
        if re.search(r"[<x]\?|<\*", str(kind)):
            raise RefinementError(
                f"Cannot refine a value of type {kind}: only ranked tensors may be dynamic."
            )
        return Declared(None, str(kind))
    shape = tuple(max(d, -1) for d in kind.shape)
    bounds = re.fullmatch(r"#stablehlo\.bounds<(.*)>", str(kind.encoding))
    limits = [-1 if "?" in b else int(b) for b in bounds[1].split(",")] if bounds else []
    return Declared(shape, str(kind.element_type), -1 in shape, tuple(limits))
