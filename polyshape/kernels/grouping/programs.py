"""Row programs: JAX's elementwise ops as the kernel's instructions, and registers for them."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from polyshape.kernels.plan import OPS, RowInstruction
from polyshape.lowering.types import Array, Equation

# A truth value is 0.0 or 1.0 in a register.
DTYPES = (np.dtype(np.float32), np.dtype(np.bool_))
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_MAX_POWER = 64


@dataclasses.dataclass(eq=False, frozen=True)
class RowValue:
    """An instruction before it has registers. `number` is its view or its constant's bits."""

    op: str
    is_wide: bool
    operands: Sequence[RowValue] = ()
    number: int = 0


class Builder:
    """Collects values in the order in which they are computed. Equal ones are computed once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, RowValue] = {}

    def add(self, op: str, is_wide: bool, *operands: RowValue, number: int = 0) -> RowValue:
        key = (op, is_wide, operands, number)
        return self._values.setdefault(key, RowValue(op, is_wide, operands, number))

    def constant(self, value: Array, is_wide: bool) -> RowValue:
        return self.add("constant", is_wide, number=int(np.float32(value).view(np.uint32)))

    def op(self, op: str, *operands: RowValue | float) -> RowValue:
        is_wide = next(x.is_wide for x in operands if isinstance(x, RowValue))
        values = (x if isinstance(x, RowValue) else self.constant(x, is_wide) for x in operands)
        return self.add(op, is_wide, *values)

    def instructions(
        self, product: RowValue | None, scores: RowValue | None
    ) -> list[RowInstruction]:
        """Gives out registers. `product` starts in register 0, and `scores` ends there."""
        values = [value for value in self._values.values() if value is not product]
        last_use = {x: i for i, value in enumerate(values) for x in value.operands}
        if scores is not None:
            last_use[scores] = len(values)
        registers = {} if product is None else {product: 0}
        free = list(range(len(registers), len(values) + 2))
        program = []
        for i, value in enumerate(values):
            operands = [registers[x] for x in value.operands]
            dead = {registers[x] for x in value.operands if last_use[x] == i}
            if value.op == "store":
                program.append(RowInstruction("store", value.is_wide, operands[0], value.number))
            else:
                # An elementwise op may overwrite its operand. One that changes width may not.
                # A constant that is not overwritten costs the kernel less.
                alike = (x for x in value.operands if x.is_wide == value.is_wide)
                reusable = dead.intersection(registers[x] for x in alike if x.op != "constant")
                registers[value] = min(reusable) if reusable else heapq.heappop(free)
                dead.discard(registers[value])
                fields = operands or [value.number]
                program.append(RowInstruction(value.op, value.is_wide, registers[value], *fields))
            for register in dead:
                heapq.heappush(free, register)
        if scores is not None and registers[scores] != 0:
            program.append(RowInstruction("copy", True, 0, registers[scores]))
        return program


def _power(b: Builder, x: RowValue, exponent: int) -> RowValue:
    if exponent < 0:
        return b.op("div", 1, _power(b, x, -exponent))
    if exponent <= 1:
        return x
    half = _power(b, x, exponent // 2)
    square = b.op("mul", half, half)
    return b.op("mul", square, x) if exponent % 2 else square


_SPELLED_OUT: dict[str, Callable[..., RowValue]] = {
    "add_any": lambda b, _, x, y: b.op("add", x, y),
    "and": lambda b, _, x, y: b.op("mul", x, y),
    "clamp": lambda b, _, low, x, high: b.op("min", b.op("max", low, x), high),
    "convert_element_type": lambda b, _, x: b.op("ne", x, 0),  # To or from a truth value.
    "ge": lambda b, _, x, y: b.op("le", y, x),
    "gt": lambda b, _, x, y: b.op("lt", y, x),
    "integer_pow": lambda b, params, x: _power(b, x, params["y"]),
    "not": lambda b, _, x: b.op("eq", x, 0),
    "one_minus_square": lambda b, _, x: b.op("mul", b.op("sub", 1, x), b.op("add", 1, x)),
    "or": lambda b, _, x, y: b.op("max", x, y),
    "square": lambda b, _, x: b.op("mul", x, x),
    "xor": lambda b, _, x, y: b.op("ne", x, y),
}
_DIRECT = frozenset(OPS[OPS.index("neg") :])
_ON_TRUTH_VALUES = frozenset("and or xor not eq ne select_n convert_element_type".split())
# Whoever computes these gets the same bits.
_EXACT = _ON_TRUTH_VALUES | frozenset("neg abs max min clamp is_finite lt le gt ge".split())


def is_rounded(name: str) -> bool:
    """Whether the kernel has the op, and may give other bits for it than XLA.

    Even for `a * b + c` and `x / 3`: XLA may fuse the first, and multiplies for the second.
    """
    is_known = name in _DIRECT or name in _SPELLED_OUT or name in ("reduce_sum", "dot_general")
    return is_known and name not in _EXACT


def is_elementwise(eqn: Equation) -> bool:
    """Whether `elementwise` takes it, given that its types are among `DTYPES`."""
    name = eqn.primitive.name
    if name not in _ON_TRUTH_VALUES and eqn.invars[0].aval.dtype == np.bool_:
        return False
    if name == "integer_pow":
        return isinstance(eqn.params["y"], int) and 0 < abs(eqn.params["y"]) <= _MAX_POWER
    if name == "select_n" and len(eqn.invars) != 3:
        return False
    return (name in _DIRECT or name in _SPELLED_OUT) and eqn.params.get("accuracy") is None


def elementwise(builder: Builder, eqn: Equation, operands: Sequence[RowValue]) -> RowValue:
    name = eqn.primitive.name
    if name in _DIRECT:
        return builder.op(name, *operands)
    return _SPELLED_OUT[name](builder, eqn.params, *operands)
