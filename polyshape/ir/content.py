"""Compares jaxprs by what they compute, whatever their variables are called."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax.extend import core

from polyshape.inputs.statics import hash_of
from polyshape.lowering import compat
from polyshape.lowering.types import Array, Equation, Jaxpr, Var

# These parameters are Python functions, for derivatives. What the op computes is in its jaxpr.
_FUNCTIONS = {
    "reduce": ("computation",),
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
}


def computing_params(eqn: Equation) -> list[tuple[str, object]]:
    ignored = _FUNCTIONS.get(eqn.primitive.name, ())
    return [item for item in sorted(eqn.params.items()) if item[0] not in ignored]


class Composed(abc.ABC):
    """A parameter of polyshape's own, which holds a jaxpr with symbolic sizes of its own."""

    @abc.abstractmethod
    def parts(self) -> tuple[object, ...]:
        """All that decides what it computes."""


class _Itself:
    """Equals only a wrapper of the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value


def exactly(x: object) -> Hashable:
    """The key of an array or an opaque parameter. What is not understood equals only itself."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype, x.shape, x.tobytes()
    return _Itself(x) if hash_of(x) is None else (type(x), x)


class Keys:
    """Makes keys that are equal only where the ops, parameters, constants and wiring all are.

    They are stricter than `==`, for which 0.0 is -0.0.

    Args:
        leaf: Gives the key of anything but a jaxpr, a type, a container or a Python number.
        placed: Whether it matters on which mesh and under which settings the ops were traced.
    """

    def __init__(self, leaf: Callable[[object], Hashable] = exactly, placed: bool = True) -> None:
        self._placed = placed
        self._leaf = leaf
        self._jaxprs: dict[_Itself, Hashable] = {}

    def of(self, x: object) -> Hashable:
        if isinstance(x, int | float | complex | compat.DimExpr):
            return type(x), repr(x)  # type: ignore[return-value]
        if isinstance(x, tuple | list):
            return type(x), *map(self.of, x)
        if isinstance(x, dict):
            return dict, *map(self.of, x.items())
        if isinstance(x, Composed):
            return self.of(x.parts())
        if isinstance(x, core.Literal):
            return self.of(x.aval), self.of(x.val)
        if isinstance(x, jax.core.ShapedArray):
            where = (x.sharding, x.memory_space, x.mat) if self._placed else None
            return x.dtype, str(x.shape), x.weak_type, where
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            if (seen := _Itself(x)) not in self._jaxprs:
                self._jaxprs[seen] = self._jaxpr(*compat.open_jaxpr(x))
            return self._jaxprs[seen]
        return self._leaf(x)

    def _equation(self, eqn: Equation) -> Hashable:
        """It covers the types of the operands, but not where they come from."""
        params = [(name, self.of(value)) for name, value in computing_params(eqn)]
        types = [self.of(atom.aval) for atom in (*eqn.invars, *eqn.outvars)]
        return eqn.primitive, tuple(params), tuple(types), eqn.ctx if self._placed else None

    def _jaxpr(self, jaxpr: Jaxpr, consts: Sequence[Array]) -> Hashable:
        made = (v for eqn in jaxpr.eqns for v in eqn.outvars)
        numbers = {v: i for i, v in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

        def atoms(listed: Sequence[Var]) -> Hashable:
            return tuple(self.of(a) if isinstance(a, core.Literal) else numbers[a] for a in listed)

        types = self.of([v.aval for v in (*jaxpr.constvars, *jaxpr.invars)])
        steps = ((self._equation(eqn), atoms(eqn.invars)) for eqn in jaxpr.eqns)
        return self.of([*consts]), types, *steps, atoms(jaxpr.outvars)
