"""Looks in a finished trace for places where a symbolic size computes otherwise than an `int`."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.frontend import frames
from polyshape.frontend.symbolic import floats
from polyshape.frontend.symbolic.observer import Observer, variables_of
from polyshape.inputs.metadata import Sized, reachable
from polyshape.inputs.trees import Tree
from polyshape.ir.variant import wrapping
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Bounds, names
from polyshape.lowering.dims.expr import terms_of

_ARITHMETIC = set("add sub mul div rem pow max min eq ne lt le gt ge select_n".split())


def check_int32(jaxpr: Any, observer: Observer, at_point_only: bool) -> None:
    """Python's ints never wrap. Where an unbounded size would, the call is refused instead."""
    ranges = observer.symbols.ranges
    bounds = Bounds(ranges)
    bounded = {name for name, (_, high) in ranges.items() if high < INT32_MAX // 4096}
    for size in survey.intermediates(jaxpr):
        if not names(size) <= ranges.keys():
            continue
        extremes = list(terms_of(size).values())
        if names(size) <= bounded and not at_point_only:
            extremes += bounds.range(size)
        if wrapping([size], observer.values) or max(map(abs, extremes)) > INT32_MAX:
            eqns = (
                e
                for e in survey.equations(jaxpr)
                if names(size) & variables_of(e.params.get("dim"))
            )
            why = f"the integer {size} may not fit in int32"
            observer.doubts.add(names(size), why, frames.equation_location(*list(eqns)[:1]))


def check_casts(jaxpr: Any, observer: Observer) -> None:
    """JAX makes an integer straight from a Python float, but from its float32 from ours."""
    if not observer.has_floats:
        return
    made = {}
    for eqn in survey.equations(jaxpr):
        if eqn.primitive is floats.size_float_p:
            made[id(eqn.outvars[0])] = eqn.params["formula"]
        elif eqn.primitive.name == "convert_element_type" and id(eqn.invars[0]) in made:
            formula = made[id(eqn.invars[0])]
            if jnp.issubdtype(eqn.params["new_dtype"], np.integer) and formula.ratio() is None:
                why = "a float that is made from the size becomes an integer"
                observer.doubts.add(names(*formula.sizes), why, frames.equation_location(eqn))


def doubt_inner_floats(jaxpr: Any, observer: Observer) -> None:
    """For a trace with a stray input. A float may leave a loop's body, but its tracer may not."""
    outer = set(map(id, jaxpr.eqns))
    made = [e for e in survey.equations(jaxpr) if e.primitive is floats.size_float_p]
    for eqn in [e for e in made if id(e) not in outer]:
        why = "a float that is made from the size is kept beyond its loop or branch"
        observer.doubts.add(names(*eqn.params["formula"].sizes), why, frames.equation_location(eqn))


def _dtypes(jaxpr: Any) -> Any:
    """The results' types, and the arithmetic in dtypes that an int32 or a float32 would widen."""
    wide = [np.dtype(bool), *map(jax.dtypes.canonicalize_dtype, (int, float, complex))]

    def count(inner: Any) -> collections.Counter[Any]:
        found: collections.Counter[Any] = collections.Counter()
        for eqn in inner.eqns:
            if eqn.primitive.name in _ARITHMETIC and eqn.invars[-1].aval.dtype not in wide:
                found[eqn.primitive.name, eqn.invars[-1].aval.dtype] += 1
            for sub in survey.subjaxprs(eqn):
                if eqn.primitive.name != "jit" or not eqn.params["name"].startswith("_"):
                    found += count(sub)
        return found

    return [(aval.dtype, aval.weak_type) for aval in jaxpr.out_avals], count(jaxpr)


def check_numpy(jaxpr: Any, observer: Observer, concrete: Callable[[], Any]) -> None:
    """`np.prod(x.shape)` is an `np.int64`, which promotes otherwise than a size does."""
    touched = observer.doubts.in_numpy
    used = (e.params["dim"] for e in survey.equations(jaxpr) if e.primitive.name == "dim_as_value")
    if any(variables_of(dim) & touched.keys() for dim in used):
        other = concrete()
        if other is None or _dtypes(other) != _dtypes(jaxpr):
            why = "NumPy gives the size a dtype that changes a result's"
            observer.doubts.add(touched, why, next(iter(touched.values())))


def with_sizes_marked(result: Tree, observer: Observer) -> Tree:
    """The result's structure, with each size in its static data as one to fill in at a call."""

    def sizes(tree: Tree) -> list[Any]:
        parts = (part for _, node in tree.root.walk() for part in reachable(node.value))
        return [x for x in parts if isinstance(x, compat.DimExpr) or floats.is_size_float(x)]

    def mark(x: Any) -> Any:
        is_known = (
            isinstance(x, compat.DimExpr) and variables_of(x) <= observer.symbols.ranges.keys()
        )
        return Sized(from_jax(x)) if is_known else x

    marked = result.map_metadata(mark) if sizes(result) else result
    for x in sizes(marked):
        formula = floats.formula_of(x)
        assert formula is not None
        observer.doubts.add(names(*formula.sizes), "the result's static data holds the size", None)
    return marked
