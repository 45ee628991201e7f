"""Takes a jaxpr apart into a skeleton and slots, and puts one together with other slots.

A *slot* is a place in which traces at different sizes may differ and still share an executable:
a size in a shape or in a parameter, a literal, or a constant. All the rest is the *skeleton*.
`SlotReader` and `SlotWriter` visit the slots in the same order.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.extents import from_jax, to_jax
from polyshape.bucketing.rewriting import JAXPRS, map_parts
from polyshape.frontend.replay import CALLS
from polyshape.ir.content import Keys, computing_params
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, apply, product, var
from polyshape.lowering.dims.expr import terms_of
from polyshape.lowering.types import Array, Aval, Extent, Jaxpr, Var

# The parameters that mask rules take as sizes: those that give a shape, and those that do not.
_EXTENTS = set("shape new_sizes sizes slice_sizes length k reps permutation_size".split())
_EXTENTS |= {"window_dimensions", "feature_group_count", "batch_group_count", "fft_lengths"}
_OFFSETS = set("start_indices limit_indices strides padding padding_config".split())
_SIZES = _EXTENTS | _OFFSETS | {"window_strides"}
# The primitives whose jaxprs the mask transform runs itself. Any other's are skeleton.
ENTERED = {*CALLS, "cond", "while", "scan"}


def _is_size(x: object, parameter: str) -> bool:
    """Whether a part of the parameter with this name is a slot."""
    is_int = type(x) is int or isinstance(x, np.integer)
    return isinstance(x, compat.DimExpr) or (is_int and parameter in _SIZES)


def _is_slot(aval: Aval) -> bool:
    """Whether a constant of this type can be an argument."""
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _constants(closed: Jaxpr) -> tuple[dict[Var, Array], dict[Var, Array]]:
    """The values of the constants that have a slot at each use, and of those that have only one.

    Whether two uses are of one object can depend on the size: `table[:n]` is the table itself at
    its full length. So uses are read apart, and the writer joins those that it is given as one.
    """
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip(jaxpr.constvars, consts, strict=False))
    apart = {v: x for v, x in values.items() if _is_slot(v.aval) and not is_key(v.aval.dtype)}
    return apart, {v: x for v, x in values.items() if v not in apart}


def _terms(size: Size) -> list[tuple[Any, int]]:
    """With the constant term always there, so that `n + 0` has the form of `n + 1`."""
    return list((terms_of(size) | {(): terms_of(size).get((), 0)}).items())


class SlotReader:
    """Lists the slots of what it is given, and returns skeletons.

    Attributes:
        numbers: The sizes. Of one that is symbolic, the coefficients.
        is_extent: For each, whether it is the size of an axis.
        arrays: The literals and constants.
    """

    def __init__(self) -> None:
        self.numbers: list[int] = []
        self.is_extent: list[bool] = []
        self.arrays: list[Array] = []
        self._keys = Keys()
        self._seen: dict[int, tuple[Any, Hashable, list[int], list[bool], list[Array]]] = {}

    def size(self, size: Size, is_extent: bool = True) -> Hashable:
        if isinstance(size, int):
            self.numbers.append(size)
            self.is_extent.append(is_extent)
            return None
        skeleton = []
        for monomial, coefficient in _terms(size):
            self.size(coefficient, is_extent and bool(monomial))
            skeleton.append(tuple((a.op, *map(self.size, a.args)) for a in monomial))
        return tuple(skeleton)

    def jaxpr(self, closed: Jaxpr) -> Hashable:
        return self._once(closed, self._jaxpr)

    def _once(self, x: Any, read: Any) -> Hashable:
        """Reads an object that occurs often. Which occurrences are one object is no structure."""
        if id(x) in self._seen:
            _, _, same_numbers, same_extents, same_arrays = self._seen[id(x)]
            self.numbers += same_numbers
            self.is_extent += same_extents
            self.arrays += same_arrays
        else:
            numbers, arrays, skeleton = len(self.numbers), len(self.arrays), read(x)
            slots = self.numbers[numbers:], self.is_extent[numbers:], self.arrays[arrays:]
            self._seen[id(x)] = x, skeleton, *slots
        return self._seen[id(x)][1]

    def _aval(self, aval: Aval) -> Hashable:
        if not isinstance(aval, jax.core.ShapedArray):
            return self._keys.of(aval)
        shape = tuple(self.size(from_jax(dim)) for dim in aval.shape)
        return aval.dtype, shape, aval.weak_type, aval.sharding, aval.memory_space, aval.mat

    def _constant(self, value: Array, aval: Aval) -> Hashable:
        if not _is_slot(aval):
            return None
        if is_key(aval.dtype):
            return self._keys.of(np.asarray(jax.random.key_data(value)))
        self.arrays.append(value if isinstance(value, jax.Array) else np.asarray(value, aval.dtype))
        return None

    def _parameter(self, name: str, value: Any, entered: bool) -> Hashable:
        if value is None or type(value) in (bool, str):
            return value  # type: ignore[no-any-return]
        if _is_size(value, name):
            return "size", self.size(from_jax(value), name in _EXTENTS)
        if isinstance(value, jax.core.ShapedArray):
            return self._once(value, self._aval)
        if isinstance(value, JAXPRS) and entered:
            return self.jaxpr(value)
        if isinstance(value, tuple | list):
            return type(value), *(self._parameter(name, part, entered) for part in value)
        return self._keys.of(value)

    def _jaxpr(self, closed: Jaxpr) -> Hashable:
        jaxpr, _ = compat.open_jaxpr(closed)
        apart, whole = _constants(closed)
        numbers: dict[Var, int] = {}

        def define(listed: Iterable[Var]) -> Hashable:
            for v in listed:
                numbers[v] = len(numbers)
            return tuple(self._once(v.aval, self._aval) for v in listed)

        def use(atom: Var) -> Hashable:
            if isinstance(atom, core.Literal):
                return self._once(atom.aval, self._aval), self._constant(atom.val, atom.aval)
            if atom in apart:
                self._constant(apart[atom], atom.aval)
                return "constant", self._once(atom.aval, self._aval)
            return numbers[atom]

        constvars = [v for v in jaxpr.constvars if v not in apart]
        steps: list[Hashable] = [define(constvars), define(jaxpr.invars)]
        steps += (self._constant(x, v.aval) for v, x in whole.items())
        for eqn in jaxpr.eqns:
            entered = eqn.primitive.name in ENTERED
            params = tuple((k, self._parameter(k, v, entered)) for k, v in computing_params(eqn))
            operands = tuple(map(use, eqn.invars))
            steps.append((eqn.primitive, eqn.ctx, params, operands, define(eqn.outvars)))
        return *steps, tuple(map(use, jaxpr.outvars))


class SlotWriter:
    """Rebuilds what a `SlotReader` read, with a formula for each number and any value for an array.

    Args:
        dims: JAX's object for each variable.
    """

    def __init__(self, sizes: Iterable[Size], arrays: Iterable[Array], dims: Any) -> None:
        self._sizes: Iterator[Size] = iter(sizes)
        self._arrays = iter(arrays)
        self._dims = dims
        self._in_jax: dict[Size, Extent] = {}

    def is_done(self) -> bool:
        return not [*self._sizes, *self._arrays]

    def size(self, size: Size) -> Size:
        if isinstance(size, int):
            return next(self._sizes)
        total: Size = 0
        for monomial, _ in _terms(size):
            coefficient = next(self._sizes)
            atoms = (
                apply(a.op, *map(self.size, a.args)) if a.args else var(a.op) for a in monomial
            )
            total += coefficient * product(atoms)
        return total

    def _dim(self, dim: Extent) -> Extent:
        size = self.size(from_jax(dim))
        if size not in self._in_jax:
            self._in_jax[size] = to_jax(size, self._dims)
        return self._in_jax[size]

    def _aval(self, aval: Aval) -> Aval:
        if not isinstance(aval, jax.core.ShapedArray):
            return aval
        return aval.update(shape=tuple(map(self._dim, aval.shape)))

    def _constant(self, value: Array, aval: Aval) -> Array:
        return next(self._arrays) if _is_slot(aval) and not is_key(aval.dtype) else value

    def _parameter(self, name: str, value: Any, entered: bool) -> Any:
        def part(x: Any) -> Any:
            if _is_size(x, name):
                return self._dim(x)
            return self.jaxpr(x) if isinstance(x, JAXPRS) and entered else self._aval(x)

        return map_parts(part, value)

    def jaxpr(self, closed: Jaxpr) -> Jaxpr:
        jaxpr, _ = compat.open_jaxpr(closed)
        apart, whole = _constants(closed)
        made: dict[Var, Var] = {}
        joined: dict[Hashable, Var] = {}

        def define(listed: Iterable[Var]) -> list[Var]:
            made.update((v, core.Var(self._aval(v.aval))) for v in listed)
            return [made[v] for v in listed]

        def use(atom: Var) -> Var:
            if isinstance(atom, core.Literal):
                aval = self._aval(atom.aval)
                return core.Literal(self._constant(atom.val, aval), aval)
            if atom not in apart:
                return made[atom]
            aval, value = self._aval(atom.aval), next(self._arrays)
            key = id(value), str(aval.shape), aval.weak_type, aval.sharding, aval.mat
            if key not in joined:
                joined[key] = core.Var(aval)
                constvars.append(joined[key])
                consts.append(value)
            return joined[key]

        constvars = define([v for v in jaxpr.constvars if v not in apart])
        invars = define(jaxpr.invars)
        consts = [self._constant(x, v.aval) for v, x in whole.items()]
        eqns = []
        for eqn in jaxpr.eqns:
            entered = eqn.primitive.name in ENTERED
            params = {k: self._parameter(k, v, entered) for k, v in computing_params(eqn)}
            operands = [*map(use, eqn.invars)]
            eqns.append(
                eqn.replace(
                    params=eqn.params | params, invars=operands, outvars=define(eqn.outvars)
                )
            )
        outvars = [*map(use, jaxpr.outvars)]
        return compat.rebuild_jaxpr(
            closed, consts, eqns, outvars, constvars=constvars, invars=invars
        )
