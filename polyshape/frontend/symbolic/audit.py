"""Looks in a finished trace for what no comparison at a few sizes would show."""

from __future__ import annotations

from typing import Any

from polyshape.bucketing import survey
from polyshape.bucketing.extents import from_jax
from polyshape.frontend import frames
from polyshape.frontend.symbolic import floats, objects
from polyshape.frontend.symbolic.observer import Observer, variables_of
from polyshape.inputs.metadata import Sized, reachable
from polyshape.inputs.trees import Tree
from polyshape.ir.variant import wrapping
from polyshape.lowering import compat
from polyshape.lowering.dims import INT32_MAX, Bounds, names
from polyshape.lowering.dims.expr import terms_of
from polyshape.lowering.types import Jaxpr


def check_callbacks(jaxpr: Jaxpr, observer: Observer) -> None:
    """A callback runs after the trace, when a symbolic size that it holds has no value."""
    for eqn in survey.equations(jaxpr):
        if held := "callback" in eqn.params and objects.held_by(eqn.params["callback"], observer):
            why = "a callback holds the size"
            observer.doubts.add(held, why, frames.equation_location(eqn))


def check_int32(jaxpr: Jaxpr, observer: Observer, at_point_only: bool) -> None:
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
    nodes = [node.value for _, node in marked.root.walk() if node.kind in ("static", "object")]
    held = objects.held_by(nodes, observer).union(
        *(objects.sizes_in(x, observer) for x in sizes(marked))
    )
    if held:
        observer.doubts.add(held, "the result's static data holds the size", None)
    return marked
