"""Whether two values of a module are one computation, written twice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from jaxlib.mlir import ir

from polyshape.lowering.types import IrBlock, IrOp, IrValue

# Two of these may give different results for the same operands.
_IMPURE = {f"stablehlo.{name}" for name in ("rng", "custom_call", "infeed", "recv")}


def producer(value: IrValue) -> IrOp:
    """The op that gives a value, or None for the argument of a block."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def _blocks(op: IrOp) -> list[IrBlock]:
    return [block for region in op.regions for block in region.blocks]


def _inside(op: IrOp, functions: Mapping[str, IrOp]) -> Iterator[IrOp]:
    """An op, and all that it runs."""
    pending, called = [op], set()
    while pending:
        yield (op := pending.pop())
        pending += [inner.operation for block in _blocks(op) for inner in block.operations]
        for key in ("callee", "decomposition"):
            if key in op.attributes and (name := op.attributes[key].value) not in called:
                called.add(name)
                pending.append(functions[name])


def _outline(op: IrOp) -> Any:
    attributes = {name: op.attributes[name] for name in op.attributes}
    return op.name, attributes, len(op.operands), [len(b.arguments) for b in _blocks(op)]


def are_equal(first: IrValue, second: IrValue, functions: Mapping[str, IrOp]) -> bool:
    """True if the same pure ops give both from the same values. `functions` are the module's."""
    pending, paired = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a == b or pair in paired:
            continue
        paired.add(pair)
        one, other = producer(a), producer(b)
        if one is None or other is None or a.type != b.type or _outline(one) != _outline(other):
            return False
        if list(one.results).index(a) != list(other.results).index(b):
            return False
        if any(op.name in _IMPURE for op in _inside(one, functions)):
            return False
        pending += zip(one.operands, other.operands, strict=True)
        for blocks in zip(_blocks(one), _blocks(other), strict=True):
            paired.update(zip(*(block.arguments for block in blocks), strict=True))
            returned = (list(block.operations)[-1].operands for block in blocks)
            pending += zip(*returned, strict=True)
    return True
