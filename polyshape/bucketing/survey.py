"""What a jaxpr's equations depend on, found before the mask transform runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from polyshape.bucketing.arrays import is_key
from polyshape.bucketing.extents import from_jax
from polyshape.lowering import compat
from polyshape.lowering.dims import Size, names, product
from polyshape.lowering.dims.expr import atoms
from polyshape.lowering.types import Array, Aval, Equation, Jaxpr

DEBUG_EFFECTS = ("debug_callback", "debug_print")
CALLBACKS = (*DEBUG_EFFECTS, "pure_callback", "io_callback")
PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})
_PLAIN = frozenset({int, bool, str, type(None)})
_SEQUENCES = (tuple, list)
_LEAVES = (compat.DimExpr, core.Jaxpr, core.ClosedJaxpr)
_UNBOUNDED = ("while", "random_gamma", "random_poisson")


class Hole:
    """Stands in a jaxpr for a constant or a literal that the masked function takes as an input."""

    def __repr__(self) -> str:
        return "hole"


def constants(closed: Jaxpr) -> Iterator[tuple[Array, Aval]]:
    """The value and the type of each constant and each literal, but not those of inner jaxprs."""
    jaxpr, consts = compat.open_jaxpr(closed)
    yield from zip(consts, (v.aval for v in jaxpr.constvars), strict=False)
    used = (
        atom for listed in (*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars) for atom in listed
    )
    yield from ((atom.val, atom.aval) for atom in used if isinstance(atom, core.Literal))


def leaves(value: Any) -> list[Any]:
    """The symbolic dimensions and the jaxprs inside a parameter."""
    found, waiting = [], [value]
    while waiting:
        x = waiting.pop()
        if type(x) in _PLAIN:
            continue
        if isinstance(x, _SEQUENCES):
            waiting += reversed(x)
        elif isinstance(x, dict):
            waiting += reversed(x.values())
        elif isinstance(x, jax.core.ShapedArray):
            waiting += reversed(x.shape)
        elif isinstance(x, _LEAVES):
            found.append(x)
    return found


def subjaxprs(eqn: Equation) -> list[Jaxpr]:
    return [x for x in leaves(eqn.params) if type(x) is not compat.DimExpr] if eqn.params else []


def walk(jaxpr: Jaxpr, seen: set[int] | None = None) -> Iterator[Jaxpr]:
    """`jaxpr` and every jaxpr inside it, once each."""
    seen = set() if seen is None else seen
    if id(jaxpr) not in seen:
        seen.add(id(jaxpr))
        yield jaxpr
        for eqn in jaxpr.eqns:
            for inner in subjaxprs(eqn):
                yield from walk(inner, seen)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    return (eqn for inner in walk(jaxpr) for eqn in inner.eqns)


def runs_any(eqn: Equation, primitives: Collection[str]) -> bool:
    """Whether the equation, or one at any depth inside it, is one of these."""
    inner = (each for jaxpr in subjaxprs(eqn) for each in equations(jaxpr))
    return any(each.primitive.name in primitives for each in (eqn, *inner))


def makes_mask(eqn: Equation) -> bool:
    """Whether it converts truth values. XLA turns a product with its result into a `select`."""
    return bool(eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == bool)


def int32_sizes(jaxpr: Jaxpr) -> set[Size]:
    """The sizes of the axes, and those that the program flattens an index over."""
    found: set[Size] = set()
    for eqn in equations(jaxpr):
        if eqn.primitive.name in ("random_bits", "random_split"):
            found.add(product(map(from_jax, eqn.params["shape"])))
        for out in eqn.outvars:
            found.update(map(from_jax, leaves(out.aval)))
    return {size for size in found if not isinstance(size, int)}


def footprints(jaxpr: Jaxpr, variables: Collection[str]) -> set[Size]:
    """The bytes of the arrays whose shapes have any of these variables."""
    avals = {out.aval for eqn in equations(jaxpr) for out in eqn.outvars} if variables else ()
    shaped = (a for a in avals if isinstance(a, jax.core.ShapedArray))
    found = {product(map(from_jax, a.shape)) * a.dtype.itemsize for a in shaped}
    return {size for size in found if not names(size).isdisjoint(variables)}


def intermediates(jaxpr: Jaxpr) -> set[Size]:
    """The sizes that the program uses as numbers, and those that it divides or compares for a size.

    A sum or a product may wrap around on the way, as long as these do not.
    """
    found: set[Size] = set()
    avals: set[Aval] = set()
    params = []
    for eqn in equations(jaxpr):
        if eqn.primitive.name == "dim_as_value":
            found.add(from_jax(eqn.params["dim"]))
        avals.update(out.aval for out in eqn.outvars)
        params.append(eqn.params)
    dims = {id(x): x for x in leaves([params, list(avals)]) if type(x) is compat.DimExpr}.values()
    found.update(arg for dim in dims for atom in atoms(from_jax(dim)) for arg in atom.args)
    return {size for size in found if not isinstance(size, int)}


def multiply_adds(eqn: Equation) -> Size:
    """Those of a matrix product or a convolution. Any other op counts as none."""
    if eqn.primitive.name == "dot_general":
        summed = eqn.params["dimension_numbers"][0][1]
    elif eqn.primitive.name == "conv_general_dilated":
        summed = eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        return 0
    dims = (*eqn.outvars[0].aval.shape, *(eqn.invars[1].aval.shape[axis] for axis in summed))
    return product(map(from_jax, dims))


def sizes_after_windows(jaxpr: Jaxpr) -> set[Size]:
    """The numbers of positions that convolutions have along each axis."""
    return {
        from_jax(eqn.outvars[0].aval.shape[axis])
        for eqn in equations(jaxpr)
        if eqn.primitive.name == "conv_general_dilated"
        for axis in eqn.params["dimension_numbers"].out_spec[2:]
    }


def changes_under_vmap(jaxpr: Jaxpr) -> bool:
    return any(map(differs_in_lanes, jaxpr.eqns))


def differs_in_lanes(eqn: Equation) -> bool:
    """Whether `vmap` of the masked equation could differ from running each lane by itself.

    Lanes run both sides of a branch, and run on past the end of their own loops, where a nested
    `while` might never stop. And the `rbg` generators draw all lanes' numbers from the first key.
    What a user's own batching rule does is not known.
    """
    inner = [each for jaxpr in subjaxprs(eqn) for each in jaxpr.eqns]
    if eqn.primitive.name in ("cond", "while", "scan") and any(
        runs_any(each, _UNBOUNDED) for each in inner
    ):
        return True
    dtypes = (getattr(v.aval, "dtype", np.dtype(bool)) for v in eqn.invars)
    if any("rbg" in compat.generator_name(dtype) for dtype in dtypes if is_key(dtype)):
        return True
    is_custom = eqn.primitive.name in (
        "rng_bit_generator",
        "custom_vmap_call",
        "ffi_call",
        "shard_map",
    )
    return is_custom or any(map(differs_in_lanes, inner))


class Uses(NamedTuple):
    """The size variables that an equation depends on.

    Attributes:
        variables: Those that occur anywhere in an equation.
        inner: Those that occur in its sub-jaxprs.
        marked: Whether a sub-jaxpr holds something that the transform replaces.
    """

    variables: frozenset[str]
    inner: frozenset[str]
    marked: bool


class Survey:
    """Finds `Uses`. `constants` (by id) and `primitives` (by name) are what counts as marked."""

    def __init__(self, constants: frozenset[int], primitives: frozenset[str]) -> None:
        self._constants = constants
        self._primitives = primitives
        self._jaxprs: dict[int, tuple[Jaxpr, frozenset[str], bool]] = {}

    def uses(self, eqn: Equation) -> Uses:
        found = leaves([eqn.params, [v.aval for v in (*eqn.invars, *eqn.outvars)]])
        inside = [self._jaxpr(x) for x in found if not isinstance(x, compat.DimExpr)]
        inner = frozenset().union(*(variables for _, variables, _ in inside))
        own = names(*(from_jax(x) for x in found if isinstance(x, compat.DimExpr)))
        return Uses(own | inner, inner, any(marked for _, _, marked in inside))

    def _jaxpr(self, closed: Jaxpr) -> tuple[Jaxpr, frozenset[str], bool]:
        if id(closed) not in self._jaxprs:
            jaxpr, _ = compat.open_jaxpr(closed)
            each = [self.uses(eqn) for eqn in jaxpr.eqns]
            variables = names(*map(from_jax, leaves([v.aval for v in jaxpr.invars])))
            self._jaxprs[id(closed)] = (
                closed,  # Kept alive, so that its id is not reused.
                variables.union(*(uses.variables for uses in each)),
                any(uses.marked for uses in each)
                or any(id(value) in self._constants for value, _ in constants(closed))
                or any(eqn.primitive.name in self._primitives for eqn in jaxpr.eqns),
            )
        return self._jaxprs[id(closed)]
