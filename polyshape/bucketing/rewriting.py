"""Edits a jaxpr and those inside it without tracing them, so their variables and types stay."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jax.extend import core

from polyshape.lowering import compat
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

JAXPRS = (core.Jaxpr, core.ClosedJaxpr)
_SEQUENCES = (tuple, list)


def map_parts(change: Callable[[Any], Any], parameter: Any) -> Any:
    """A parameter with `change` applied inside its tuples and lists; itself, if nothing changes."""
    if not isinstance(parameter, _SEQUENCES):
        return change(parameter)
    parts = [map_parts(change, part) for part in parameter]
    make = getattr(parameter, "_make", type(parameter))
    return parameter if _same(parts, parameter) else make(parts)


class Rewriter:
    """A subclass overrides `equation` or `constant`. What they leave alone stays the same object.

    Args:
        once: Whether equations that share a jaxpr share the changed one too.
    """

    def __init__(self, *, once: bool = True) -> None:
        self._once = once
        self._done: dict[int, tuple[Jaxpr, Jaxpr]] = {}

    def jaxpr(self, closed: Jaxpr) -> Jaxpr:
        if id(closed) in self._done:
            return self._done[id(closed)][1]
        jaxpr, old = compat.open_jaxpr(closed)
        consts, eqns = [*map(self.constant, old)], [*map(self.equation, jaxpr.eqns)]
        outvars = [*map(self._atom, jaxpr.outvars)]
        is_same = _same([*consts, *eqns, *outvars], [*old, *jaxpr.eqns, *jaxpr.outvars])
        new = closed if is_same else compat.rebuild_jaxpr(closed, consts, eqns, outvars)
        if is_same or self._once:
            self._done[id(closed)] = closed, new  # It is kept alive, so that its id is not reused.
        return new

    def equation(self, eqn: Equation) -> Equation:
        """With its literals and its jaxprs rewritten, these in the order of their names."""
        params = {name: map_parts(self._part, x) for name, x in sorted(eqn.params.items())}
        invars = [*map(self._atom, eqn.invars)]
        if _same(invars, eqn.invars) and all(x is eqn.params[name] for name, x in params.items()):
            return eqn
        return eqn.replace(invars=invars, params=eqn.params | params)

    def constant(self, value: Array) -> Array:
        """The value of a constant or of a literal."""
        return value

    def _part(self, x: Any) -> Any:
        return self.jaxpr(x) if isinstance(x, JAXPRS) else x

    def _atom(self, atom: Var) -> Var:
        if not isinstance(atom, core.Literal) or (value := self.constant(atom.val)) is atom.val:
            return atom
        return core.Literal(value, atom.aval)


def _same(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(a is b for a, b in zip(these, those, strict=True))
