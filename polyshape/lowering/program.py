"""The lifted form of a module: static ops whose types and attributes hold size expressions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyshape.lowering.dims import Shape, Size
from polyshape.lowering.types import IrOp

# Attribute text with sizes left open: ("array<i64: ", n, ">").
Text: TypeAlias = tuple[str | Size, ...]
Known: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class Ramp(NamedTuple):
    """Integers that equal `start + sum(steps[axis] * index[axis])`."""

    start: Size
    steps: tuple[Size, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An SSA value.

    Attributes:
        shape: None for what is not a tensor, such as a token.
        element: The element type's text, or the whole type's if `shape` is None.
        known: The elements as sizes, for small integer tensors that depend on dimensions alone.
        ramps: For index tensors, one ramp for the whole, or one per entry of the last axis.
    """

    shape: Shape | None
    element: str
    known: Known | None = None
    ramps: tuple[Ramp, ...] | None = None

    @property
    def dims(self) -> Shape:
        return self.shape or ()

    def type_text(self) -> Text:
        if self.shape is None:
            return (self.element,)
        return ("tensor<", *(part for d in self.shape for part in (d, "x")), self.element, ">")

    def fresh(self) -> Value:
        """A new value of the same type, with nothing known about its elements."""
        return Value(self.shape, self.element)


@dataclasses.dataclass(eq=False, slots=True)
class Instruction:
    """An op. It has the attributes of `source`, except where `attributes` sets or drops (None)."""

    name: str
    operands: list[Value]
    results: list[Value]
    source: IrOp
    attributes: Mapping[str, Text | None]
    inherits: bool = True
    regions: Sequence[Block] = ()
    callees: Sequence[Routine] = ()
    effectful: bool = False
    # Whether it keeps its source's name, which has the scopes that a profile shows it under.
    is_named: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    arguments: list[Value]
    nodes: list[Instruction]

    @property
    def returned(self) -> list[Value]:
        return self.nodes[-1].operands

    def walk(self) -> Iterator[Instruction]:
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def prune(self, live: set[Value]) -> None:
        """Drops ops that nothing needs, and adds the values still used to `live`."""
        kept: list[Instruction] = []
        for node in reversed(self.nodes):
            if not kept or node.effectful or not live.isdisjoint(node.results):
                kept.append(node)
                live.update(node.operands)
                for region in node.regions:
                    region.prune(live)
        self.nodes = kept[::-1]


@dataclasses.dataclass(eq=False, slots=True)
class Routine:
    """A function specialised to its arguments' shapes. `kept` indexes the source's arguments."""

    name: str
    body: Block
    kept: Sequence[int]
    source: IrOp = None

    @property
    def effectful(self) -> bool:
        return any(node.effectful for node in self.body.nodes)

    def reachable(self) -> list[Routine]:
        """This function and all that it calls."""
        found = {self: None}
        pending = [self]
        while pending:
            for node in pending.pop().body.walk():
                for callee in node.callees:
                    if callee not in found:
                        found[callee] = None
                        pending.append(callee)
        return list(found)


def joined(prefix: str, sizes: Sequence[Size], suffix: str) -> Text:
    parts: list[str | Size] = [prefix]
    for i, size in enumerate(sizes):
        parts += [", ", size] if i else [size]
    return (*parts, suffix)


def array_attribute(sizes: Sequence[Size]) -> Text:
    return joined("array<i64: ", sizes, ">") if len(sizes) else ("array<i64>",)


def padding_attribute(pairs: Sequence[Sequence[Size]]) -> Text:
    rows = [joined(", [" if i else "[", pair, "]") for i, pair in enumerate(pairs)]
    body = ("[", *(part for row in rows for part in row), "]") if rows else ()
    return ("dense<", *body, f"> : tensor<{len(rows)}x2xi64>")


def dense_attribute(value: Value, literal: Text) -> Text:
    return ("dense<", *literal, "> : ", *value.type_text())


def source_line(op: IrOp) -> str | None:
    """The innermost `file:line` in an op's location. JAX records the user's frames only."""
    found = re.search(r'"((?:[^"\\]|\\.)*)":(\d+):\d+', str(op.location))
    return f"{found[1]}:{found[2]}" if found else None


def name_location(op: IrOp) -> str:
    """An op's location with nothing but its name, as MLIR quotes that. Empty if it has none."""
    found = re.match(r'loc\(("(?:[^"\\]|\\.)*")[()]', str(op.location))
    return f" loc({found[1]})" if found else ""


def describe(op: IrOp) -> str:
    if op.name == "stablehlo.custom_call":
        return f"stablehlo.custom_call {op.attributes['call_target_name']}"
    return str(op.name)
