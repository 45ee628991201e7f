"""Checks that a dict in which the code has stored a symbolic size is a cache.

A lookup with a symbolic size misses where an int might have hit. That is harmless if the entry it
would have hit holds what the code worked out instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from polyshape.frontend.search import uncovered
from polyshape.frontend.symbolic import floats
from polyshape.frontend.symbolic.observer import Observer, Question, variables_of
from polyshape.inputs.dim import Dim
from polyshape.inputs.metadata import reachable, replaced
from polyshape.inputs.statics import static_key
from polyshape.ir.sizes import Guard
from polyshape.lowering import compat
from polyshape.lowering.dims import Condition, evaluate, names


def check(observer: Observer, dims: Mapping[str, Dim], guards: Iterable[Guard]) -> None:
    """Adds a doubt for each entry that disagrees with another at sizes where their keys meet."""
    elsewhere = [[g.condition.negated()] for g in guards if g.condition.names <= dims.keys()]
    for table, location in observer.doubts.caches.values():
        entries = [
            (key, value, sizes)
            for key, value in (table.items() if isinstance(table, Mapping) else ())
            for sizes in [[x for x in reachable(key) if type(x) is compat.DimExpr]]
            if all(size.scope is observer.scope for size in sizes)
        ]
        for key, value, sizes in entries:
            for other_key, other, _ in entries if sizes else ():
                equal = None if other_key is key else _equal_if(key, other_key, observer)
                if equal is None or any(not c.names <= dims.keys() for c in equal):
                    continue
                point = uncovered(dims, [*elsewhere, *([c.negated()] for c in equal)])
                if point and _at(value, point, observer) != _at(other, point, observer):
                    why = "a dict has an entry of its own for some values of the size"
                    observer.doubts.add(frozenset().union(*map(variables_of, sizes)), why, location)
                    break


def _equal_if(a: Any, b: Any, observer: Observer) -> list[Condition] | None:
    """What it takes for two keys to be equal, or None if they never are."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        found: list[Condition] = []
        for pair in zip(a, b, strict=True):
            if (more := _equal_if(*pair, observer)) is None:
                return None
            found += more
        return found
    if compat.DimExpr not in (type(a), type(b)):
        return [] if a is b or a == b else None
    if not all(isinstance(x, int | np.integer | compat.DimExpr) for x in (a, b)):
        return None
    return [observer.condition(Question(a, "==", b))]


def _at(value: Any, point: Mapping[str, int], observer: Observer) -> Any:
    """What to compare of a value at these sizes. Of an object that is not plain data, its class."""
    values = {name: v.value(point[v.dim]) for name, v in observer.symbols.variables.items()}

    def known(x: Any) -> Any:
        formula = floats.formula_of(x)
        if formula and formula.sizes and names(*formula.sizes) <= values.keys():
            return formula.compute(lambda leaf: evaluate(leaf, values) if names(leaf) else leaf)
        if isinstance(x, np.number):
            return x.item()
        return type(x) if hasattr(x, "__dict__") and not isinstance(x, type) else x

    return static_key(replaced(value, known))
