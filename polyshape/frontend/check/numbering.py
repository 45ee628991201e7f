"""Gives each value of a jaxpr a number, which it shares with all that are computed alike.

Two jaxprs compute the same if their results get the same numbers. So the order of their ops does
not matter, nor do their calls, their unused ops, or where a loop's constants are worked out.

An op's number comes from its primitive, its parameters and its operands. `forms.py` has the ops
that JAX spells in more than one way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing import host
from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.extents import from_jax
from polyshape.frontend.check.parameters import array_checksum, key_of
from polyshape.frontend.check.values import SMALL, Known, Strided, Value
from polyshape.ir.content import computing_params
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, evaluate
from polyshape.lowering.types import Array, Aval, Equation, Extent, Jaxpr, Var

# From an equation and its operands to its results, or to None if it has no other form.
Form: TypeAlias = Callable[["Numbering", Equation, Sequence[Value]], Sequence[Value] | None]
FORMS: dict[str, Form] = {}
# Where an array lies has no bearing on its values.
_PLACEMENTS = ("sharding", "out_sharding")


class Origin(NamedTuple):
    """What a number stands for. `eqns` are its equation and those around that, innermost first."""

    name: str
    operands: Sequence[Value]
    eqns: tuple[Equation, ...]


class Numbering:
    """The numbers of the jaxprs that it has read.

    Attributes:
        origins: By number.
        effects: Stands for the ops with side effects so far, in order.
        depth: How many loops are around the present equation.
        constants: By number, the elements of those that are small.
        outcomes: For the number of a `cond`'s result, its index's key and each branch's value.
        values: Those of the variables of the trace that is being read.
    """

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self.effects: Value = Known(np.zeros(()))
        self.depth = 0
        self.constants: dict[int, Array] = {}
        self.outcomes: dict[int, tuple[Hashable, Sequence[Value]]] = {}
        self.values: Mapping[str, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._sizes: dict[int, tuple[Extent, int]] = {}
        self._eqns: tuple[Equation, ...] = ()

    def read(self, jaxpr: Jaxpr, values: Mapping[str, int]) -> list[Value]:
        """A trace's results, and then its effects, with these values for its variables."""
        self.values, self._sizes = values, {}
        return self.body(jaxpr, [self.bound("argument", i, v) for i, v in _inputs(jaxpr)])

    def body(self, jaxpr: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        """The results and then the effects of a jaxpr that may run any number of times."""
        outer, self.effects = self.effects, Known(np.zeros(()))
        results = [*self.run(jaxpr, operands), self.effects]
        self.effects = outer
        return results

    def run(self, closed: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = {v: self._constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=False)}
        env |= {
            v: self.bound("constant", i, v) for i, v in enumerate(jaxpr.constvars) if v not in env
        }
        env |= zip(jaxpr.invars, operands, strict=True)

        def read(atom: Var) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.val, atom.aval) if is_literal else env[atom]

        around = self._eqns
        for eqn in jaxpr.eqns:
            self._eqns = eqn, *around
            inputs, form = [*map(read, eqn.invars)], FORMS.get(eqn.primitive.name)
            results: Sequence[Value] | None = None
            if not eqn.effects and all(0 in self.shape(v) for v in eqn.outvars):
                results = [self.made("empty", (), (), v) for v in eqn.outvars]
            elif form is not None:
                results = form(self, eqn, inputs)
            if results is None:
                results = self.op(eqn, inputs)
            env |= zip(eqn.outvars, results, strict=True)
        self._eqns = around
        return [*map(read, jaxpr.outvars)]

    def op(self, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
        """The results of an equation as it is written."""
        name = eqn.primitive.name
        details = self.parameters(eqn), *(x.shape for x in operands)
        if eqn.effects:
            operands = self.effect(name, details, operands)
        return [self.made(name, (i, details), operands, v) for i, v in enumerate(eqn.outvars)]

    def effect(self, name: str, details: Hashable, operands: Sequence[Value]) -> list[Value]:
        """Adds an op to `effects`, and returns what its results depend on."""
        operands = [*operands, self.effects]
        self.effects = Strided.whole(self.number(name, details, operands), ())
        return operands

    def made(self, name: str, details: Hashable, operands: Sequence[Value], out: Var) -> Strided:
        """The value of the variable `out`. The operands' axes of size 1 do not count."""
        shape = self.shape(out)
        kind = getattr(out.aval, "dtype", None), tuple(size for size in shape if size != 1)
        return Strided.whole(self.number(name, (details, kind), operands), shape)

    def bound(self, name: str, position: int, v: Var) -> Strided:
        """An input of the trace, or of the loop that is being read."""
        return self.made(name, (self.depth, position), (), v)

    def key(self, x: Value) -> Hashable:
        """Equal for two values that have the same elements in the same order."""
        if 0 in x.shape:
            return "empty"
        view = self.view(x)
        return view.base, view.offset, view.steps

    def view(self, x: Value) -> Strided:
        if isinstance(x, Strided):
            return x
        # It is numbered without the axes along which it repeats, as a broadcast would be.
        array = x.array
        for axis, size in enumerate(array.shape):
            first = array.take([0], axis) if size > 1 else array
            if size > 1 and np.broadcast_to(first, array.shape).tobytes() == array.tobytes():
                array = first
        base = self.number("constant", (array.dtype, array.tobytes()), ())
        self.constants[base] = array
        return Strided.whole(base, array.shape).broadcast(x.shape, range(array.ndim))

    def broadcast(self, x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
        return (x if math.prod(shape) <= SMALL else self.view(x)).broadcast(shape, axes)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return x.reshaped(shape) or Strided.whole(self.number("reshape", (), [x]), shape)

    def size(self, dim: Extent) -> int:
        if type(dim) is int:
            return dim
        if id(dim) not in self._sizes:
            self._sizes[id(dim)] = dim, self.evaluate(from_jax(dim))
        return self._sizes[id(dim)][1]

    def evaluate(self, size: Size) -> int:
        return evaluate(size, self.values)

    def shape(self, v: Var) -> tuple[int, ...]:
        return tuple(map(self.size, getattr(v.aval, "shape", ())))

    def parameters(self, eqn: Equation) -> Hashable:
        listed = [item for item in computing_params(eqn) if item[0] not in _PLACEMENTS]
        return self.key_of(listed) if listed else ()

    def key_of(self, x: object) -> Hashable:
        return key_of(x, self.size, self._function)

    def _function(self, jaxpr: Jaxpr) -> Hashable:
        """The key of a jaxpr among the parameters, such as a reducer."""
        self.depth += 1
        results = self.body(jaxpr, [self.bound("input", i, v) for i, v in _inputs(jaxpr)])
        self.depth -= 1
        return tuple(map(self.key, results))

    def number(self, name: str, details: Hashable, operands: Sequence[Value]) -> int:
        key = name, details, *map(self.key, operands)
        number = self._numbers.setdefault(key, len(self.origins))
        if number == len(self.origins):
            self.origins.append(Origin(name, operands, self._eqns))
        return number

    def _constant(self, x: Array, aval: Aval) -> Value:
        shape = getattr(aval, "shape", ())
        is_array = isinstance(aval, jax.core.ShapedArray) and not isinstance(x, jax.core.Tracer)
        if not is_array:  # A `jax.Ref`, or a value of another trace.
            return Strided.whole(self.number("constant", id(x), ()), [*map(self.size, shape)])
        if aval.dtype == jax.dtypes.float0:
            return Strided.whole(self.number("constant", (), ()), shape)
        if math.prod(shape) <= SMALL and not is_key(aval.dtype):
            if isinstance(x, jax.Array):
                with host.own_transfers():
                    x = host.fetch(x)
            return Known(np.array(x, aval.dtype))
        return Strided.whole(
            self.number("constant", (aval.dtype, math.prod(shape), array_checksum(x)), ()), shape
        )


def _inputs(jaxpr: Jaxpr) -> Iterator[tuple[int, Var]]:
    return enumerate(compat.open_jaxpr(jaxpr)[0].invars)
