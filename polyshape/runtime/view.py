"""The lifted view: a module's symbolic shapes, in terms of the user's dimensions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from polyshape.ir.sizes import Variable
from polyshape.ir.wording import shown
from polyshape.lowering.dims import INT32_MAX, Bounds, Size, names, parse, substitute, var
from polyshape.lowering.dims.expr import terms_of
from polyshape.lowering.errors import ShapeError
from polyshape.lowering.lifted import Lifted
from polyshape.lowering.program import Block, Value, describe


class View:
    """`print(view)` shows each value with its shape, such as `f32[batch*seq, 384]`."""

    def __init__(self, lifted: Lifted, variables: Mapping[str, Variable]) -> None:
        self._main, self._extents = lifted.symbolic()
        self._variables = variables

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the dimensions that the module leaves open."""
        return tuple(v.dim for v in self._variables.values())

    @property
    def derived(self) -> tuple[str, ...]:
        """The axis sizes that are computed from dimensions."""
        sizes = {self._show(size) for size in self._extents if names(size)}
        return tuple(sorted(sizes - set(self.dimensions)))

    def bounds(self, size: str) -> tuple[int, int | None]:
        """Numbers between which a size lies. None: no limit short of int32's."""
        ranges = {name: (v.low, v.high) for name, v in self._variables.items()}
        wider = {
            name: (v.low, v.high * (2 if v.at(INT32_MAX - v.step) < v.high else 1))
            for name, v in self._variables.items()
        }
        low, high = Bounds(ranges).range(self._read(size))
        return low, high if Bounds(wider).range(self._read(size))[1] == high else None

    def multiple_of(self, size: str) -> int:
        """The largest number known to divide a size."""
        return math.gcd(*terms_of(self._read(size)).values())

    def __repr__(self) -> str:
        lines: list[str] = []
        for function in self._main.reachable():
            name = "main" if function is self._main else function.name
            self._print(f"func @{name}", function.body, {}, lines, "")
        return "\n".join(lines)

    def _read(self, text: str) -> Size:
        size = parse(text)
        if not names(size) <= set(self.dimensions):
            raise ShapeError(f"{text!r} is not in terms of the dimensions {self.dimensions}.")
        return substitute(size, {v.dim: v.size(var(n)) for n, v in self._variables.items()})

    def _show(self, size: Size) -> str:
        return str(shown(size, self._variables))

    def _print(
        self, title: str, block: Block, ids: dict[Value, str], lines: list[str], indent: str
    ) -> None:
        def typed(values: Sequence[Value]) -> str:
            return ", ".join(
                f"{ids.setdefault(v, f'%{len(ids)}')}: {v.element}"
                + ("" if v.shape is None else f"[{', '.join(map(self._show, v.shape))}]")
                for v in values
            )

        lines.append(f"{indent}{title}({typed(block.arguments)}) {{")
        for node in block.nodes:
            name = describe(node.source) if node.name == "stablehlo.custom_call" else node.name
            name += "".join(f" @{callee.name}" for callee in node.callees)
            call = f"{name}({', '.join(ids[v] for v in node.operands)})"
            lines.append(f"{indent}  {typed(node.results)}{' = ' if node.results else ''}{call}")
            for region in node.regions:
                self._print("region", region, ids, lines, indent + "    ")
        lines.append(f"{indent}}}")
