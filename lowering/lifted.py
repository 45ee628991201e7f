"""A lifted module: inspect its symbolic shapes, or refine it to static StableHLO."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend import mlir as jax_mlir
from jaxlib.mlir import ir

from polyshape.lowering import compat
from polyshape.lowering.dims import (
    INT32_MAX,
    Bounds,
    Expr,
    Ranges,
    Shape,
    Size,
    evaluate,
    parse,
)
from polyshape.lowering.dims.expr import terms_of
from polyshape.lowering.errors import RefinementError, ShapeError, Suggestion
from polyshape.lowering.lift import Lifter
from polyshape.lowering.program import Block, Function, Value
from polyshape.lowering.site import RULES, NeedsSizes, describe, source_line
from polyshape.lowering.template import Template


def read_module(serialized: bytes) -> Any:
    """Opens a portable StableHLO artifact in a context of its own."""
    with compat.ir_context() as context:
        try:
            return jax_mlir.deserialize_portable_artifact(serialized, context)
        except (RuntimeError, ValueError) as error:
            raise RefinementError(
                f"This jaxlib cannot read the StableHLO module: {error}",
                Suggestion("upgrade jax and jaxlib to the versions that wrote it."),
            ) from None


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def past_int32(what: str, value: int, sizes: Mapping[str, int], at: str | None) -> ShapeError:
    return ShapeError(
        f"{what} is {value} at {format_sizes(sizes)}, past the int32 limit of {INT32_MAX}.",
        Suggestion("split the input, or use smaller buckets."),
        location=at,
    )


class Lifted:
    """A dynamic StableHLO module in which every value has a symbolic shape.

    `print(lifted)` shows the module with those shapes.
    """

    def __init__(
        self,
        module: Any,
        shapes: Sequence[Shape],
        ranges: Ranges,
        *,
        platform_index: int | None = None,
        shape_only: Collection[int] = (),
    ) -> None:
        """Lifts `module`.

        Args:
            module: An `ir.Module`; it is read and never changed.
            shapes: The shape of each of `main`'s tensor arguments. Axes left off the end must be
                static, as the physical axes of PRNG keys are.
            ranges: The least and greatest size of each dimension.
            platform_index: The value of the leading argument of a multi-platform module.
            shape_only: Positions in `shapes` of arguments that only carry dimensions.
        """
        self._module = module
        self._shapes = shapes
        self._ranges = ranges
        self._platform_index = platform_index
        self._shape_only = shape_only
        self._lifter = Lifter(module, ranges)
        try:
            self._main: Function | None = self._lift()
        except NeedsSizes:
            self._main = None
        else:
            self._template = Template(module, self._main)

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the dimensions."""
        return tuple(self._ranges)

    @property
    def derived(self) -> tuple[str, ...]:
        """The axis sizes that are computed from dimensions, such as `batch*seq`."""
        self._symbolic()
        sizes = {str(size) for size in self._template.extents if isinstance(size, Expr)}
        return tuple(sorted(sizes - set(self._ranges)))

    @property
    def custom_calls(self) -> frozenset[str]:
        """The targets of the module's custom calls, apart from StableHLO's own."""
        found = set()

        def visit(op: Any) -> Any:
            if op.name == "stablehlo.custom_call":
                found.add(op.attributes["call_target_name"].value)
            return ir.WalkResult.ADVANCE

        self._module.operation.walk(visit)
        return frozenset(name for name in found if f"@{name}" not in RULES)

    def bounds(self, size: str) -> tuple[int, int | None]:
        """Numbers between which a size lies. None: no limit short of int32's."""
        low, high = Bounds(self._ranges).range(self._parse(size))
        unbounded = {n: (a, b * b if b == INT32_MAX else b) for n, (a, b) in self._ranges.items()}
        return low, high if Bounds(unbounded).range(self._parse(size))[1] == high else None

    def multiple_of(self, size: str) -> int:
        """The largest number known to divide a size."""
        return math.gcd(*terms_of(self._parse(size)).values())

    def refine(self, sizes: Mapping[str, int]) -> Any:
        """The verified static `ir.Module` at these sizes."""
        return self._refine(sizes, self._ranges)

    def __str__(self) -> str:
        lines: list[str] = []
        main = self._symbolic()
        for function in main.reachable():
            name = "main" if function is main else function.name
            _print_block(f"func @{name}", function.body, {}, lines, "")
        return "\n".join(lines)

    def _parse(self, text: str) -> Size:
        size = parse(text)
        if isinstance(size, Expr) and not size.names <= set(self._ranges):
            raise ShapeError(f"{text!r} is not in terms of the dimensions {self.dimensions}.")
        return size

    def _symbolic(self) -> Function:
        if self._main is None:
            raise RefinementError(
                "The module has no symbolic view: a registered shape function needs numbers."
            )
        return self._main

    def _lift(self) -> Function:
        lifter = self._lifter
        source = lifter.symbols["main"]
        arguments, dropped = [], set()
        shapes = iter(enumerate(self._shapes))
        for i, argument in enumerate(source.regions[0].blocks[0].arguments):
            declared = lifter.declared(argument.type)
            value = Value(declared.shape, declared.element)
            if i == 0 and self._platform_index is not None:
                value.known = np.array(self._platform_index, object)
                dropped.add(i)
            elif declared.shape is not None:
                position, shape = next(shapes)
                value.shape = (*shape, *declared.shape[len(shape) :])
                lifter.check_bounds(value.shape, declared.bounds, source)
                if position in self._shape_only:
                    dropped.add(i)
            arguments.append(value)
        return lifter.entry(arguments, dropped)

    def _refine(self, sizes: Mapping[str, int], shown: Collection[str]) -> Any:
        named = {name: sizes[name] for name in shown}
        if self._main is not None:
            self._check(sizes, named)
            try:
                values = {size: evaluate(size, sizes) for size in self._template.sizes}
                values |= {size: evaluate(size, sizes) for size in self._template.extents}
                usual = all(evaluate(size, sizes) >= 0 for size in self._lifter.assumptions)
            except ZeroDivisionError:
                raise ShapeError(f"A size divides by zero at {format_sizes(named)}.") from None
            for size, op in self._template.extents.items():
                if values[size] > INT32_MAX:
                    what = f"The size {size} of {describe(op)}"
                    raise past_int32(what, values[size], named, source_line(op))
                if values[size] < 0:
                    raise ShapeError(
                        f"The size {size} of {describe(op)} is {values[size]} at "
                        f"{format_sizes(named)}.",
                        location=source_line(op),
                    )
                usual = usual and (isinstance(size, int) or values[size] > 0)
            if usual:
                return self._template.instantiate(values)
        # Empty arrays, or an assumption that fails: lift again, with numbers.
        shapes = [tuple(evaluate(size, sizes) for size in shape) for shape in self._shapes]
        concrete = Lifted(
            self._module,
            shapes,
            {},
            platform_index=self._platform_index,
            shape_only=self._shape_only,
        )
        return concrete._refine(sizes, shown)

    def _check(self, sizes: Mapping[str, int], named: Mapping[str, int]) -> None:
        for check in self._lifter.checks:
            if not check.condition.holds(sizes):
                inputs = {f"{{{i}}}": str(evaluate(s, sizes)) for i, s in enumerate(check.inputs)}
                pieces = re.split(r"(\{\d+\})", check.message)
                message = "".join(inputs.get(piece, piece) for piece in pieces)
                raise ShapeError(
                    f"At {format_sizes(named)}: {message}", location=source_line(check.op)
                )


def _print_block(
    title: str, block: Block, names: dict[Value, str], lines: list[str], indent: str
) -> None:
    def typed(values: Sequence[Value]) -> str:
        return ", ".join(
            f"{names.setdefault(v, f'%{len(names)}')}: {v.element}"
            + ("" if v.shape is None else f"[{', '.join(map(str, v.shape))}]")
            for v in values
        )

    lines.append(f"{indent}{title}({typed(block.arguments)}) {{")
    for node in block.nodes:
        name = describe(node.source) if node.name == "stablehlo.custom_call" else node.name
        name += "".join(f" @{callee.name}" for callee in node.callees)
        call = f"{name}({', '.join(names[v] for v in node.operands)})"
        lines.append(f"{indent}  {typed(node.results)}{' = ' if node.results else ''}{call}")
        for region in node.regions:
            _print_block("region", region, names, lines, indent + "    ")
    lines.append(f"{indent}}}")
