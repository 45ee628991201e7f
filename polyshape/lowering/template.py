"""Prints a lifted module once, so that each binding only fills in sizes and parses.

The body is MLIR's generic form, and constant. Every type and attribute that holds a size is an
alias, defined in a short header, which is all that changes between bindings.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from jaxlib.mlir import ir

from polyshape.lowering.dims import Expr, Size, product
from polyshape.lowering.errors import RefinementError
from polyshape.lowering.program import (
    Block,
    Instruction,
    Routine,
    Text,
    Value,
    describe,
    name_location,
    source_line,
)
from polyshape.lowering.types import IrModule, IrOp

# Constants with more elements than this skip the text, and are attached after parsing.
_LARGE_CONSTANT = 4096
_MARKER = "polyshape.constant"


class ModuleTemplate:
    """The static module, with its sizes left open.

    Attributes:
        extents: Every symbolic axis size in the module, with the first op that has it.
        sizes: All the expressions that `instantiate` needs values for.
    """

    def __init__(self, module: IrModule, main: Routine) -> None:
        self.extents: dict[Size, Any] = {}
        self._context = module.context
        self._aliases: dict[Text, str] = {}
        self._types: dict[Any, str] = {}
        self._texts: dict[Any, str] = {}
        self._names: dict[Value, str] = {}
        self._constants: list[Any] = []
        self._lines: list[str] = []
        self._sources: list[IrOp] = []
        self._source = module.operation

        kept = self._inherited(module.operation, {"jax.uses_shape_polymorphism"})
        self._line('"builtin.module"() ({')
        for op in module.body.operations:
            if op.operation.name != "func.func":
                self._line(" ".join(op.operation.get_asm().splitlines()))
        for function in main.reachable():
            self._function(function, public=function is main)
        self._line(f"}}) {{{', '.join(kept)}}} : () -> ()")
        self._body = "\n".join(self._lines)
        self.sizes = {p for text in self._aliases for p in text if isinstance(p, Expr)}

    def instantiate(self, values: Mapping[Size, int]) -> IrModule:
        """Parses and verifies the module for one value of each of `sizes`."""
        header = " ".join(
            f"{alias} = {''.join(str(values[p] if isinstance(p, Expr) else p) for p in text)}"
            for text, alias in self._aliases.items()
        )
        try:
            module = ir.Module.parse(f"{header}\n{self._body}", self._context)
        except ir.MLIRError as error:
            raise self._explain(error) from None
        if self._constants:
            module.operation.walk(self._attach_constant)
        return module

    def _attach_constant(self, op: IrOp) -> Any:
        if _MARKER in op.attributes:
            op.attributes["value"] = self._constants[op.attributes[_MARKER].value]
            del op.attributes[_MARKER]
        return ir.WalkResult.ADVANCE

    def _explain(self, error: Any) -> RefinementError:
        diagnostic = error.error_diagnostics[0]
        line = re.search(r":(\d+):\d+", str(diagnostic.location))
        op = self._sources[max(int(line[1]) - 2, 0) if line else 0]
        return RefinementError(
            f"Cannot refine {describe(op)}: its static form is invalid: {diagnostic.message}.",
            location=source_line(op),
        )

    def _line(self, text: str) -> None:
        self._lines.append(text)
        self._sources.append(self._source)

    def _fill(self, text: Text, sigil: str) -> str:
        if not any(isinstance(part, Expr) for part in text):
            return "".join(map(str, text))
        return self._aliases.setdefault(text, f"{sigil}s{len(self._aliases)}")

    def _type(self, value: Value) -> str:
        key = (value.shape, value.element)
        if key not in self._types:
            for size in value.dims:
                self.extents.setdefault(size, self._source)
            self._types[key] = self._fill(value.type_text(), "!")
        return self._types[key]

    def _signature(self, operands: list[Value], results: list[Value]) -> str:
        left, right = (", ".join(map(self._type, side)) for side in (operands, results))
        return f"({left}) -> ({right})"

    def _define(self, value: Value) -> str:
        return self._names.setdefault(value, f"%{len(self._names)}")

    def _inherited(self, op: IrOp, skipped: Any) -> list[str]:
        entries = []
        attributes = op.attributes
        for i in range(len(attributes)):
            entry = attributes[i]
            if entry.name not in skipped:
                key = (entry.name, entry.attr)
                if key not in self._texts:
                    self._texts[key] = f"{ir.StringAttr.get(entry.name, self._context)} = {key[1]}"
                entries.append(self._texts[key])
        return entries

    def _function(self, function: Routine, *, public: bool) -> None:
        body, source = function.body, function.source
        entries = [f'sym_name = "{"main" if public else function.name}"']
        entries += [f'sym_visibility = "{"public" if public else "private"}"']
        if source is not None:
            self._source = source
            rewritten = {"sym_name", "sym_visibility", "function_type", "arg_attrs"}
            entries += self._inherited(source, rewritten)
            if "arg_attrs" in source.attributes:
                listed = source.attributes["arg_attrs"]
                entries.append(f"arg_attrs = [{', '.join(str(listed[i]) for i in function.kept)}]")
        self._line('"func.func"() ({')
        self._block(body)
        entries.append(f"function_type = {self._signature(body.arguments, body.returned)}")
        self._line(f"}}) {{{', '.join(entries)}}} : () -> ()")

    def _block(self, block: Block) -> None:
        arguments = ", ".join(f"{self._define(a)}: {self._type(a)}" for a in block.arguments)
        self._line(f"^entry({arguments}):" if arguments else "^entry:")
        for node in block.nodes:
            self._node(node)

    def _node(self, node: Instruction) -> None:
        self._source = node.source
        results = ", ".join(map(self._define, node.results))
        operands = ", ".join(self._names[operand] for operand in node.operands)
        head = f'{results}{" = " if results else ""}"{node.name}"({operands})'
        entries = [
            f"{name} = {self._fill(text, '#')}"
            for name, text in node.attributes.items()
            if text is not None
        ]
        if node.inherits and self._is_large_constant(node):
            self._constants.append(node.source.attributes["value"])
            width = (int(re.findall(r"\d+", node.results[0].element)[0]) + 7) // 8
            entries.append(f'value = dense<"0x{"00" * width}"> : {self._type(node.results[0])}')
            entries.append(f"{_MARKER} = {len(self._constants) - 1}")
        elif (
            node.inherits
            and node.name == "stablehlo.constant"
            and "complex" in node.results[0].element
        ):
            # jaxlib 0.10 crashes on reading a complex attribute from Python, but can print it.
            printed = node.source.get_asm(use_local_scope=True, assume_verified=True)
            entries.append(f"value = {printed[printed.index('dense<') :]}")
        elif node.inherits:
            entries += self._inherited(node.source, node.attributes)
        for i, region in enumerate(node.regions):
            self._line("}, {" if i else f"{head} ({{")
            self._block(region)
            self._source = node.source
        signature = self._signature(node.operands, node.results)
        signature += name_location(node.source) if node.is_named else ""
        self._line(f"{'})' if node.regions else head} {{{', '.join(entries)}}} : {signature}")

    @staticmethod
    def _is_large_constant(node: Instruction) -> bool:
        if node.name != "stablehlo.constant" or "complex" in node.results[0].element:
            return False
        count = product(node.results[0].dims)
        return isinstance(count, int) and count > _LARGE_CONSTANT
