"""A jaxpr as a list of ops, with equal keys only where two ops compute the same function."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from polyshape.bucketing import survey
from polyshape.ir.content import Keys
from polyshape.lowering import compat

# Where a value comes from, if not from an op in the list. A *free* value depends on the sizes
# alone, as a mask does, and is computed anew wherever it is needed.
INPUT, CONSTANT, FREE = -1, -2, -3
_COSTLY = ("dot_general", "conv_general_dilated", "while", "scan", "sort", "random_bits")


class Value(NamedTuple):
    """Result `number` of the op at position `origin`, or that input, constant or free value."""

    origin: int
    number: int

    def shifted(self, by: int) -> Value:
        return Value(self.origin + by, self.number)


class Op(NamedTuple):
    eqn: Any
    operands: tuple[Value, ...]


def _needed(jaxpr: Any) -> list[Any]:
    used, kept = set(map(id, jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if not used.isdisjoint(map(id, eqn.outvars)):
            used.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _is_cheap(eqn: Any) -> bool:
    inner = (e for sub in survey.subjaxprs(eqn) for e in survey.equations(sub))
    return all(e.primitive.name not in _COSTLY for e in (eqn, *inner))


class Graph:
    """A jaxpr with no effects, whose first `skipped` inputs are unused and whose next is the sizes.

    Attributes:
        keys: One for each op. They cover its free operands, but not the others.
        free: For each free value, a literal, or an op and which of its results.
    """

    SIZES = Value(INPUT, 0)

    def __init__(self, closed: Any, skipped: int) -> None:
        jaxpr, consts = compat.open_jaxpr(closed)
        self.ops: list[Op] = []
        self.keys: list[int] = []
        self.free: list[Any] = []
        self.constants = list(consts)
        self.avals: dict[Value, Any] = {}
        self._content = Keys()
        self._values: dict[Any, Value] = {}
        self._free_values: dict[Hashable, Value] = {}
        for origin, variables in ((INPUT, jaxpr.invars[skipped:]), (CONSTANT, jaxpr.constvars)):
            self._define(variables, [Value(origin, i) for i in range(len(variables))])
        numbers: dict[Hashable, int] = {}
        for eqn in _needed(jaxpr):
            op = Op(eqn, tuple(map(self._read, eqn.invars)))
            free = tuple(v if v.origin == FREE or v == self.SIZES else None for v in op.operands)
            key = numbers.setdefault((self._content.equation(eqn), free), len(numbers))
            results = range(len(eqn.outvars))
            if None not in free and _is_cheap(eqn):
                self._define(eqn.outvars, [self._free((key, i), (op, i)) for i in results])
            else:
                self._define(eqn.outvars, [Value(len(self.ops), i) for i in results])
                self.ops.append(op)
                self.keys.append(key)
        self.results = [*map(self._read, jaxpr.outvars)]

    def _define(self, variables: Sequence[Any], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self._values[variable] = value
            self.avals[value] = variable.aval

    def _free(self, key: Hashable, how: Any) -> Value:
        if key not in self._free_values:
            self._free_values[key] = Value(FREE, len(self.free))
            self.free.append(how)
        return self._free_values[key]

    def _read(self, atom: Any) -> Value:
        if not isinstance(atom, core.Literal):
            return self._values[atom]
        if np.ndim(atom.val):
            value = Value(CONSTANT, len(self.constants))
            self.constants.append(atom.val)
        else:
            value = self._free(self._content.of(atom), atom)
        self.avals[value] = atom.aval
        return value
