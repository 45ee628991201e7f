"""Row programs: JAX's elementwise ops as the kernel's instructions, and registers for them."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from polyshape.kernels.plan import FINISH, OPS, Finish, RowInstruction
from polyshape.lowering.types import Array, DType, Equation

FLOATS = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16")))
# What ops compute with. A truth value is 0.0 or 1.0 in a register.
DTYPES = (*FLOATS, jnp.dtype(bool))
BYTES = (jnp.dtype("int8"), jnp.dtype("uint8"))
REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")
_MAX_POWER = 64


@dataclasses.dataclass(eq=False, frozen=True)
class RowValue:
    """An instruction before it has registers. `number` is its view or its constant's bits."""

    op: str
    is_wide: bool
    operands: Sequence[RowValue] = ()
    number: int = 0


def _bits(value: Array) -> int:
    return int(np.float32(value).view(np.uint32))


class Builder:
    """Collects values in the order in which they are computed. Equal ones are computed once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, RowValue] = {}

    def add(self, op: str, is_wide: bool, *operands: RowValue, number: int = 0) -> RowValue:
        key = (op, is_wide, operands, number)
        return self._values.setdefault(key, RowValue(op, is_wide, operands, number))

    def constant(self, value: Array, is_wide: bool) -> RowValue:
        return self.add("constant", is_wide, number=_bits(value))

    def op(self, op: str, *operands: RowValue | float) -> RowValue:
        is_wide = next(x.is_wide for x in operands if isinstance(x, RowValue))
        values = (x if isinstance(x, RowValue) else self.constant(x, is_wide) for x in operands)
        return self.add(op, is_wide, *values)

    def take_finish(
        self, product: RowValue, walks_rows: Callable[[int], bool]
    ) -> tuple[RowValue, Finish | None]:
        """Takes out the first ops that follow the product, as far as they fit a `Finish`.

        Returns the value that is then in register 0.
        """
        users = collections.defaultdict(list)
        for value in self._values.values():
            for operand in value.operands:
                users[operand].append(value)
        numbers, taken = [-1] * len(FINISH) + [_bits(-np.inf), _bits(np.inf)], []
        for i, op in enumerate((*FINISH, "max", "min")):
            if len(users[product]) != 1 or (user := users[product][0]).op != op:
                continue
            other = user.operands[user.operands[0] is product]
            if i >= len(FINISH):  # The kernel's shortcut is wrong for NaN and -0.
                limit = np.uint32(other.number).view(np.float32)
                fits = other.op == "constant" and (abs(limit) > 0 or other.number == 0)
            else:
                fits = other.op == "load" and (op != "sub" or user.operands[0] is product)
                fits = fits and (i == len(FINISH) - 1 or not walks_rows(other.number))
            if fits:
                numbers[i], product = other.number, user
                users[other].remove(user)
                taken += [*user.operands]
        gone = {x for x in taken if x.op not in ("load", "constant") or not users[x]}
        self._values = {key: x for key, x in self._values.items() if x not in gone}
        return product, Finish(numbers[:-2], numbers[-2:]) if taken else None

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
    "convert_element_type": lambda b, p, x: b.op("ne", x, 0) if p["new_dtype"] == np.bool_ else x,
    "ge": lambda b, _, x, y: b.op("le", y, x),
    "gt": lambda b, _, x, y: b.op("lt", y, x),
    "integer_pow": lambda b, params, x: _power(b, x, params["y"]),
    "not": lambda b, _, x: b.op("eq", x, 0),
    "one_minus_square": lambda b, _, x: b.op("mul", b.op("sub", 1, x), b.op("add", 1, x)),
    "or": lambda b, _, x, y: b.op("max", x, y),
    "square": lambda b, _, x: b.op("mul", x, x),
    "xor": lambda b, _, x, y: b.op("ne", x, y),
}
_DIRECT = frozenset(OPS[OPS.index("neg") : OPS.index("select_n") + 1])
_ON_TRUTH_VALUES = frozenset("and or xor not eq ne select_n convert_element_type".split())
# Whoever computes these gets the same bits.
_EXACT = _ON_TRUTH_VALUES | frozenset("neg abs max min clamp is_finite lt le gt ge".split())
_SUMS = ("reduce_sum", "dot_general", "conv_general_dilated", "reduce_window_sum")


def widens(source: DType, target: DType) -> bool:
    """Whether a conversion keeps each value, so that the kernel can read the source instead."""
    if source in BYTES:
        return target in (source, *FLOATS, jnp.int16, jnp.int32)
    return source == target or (source in FLOATS and target == jnp.float32)


def rounding(dtype: DType) -> str | None:
    """The op that takes a register to the nearest value of a type, if it needs one."""
    return f"round_{dtype}" if dtype in FLOATS[1:] else None


def rounded(builder: Builder, x: RowValue, eqn: Equation) -> RowValue:
    """`x` as the result of an op, whose type may be narrower than a register."""
    name, op = eqn.primitive.name, rounding(eqn.outvars[0].aval.dtype)
    is_exact = not is_rounded(name) and name != "convert_element_type"
    return x if op is None or is_exact else builder.op(op, x)


def is_rounded(name: str) -> bool:
    """Whether the kernel has the op, and may give other bits for it than XLA.

    Even for `a * b + c` and `x / 3`: XLA may fuse the first, and multiplies for the second.
    """
    is_known = name in _DIRECT or name in _SPELLED_OUT or name in _SUMS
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
