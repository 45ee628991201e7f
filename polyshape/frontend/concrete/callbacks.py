"""Lets traces that differ in their host callbacks share a template.

A callback is mostly a closure that each trace makes anew, as that of `eqx.error_if` is, and it may
hold anything that depends on the sizes. So callbacks are not compared. Each is replaced by a
*switch*, whose first operand is the number of the trace, and which calls that trace's own callback.
The number is a literal, and so becomes a hole like any other.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing.rewriting import Rewriter
from polyshape.frontend.concrete.slots import ENTERED
from polyshape.ir.trace import Trace
from polyshape.lowering.types import Array, Equation

_PRIMITIVES = ("pure_callback", "io_callback", "debug_callback")
_NUMBER = jax.core.ShapedArray((), np.int32)


class Callbacks:
    """Those of a function's traces. They are kept for as long as an executable may call them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self.by_number: dict[int, list[Callable[..., Any]]] = {}

    def switched(self, trace: Trace, *, will_run: bool) -> Trace:
        """The trace with a switch for each callback; itself, if it has none."""
        sizes = tuple((name, trace.point[name]) for name in trace.fixed)
        key = sizes, tuple(guard.condition for guard in trace.guards)
        number = self._numbers.get(key, len(self._numbers))
        switcher = _Switcher(self, number)
        jaxpr = switcher.jaxpr(trace.jaxpr)
        if not switcher.found:
            return trace
        self._numbers[key] = number
        if will_run:
            self.by_number[number] = switcher.found
        return dataclasses.replace(trace, jaxpr=jaxpr)


@dataclasses.dataclass(frozen=True)
class _Switch:
    """Calls the callback at one position of a trace."""

    callbacks: Callbacks
    position: int

    def __call__(self, number: Array, *operands: Array) -> Any:
        return self.callbacks.by_number[int(np.asarray(number))][self.position](*operands)


class _Switcher(Rewriter):
    """Puts switches in one trace, and lists what they replace in `found`."""

    def __init__(self, callbacks: Callbacks, number: int) -> None:
        super().__init__(once=False)  # A jaxpr that occurs twice gets other positions each time.
        self.found: list[Callable[..., Any]] = []
        self._callbacks = callbacks
        self._number = core.Literal(np.int32(number), _NUMBER)

    def equation(self, eqn: Equation) -> Equation:
        if eqn.primitive.name in _PRIMITIVES:
            params = eqn.params | {"callback": _Switch(self._callbacks, len(self.found))}
            self.found.append(eqn.params["callback"])
            return eqn.replace(params=params, invars=[self._number, *eqn.invars])
        # The jaxprs of any other can have no holes.
        return super().equation(eqn) if eqn.primitive.name in ENTERED else eqn
